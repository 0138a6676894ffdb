"""Walks what a dataset, a transform or a collate_fn holds: attributes, closures and the script's global variables."""

import zlib
from collections.abc import Iterable, Iterator
from functools import lru_cache, partial
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from stretto.core.callers import is_users
from stretto.core.seeding import GENERATOR_CLASSES

_PLAIN = (str, bytes, int, float, np.number, np.bool_, type(None))
_NOT_SEARCHED = (*_PLAIN, *GENERATOR_CLASSES, type, ModuleType, torch.Tensor)
_DEPTH = 10
_MOST_ITEMS = 64  # A longer container holds samples, unless it holds datasets.
_MOST_OBJECTS = 20_000
_MOST_BYTES = 2**26


def held_values(holders: Iterable[object]) -> Iterator[tuple[str, Any]]:
    """Each with its shortest path, which is the same in a worker's copy. A number or a text comes for every path."""
    seen: dict[int, object] = {}
    level = [(str(index), holder) for index, holder in enumerate(holders)]
    for _ in range(_DEPTH):
        inner: list[tuple[str, object]] = []
        for path, value in level:
            if id(value) in seen:
                continue
            yield path, value
            if not issubclass(type(value), _PLAIN):
                seen[id(value)] = value
            if len(seen) < _MOST_OBJECTS and not issubclass(type(value), _NOT_SEARCHED):
                inner += [(f"{path}.{name}", held) for name, held in referents(value)]
        level = inner


def summary(*holders: object) -> dict[str, object]:
    """A value that differs once something that `holders` can reach has been assigned, or changed in place."""
    return {path: _summary_of(value) for path, value in held_values(holders)}


def _summary_of(value: Any) -> object:
    kind = type(value)
    if issubclass(kind, _PLAIN):
        return value
    if issubclass(kind, list | set | dict):
        items = value.values() if issubclass(kind, dict) else value
        return hash(tuple(item if type(item) in (int, float, str) else id(item) for item in items))
    if kind is torch.Tensor and value.is_cpu and value.layout is torch.strided and not value.is_nested:
        is_read = value.nbytes <= _MOST_BYTES and value.is_contiguous() and not (value.is_quantized or value.is_conj())
        if is_read and value.numel() > 1:
            return value.shape, zlib.crc32(value.detach().view(-1).view(torch.uint8).numpy())
        return value.item() if value.numel() == 1 else id(value)
    if kind is np.ndarray and value.flags.writeable and value.nbytes <= _MOST_BYTES:
        return value.shape, zlib.crc32(value.tobytes())
    return id(value)


def referents(value: object) -> Iterable[tuple[int | str, object]]:
    """The objects that `value` refers to directly, each with its name or its index."""
    if isinstance(value, list | tuple | dict):
        items = value.values() if isinstance(value, dict) else value
        return enumerate(items) if len(items) <= _MOST_ITEMS or isinstance(next(iter(items)), Dataset) else ()
    if isinstance(value, partial):
        return enumerate((value.func, value.args, value.keywords))
    if isinstance(value, MethodType):
        return [("self", value.__self__)]
    if isinstance(value, FunctionType):
        return [*enumerate(map(_content, value.__closure__ or ())), *_globals_of(value)]
    try:
        attributes = object.__getattribute__(value, "__dict__")  # A wrapper's __getattr__ is not run.
    except AttributeError:
        return ()
    kind: Any = type(value)
    return [*attributes.items(), *(found for method in _own_methods(kind) for found in _globals_of(method))]


def _globals_of(function: FunctionType) -> list[tuple[str, object]]:
    """The global variables that a function of the script's names. A library's are its own affair."""
    variables = function.__globals__
    names = _names_in(function.__code__) if _is_in_script(function) else ()
    return [(f"<{name}>", variables[name]) for name in names if name in variables]


def _names_in(code: CodeType) -> list[str]:
    inner = [name for constant in code.co_consts if isinstance(constant, CodeType) for name in _names_in(constant)]
    return [*code.co_names, *inner]


@lru_cache(maxsize=1024)
def _own_methods(kind: type) -> list[FunctionType]:
    """Those that the script has defined, less the constructor, whose work is done."""
    members = [member for base in kind.__mro__ for name, member in vars(base).items() if name != "__init__"]
    functions = [member.__func__ if type(member) in (staticmethod, classmethod) else member for member in members]
    return [function for function in functions if type(function) is FunctionType and _is_in_script(function)]


def _is_in_script(function: FunctionType) -> bool:
    file = function.__code__.co_filename
    return "-packages" not in file and is_users(file)


def _content(cell: Any) -> object:
    try:
        return cell.cell_contents
    except ValueError:  # The variable has no value yet.
        return None
