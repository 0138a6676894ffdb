import re
from pathlib import Path

import pytest

import stretto
from tests.quick import TESTS_PER_FILE, quick_tests

TESTS = Path(__file__).parent
PACKAGES = sorted(file.parent.name for file in Path(stretto.__file__).parent.glob("*/__init__.py"))
PACKAGE_OF_FOLDER = {"hugging_face": "integrations"}


def test_the_quick_run_leaves_no_package_out():
    """A file tests a package if it lies in the folder of that name, or imports from the package."""
    covered = set()
    for file in filter(quick_tests, TESTS.rglob("test_*.py")):
        folder = file.relative_to(TESTS).parts[0]
        covered |= {PACKAGE_OF_FOLDER.get(folder, folder), *re.findall(r"from stretto\.(\w+)", file.read_text("utf-8"))}
    assert PACKAGES and [package for package in PACKAGES if package not in covered] == []


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("def test_a(): run_on(2, train)\ndef test_b(): pass", ["test_b"]),
        ("def test_a(runs): pass\ndef runs(): launch()\ndef launch(): subprocess.run()", []),
        ("@pytest.mark.slow\ndef test_a(): pass", []),
        ("from diffusers import UNet2DModel\ndef test_a(): pass", []),
        ("".join(f"def test_{n}(): pass\n" for n in range(50)), [f"test_{n}" for n in range(TESTS_PER_FILE)]),
    ],
    ids=["processes", "through helpers", "marked", "a slow import", "many"],
)
def test_the_first_tests_that_are_not_slow_are_chosen(source, expected, tmp_path):
    (tmp_path / "test_it.py").write_text(source)
    assert quick_tests(tmp_path / "test_it.py") == expected
