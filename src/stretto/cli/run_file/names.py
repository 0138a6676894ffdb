"""Finds the object that a name in a run file stands for.

A name is a built-in's short name, a dotted path to import, or a reference such as `{_ref_: model.critic.parameters()}`
to something that the file builds under another key.
"""

import pkgutil
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

from torch import nn

from stretto.cli.run_file.problems import Problems, Where, closest, shorten
from stretto.errors import ConfigError

_PACKAGES = ("algorithms", "schedules", "callbacks", "loggers", "evaluators", "parallel", "data", "text")
_OURS = ("stretto", *(f"stretto.{name}" for name in _PACKAGES))
_IN_TORCH = ("torch.optim", "torch.nn", "torch.nn.functional", "torch.utils.data", "torch.optim.lr_scheduler")
_KNOWN_PACKAGES = ("datasets", "peft", "timm", "torchmetrics", "torchvision", "transformers")
_CALLED = "()"
_PATH = re.compile(r"\w[\w-]*(\.\w[\w/-]*(\(\))?)*")


class UnknownNameError(ConfigError):
    """Nothing has this name, as opposed to a module that fails when it is imported."""


def is_name(text: str) -> bool:
    return all(part.isidentifier() for part in text.split("."))


def find(name: str, modules: Path) -> Any:
    """Imports `name`. The user's folder, `modules`, is on `sys.path` already, and is read only for suggestions."""
    if not is_name(name):
        raise UnknownNameError(f"'{shorten(name)}' is no name. Write a built-in's, or module.name with no .py.")
    first, *rest = name.split(".")
    built_in = {export: module for module in map(import_module, _OURS) for export in module.__all__}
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
    submodules = [module.name for module in pkgutil.iter_modules(getattr(owner, "__path__", []))]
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
    if near := closest(name, ["torch", "stretto", *(module.name for module in pkgutil.iter_modules([str(modules)]))]):
        return f"Did you mean {near}?"
    return f"Put {shorten(name)}.py in '{modules}', or install the package that provides it."


@dataclass(frozen=True)
class Reference:
    """A top-level `key`, and the keys, indices, attributes and calls that lead on from what it has built."""

    where: Where
    key: str
    steps: tuple[str, ...]

    @classmethod
    def parse(cls, text: str, where: Where) -> "Reference":
        if not _PATH.fullmatch(text):
            raise ConfigError(
                f"'{shorten(text)}' is no reference. Write a top-level key and then names or indices, such as "
                "model.layers.0 or model.critic.parameters()."
            )
        key, *steps = text.split(".")
        return cls(where, key, tuple(steps))

    def follow(self, found: Any) -> Any:
        for index, step in enumerate(self.steps):
            path = ".".join([self.key, *self.steps[:index]])
            found = _part(found, path, step.removesuffix(_CALLED))
            found = found() if step.endswith(_CALLED) else found
        return found


def building_order(keys: Sequence[str], references: Sequence[Reference], problems: Problems) -> list[str]:
    """Sorts `keys` so that each comes after the keys that it refers to. A cycle is added to `problems`."""
    order: list[str] = []

    def visit(key: str, trail: tuple[str, ...]) -> None:
        if key in order:
            return
        for reference in references:
            if reference.where.key.partition(".")[0] != key:
                continue
            if reference.key not in trail:
                visit(reference.key, (*trail, reference.key))
                continue
            cycle = " needs ".join([*trail[trail.index(reference.key) :], reference.key])
            fix = "Put the shared object under a top-level key that starts with x-, and refer to that."
            problems.add(reference.where, f"{cycle}, so it can't be built. {fix}")
        order.append(key)

    for key in keys:
        visit(key, (key,))
    return order


def _part(owner: Any, path: str, name: str) -> Any:
    if isinstance(owner, Mapping):
        for key in owner:
            if str(key) == name:
                return owner[key]
    if name.isdecimal() and isinstance(owner, Sequence | nn.Sequential) and int(name) < len(owner):
        return owner[int(name)]
    if hasattr(owner, name):
        return getattr(owner, name)
    parts = list(_parts(owner))
    near = closest(name, [*parts, *dir(owner)])
    fix = f" Did you mean {path}.{near}?" if near else f" It has {shorten(', '.join(parts), 200)}." * bool(parts)
    raise ConfigError(f"{path} is a {type(owner).__name__} with no '{shorten(name)}'.{fix}")


def _parts(owner: Any) -> Iterator[str]:
    if isinstance(owner, nn.Module):
        yield from (name for name, _ in owner.named_children())
    elif isinstance(owner, Mapping | list | tuple):
        yield from map(str, owner if isinstance(owner, Mapping) else range(len(owner)))
