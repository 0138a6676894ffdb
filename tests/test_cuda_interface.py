"""Only `stretto.cuda` may name CUDA. Code that goes round it would take its CPU path on the simulated device."""

import ast
from pathlib import Path

import pytest

import stretto

PACKAGE = Path(stretto.__file__).parent
INTERFACE = {PACKAGE / "cuda.py", PACKAGE / "torch_private" / "cuda_graphs.py"}


def names_cuda(node):
    if isinstance(node, ast.Attribute):
        return node.attr == "is_cuda" or ast.unparse(node) == "torch.cuda"
    if isinstance(node, ast.Compare):
        return any(isinstance(part, ast.Constant) and part.value == "cuda" for part in ast.walk(node))
    if isinstance(node, ast.ImportFrom):
        return any(f"{node.module}.{alias.name}".startswith("torch.cuda") for alias in node.names)
    return False


def lines_that_name_cuda(source):
    return [node.lineno for node in ast.walk(ast.parse(source)) if names_cuda(node)]


@pytest.mark.parametrize(
    "line",
    ["torch.cuda.init()", "x.is_cuda", "d.type == 'cuda'", "d.type in ('cpu', 'cuda')", "from torch.cuda import Event"],
)
def test_each_way_to_name_cuda_is_found(line):
    assert lines_that_name_cuda(line) == [1]


def test_the_rest_of_the_package_goes_through_the_interface():
    sources = {path: path.read_text() for path in PACKAGE.rglob("*.py") if path not in INTERFACE}
    found = [
        f"{path}:{line}" for path, text in sources.items() if "cuda" in text for line in lines_that_name_cuda(text)
    ]
    assert not found, "Use stretto.cuda.runtime or stretto.cuda.is_gpu."
