"""The pytest plug-in behind `make test-quick`. It runs the first few quick tests of every test file.

A test is slow if it uses one of `SLOW_NAMES`, itself or through a helper or a fixture in its own file. The rule reads
only the source, so new files join in by themselves. Mark a test `slow` if it takes seconds for any other reason.
"""

import ast
import re
from functools import cache

import pytest

TESTS_PER_FILE = 4
SLOW_NAMES = {
    *["run_on", "outcomes_on", "subprocess", "multiprocessing", "num_workers"],  # They start processes.
    *["compile", "compiler", "no_generated_code"],
    *["cuda", "slow"],  # Markers.
}
SLOW_TO_IMPORT = {"bitsandbytes", "datasets", "diffusers", "mlflow", "moto", "sentence_transformers", "timm", "wandb"}


@cache
def quick_tests(path):
    """The names of the tests in this file that the quick run takes."""
    statements = ast.parse(path.read_text("utf-8")).body
    imports = [statement for statement in statements if isinstance(statement, ast.Import | ast.ImportFrom)]
    if any(_words(statement) & SLOW_TO_IMPORT for statement in imports):
        return []
    functions = {statement.name: _words(statement) for statement in statements if hasattr(statement, "name")}
    slow = SLOW_NAMES | SLOW_TO_IMPORT
    while found := {name for name, words in functions.items() if words & slow} - slow:
        slow |= found
    return [name for name in functions if name.startswith("test_") and name not in slow][:TESTS_PER_FILE]


def _words(statement):
    return set(re.findall(r"\w+", ast.unparse(statement)))


def pytest_ignore_collect(collection_path):
    return True if collection_path.match("test_*.py") and not quick_tests(collection_path) else None


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(config, items):
    """Keeps only the first case of a parametrized test, once `-m` and `-k` have made their choice."""
    yield
    first_cases = {}
    for item in items:
        if item.originalname in quick_tests(item.path):
            first_cases.setdefault((item.path, item.originalname), item)
    kept = set(first_cases.values())
    config.hook.pytest_deselected(items=[item for item in items if item not in kept])
    items[:] = first_cases.values()
