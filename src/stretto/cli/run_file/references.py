"""`{_ref_: model.critic.parameters()}`: an object that the file builds under another key, or a part of it."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn

from stretto.cli.run_file.problems import Problems, Where, closest, shorten
from stretto.errors import ConfigError

_CALLED = "()"
_PATH = re.compile(r"\w[\w-]*(\.\w[\w/-]*(\(\))?)*")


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
            found = _member(found, path, step.removesuffix(_CALLED))
            found = found() if step.endswith(_CALLED) else found
        return found


def building_order(keys: Sequence[str], references: Sequence[Reference], problems: Problems) -> list[str]:
    """`keys`, each after the keys that it refers to. A circle is a problem."""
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
            circle = " needs ".join([*trail[trail.index(reference.key) :], reference.key])
            fix = "Put the shared object under a top-level key that starts with x-, and refer to that."
            problems.add(reference.where, f"{circle}, so it can't be built. {fix}")
        order.append(key)

    for key in keys:
        visit(key, (key,))
    return order


def _member(owner: Any, path: str, name: str) -> Any:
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
