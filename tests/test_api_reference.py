"""The pages under docs/reference/api show every public name, and the docstrings describe every argument."""

import doctest
import importlib
import inspect
import pkgutil
import re
import sys
from enum import Enum
from pathlib import Path

import pytest
from ruamel.yaml import YAML

from scripts.check_site import missing_files

ROOT = Path(__file__).parent.parent
PAGES = ROOT / "docs/reference/api"
PINNED = Path(__file__).with_name("public_api.txt")
MODULES = sorted(set(re.findall(r"`(stretto(?:\.[a-z]+)?)`", (PAGES / "index.md").read_text("utf-8"))))
EXPORTS = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module in map(importlib.import_module, MODULES)
    for name in module.__all__
}
# Each `::: path` line of the pages, with its options for mkdocstrings.
SHOWN = {
    path: YAML(typ="safe").load(options or "{}")
    for page in sorted(PAGES.glob("*.md"))
    for path, options in re.findall(r"^::: (\S+)\n(?:    options: (.*))?", page.read_text("utf-8"), re.MULTILINE)
}


def arguments(function):
    """Their names, without `self`. A class that has no constructor of Stretto's takes none."""
    if inspect.isclass(function):
        if issubclass(function, Enum | Exception):
            return []
        function = function.__init__
    if not inspect.isroutine(function) or not getattr(function, "__module__", "").startswith("stretto"):
        return []
    return [parameter for name, parameter in inspect.signature(function).parameters.items() if name != "self"]


def members(cls, options):
    """Those that the reference shows: the class's documented methods and properties, as the options select them."""
    if "members" in options:
        return options["members"] or []
    owners = [owner for owner in cls.__mro__ if owner.__module__.startswith("stretto")]
    filters = [pattern.removeprefix("!") for pattern in options.get("filters", ["!^_"])]
    return sorted(
        {
            name
            for owner in (owners if options.get("inherited_members") else [cls])
            for name, member in vars(owner).items()
            if (isinstance(member, property | classmethod) or inspect.isfunction(member)) and member.__doc__
            if not any(re.search(pattern, name) for pattern in filters)
        }
    )


def public_api():
    """The path, the docstring and the arguments of everything in the reference."""
    for path, options in sorted(SHOWN.items()):
        value = pkgutil.resolve_name(path)
        yield path, value.__doc__, arguments(value) if options.get("merge_init_into_class", True) else []
        for name in members(value, options) if inspect.isclass(value) else ():
            member = getattr(value, name)
            yield f"{path}.{name}", member.__doc__, arguments(member)


def undescribed(docstring, names):
    """The names that have no entry under `Args:`. With at most two arguments, a mention in backticks is enough."""
    section = inspect.cleandoc(docstring).partition("\nArgs:\n")[2].partition("\n\n")[0]
    entries = re.findall(r"^    \*{0,2}(\w+): \S", section, re.MULTILINE)
    mentions = re.findall(r"`(\w+)`", docstring) if len(names) <= 2 and not entries else []
    return [name for name in names if name not in (*entries, *mentions)]


def test_the_public_names_and_their_arguments_have_not_changed():
    def without_types(parameters):
        bare = [parameter.replace(annotation=parameter.empty) for parameter in parameters]
        return str(inspect.Signature(bare)) if bare else ""

    lines = dict.fromkeys(EXPORTS, "") | {path: without_types(parameters) for path, _, parameters in public_api()}
    pinned = [line for line in PINNED.read_text("utf-8").splitlines() if not line.startswith("#")]
    found = [path + signature for path, signature in sorted(lines.items())]
    changes = [f"- {line}" for line in pinned if line not in found] + [
        f"+ {line}" for line in found if line not in pinned
    ]
    if changes:
        advice = f"The public API has changed. If that is meant, and breaks no program, edit tests/{PINNED.name}."
        pytest.fail("\n".join([advice, *changes]), pytrace=False)


def test_every_public_name_is_shown_once_and_listed_on_its_page():
    assert SHOWN.keys() <= EXPORTS.keys()
    assert sorted(id(EXPORTS[path]) for path in SHOWN) == sorted({id(value) for value in EXPORTS.values()})
    for page in PAGES.glob("*.md"):
        text = page.read_text("utf-8")
        assert re.findall(r"^\| `(\w+)` \|", text, re.MULTILINE) == re.findall(r"^::: \S+\.(\w+)$", text, re.MULTILINE)


def test_every_argument_is_described_in_its_docstring():
    assert [path for path, docstring, _ in public_api() if not docstring] == []
    missing = [
        f"{path}({name})"
        for path, docstring, parameters in public_api()
        for name in undescribed(docstring, [parameter.name for parameter in parameters])
    ]
    assert missing == []


def test_an_argument_without_an_entry_is_found():
    docstring = "Adds `b`.\n\nArgs:\n    a: One, which is\n        c: not an entry.\n    **rest: More."
    assert undescribed(docstring, ["a", "b", "c", "rest"]) == ["b", "c"]
    assert undescribed("Doubles `a`.", ["a", "b"]) == ["b"]


@pytest.mark.parametrize("path", [path for path, docstring, _ in public_api() if ">>>" in (docstring or "")])
def test_the_example_in_a_docstring_runs(path):
    value = pkgutil.resolve_name(path)
    names = dict(vars(sys.modules[value.__module__]))
    session = doctest.DocTestParser().get_doctest(value.__doc__, names, path, None, 0)
    assert doctest.DocTestRunner(verbose=False).run(session).failed == 0


def test_a_link_to_a_file_that_the_site_lacks_is_found(tmp_path):
    site = tmp_path / "site"
    site.mkdir()
    (site / "there.py").touch()
    (tmp_path / "outside.py").touch()
    links = ["there.py", "#heading", "https://example.org/a.py", "gone.py", "../outside.py"]
    (site / "page.html").write_text("".join(f'<a href="{link}">' for link in links) + '<img alt="" src="gone.png">')
    assert [line.split()[3] for line in missing_files(site)] == ["gone.py,", "../outside.py,", "gone.png,"]
