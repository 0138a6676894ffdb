"""Only `stretto.torch_private` may use a private name of torch."""

import ast
import re
from pathlib import Path
from typing import Generic

import pytest
import torch
from torch import nn

import stretto

PACKAGE = Path(stretto.__file__).parent
WRAPPERS = PACKAGE / "torch_private"
TORCHS_CLASS = re.compile(r"\b(torch|nn|Module|Tensor|Optimizer|LRScheduler|DataLoader)\b")


def is_private(name):
    return re.fullmatch(r"_[A-Za-z]\w*", name) is not None


def names_of_torchs_objects():
    layer = nn.Linear(1, 1)
    optimizer = torch.optim.SGD(layer.parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    objects = (torch, layer, layer.weight, layer.weight.sum().grad_fn, layer.state_dict(), optimizer, scheduler)
    return {name for owner in (*objects, torch.utils.data.DataLoader([])) for name in dir(owner) if is_private(name)}


def own_attributes(tree):
    """The uses of `self` and `__slots__` in classes that don't derive from torch's."""
    for kind in ast.walk(tree):
        if isinstance(kind, ast.ClassDef) and not any(TORCHS_CLASS.search(ast.unparse(base)) for base in kind.bases):
            for node in ast.walk(kind):
                if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) == "self":
                    yield node
                elif isinstance(node, ast.Assign) and getattr(node.targets[0], "id", None) == "__slots__":
                    yield from ast.walk(node)


def attributes_and_texts(tree):
    """Each attribute of another's object, and each text or keyword, which might name one."""
    own = set(own_attributes(tree))
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and node not in own:
            yield node, node.attr
        elif isinstance(node, ast.Constant) and isinstance(node.value, str) and node not in own:
            yield node, node.value
        elif isinstance(node, ast.keyword) and node.arg:
            yield node, node.arg


def wrapped_names():
    trees = [ast.parse(path.read_text()) for path in WRAPPERS.glob("*.py")]
    return {name for tree in trees for _, name in attributes_and_texts(tree) if is_private(name)}


PRIVATE_NAMES = (names_of_torchs_objects() | wrapped_names()) - set(dir(Generic))


def dotted_names(tree):
    """Each name that is imported or reached from an import, spelt in full."""
    imported = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                full = f"{node.module}.{alias.name}" if isinstance(node, ast.ImportFrom) else alias.name
                imported[alias.asname or alias.name] = full
                yield node, full
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and is_private(node.attr):
            first, _, rest = ast.unparse(node).partition(".")
            yield node, f"{imported.get(first, first)}.{rest}"


def private_uses(source):
    tree = ast.parse(source)
    named = list(attributes_and_texts(tree))
    found = {(node.lineno, name) for node, name in named if name in PRIVATE_NAMES}
    for node, name in (*dotted_names(tree), *named):
        if name.startswith("torch."):
            found |= {(node.lineno, part) for part in name.split(".") if is_private(part)}
    return sorted(found)


@pytest.mark.parametrize(
    "line",
    [
        "import torch._inductor",
        "from torch.utils._triton import has_triton",
        "from torch.autograd.graph import _engine_run_backward",
        "import torch.distributed as dist; dist._anything()",
        "torch.ops.aten._anything.default",
        "module._backward_hooks",
        "class Layer(nn.Module): get = lambda self: self._buffers",
        "getattr(tensor, '_base')",
        "vars(loader).update(_iterator=None)",
        "unit._get_fsdp_state()",
        "sys.modules['torch._anything']",
    ],
)
def test_each_way_to_use_a_private_name_is_found(line):
    assert len(private_uses(line)) == 1


def test_a_class_may_have_an_attribute_that_is_named_like_torchs():
    assert private_uses("class Guard: get = lambda self: (self._buffers, torch.__version__, row._replace())") == []


def test_the_rest_of_the_package_uses_no_private_name_of_torch():
    paths = sorted(path for path in PACKAGE.rglob("*.py") if WRAPPERS not in path.parents)
    found = [f"{path}:{line}: {name}" for path in paths for line, name in private_uses(path.read_text())]
    assert not found, "Wrap these in stretto.torch_private, with a test for each:\n" + "\n".join(found)
