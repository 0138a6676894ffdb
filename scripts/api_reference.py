"""Writes docs/api.md and docs/api/, which list the public API. A test fails while the pages and the code differ.

    python scripts/api_reference.py

Signatures are read from the source text, not from `inspect.signature`, whose wording varies with Python and torch.
"""

import ast
import copy
import enum
import importlib
import inspect
import re
import sys
import textwrap
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from types import ModuleType

from stretto import Callback, Event

DOCS = Path(__file__).parent.parent / "docs"
WIDTH = 116
PAGES = {
    "api.md": ("API reference", ["stretto"]),
    "api/algorithms.md": ("API: algorithms", ["stretto.algorithms"]),
    "api/functional.md": ("API: methods as functions", ["stretto.functional"]),
    "api/runs.md": (
        "API: schedules, callbacks, loggers and processes",
        [
            f"stretto.{name}"
            for name in ("schedules", "tuning", "diagnosis", "callbacks", "evaluators", "loggers", "parallel")
        ],
    ),
    "api/text.md": ("API: language models", ["stretto.text"]),
    "api/extending.md": (
        "API: for writing plug-ins and schedules",
        ["stretto.testing", "stretto.state", "stretto.data", "stretto.time"],
    ),
}
MODULES = {module: path for path, (_, modules) in PAGES.items() for module in modules}
"""The public modules, and the page of each. The public names are those in their `__all__`."""

INTERNAL = {
    "Clock": {"__init__", "advance", "iteration_due", "state_dict", "load_state_dict"},
    "ComposableScheduler": {"check", "multiplier"},
    "DDP": {"patience"},
    "Diagnosis": {"__init__"},
    "Fastest": {"__init__"},
    "FSDP": {"patience"},
    "Mesh": {"patience"},
    "Logger": {"__init__"},
    "RangeTest": {"__init__"},
    "Sample": {"__init__"},
    "State": {"__init__"},
    "WeightedTargets": {"__init__"},
}
"""Members that have no underscore because Stretto's other packages call them."""

NOTICE = "<!-- Written by scripts/api_reference.py from the docstrings. Change those, and run it. -->"
PROMISE = """\
The names in this table, imported from the modules given here, are Stretto's public API, and later versions keep them
working. **Everything else is internal** and may change in any version, whether or not its name starts with an
underscore: other modules, other names in these modules, and members and base classes that the reference leaves out.
Where a class is shown with no arguments, you don't pass any: you subclass it, catch it, or are handed one.
Each name has its signature and a summary here. `help(name)` explains each argument."""


def pages() -> dict[str, str]:
    """The text of each page, by its path under docs/."""
    index = "\n".join(["| Module | Names |", "|---|---|", *map(_index_row, MODULES)])
    texts = {}
    for path, (title, modules) in PAGES.items():
        opening = [PROMISE, index] if path == "api.md" else ["A part of the [API reference](../api.md)."]
        sections = [part for module in modules for part in _module_section(module)]
        texts[path] = "\n\n".join([f"# {title}", NOTICE, *opening, *sections]) + "\n"
    return texts


def _exports(module_name: str) -> dict[str, object]:
    module = importlib.import_module(module_name)
    return {name: getattr(module, name) for name in sorted(module.__all__, key=str.lower)}


@cache
def _homes() -> dict[str, str]:
    """The first module that exports each name, which is where it is described."""
    return {name: module for module in reversed(MODULES) for name in _exports(module)}


def _index_row(module: str) -> str:
    def link(text: str, home: str, anchor: str) -> str:
        return f"[{text}]({MODULES[home].replace('api.md', '')}#{anchor.lower().replace('.', '')})"

    names = ", ".join(link(name, _homes()[name], name) for name in _exports(module))
    return f"| {link(f'`{module}`', module, module)} | {names} |"


def _module_section(module: str) -> Iterator[str]:
    yield f"## {module}"
    for name, value in _exports(module).items():
        if _homes()[name] == module:
            yield f"### {name}"
            if inspect.isclass(value):
                yield from _class_entry(value)
            elif inspect.isfunction(value):
                node, home = _definition(inspect.unwrap(value))
                yield from (_code(_signature(name, node, home)), _fill(_summary(_docstring(node))))
            else:
                yield _code(f"{name} = {_text(*_assignment(name, importlib.import_module(module)))}")


def _class_entry(cls: type) -> Iterator[str]:
    """The constructor, the docstring and the members. What an internal base gives counts as the class's own."""
    base = next(each for each in cls.__mro__[1:] if each.__name__ in _homes() or not _is_ours(each))
    bases = [each.__name__ for each in (base, *cls.__bases__[1:]) if each.__name__ not in ("object", "ABC")]
    yield _code(_constructor(cls) + (f"  # Extends {' and '.join(bases)}" if bases else ""))
    docstring = _docstring(_definition(cls)[0])
    yield _fill(_summary(docstring))
    if names := [name for name in _attributes(docstring) if f"{name}: " not in _constructor(cls)]:
        yield _fill(f"Attributes: {', '.join(f'`{name}`' for name in names)}.")
    if issubclass(cls, enum.Enum):
        yield _fill(", ".join(f'`{member.name}="{member.value}"`' for member in cls))

    # Overrides are described where they are first defined, and a callback's methods for events are not for calling.
    skipped = {*dir(base), *INTERNAL.get(cls.__name__, ()), *(Event if base is Callback else ())}
    rows: dict[str, str] = {}
    for each in cls.__mro__:
        if _is_ours(each) and each not in base.__mro__:
            rows |= _members(each, skipped | set(rows))
    if rows:
        yield "\n".join(rows.values())


def _constructor(cls: type) -> str:
    if "__init__" in INTERNAL.get(cls.__name__, ()) or issubclass(cls, enum.Enum):
        return f"class {cls.__name__}"
    for each in filter(_is_ours, cls.__mro__):
        node, home = _definition(each)
        for item in node.body:
            if isinstance(item, ast.FunctionDef) and item.name == "__init__":
                return _wrapped(f"class {cls.__name__}", _parameters(item, home), "")
        if "__dataclass_fields__" in vars(each):
            return _wrapped(f"class {cls.__name__}", _fields(each), "")
    return f"class {cls.__name__}"


def _fields(cls: type) -> list[str]:
    """A dataclass's constructor. `inspect.signature` gives the order and the defaults; the source, the types."""
    types = {}
    for node, home in map(_definition, reversed([each for each in cls.__mro__ if _is_ours(each)])):
        types |= {item.target.id: _text(item.annotation, home) for item in node.body if isinstance(item, ast.AnnAssign)}
    parts: list[str] = []
    for name, parameter in inspect.signature(cls).parameters.items():
        if parameter.kind is parameter.KEYWORD_ONLY and "*" not in parts:
            parts.append("*")
        default = "" if parameter.default is parameter.empty else f" = {_quoted(repr(parameter.default))}"
        parts.append(f"{name}: {types[name]}{default}")
    return parts


def _members(cls: type, skipped: set[str]) -> dict[str, str]:
    """A list item for each method and property."""
    node, home = _definition(cls)
    functions = [item for item in node.body if isinstance(item, ast.FunctionDef) and not item.name.startswith("_")]
    settable = {item.name for item in functions if f"{item.name}.setter" in _decorators(item)}
    rows = {}
    for item in functions:
        decorators = _decorators(item)
        if item.name in skipped or decorators & {f"{item.name}.setter", "overload"}:
            continue
        if decorators & {"property", "cached_property"}:
            shown = f"{item.name}: {_text(item.returns, home)}"
        else:
            prefix = f"{cls.__name__}." if decorators & {"classmethod", "staticmethod"} else ""
            shown = f"{prefix}{item.name}({', '.join(_parameters(item, home))}) -> {_text(item.returns, home)}"
        rows[item.name] = f"- `{shown}`{' (assignable)' * (item.name in settable)}: {_summary(_docstring(item))}"
    return rows


def _signature(name: str, node: ast.FunctionDef, home: ModuleType) -> str:
    result = _text(node.returns, home)
    if "contextmanager" in _decorators(node):
        result = result.replace("Iterator", "ContextManager", 1)
    return _wrapped(f"def {name}", _parameters(node, home), f" -> {result}")


def _parameters(node: ast.FunctionDef, home: ModuleType) -> list[str]:
    def shown(argument: ast.arg, default: ast.expr | None = None) -> str:
        kind = f": {_text(argument.annotation, home)}" if argument.annotation else ""
        return argument.arg + kind + ("" if default is None else f" = {_text(default, home)}")

    given = node.args
    positional = [*given.posonlyargs, *given.args]
    defaults = [None] * (len(positional) - len(given.defaults)) + given.defaults
    parts = list(map(shown, positional, defaults))
    if given.posonlyargs:
        parts.insert(len(given.posonlyargs), "/")
    if given.vararg or given.kwonlyargs:
        parts.append("*" + (shown(given.vararg) if given.vararg else ""))
    parts += map(shown, given.kwonlyargs, given.kw_defaults)
    parts += ["**" + shown(given.kwarg)] if given.kwarg else []
    return [part for part in parts if part not in ("self", "cls")]


def _text(node: ast.expr, home: ModuleType) -> str:
    """An annotation or a default, with internal aliases and constants replaced by what they stand for."""

    class Expand(ast.NodeTransformer):
        def visit_Name(self, name: ast.Name) -> ast.expr:
            found = None if name.id in _homes() else _assignment(name.id, home)
            if found is None or isinstance(found[0], ast.Call):
                return name
            return ast.parse(_text(*found), mode="eval").body

    return _quoted(ast.unparse(Expand().visit(copy.deepcopy(node))))


def _assignment(name: str, module: ModuleType) -> tuple[ast.expr, ModuleType] | None:
    """The expression that a module assigns to `name`, following imports within Stretto."""
    for item in _tree(module).body:
        match item:
            case ast.Assign(targets=[ast.Name(id=found)]) | ast.AnnAssign(target=ast.Name(id=found)) if found == name:
                return item.value, module
            case ast.ImportFrom(module=source) if source.startswith("stretto") and name in (n.name for n in item.names):
                return _assignment(name, importlib.import_module(source))
    return None


def _definition(value: object) -> tuple[ast.ClassDef | ast.FunctionDef, ModuleType]:
    home = sys.modules[value.__module__]
    nodes = [item for item in _tree(home).body if getattr(item, "name", None) == value.__name__]
    return nodes[-1], home  # The last, since overloads come before the function.


@cache
def _tree(module: ModuleType) -> ast.Module:
    return ast.parse(Path(module.__file__).read_text("utf-8"))


def _is_ours(cls: type) -> bool:
    return cls.__module__.startswith("stretto.")


def _decorators(node: ast.FunctionDef) -> set[str]:
    return set(map(ast.unparse, node.decorator_list))


def _docstring(node: ast.ClassDef | ast.FunctionDef) -> str:
    if not (text := ast.get_docstring(node)):
        raise ValueError(f"{node.name} is public, but has no docstring. Write one, or make it internal.")
    return text


def _summary(docstring: str) -> str:
    """The first sentence."""
    return re.split(r"(?<=[^A-Z]\.) (?=[A-Z`])", " ".join(docstring.split("\n\n")[0].split()))[0]


def _attributes(docstring: str) -> list[str]:
    """The names under `Attributes:`."""
    section = docstring.partition("\nAttributes:\n")[2].split("\n\n")[0]
    return [name for names in re.findall(r"^    (\w[\w, ]*): ", section, re.MULTILINE) for name in names.split(", ")]


def _wrapped(head: str, parameters: list[str], tail: str) -> str:
    line = f"{head}({', '.join(parameters)}){tail}"
    if len(line) <= WIDTH:
        return line
    if len(inner := f"    {', '.join(parameters)}") > WIDTH:
        inner = "\n".join(f"    {parameter}," for parameter in parameters)
    return f"{head}(\n{inner}\n){tail}"


def _fill(text: str, indent: str = "") -> str:
    words = " ".join(text.split())
    lines = textwrap.wrap(words, 120, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False)
    return "\n".join(lines)


def _code(text: str) -> str:
    return f"```py\n{text}\n```"  # Not `python`, whose blocks the docs test runs.


def _quoted(text: str) -> str:
    return text.replace("'", '"')


if __name__ == "__main__":
    for path, text in pages().items():
        (DOCS / path).parent.mkdir(exist_ok=True)
        (DOCS / path).write_text(text, "utf-8", newline="\n")
