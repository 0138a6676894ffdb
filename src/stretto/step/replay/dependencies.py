"""The Python values that a recorded CUDA graph depends on, and whether any has changed since it was recorded.

They are all the attributes of the modules, and whatever else the user's code names: closed-over variables, globals, and
the attributes of objects that can be reached from those. Only the names in the code are followed, so that an unrelated
global that changes costs no new recording. What this misses is found when the step is recorded again and compared.
"""

import copy
import random
import sys
from argparse import Namespace
from collections import deque
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence, Sized
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from types import CellType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from stretto.core.callers import is_users, names_in
from stretto.core.copies import PLAIN, Contents, ManyContents, alike, same
from stretto.optim.gate import Gate
from stretto.state import Current, Plugin, RunState
from stretto.step.calls import Calls
from stretto.torch_private.modules import TABLES

_LARGEST = 1000
"""Of a longer container, such as a vocabulary, only the length is watched. A larger NumPy array is not watched."""
_ENTRIES = ("forward", "__call__", "__getattr__", "loss", "apply", "step", "backward")
_TRAINS = attrgetter("requires_grad")


class _Selection(MutableMapping[str, Any]):
    """Some of the entries of a dict, such as the globals that one function names. Writes go to the dict."""

    def __init__(self, entries: dict[str, Any], names: Sequence[str]) -> None:
        self._entries, self._names = entries, names

    def __iter__(self) -> Iterator[str]:
        return filter(self._entries.__contains__, self._names)

    def __len__(self) -> int:
        return len(list(iter(self)))

    def __getitem__(self, name: str) -> Any:
        return self._entries[name]

    def __setitem__(self, name: str, value: Any) -> None:
        self._entries[name] = value

    def __delitem__(self, name: str) -> None:
        del self._entries[name]


class Dependencies:
    """A copy of what can be reached from the named `roots`, as it is now.

    Args:
        readings: Reads each attribute of the State that is watched if the user's code names it.
    """

    def __init__(self, roots: Mapping[str, Any], readings: Mapping[str, Callable[[], Any]]) -> None:
        self._found = found = _Search(roots)
        self._values = _Values(found)
        self._readings = {name: (read, copy.copy(read())) for name, read in readings.items() if name in found.names}
        self._lengths = [len(container) for _, container in found.long]
        self._tensors = [tensor for _, tensor in found.tensors]
        self._facts = self._tensor_facts()
        self.generators = found.generators

    def changed(self) -> str | None:
        """The name of something that is no longer as it was."""
        if name := self._values.changed():
            return name
        if (facts := self._tensor_facts()) != self._facts:
            rows = zip(self._found.tensors, zip(*facts, strict=True), zip(*self._facts, strict=True), strict=True)
            return next(path for (path, _), fact, earlier in rows if fact != earlier)
        for (path, container), length in zip(self._found.long, self._lengths, strict=True):
            if len(container) != length:
                return path
        return next((f"state.{name}" for name, (read, before) in self._readings.items() if read() != before), None)

    def restore(self) -> None:
        self._values.restore()
        for (_, container), length in zip(self._found.long, self._lengths, strict=True):
            if isinstance(container, list):
                del container[length:]

    @contextmanager
    def revisited(self) -> Iterator[bool]:
        """Inside it, the values are those that were copied. It gives False if some of them can't be put back."""
        with ExitStack() as held:
            held.callback(_Values(self._found).restore)
            self._values.restore()
            for tensor, trained in zip(self._tensors, self._facts[1], strict=True):
                if tensor.is_leaf and tensor.requires_grad != trained:
                    tensor.requires_grad_(trained)
                    held.callback(tensor.requires_grad_, not trained)
            yield self.changed() is None

    def _tensor_facts(self) -> tuple[list[int], list[bool]]:
        return list(map(Tensor.data_ptr, self._tensors)), list(map(_TRAINS, self._tensors))


class _Values:
    """A copy of the containers, closed-over variables and NumPy arrays that a search has found."""

    def __init__(self, found: "_Search") -> None:
        self._paths = {id(holder): path for path, holder in found.holders}
        self._contents = ManyContents(holder for _, holder in found.holders)
        self._cells = [(name, cell, cell.cell_contents) for name, cell in found.cells]
        self._arrays = [(path, array, array.copy()) for path, array in found.arrays]

    def changed(self) -> str | None:
        for holder, key in self._contents.changed_keys():
            return _path_to(self._paths[id(holder)], key)
        for name, cell, saved in self._cells:
            if not alike(cell.cell_contents, saved):
                return name
        return next((path for path, array, saved in self._arrays if not same(array, saved)), None)

    def restore(self) -> None:
        self._contents.restore()
        for _, cell, saved in self._cells:
            cell.cell_contents = saved
        for _, array, values in self._arrays:
            np.copyto(array, values)


class _Search:
    """Finds all that can be reached from `roots`, each with the path by which a message names it."""

    def __init__(self, roots: Mapping[str, Any]) -> None:
        self.holders: list[tuple[str, Any]] = []
        self.cells: list[tuple[str, CellType]] = []
        self.long: list[tuple[str, Sized]] = []
        self.tensors: list[tuple[str, Tensor]] = []
        self.arrays: list[tuple[str, np.ndarray[Any, Any]]] = []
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
            self.holders.append((path, _Selection(vars(owner), sorted(followed))))

    def _visit(self, path: str, value: Any) -> None:
        if isinstance(value, PLAIN) or id(value) in self._seen:
            return
        self._seen[id(value)] = value
        if isinstance(value, Tensor):
            if value.layout is torch.strided and not is_lazy(value):
                self.tensors.append((path, value))
        elif isinstance(value, dict | list | set | deque | tuple):
            self._container(path, value)
        elif isinstance(value, np.ndarray):
            if value.size <= _LARGEST and value.flags.writeable:
                self.arrays.append((path, value))
        elif isinstance(value, np.random.Generator | np.random.RandomState | random.Random):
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
                self._hold(f"{path}.param_groups", _Selection(group, [name for name in group if name != "lr"]))
        if isinstance(value, nn.Module | Optimizer | Plugin):
            self._hold(path, vars(value))
        elif isinstance(value, SimpleNamespace | Namespace) or _is_users_module(type(value).__module__):
            self._by_name.append((path, value, set()))

    def _container(self, path: str, value: Any) -> None:
        if len(value) > _LARGEST and not isinstance(next(iter(value)), Tensor):
            self.long.append((path, value))
        elif isinstance(value, tuple):
            self._waiting += ((path, item) for item in value)
        else:
            self._hold(path, value)

    def _function(self, function: FunctionType) -> None:
        self._waiting.append(("", vars(function).get("__wrapped__")))
        if not is_users(function.__code__.co_filename):
            return
        names = set(names_in(function.__code__))
        self.names |= names
        self._hold("", _Selection(function.__globals__, sorted(names & function.__globals__.keys())))
        self._waiting.append((function.__name__, function.__defaults__))
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            if cell != CellType():  # An empty one has not been assigned yet.
                self.cells.append((name, cell))
                self._waiting.append((name, cell.cell_contents))

    def _hold(self, path: str, holder: Any) -> None:
        self.holders.append((path, holder))
        self._waiting += ((_path_to(path, key), value) for key, value in Contents(holder).saved.items())


def _path_to(path: str, key: Any) -> str:
    return path if not isinstance(key, str) or key in TABLES else f"{path}.{key}".lstrip(".")


def _is_users_module(name: str) -> bool:
    file = getattr(sys.modules.get(name), "__file__", None)
    return name == "__main__" if file is None else is_users(file)


_OF_THE_STEP = ("outputs", "loss", "samples", "phase", "objective", "borrowed")
_OF_THE_RUN = ("precision", "grad_accum", "eval_metrics")


@dataclass(frozen=True)
class StepValues:
    """The trainer's own values that a segment reads, as they were in one step, so that it can be recorded again."""

    attributes: list[tuple[object, str, Any]]
    rates: list[tuple[dict[str, Any], Any]]
    grad_enabled: bool

    @classmethod
    def of(
        cls, saved: RunState, current: Current, gate: Gate, calls: Calls, optimizers: Sequence[Optimizer]
    ) -> "StepValues":
        places: list[tuple[object, str]] = [
            (owner, name) for owner in (gate, gate.gradients, calls) for name in vars(owner)
        ]
        places += [(current, name) for name in _OF_THE_STEP] + [(saved, name) for name in _OF_THE_RUN]
        places += [(parameter, "grad") for parameter in gate.parameters.values()]
        groups = [group for optimizer in optimizers for group in optimizer.param_groups if "lr" in group]
        return cls._read(places, groups)

    def can_be_restored(self) -> bool:
        """A gradient no longer fits a parameter that has been resized or cast."""
        gradients = ((owner, value) for owner, _, value in self.attributes if isinstance(owner, torch.Tensor))
        return all(grad is None or (grad.shape, grad.dtype) == (owner.shape, owner.dtype) for owner, grad in gradients)

    @contextmanager
    def restored(self) -> Iterator[None]:
        now = self._read([(owner, name) for owner, name, _ in self.attributes], [group for group, _ in self.rates])
        try:
            self._write()
            yield
        finally:
            now._write()

    @classmethod
    def _read(cls, places: list[tuple[object, str]], groups: list[dict[str, Any]]) -> "StepValues":
        attributes = [(owner, name, getattr(owner, name)) for owner, name in places]
        return cls(attributes, [(group, group["lr"]) for group in groups], torch.is_grad_enabled())

    def _write(self) -> None:
        for owner, name, value in self.attributes:
            if getattr(owner, name) is not value:
                setattr(owner, name, value)
        for group, rate in self.rates:
            group["lr"] = rate
        torch.set_grad_enabled(self.grad_enabled)
