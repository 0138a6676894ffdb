"""Takes back what a look at a model leaves in its modes, its buffers and the generators that it holds."""

import random
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from stretto.optim.buffers import identical, is_writable

_MODE, _VERSION = attrgetter("training"), attrgetter("_version")


class _Copies:
    """Room for the values of some buffers. They are put back in place, so whatever else refers to them stays valid."""

    def __init__(self, found: list[Any]) -> None:
        self._found = found
        self.buffers = list({id(each): each for each in found if type(each) is Tensor and is_writable(each)}.values())
        # Writing through `.data` leaves the version alone, which a backward pass that is still to come checks.
        self._memory = [each.data for each in self.buffers]
        self.values = [torch.empty_like(each) for each in self._memory]
        self._kinds: dict[object, tuple[list[Tensor], list[Tensor]]] = {}  # One kernel serves each.
        for memory, value in zip(self._memory, self.values, strict=True):
            memories, values = self._kinds.setdefault((memory.dtype, memory.device), ([], []))
            memories.append(memory)
            values.append(value)

    def fit(self, found: list[Any]) -> bool:
        return identical(found, self._found) and all(map(Tensor.is_set_to, self.buffers, self._memory))

    def save(self) -> None:
        for memories, values in self._kinds.values():
            torch._foreach_copy_(values, memories)

    def restore(self, touched: bool) -> None:
        for memories, values in self._kinds.values():
            torch._foreach_copy_(memories, values)
        for buffer, memory in zip(self.buffers, self._memory, strict=True) if touched else ():
            buffer.data = memory  # It may have been resized.


class Mark(NamedTuple):
    """A model at one moment.

    Attributes:
        owners: For each module that has buffers: itself, they by name, and its plain attributes.
        rewinds: Each puts a generator back.
    """

    modules: list[nn.Module]
    modes: list[bool]
    owners: list[tuple[nn.Module, dict[str, Any], dict[str, Any]]]
    copies: _Copies
    versions: list[int]
    rewinds: list[Callable[[], object]]

    def changed(self) -> str | None:
        """What would have to be put back, but for generators. It reads the device only if a buffer was written."""
        if list(map(_MODE, self.modules)) != self.modes:
            return "a module's train mode"
        if not self.owners or not self._touched():
            return None
        values = dict(zip(map(id, self.copies.buffers), self.copies.values, strict=True))
        for module, buffers, _ in self.owners:
            for name, now in module._buffers.items():
                if not _equal(now, values.get(id(buffers.get(name)), buffers.get(name))):
                    return f"the buffer {name} of a {type(module).__name__}"
        return None

    def restore(self) -> None:
        if list(map(_MODE, self.modules)) != self.modes:
            for module, training in zip(self.modules, self.modes, strict=True):
                if module.training != training:  # Parents first, and through train(), which a module may override.
                    module.train(training)
        if self.owners:
            if touched := self._touched():
                self._restore_owners()
            self.copies.restore(touched)
        for rewind in self.rewinds:
            rewind()

    def _touched(self) -> bool:
        return list(map(_VERSION, self.copies.buffers)) != self.versions or not self.copies.fit(
            [buffer for module, _, _ in self.owners for buffer in module._buffers.values()]
        )

    def _restore_owners(self) -> None:
        """A module's attributes go back with its buffers: a cache that has shrunk again must not be thought long."""
        pairs = zip(self.copies.buffers, self.versions, strict=True)
        written = {id(buffer) for buffer, version in pairs if buffer._version != version}
        for module, buffers, attributes in self.owners:
            before = list(buffers.values())
            if written.isdisjoint(map(id, before)) and identical(list(module._buffers.values()), before):
                continue
            if isinstance(module._buffers, dict):  # TorchScript's are fixed.
                _refill(module._buffers, buffers)
                _refill(vars(module), attributes)
            else:
                for name, buffer in buffers.items():
                    setattr(module, name, buffer)


class Traces:
    """Marks some modules as they are, to put them back later. Marks may nest.

    Args:
        buffers: Whether to look after the buffers too.
    """

    def __init__(self, roots: Mapping[str, nn.Module], buffers: bool = True) -> None:
        self._roots, self._with_buffers = roots, buffers
        self.forget()

    def forget(self) -> None:
        """Let go of the copies, and search the modules again at the next mark."""
        self._marks = 0
        self._spare: _Copies | None = None

    def mark(self) -> Mark:
        self._marks += 1
        if not self._marks & (self._marks - 1):  # At growing intervals, since a forward pass may add what it lacked.
            self._search()
        owners = [(module, dict(module._buffers.items()), vars(module).copy()) for module in self._owners]
        found = [buffer for _, buffers, _ in owners for buffer in buffers.values()]
        copies = self._spare if self._spare is not None and self._spare.fit(found) else _Copies(found)
        self._spare = None
        copies.save()
        versions, rewinds = list(map(_VERSION, copies.buffers)), list(map(rewind_of, self._generators))
        return Mark(self._modules, list(map(_MODE, self._modules)), owners, copies, versions, rewinds)

    def restore(self, mark: Mark) -> None:
        mark.restore()
        self._spare = mark.copies

    @contextmanager
    def removed(self) -> Iterator[None]:
        mark = self.mark()
        try:
            yield
        finally:
            self.restore(mark)

    def _search(self) -> None:
        self._modules = [module for root in self._roots.values() for module in root.modules()]
        self._owners = [module for module in self._modules if self._with_buffers and _has_made_buffers(module)]
        self._generators = list({id(each): each for module in self._modules for each in _generators(module)}.values())


def _has_made_buffers(module: nn.Module) -> bool:
    """A lazy module can't be made lazy again."""
    buffers: list[Any] = list(module._buffers.values())
    return bool(buffers) and not any(map(is_lazy, buffers + list(module._parameters.values())))


def _generators(module: nn.Module) -> Iterator[Any]:
    """Those in the module's attributes, or in a list or a dict there."""
    for value in vars(module).values():
        members = value.values() if type(value) is dict else value if type(value) in (list, tuple) else (value,)
        for each in members:
            if type(each) in (torch.Generator, np.random.Generator, np.random.RandomState, random.Random):
                yield each


def rewind_of(generator: Any) -> Callable[[], object]:
    if isinstance(generator, np.random.Generator):
        return partial(setattr, generator.bit_generator, "state", generator.bit_generator.state)
    if isinstance(generator, np.random.RandomState):
        return partial(generator.set_state, generator.get_state(legacy=False))
    if isinstance(generator, random.Random):
        return partial(generator.setstate, generator.getstate())
    return partial(generator.set_state, generator.get_state())


def _equal(first: Tensor | None, second: Tensor | None) -> bool:
    if first is None or second is None or first is second:
        return first is second
    alike = (first.shape, first.dtype, first.device) == (second.shape, second.dtype, second.device)
    return alike and is_writable(first) and bool(torch.isclose(first, second, 0, 0, equal_nan=True).all())


def _refill(holder: dict[str, Any], contents: dict[str, Any]) -> None:
    holder.update(contents)
    for name in holder.keys() - contents.keys():
        del holder[name]
