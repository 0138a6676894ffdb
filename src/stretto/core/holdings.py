"""What modules, plug-ins and other objects hold outside a `state_dict`, named by routes that outlast the process.

It is the state that `Rewind` covers (attributes, buffers and generators), followed down into containers and helper
objects. A `Mark` knows that state by identity, which is quick. A checkpoint has to know it by name and by value.
"""

import hashlib
import inspect
import io
import itertools
import operator
import sys
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from enum import Enum
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset

from stretto.core.checksums import checksum
from stretto.core.copies import GENERATORS, PLAIN, is_writable
from stretto.core.seeding import generator_state
from stretto.torch_private.modules import (
    NOT_STATE,
    own_buffers,
    own_children,
    own_parameters,
    recomputed_weights,
    unsaved_buffers,
    unwrapped,
)

Route = tuple[Any, ...]
"""The attributes, indices and keys that lead to a value."""

DEEPEST = 6
_SCALARS = frozenset({*PLAIN, torch.Size})
_SEQUENCES = (list, tuple, set, frozenset, deque)
_RESOURCES = frozenset({"_thread", "threading", "socket", "ssl", "subprocess", "queue", "sqlite3", "tempfile"})


def is_helper(value: object) -> bool:
    """Whether it is an object that may keep state for its owner, unlike a function, a model, a loader or a file."""
    module = type(value).__module__
    if inspect.isroutine(value) or isinstance(value, (type, nn.Module, Tensor, Enum)) or not hasattr(value, "__dict__"):
        return False
    if isinstance(value, (Dataset, DataLoader)):
        return False
    package = module.partition(".")[0]
    if module.startswith("torch.optim") or type(value) is SimpleNamespace:
        return True
    return not (package in ("torch", "stretto") or package in sys.stdlib_module_names)


def submodules(module: nn.Module, name: str) -> Iterator[tuple[str, nn.Module]]:
    """A module and all below it, under names that don't depend on compiling or on activation checkpointing."""
    seen, waiting = set(), deque([(name, module)])
    while waiting:
        name, module = waiting.popleft()
        if (module := unwrapped(module)) not in seen:
            seen.add(module)
            yield name, module
            waiting += [(f"{name}.{key}", child) for key, child in own_children(module).items() if child is not None]


class Holdings:
    """Walks what some owners hold.

    Args:
        elsewhere: The objects that are saved in their own right. They are not entered.
        weights: Likewise the tensors. Their views are left out too.
    """

    def __init__(self, elsewhere: Iterable[object], weights: Iterable[object]) -> None:
        self._elsewhere = {id(item): item for item in elsewhere}
        self._memory = {_address(weight) for weight in weights if _is_dense(weight)} - {0}

    def walk(
        self, owners: Iterable[tuple[str, Any]], enters: Callable[[Route, Any], bool] = lambda *_: True
    ) -> Iterator[tuple[Route, Any, bool]]:
        """Each value with its route, and whether its own items follow. Every route begins with an owner's name."""
        waiting = deque[tuple[Route, Any]](((name,), owner) for name, owner in owners)
        seen = set(self._elsewhere)
        while waiting:
            route, value = waiting.popleft()
            is_new = len(route) == 1 or (id(value) not in seen and len(route) <= DEEPEST and self._is_holder(value))
            if entered := is_new and enters(route, value):
                seen.add(id(value))
                waiting += [((*route, key), item) for key, item in self.items(value).items()]
            yield route, value, entered

    def items(self, holder: Any) -> dict[Any, Any]:
        if isinstance(holder, list | tuple):
            return dict(enumerate(holder))
        if isinstance(holder, dict):
            return dict(holder)
        if not isinstance(holder, nn.Module):
            return dict(vars(holder))
        skipped = NOT_STATE | recomputed_weights(holder)
        found = {name: value for name, value in vars(holder).items() if name not in skipped}
        if id(holder) in self._elsewhere:
            unsaved = unsaved_buffers(holder)
            return found | {name: value for name, value in own_buffers(holder).items() if name in unsaved}
        named: Iterable[tuple[str, Any]] = own_parameters(holder).items()
        parameters = {name: value.detach() for name, value in named if _is_dense(value)}
        tables = own_parameters(holder), parameters, own_buffers(holder), own_children(holder)
        return found | {name: value for table in tables for name, value in table.items()}

    def is_data(self, value: Any, depth: int = 0) -> bool:
        """Whether a checkpoint can give it back as it is."""
        kind = type(value)
        if kind in _SCALARS:
            return True
        if kind is dict or kind in _SEQUENCES:
            items = [*value, *value.values()] if kind is dict else value
            if _SCALARS.issuperset(map(type, items)):
                return True
            return depth < DEEPEST and all(self.is_data(item, depth + 1) for item in items)
        if kind is np.ndarray or isinstance(value, np.generic):
            return bool(value.dtype.kind in "biufc")
        return kind is Tensor and _is_dense(value) and not self.is_elsewhere(value)

    def is_elsewhere(self, value: Any) -> bool:
        return id(value) in self._elsewhere or (_is_dense(value) and _address(value) in self._memory)

    def progress(self, value: Any) -> str:
        """A digest of all that can be seen to change inside an object that is no data."""
        return digest([_progress(item) for _, item, entered in self._inside(value) if not entered])

    def _inside(self, value: Any) -> Iterator[tuple[Route, Any, bool]]:
        found = self.walk([("", [value])])
        return (entry for entry in found if not self.is_elsewhere(entry[1]))

    def _is_holder(self, value: Any) -> bool:
        if type(value) in _SCALARS or isinstance(value, Optimizer):
            return False
        if isinstance(value, dict):
            return all(type(key) in _SCALARS or (type(key) is tuple and {*map(type, key)} <= _SCALARS) for key in value)
        if type(value) in (list, tuple):
            return not self.is_data(value)
        return isinstance(value, nn.Module) or (is_helper(value) and not _has_resource(value, set()))


def digest(value: Any) -> str:
    """Equal for equal state, in any process. It reads the tensors, and takes sharded ones to be equal."""
    return hashlib.sha256(repr(_summary(value)).encode()).hexdigest()[:16]


def tensor_bytes(value: Any) -> int:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, _SEQUENCES):
        return sum(map(tensor_bytes, value))
    return int(value.nbytes) if isinstance(value, Tensor | np.ndarray) else 0


def _summary(value: Any, depth: int = 0) -> Any:
    if type(value) in _SCALARS or isinstance(value, np.generic | Enum):
        return value
    if type(value) in GENERATORS:
        return _summary(generator_state(value))
    if isinstance(value, Optimizer):
        return _summary(value.state_dict())
    if isinstance(value, np.ndarray):
        return value.dtype.str, value.shape, checksum(value) if value.dtype != object else None
    if _is_dense(value):
        return checksum(value)
    if isinstance(value, dict):
        value = list(value.items())
    if not isinstance(value, _SEQUENCES) or depth > 2 * DEEPEST:
        return repr(value) if type(value).__module__ in ("stretto.time", "datetime") else type(value).__name__
    if isinstance(value, set | frozenset):
        return sorted(repr(_summary(item, depth + 1)) for item in value)
    return value if _SCALARS.issuperset(map(type, value)) else [_summary(item, depth + 1) for item in value]


def _progress(value: Any) -> Any:
    if isinstance(value, Tensor) and hasattr(value, "to_local"):
        return value.to_local()
    if isinstance(value, itertools.count):
        return repr(value)
    if inspect.isgenerator(value):
        return value.gi_frame and (value.gi_frame.f_lasti, dict(value.gi_frame.f_locals))
    return operator.length_hint(value) if is_iterator(value) else value


def is_iterator(value: object) -> bool:
    return isinstance(value, Iterator) and not isinstance(value, io.IOBase)


def _has_resource(value: Any, seen: set[int], depth: int = 0) -> bool:
    """Whether it holds a file, a lock or the like. The numbers beside those describe this process, and not the run."""
    if type(value) in _SCALARS or id(value) in seen or depth > DEEPEST:
        return False
    seen.add(id(value))
    if isinstance(value, io.IOBase) or type(value).__module__ in _RESOURCES:
        return True
    inner: Collection[Any] = ()
    if isinstance(value, dict):
        inner = value.values()
    elif isinstance(value, _SEQUENCES):
        inner = value
    elif is_helper(value):
        inner = vars(value).values()
    return any(_has_resource(item, seen, depth + 1) for item in list(inner))


def function_name(value: Any) -> str | None:
    """The name of a function, under its decorators and partial arguments. None for anything else."""
    while isinstance(value, partial):
        value = value.func
    return getattr(inspect.unwrap(value), "__name__", None) if inspect.isroutine(value) else None


def _is_dense(value: Any) -> bool:
    """Whether it is an ordinary tensor whose memory is there. FSDP frees that of the weights that it has gathered."""
    if type(value) not in (Tensor, nn.Parameter) or value.is_nested or value.layout is not torch.strided:
        return False
    return not (value.is_quantized or value.is_meta) and (_address(value) != 0 or not value.numel())


def _address(tensor: Any) -> int:
    try:
        return int(tensor.untyped_storage().data_ptr())
    except RuntimeError:  # One that has escaped from `vmap` or `torch.func.grad` has no memory of its own.
        return 0


def can_overwrite(live: Any, value: Any) -> bool:
    """Whether `value` can be copied into the tensor `live`."""
    are_tensors = _is_dense(live) and isinstance(value, Tensor)
    return are_tensors and live.shape == value.shape and live.grad_fn is None and is_writable(live)
