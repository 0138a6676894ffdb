"""Reads a parameter's annotation to learn what a run file may give it. An unknown annotation accepts anything."""

import enum
import inspect
import os
import sys
from collections import abc
from contextlib import suppress
from dataclasses import dataclass, is_dataclass
from numbers import Integral, Number, Real
from pathlib import Path, PurePath
from types import NoneType, SimpleNamespace, UnionType
from typing import Any, Literal, Self, Union, get_args, get_origin, get_type_hints

import torch

from stretto.cli.run_file.parsing import Scalar, unquoted_value
from stretto.time import Time, parse_time
from stretto.torch_private.modules import LossBase

NO_FIT: Any = object()

_SEQUENCES = (list, tuple, set, frozenset, abc.Sequence, abc.MutableSequence, abc.Set, abc.Collection, abc.Iterable)
_MAPPINGS = (dict, abc.Mapping, abc.MutableMapping)
_TRUTHS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_WORDS: dict[Any, str] = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    abc.Callable: "a function's name",
    type: "a class's name",
    **dict.fromkeys((os.PathLike, Path, PurePath), "a path"),
    **dict.fromkeys(_SEQUENCES, "a list"),
    **dict.fromkeys(_MAPPINGS, "a mapping"),
}


@dataclass(frozen=True)
class Expected:
    """What a parameter accepts: the members of its annotation's union, and its default."""

    members: tuple[Any, ...]
    default: Any = inspect.Parameter.empty

    @classmethod
    def of(cls, *annotations: Any, default: Any = inspect.Parameter.empty) -> Self:
        return cls(tuple(member for annotation in annotations for member in _alternatives(annotation)), default)

    @classmethod
    def by(cls, parameter: inspect.Parameter, owner: Any) -> Self:
        annotation = _evaluated(parameter.annotation, owner)
        if parameter.annotation is parameter.empty and type(parameter.default) is float:
            annotation = float | bool | list[Any] | dict[Any, Any] | None  # `lr=1e-3` still rules out text.
        return cls.of(annotation, default=parameter.default)

    @property
    def anything(self) -> bool:
        return Any in self.members

    @property
    def takes_function(self) -> bool:
        return abc.Callable in self.classes

    @property
    def classes(self) -> list[Any]:
        return [get_origin(member) or member for member in self.members if get_origin(member) is not Literal]

    @property
    def choices(self) -> list[Any]:
        literals = [value for member in self.members if get_origin(member) is Literal for value in get_args(member)]
        return literals + [option.value for kind in self._enums for option in kind]

    @property
    def options_class(self) -> type | None:
        """The dataclass that a mapping can only be meant for, so that it needs no `_target_`."""
        found = [kind for kind in self.classes if is_dataclass(kind) and isinstance(kind, type)]
        return found[0] if len(found) == 1 and self.values() is None else None

    def items(self, count: int) -> tuple[type, list["Expected"]] | None:
        """The collection that a list of this length becomes, and what each item must be."""
        fitting = {}
        for member in self.members:
            kind, inner = get_origin(member) or member, get_args(member) or (Any, ...)
            fixed = kind is tuple and inner[-1] is not ...
            if (member is Any or kind in _SEQUENCES) and (not fixed or len(inner) == count):
                fitting[member] = kind, inner if fixed else inner[:1] * count
        if not fitting:
            return None
        kinds, inners = zip(*fitting.values(), strict=True)
        collection = kinds[0] if kinds[0] in (tuple, set, frozenset) else list
        return collection, [Expected.of(*types) for types in zip(*inners, strict=True)]

    def values(self) -> "Expected | None":
        """What the values of a mapping must be."""
        fitting = [member for member in self.members if member is Any or (get_origin(member) or member) in _MAPPINGS]
        return Expected.of(*((get_args(member) or (Any,))[-1] for member in fitting)) if fitting else None

    def scalar(self, node: Scalar, name: str) -> Any:
        """The value to pass, or NO_FIT. A time that can't be read is a ConfigError."""
        value, classes = node.value, self.classes
        if self.anything:  # "no" would be true to Python.
            return _TRUTHS.get(node.text.lower(), value) if isinstance(self.default, bool) else value
        if value is None:
            return None if NoneType in classes or self.default is None else NO_FIT
        for kind in self._enums:
            with suppress(ValueError):
                return kind(node.text.lower() if self._closed else value)
        if any(type(choice) is type(value) and choice == value for choice in self.choices):
            return value
        if not (isinstance(value, str) and str in classes):
            if bool in classes and node.text.lower() in _TRUTHS:
                return _TRUTHS[node.text.lower()]
            if (number := self._number(unquoted_value(node.text))) is not None:
                return number
        if Time in classes:
            parse_time(node.text, name, allow_zero=True)
            return node.text
        return self._text(node.text)

    def accepts(self, found: Any) -> bool:
        """Whether an object that was named will do."""
        for kind in self.classes:
            with suppress(TypeError):
                # A class is callable too, but one named in place of a function was nearly always meant to be built.
                if isinstance(found, kind) and not (kind is abc.Callable and _is_built_first(found)):
                    return True
        return False

    def __str__(self) -> str:
        if Time in self.classes:
            return "a time, such as 10ep"
        words = [_WORDS[kind] for kind in self.classes if kind in _WORDS and not (kind is str and self._closed)]
        words = [f"a list of {len(get_args(member))}" for member in self.members if _is_fixed(member)] or words
        if "a number" in words or not words + self.choices:
            return "a number" if words else "an object, given by its _target_"
        objects = ["an object, given by its _target_"] if "a list" in words or "a mapping" in words else []
        return " or ".join(dict.fromkeys([*words, *map(repr, self.choices), *objects]))

    @property
    def _enums(self) -> list[type[enum.Enum]]:
        return [kind for kind in self.classes if isinstance(kind, enum.EnumType)]  # type: ignore[misc]

    @property
    def _closed(self) -> bool:
        """Stretto's `Precision | str` means one of the enum's own strings."""
        return any(kind.__module__.startswith("stretto.") for kind in self._enums)

    def _number(self, value: object) -> float | None:
        whole, real = {int, Integral} & {*self.classes}, {float, Real, Number, complex} & {*self.classes}
        if type(value) is int and (whole or real):
            return value if whole else float(value)
        if type(value) is float and (real or (whole and value.is_integer())):
            return value if real else int(value)
        return None

    def _text(self, text: str) -> Any:
        if (str in self.classes and not self._closed) or torch.device in self.classes:
            return text
        return Path(text) if {os.PathLike, Path, PurePath} & {*self.classes} else NO_FIT


ANYTHING = Expected((Any,))


def _alternatives(annotation: Any) -> list[Any]:
    origin = get_origin(annotation)
    if origin in (Union, UnionType):
        return [member for argument in get_args(annotation) for member in _alternatives(argument)]
    kind = NoneType if annotation is None else origin or annotation
    structural = getattr(kind, "_is_protocol", False) or hasattr(kind, "__total__")  # A Protocol or a TypedDict.
    understood = origin is Literal or (isinstance(kind, type) and kind is not object and not structural)
    return [NoneType if annotation is None else annotation if understood else Any]


def _evaluated(annotation: Any, owner: Any) -> Any:
    """Evaluates one annotation alone, since another may name a type that is imported only for the type checker."""
    if annotation is inspect.Parameter.empty:
        return Any
    function = inspect.unwrap(owner.__init__ if isinstance(owner, type) else owner)  # type: ignore[misc]
    module = sys.modules.get(getattr(function, "__module__", None) or "")
    try:
        holder = SimpleNamespace(__annotations__={"value": annotation})
        return get_type_hints(holder, getattr(module, "__dict__", {}))["value"]
    except (AttributeError, NameError, SyntaxError, TypeError):
        return Any


def _is_fixed(member: Any) -> bool:
    return get_origin(member) is tuple and ... not in get_args(member)


def _is_built_first(found: Any) -> bool:
    return isinstance(found, type) and issubclass(found, torch.optim.Optimizer | LossBase)
