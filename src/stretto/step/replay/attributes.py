"""The Python values that a recording rests on, and whether any has changed.

They are all the attributes of the modules, and whatever else the code names: closed-over variables, globals, and the
attributes of objects that can be reached from those. What this misses, the later comparisons of a step find.
"""

import copy
import random
import sys
from argparse import Namespace
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sized
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import chain
from operator import attrgetter, is_
from types import CellType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from stretto.callers import is_users
from stretto.state import Plugin
from stretto.torch_private.modules import TABLES

_LARGEST = 1000
"""Of a longer container, such as a vocabulary, only the length is watched. A larger NumPy array is not watched."""
_ENTRIES = ("forward", "__call__", "__getattr__", "loss", "apply", "step", "backward")
_PLAIN = (bool, int, float, str, bytes, type(None), torch.dtype, torch.device)
_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)
_ABSENT = object()
_TRAINS = attrgetter("requires_grad")


class _Holder:
    """A dict, list, set or cell, or some `names` of a dict. Iterating gives its values as they are now."""

    def __init__(self, path: str, holder: Any, names: Collection[str] | None = None) -> None:
        self.path, self._holder, self._names = path, holder, names
        self._before = self._contents()

    def live(self) -> Iterable[Any]:
        if self._names is not None or isinstance(self._holder, CellType):
            return self
        return self._holder.values() if isinstance(self._holder, dict) else self._holder

    def __iter__(self) -> Iterator[Any]:
        return iter(self._contents().values())

    def items(self) -> Iterable[tuple[str, Any]]:
        return ((self._name(key), value) for key, value in self._before.items())

    def changed(self) -> str | None:
        now, before = self._contents(), self._before
        differing = (key for key in now | before if not _alike(now.get(key, _ABSENT), before.get(key, _ABSENT)))
        return next(map(self._name, differing), None)

    def restore(self) -> None:
        self._fill(self._before)

    @contextmanager
    def rewound(self) -> Iterator[None]:
        now = self._contents()
        try:
            self.restore()
            yield
        finally:
            self._fill(now)

    def _fill(self, before: dict[Any, Any]) -> None:
        holder = self._holder
        if isinstance(holder, CellType):
            holder.cell_contents = before[None]
        elif isinstance(holder, dict):
            for key in (holder.keys() if self._names is None else holder.keys() & self._names) - before.keys():
                del holder[key]
            holder.update(before)
            if self._names is None and list(holder) != list(before):  # Layers and hooks run in this order.
                for key in before:
                    holder[key] = holder.pop(key)
        else:
            holder.clear()
            (holder.update if isinstance(holder, set) else holder.extend)(before.values())

    def _contents(self) -> dict[Any, Any]:
        holder = self._holder
        if isinstance(holder, CellType):
            return {None: holder.cell_contents}
        if self._names is not None:
            return {name: holder[name] for name in self._names if name in holder}
        return dict(holder) if isinstance(holder, dict) else dict(enumerate(holder))

    def _name(self, key: Any) -> str:
        if key in TABLES or not isinstance(key, str):
            return self.path
        return f"{self.path}.{key}".lstrip(".")


class _Array:
    """A NumPy array, which may be written in place."""

    def __init__(self, path: str, array: np.ndarray[Any, Any]) -> None:
        self._path, self._array, self._before = path, array, array.copy()

    def changed(self) -> str | None:
        return None if self._array.tobytes() == self._before.tobytes() else self._path

    def restore(self) -> None:
        np.copyto(self._array, self._before)

    @contextmanager
    def rewound(self) -> Iterator[None]:
        now = self._array.copy()
        try:
            self.restore()
            yield
        finally:
            np.copyto(self._array, now)


class Attributes:
    """Notes what can be reached from the named `roots`, as it is now."""

    def __init__(self, roots: Mapping[str, Any], readings: Mapping[str, Callable[[], Any]]) -> None:
        walk = _Walk(roots)
        self._holders, self._long, self._arrays = walk.holders, walk.long, walk.arrays
        self._readings = {name: (read, copy.copy(read())) for name, read in readings.items() if name in walk.names}
        self._live = [holder.live() for holder in self._holders]
        self._values = list(chain.from_iterable(self._live))
        self._lengths = [len(each) for _, each in self._long]
        self._paths, self._tensors = [path for path, _ in walk.tensors], [each for _, each in walk.tensors]
        self._places = self._tensor_facts()
        self.generators = walk.generators

    def changed(self) -> str | None:
        """The name of something that is no longer as it was. With no change it runs no Python for each value."""
        now = list(chain.from_iterable(self._live))
        if len(now) != len(self._values) or not all(map(is_, now, self._values)):
            if name := next(filter(None, (holder.changed() for holder in self._holders)), None):
                return name
            self._values = now
        if (facts := self._tensor_facts()) != self._places:
            rows = zip(self._paths, zip(*facts, strict=True), zip(*self._places, strict=True), strict=True)
            return next(path for path, fact, earlier in rows if fact != earlier)
        if not self._long and not self._readings and not self._arrays:
            return None
        written = filter(None, map(_Array.changed, self._arrays))
        longer = (path for (path, each), length in zip(self._long, self._lengths, strict=True) if len(each) != length)
        others = (f"state.{name}" for name, (read, before) in self._readings.items() if read() != before)
        return next(chain(written, longer, others), None)

    def restore(self) -> Callable[[], object]:
        """Take back what has changed. Returns a quick test of whether the first of those things changes again."""
        changed = self._changed_holders()
        for holder in changed:
            holder.restore()
        for (_, each), length in zip(self._long, self._lengths, strict=True):
            if isinstance(each, list):
                del each[length:]
        return changed[0].changed if changed else self.changed

    @contextmanager
    def rewound(self) -> Iterator[bool]:
        """Inside it, the values are those that were noted. It gives False if some of them can't be put back."""
        with ExitStack() as held:
            for holder in self._changed_holders():
                held.enter_context(holder.rewound())
            for tensor, trained in zip(self._tensors, self._places[1], strict=True):
                if tensor.is_leaf and tensor.requires_grad != trained:
                    tensor.requires_grad_(trained)
                    held.callback(tensor.requires_grad_, not trained)
            yield self.changed() is None

    def _changed_holders(self) -> list[_Holder | _Array]:
        holders: list[_Holder | _Array] = [*self._holders, *self._arrays]
        return [holder for holder in holders if holder.changed()]

    def _tensor_facts(self) -> tuple[list[int], list[bool]]:
        return list(map(Tensor.data_ptr, self._tensors)), list(map(_TRAINS, self._tensors))


class _Walk:
    def __init__(self, roots: Mapping[str, Any]) -> None:
        self.holders: list[_Holder] = []
        self.long: list[tuple[str, Sized]] = []
        self.tensors: list[tuple[str, Tensor]] = []
        self.arrays: list[_Array] = []
        self.generators: list[Any] = []
        self.names: set[str] = set(_ENTRIES)
        self._seen: dict[int, Any] = {}
        self._by_name: list[tuple[str, Any, set[str]]] = []
        self._waiting = deque(roots.items())
        while self._waiting:
            while self._waiting:
                self._visit(*self._waiting.popleft())
            for path, owner, followed in self._by_name:  # The code that was found may name more of them.
                names = (vars(owner).keys() & self.names) - followed
                self._waiting += ((f"{path}.{name}", vars(owner)[name]) for name in sorted(names))
                followed |= names
        for path, owner, followed in self._by_name:
            if isinstance(owner, type):  # Its attributes are read through instances, and can't be put back by a dict.
                continue
            self.holders.append(_Holder(path, vars(owner), sorted(followed)))

    def _visit(self, path: str, value: Any) -> None:
        if isinstance(value, _PLAIN) or id(value) in self._seen:
            return
        self._seen[id(value)] = value
        if isinstance(value, Tensor):
            if value.layout is torch.strided and not is_lazy(value):
                self.tensors.append((path, value))
        elif isinstance(value, dict | list | set | deque | tuple):
            self._container(path, value)
        elif isinstance(value, np.ndarray):
            if value.size <= _LARGEST and value.flags.writeable:
                self.arrays.append(_Array(path, value))
        elif isinstance(value, _GENERATORS):
            self.generators.append((None, f"at {path}", value))
        elif isinstance(value, FunctionType):
            self._function(value)
        elif isinstance(value, MethodType | staticmethod | classmethod):
            self._waiting += [(path, value.__func__), (path, getattr(value, "__self__", None))]
        elif isinstance(value, property):
            self._waiting.append((path, value.fget))
        elif isinstance(value, partial):
            self._waiting += [(path, value.func), (path, value.args), (path, value.keywords)]
        elif isinstance(value, type):
            self._waiting += ((base.__name__, base) for base in value.__mro__[1:])
            if _is_users_module(value.__module__):
                self._by_name.append((value.__name__, value, set()))
        elif isinstance(value, ModuleType):
            if _is_users_module(value.__name__) and "-packages" not in vars(value)["__file__"]:
                self._by_name.append((path, value, set()))
        elif hasattr(value, "__dict__"):
            self._instance(path, value)

    def _instance(self, path: str, value: Any) -> None:
        self._waiting.append((path, type(value)))
        if isinstance(value, Optimizer):
            for group in value.param_groups:  # The rate enters as a tensor.
                self._seen[id(group)] = group
                self._hold(_Holder(f"{path}.param_groups", group, [name for name in group if name != "lr"]))
        if isinstance(value, nn.Module | Optimizer | Plugin):
            self._hold(_Holder(path, vars(value)))
        elif isinstance(value, SimpleNamespace | Namespace) or _is_users_module(type(value).__module__):
            self._by_name.append((path, value, set()))

    def _container(self, path: str, value: Any) -> None:
        if len(value) > _LARGEST and not isinstance(next(iter(value)), Tensor):
            self.long.append((path, value))
        elif isinstance(value, tuple):
            self._waiting += ((path, each) for each in value)
        else:
            self._hold(_Holder(path, value))

    def _function(self, function: FunctionType) -> None:
        self._waiting.append(("", vars(function).get("__wrapped__")))
        if not is_users(function.__code__.co_filename):
            return
        names = set(_names_in(function.__code__))
        self.names |= names
        self._hold(_Holder("", function.__globals__, sorted(names & function.__globals__.keys())))
        self._waiting.append((function.__name__, function.__defaults__))
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            if cell != CellType():  # An empty one has not been assigned yet.
                self._hold(_Holder(name, cell))

    def _hold(self, holder: _Holder) -> None:
        self.holders.append(holder)
        self._waiting += holder.items()


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
        elif isinstance(constant, str) and constant.isidentifier():  # As given to getattr.
            yield constant


def _is_users_module(name: str) -> bool:
    file = getattr(sys.modules.get(name), "__file__", None)
    return name == "__main__" if file is None else is_users(file)


def _alike(first: Any, second: Any) -> bool:
    if first is second or type(first) is not type(second):
        return first is second
    if isinstance(first, tuple):
        return len(first) == len(second) and all(map(_alike, first, second))
    return isinstance(first, (*_PLAIN, np.generic)) and bool(first == second)
