"""From a name in a run file to the object: a built-in's short name, or a dotted path to import."""

import pkgutil
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

from stretto.cli.run_file.problems import closest, shorten
from stretto.errors import ConfigError

_PACKAGES = ("algorithms", "schedules", "callbacks", "loggers", "evaluators", "parallel", "data")
_OURS = ("stretto", *(f"stretto.{name}" for name in _PACKAGES))
_IN_TORCH = ("torch.optim", "torch.nn", "torch.nn.functional", "torch.utils.data", "torch.optim.lr_scheduler")
_KNOWN_PACKAGES = ("datasets", "peft", "timm", "torchmetrics", "torchvision", "transformers")


class UnknownNameError(ConfigError):
    """Nothing has this name, as opposed to a module that fails when it is imported."""


def is_name(text: str) -> bool:
    return all(part.isidentifier() for part in text.split("."))


def find(name: str, modules: Path) -> Any:
    """`modules` is the user's folder. It is on `sys.path` already, and is read here only for suggestions."""
    if not is_name(name):
        raise UnknownNameError(f"'{shorten(name)}' is no name. Write a built-in's, or module.name with no .py.")
    first, *rest = name.split(".")
    built_in = {each: module for module in map(import_module, _OURS) for each in module.__all__}
    if first in built_in:
        found = getattr(built_in[first], first)
    elif not rest:
        raise UnknownNameError(f"'{shorten(name)}' is no built-in. {_short_name_fix(name, list(built_in))}")
    elif (found := _imported(first)) is None:
        raise UnknownNameError(f"There is no module '{shorten(first)}'. {_module_fix(first, modules)}")
    for index, part in enumerate(rest, 1):
        found = _member(found, ".".join(name.split(".")[:index]), part)
    return found


def _member(owner: Any, owner_name: str, name: str) -> Any:
    with suppress(AttributeError):
        return getattr(owner, name)
    if hasattr(owner, "__path__") and (module := _imported(f"{owner_name}.{name}")) is not None:
        return module
    submodules = [each.name for each in pkgutil.iter_modules(getattr(owner, "__path__", []))]
    near = closest(name, [*submodules, *dir(owner)])
    fix = f"Did you mean {owner_name}.{near}?" if near else f"It is {getattr(owner, '__file__', None) or owner!r}."
    raise UnknownNameError(f"{owner_name} has no '{shorten(name)}'. {fix}")


def _imported(name: str) -> ModuleType | None:
    try:
        return import_module(name)
    except ModuleNotFoundError as error:
        if error.name != name:  # The module is there, and it is one of its own imports that failed.
            raise
        return None


def _short_name_fix(name: str, built_in: list[str]) -> str:
    in_torch = (f"{module.__name__}.{name}" for module in map(import_module, _IN_TORCH) if hasattr(module, name))
    if near := next(in_torch, None) or closest(name, built_in):
        return f"Did you mean {near}?"
    return f"Anything else needs its module, as in my_module.{shorten(name)}."


def _module_fix(name: str, modules: Path) -> str:
    if name in _KNOWN_PACKAGES:
        return f"Run: pip install {name}"
    if near := closest(name, ["torch", "stretto", *(each.name for each in pkgutil.iter_modules([str(modules)]))]):
        return f"Did you mean {near}?"
    return f"Put {shorten(name)}.py in '{modules}', or install the package that provides it."
