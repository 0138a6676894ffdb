"""Copies of each kind of state that a pass can change. A `Mark` of `rewind.py` is a list of them."""

import copy
from collections import OrderedDict, deque
from collections.abc import Iterable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import contextmanager
from itertools import chain
from operator import attrgetter, is_
from typing import Any, Literal, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from stretto.core.seeding import GENERATOR_CLASSES, generator_state, set_generator_state
from stretto.torch_private.modules import BUFFERS, PARAMETERS, own_buffers, own_parameters
from stretto.torch_private.tensors import foreach_copy_, version

CONTAINERS = frozenset({list, dict, set, deque, OrderedDict})
GENERATORS = frozenset(GENERATOR_CLASSES)
PLAIN = (bool, int, float, str, bytes, type(None), torch.dtype, torch.device)

_MODE, _TRAINS = attrgetter("training"), attrgetter("requires_grad")
_ABSENT = object()


class Change(NamedTuple):
    """One thing that differs from its copy: the `name` in `owner`, which is a module, a plug-in or another object."""

    kind: Literal["mode", "buffer", "attribute", "generator", "state"]
    owner: Any
    name: str

    def __str__(self) -> str:
        if self.kind == "mode":
            return "a module's train mode"
        return f"the {self.kind} {self.name} of a {type(self.owner).__name__}"


class Copy(Protocol):
    """Some state as it was when this object was made. Both methods may be called any number of times."""

    def restore(self) -> None: ...

    def changed(self) -> Iterator[Change]: ...


class Contents:
    """The items of one mapping, list, set or deque. They are restored in place, since others may refer to it."""

    __slots__ = ("holder", "saved")

    def __init__(self, holder: Any) -> None:
        self.holder, self.saved = holder, _items(holder)

    def changed_keys(self) -> list[Any]:
        now, saved = _items(self.holder), self.saved
        return [key for key in now | saved if not alike(now.get(key, _ABSENT), saved.get(key, _ABSENT))]

    def restore(self) -> None:
        holder, saved = self.holder, self.saved
        if isinstance(holder, MutableMapping):
            _refill(holder, saved)
        elif not identical(list(holder), list(saved.values())):
            holder.clear()
            (holder.update if isinstance(holder, set) else holder.extend)(saved.values())


class ManyContents:
    """The `Contents` of many containers. While none has changed, checking them runs no Python for each item."""

    def __init__(self, holders: Iterable[Any]) -> None:
        self._empty: list[Any] = []  # Every module has a dozen tables of hooks, and nearly all are empty.
        self._filled: list[Contents] = []
        for holder in holders:
            if holder:
                self._filled.append(Contents(holder))
            else:
                self._empty.append(holder)
        self._views = [_values(contents.holder) for contents in self._filled]
        self._items = list(chain.from_iterable(self._views))

    def are_untouched(self) -> bool:
        return not any(self._empty) and identical(list(chain.from_iterable(self._views)), self._items)

    def changed_keys(self) -> list[tuple[Any, Any]]:
        """Each container that differs, with each key or position at which it does."""
        if self.are_untouched():
            return []
        changed = [(contents.holder, key) for contents in self._filled for key in contents.changed_keys()]
        changed += [(holder, key) for holder in self._empty for key in _items(holder)]
        if not changed:  # Equal numbers have replaced some, and the next check can be the quick one again.
            self._items = list(chain.from_iterable(self._views))
        return changed

    def restore(self) -> None:
        if not self.are_untouched():
            for contents in self._filled:
                contents.restore()
            for holder in self._empty:
                holder.clear()

    def accept(self, holder: Any, key: Any) -> None:
        """Take the present value of `holder[key]` for the saved one. A list or a set is taken whole."""
        if any(holder is empty for empty in self._empty):
            self._empty = [empty for empty in self._empty if empty is not holder]
            self._filled.append(contents := Contents(holder))
            contents.saved = {}
            self._views.append(_values(holder))
        for contents in self._filled:
            if contents.holder is not holder:
                continue
            if not isinstance(holder, Mapping):
                contents.saved = _items(holder)
            elif key in holder:
                contents.saved[key] = holder[key]
            else:
                contents.saved.pop(key, None)
        self._items = [value for contents in self._filled for value in contents.saved.values()]


class Modes:
    """Which modules are in train mode."""

    def __init__(self, modules: list[nn.Module]) -> None:
        self._modules, self._modes = modules, list(map(_MODE, modules))

    def changed(self) -> Iterator[Change]:
        if list(map(_MODE, self._modules)) != self._modes:
            for module, training in zip(self._modules, self._modes, strict=True):
                if module.training != training:
                    yield Change("mode", module, "training")

    def restore(self) -> None:
        for change in self.changed():  # Parents come first. A module may override train(), so it is called.
            change.owner.train(not change.owner.training)


class ModuleAttributes:
    """The attributes of some modules, what is in their lists, dicts and sets, and which parameters are trained.

    Hooks and submodules are among them, because a flag often stands for what a first pass has set up. Two things that
    FSDP keeps its own record of are left out: which tensor stands for a parameter, and the hooks on a `state_dict`.
    """

    def __init__(self, modules: Sequence[nn.Module]) -> None:
        self._modules, self._classes = modules, list(map(type, modules))
        self._tables = list(map(own_parameters, modules))
        self._names = [list(table.keys()) for table in self._tables]
        self._parameters = [value for table in self._tables for value in table.values() if value is not None]
        self._trained = list(map(_TRAINS, self._parameters))
        holders: list[Any] = list(map(vars, modules))
        holders += [
            value
            for attributes in holders
            for name, value in attributes.items()
            if type(value) in CONTAINERS and name != PARAMETERS and name != BUFFERS and "state_dict" not in name
        ]
        self._contents = ManyContents(holders)

    def are_untouched(self) -> bool:
        return (
            self._contents.are_untouched()
            and list(map(_TRAINS, self._parameters)) == self._trained
            and [list(table.keys()) for table in self._tables] == self._names
        )

    def changed(self) -> Iterator[Change]:
        changed = self._contents.changed_keys()
        filled = {id(holder) for holder, _ in changed}
        switched = {id(p) for p, trained in zip(self._parameters, self._trained, strict=True) if _TRAINS(p) != trained}
        for module, table, known in zip(self._modules, self._tables, self._names, strict=True):
            names = [key for holder, key in changed if holder is vars(module) and key != "training"]
            names += [name for name, value in vars(module).items() if id(value) in filled]
            names += [name for name, parameter in table.items() if name not in known or id(parameter) in switched]
            yield from (Change("attribute", module, name) for name in names)

    def restore(self) -> None:
        if self.are_untouched():
            return
        self._contents.restore()
        for module, kind, table, known in zip(self._modules, self._classes, self._tables, self._names, strict=True):
            if type(module) is not kind:  # Registering a parametrization changes it.
                module.__class__ = kind
            for name in set(table.keys()).difference(known):
                del table[name]
        for parameter, trained in zip(self._parameters, self._trained, strict=True):
            if parameter.requires_grad != trained:
                parameter.requires_grad_(trained)

    @contextmanager
    def accepting(self) -> Iterator[None]:
        """What the block changes is taken into this copy, so that restoring the copy does not undo it."""
        before = ModuleAttributes(self._modules)
        yield
        for holder, key in before._contents.changed_keys():
            self._contents.accept(holder, key)
        self._trained = list(map(_TRAINS, self._parameters))
        self._names = [list(table.keys()) for table in self._tables]


class Owner(NamedTuple):
    """A module, with its buffers and the tensors among its attributes by name, and with all of its attributes."""

    module: nn.Module
    buffers: dict[str, Any]
    tensors: dict[str, Tensor]
    attributes: dict[str, Any]


class Buffers:
    """Which tensors some modules hold as buffers. Its two subclasses also keep the values.

    Args:
        owners: Each module that has buffers, and the names of its plain attributes that are treated as buffers too.
    """

    def __init__(self, owners: Sequence[tuple[nn.Module, Sequence[str]]]) -> None:
        self._owners = [
            Owner(module, dict(own_buffers(module).items()), _plain_tensors(module, names), vars(module).copy())
            for module, names in owners
        ]
        self.tensors = [tensor for owner in self._owners for tensor in (owner.buffers | owner.tensors).values()]

    def changed(self) -> Iterator[Change]:
        for owner in self._owners:
            now = dict(own_buffers(owner.module).items()) | _plain_tensors(owner.module, owner.tensors)
            for name, tensor in (owner.buffers | owner.tensors).items():
                if not same(now.pop(name, None), self._value_of(tensor)):
                    yield Change("buffer" if name in owner.buffers else "attribute", owner.module, name)
            yield from (Change("buffer", owner.module, name) for name in now)

    def restore(self) -> None:
        for owner in self._owners:
            _install(owner.module, owner.buffers, owner.tensors)

    def swap_in_clones(self) -> None:
        """Give the modules clones to work on. Tensors that were one object are still one object."""
        clones = _clones(map(self._value_of, self.tensors))

        def cloned(named: dict[str, Any]) -> dict[str, Any]:
            return {name: clones.get(id(self._value_of(tensor)), tensor) for name, tensor in named.items()}

        for owner in self._owners:
            _install(owner.module, cloned(owner.buffers), cloned(owner.tensors))

    def _value_of(self, tensor: Any) -> Any:
        return tensor


class SwappedBuffers(Buffers):
    """Restores the values by handing the modules new tensors, so it writes to none that a backward pass needs."""

    def __init__(self, owners: Sequence[tuple[nn.Module, Sequence[str]]]) -> None:
        super().__init__(owners)
        self._values = _clones(self.tensors)

    def restore(self) -> None:
        self.swap_in_clones()

    def _value_of(self, tensor: Any) -> Any:
        return self._values.get(id(tensor), tensor)


class BuffersInPlace(Buffers):
    """Restores the values into the same tensors, so that a CUDA graph or anything else that refers to them is valid.

    Args:
        spare: The `values` of an earlier copy that is no longer needed. Its memory is used again if it fits.
    """

    def __init__(self, owners: Sequence[tuple[nn.Module, Sequence[str]]], spare: "TensorValues | None") -> None:
        super().__init__(owners)
        self.values = spare if spare is not None and spare.fit(self.tensors) else TensorValues(self.tensors)
        self.values.save()

    def changed(self) -> Iterator[Change]:
        """It reads the device only if torch has noted a write to one of the tensors, or if one was replaced."""
        return super().changed() if self._touched() else iter(())

    def restore(self) -> None:
        """A module's attributes go back with its buffers: a cache that has shrunk again must not be thought long."""
        if touched := self._touched():
            written = self.values.written()
            for owner in self._owners:
                before = list(owner.buffers.values())
                if written.intersection(map(id, before)) or not identical(_buffers_of(owner.module), before):
                    _refill(vars(owner.module), owner.attributes)
            super().restore()
        self.values.restore(resized=touched)

    @contextmanager
    def accepting(self) -> Iterator[None]:
        """What the block does to the tensors that are plain attributes is taken into this copy."""
        before = [(owner, _plain_tensors(owner.module, owner.tensors)) for owner in self._owners]
        versions = {id(tensor): version(tensor) for _, named in before for tensor in named.values()}
        yield
        for owner, named in before:
            for name, tensor in named.items():
                if vars(owner.module).get(name) is not tensor:
                    del owner.tensors[name]
                elif version(tensor) != versions[id(tensor)] and id(tensor) in self.values.by_id:
                    self.values.by_id[id(tensor)].copy_(tensor)

    def _touched(self) -> bool:
        now: list[Any] = []
        for module, _, tensors, _ in self._owners:
            now += own_buffers(module).values()
            now += map(vars(module).get, tensors)
        return bool(self.values.written()) or not self.values.fit(now)

    def _value_of(self, tensor: Any) -> Any:
        return self.values.by_id.get(id(tensor), tensor)


class TensorValues:
    """Memory for the values of some tensors, which a few kernels copy out and back however many the tensors are."""

    def __init__(self, found: list[Any]) -> None:
        self._found = found
        self._tensors = list({id(item): item for item in found if type(item) is Tensor and is_writable(item)}.values())
        # Writing through `.data` leaves the version alone, which a backward pass that is still to come checks.
        self._memory = [tensor.data for tensor in self._tensors]
        self.by_id = {id(tensor): torch.empty_like(tensor.data) for tensor in self._tensors}
        self._versions: list[int] = []
        self._kinds: dict[object, tuple[list[Tensor], list[Tensor]]] = {}
        for memory, value in zip(self._memory, self.by_id.values(), strict=True):
            memories, values = self._kinds.setdefault((memory.dtype, memory.device), ([], []))
            memories.append(memory)
            values.append(value)

    def fit(self, found: list[Any]) -> bool:
        return identical(found, self._found) and all(map(Tensor.is_set_to, self._tensors, self._memory))

    def save(self) -> None:
        self._versions = list(map(version, self._tensors))
        for memories, values in self._kinds.values():
            foreach_copy_(values, memories)

    def written(self) -> set[int]:
        """The ids of the tensors to which torch has noted a write since `save`."""
        if list(map(version, self._tensors)) == self._versions:
            return set()
        return {
            id(tensor) for tensor, saved in zip(self._tensors, self._versions, strict=True) if version(tensor) != saved
        }

    def restore(self, resized: bool) -> None:
        for memories, values in self._kinds.values():
            foreach_copy_(memories, values)
        for tensor, memory in zip(self._tensors, self._memory, strict=True) if resized else ():
            tensor.data = memory


class Generators:
    """The states of some torch, NumPy or Python generators. Each comes with its owner and its name there."""

    def __init__(self, generators: Iterable[tuple[Any, str, Any]] = ()) -> None:
        self._states = {generator: (owner, name, generator_state(generator)) for owner, name, generator in generators}

    def add(self, owner: Any, name: str, generator: Any) -> None:
        """Include one more generator, as it is now, unless it is included already."""
        if generator not in self._states:
            self._states[generator] = owner, name, generator_state(generator)

    def changed(self) -> Iterator[Change]:
        for generator, (owner, name, state) in self._states.items():
            if not same(generator_state(generator), state):
                yield Change("generator", owner, name)

    def restore(self) -> None:
        for generator, (_, _, state) in self._states.items():
            set_generator_state(generator, state)


class StateDict:
    """What an object's `state_dict` gives, for its `load_state_dict`."""

    def __init__(self, owner: Any) -> None:
        self._owner, self._state = owner, copy.deepcopy(owner.state_dict())

    def changed(self) -> Iterator[Change]:
        now, saved = self._owner.state_dict(), self._state
        return (Change("state", self._owner, key) for key in now | saved if not same(now.get(key), saved.get(key)))

    def restore(self) -> None:
        self._owner.load_state_dict(copy.deepcopy(self._state))


class Fields:
    """Some named attributes of one object. Of those that are lists or dicts, the items are saved too."""

    def __init__(self, owner: Any, *names: str) -> None:
        self._owner, self._values = owner, {name: getattr(owner, name) for name in names}
        self._contents = {name: Contents(value) for name, value in self._values.items() if type(value) in CONTAINERS}

    def changed(self) -> Iterator[Change]:
        for name, value in self._values.items():
            refilled = name in self._contents and self._contents[name].changed_keys()
            if refilled or not alike(getattr(self._owner, name), value):
                yield Change("state", self._owner, name)

    def restore(self) -> None:
        for name, value in self._values.items():
            setattr(self._owner, name, value)
        for contents in self._contents.values():
            contents.restore()


def identical(first: Sequence[Any], second: Sequence[Any]) -> bool:
    """Whether they hold the very same objects. `==` would compare the tensors' values."""
    return len(first) == len(second) and all(map(is_, first, second))


def is_writable(buffer: Tensor) -> bool:
    """A sparse buffer, or one expanded so that its elements share memory, is a constant."""
    if buffer.layout is not torch.strided or buffer.is_quantized or buffer.is_inference() or buffer.is_meta:
        return False
    return all(stride or size == 1 for stride, size in zip(buffer.stride(), buffer.shape, strict=True))


def same(first: Any, second: Any) -> bool:
    """Whether two values are equal, with the tensors, arrays and containers in them. A NaN in a tensor equals a NaN."""
    if first is second or type(first) is not type(second):
        return first is second
    if isinstance(first, Tensor):
        alike = (first.shape, first.dtype, first.device) == (second.shape, second.dtype, second.device)
        return alike and is_writable(first) and bool(((first == second) | (first != first) & (second != second)).all())
    if isinstance(first, np.ndarray):
        return bool(first.shape == second.shape and first.tobytes() == second.tobytes())
    if isinstance(first, Mapping):
        return first.keys() == second.keys() and all(same(first[key], second[key]) for key in first)
    if isinstance(first, list | tuple | deque):
        return len(first) == len(second) and all(map(same, first, second))
    return bool(first == second)


def alike(first: Any, second: Any) -> bool:
    """Whether they are one object, or equal numbers or strings. It never reads a tensor."""
    if first is second or type(first) is not type(second):
        return first is second
    if isinstance(first, tuple):
        return len(first) == len(second) and all(map(alike, first, second))
    return isinstance(first, (*PLAIN, np.generic)) and bool(first == second)


def _items(holder: Any) -> dict[Any, Any]:
    return dict(holder) if isinstance(holder, Mapping) else dict(enumerate(holder))


def _refill(holder: MutableMapping[Any, Any], saved: dict[Any, Any]) -> None:
    if identical([*holder, *holder.values()], [*saved, *saved.values()]):
        return
    for key in holder.keys() - saved.keys():
        del holder[key]
    holder.update(saved)
    if list(holder) != list(saved):  # Layers and hooks run in this order.
        for key in saved:
            holder[key] = holder.pop(key)


def _values(holder: Any) -> Iterable[Any]:
    """A live view: each iteration gives the values as they are then."""
    return holder.values() if isinstance(holder, Mapping) else holder


def _buffers_of(module: nn.Module) -> list[Any]:
    return list(own_buffers(module).values())


def _plain_tensors(module: nn.Module, names: Iterable[str]) -> dict[str, Tensor]:
    return {name: value for name in names if type(value := vars(module).get(name)) is Tensor}


def _clones(tensors: Iterable[Any]) -> dict[int, Tensor]:
    distinct = {id(tensor): tensor for tensor in tensors if tensor is not None and not is_lazy(tensor)}
    return {key: tensor.clone() for key, tensor in distinct.items()}


def _install(module: nn.Module, buffers: dict[str, Any], tensors: dict[str, Any]) -> None:
    vars(module).update(tensors)
    if isinstance(table := own_buffers(module), dict):
        _refill(table, buffers)
    else:  # A TorchScript module's table has fixed keys.
        for name, buffer in buffers.items():
            setattr(module, name, buffer)
