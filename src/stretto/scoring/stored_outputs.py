"""Turns a model's outputs into plain lists that a checkpoint can hold, and those into something that reads alike."""

from collections import namedtuple
from collections.abc import Sequence
from functools import cache
from typing import Any

from stretto.core.trees import children


class _Record(dict[Any, Any]):
    """Stands in for a mapping or a dataclass, whose class a checkpoint can't hold. It is read in all the same ways."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]

    def __missing__(self, key: Any) -> Any:
        if not isinstance(key, int | slice):
            raise KeyError(key)
        return tuple(self.values())[key]


def stored(tree: Any) -> list[Any]:
    """`tree` as plain lists, each of a container's kind and its items."""
    if (items := children(tree)) is None:
        return ["leaf", tree]
    if hasattr(tree, "_fields"):
        return ["namedtuple", dict(zip(tree._fields, map(stored, items.values()), strict=True))]
    kind = "tuple" if isinstance(tree, tuple) else "list" if isinstance(tree, Sequence) else "record"
    return ["dict" if type(tree) is dict else kind, {key: stored(item) for key, item in items.items()}]


def restored(lists: Sequence[Any]) -> Any:
    """What `stored` was given, with stand-ins for the classes of its mappings, dataclasses and named tuples."""
    kind, content = lists
    if kind == "leaf":
        return content
    items = {key: restored(item) for key, item in content.items()}
    if kind == "namedtuple":
        return _named_tuple(tuple(items))(**items)
    if kind in ("dict", "record"):
        return items if kind == "dict" else _Record(items)
    return {"tuple": tuple, "list": list}[kind](items.values())


@cache
def _named_tuple(fields: tuple[str, ...]) -> Any:
    def reduce(self: Any) -> Any:  # Its class has no name to be pickled under, when processes gather their outputs.
        return restored, (stored(self),)

    return type("Outputs", (namedtuple("Outputs", fields),), {"__reduce__": reduce})
