"""The order of an epoch's samples. All processes draw it under one seed. A position in it is a count of samples."""

import math
import random
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Mapping, Sized
from contextlib import contextmanager
from itertools import islice
from typing import Any

import numpy as np
import torch

from stretto.core.seeding import RandomStream, derive_seed
from stretto.data.comparing import spread
from stretto.data.feed import call_set_epoch, length_of

Indices = range | list[Any] | np.ndarray[Any, Any]
_Rows = np.ndarray[Any, Any]

_MOST_TABLED = 2**25  # The table then takes 134 MB.
_ROUNDS = 8
_BLOCK = 4096


class Order(ABC):
    length: int | None
    """The number of samples in an epoch. A sampler's `len` is trusted for `batches_left`, but never ends an epoch."""

    @abstractmethod
    def begin(self, epoch: int) -> None: ...

    @abstractmethod
    def batch_at(self, position: int, size: int) -> Indices:
        """The global batch that starts at `position`; short or empty at the end of the epoch."""

    @abstractmethod
    def reaches(self, count: int) -> bool:
        """Whether the epoch has at least `count` samples."""

    @abstractmethod
    def preview(self) -> list[Any]:
        """Some indices of the first epoch, to compare with those of other processes."""

    def advance(self, position: int) -> None:  # noqa: B027
        """Nothing before `position` will be asked for again in this epoch."""

    def state_dict(self) -> dict[str, Any]:
        """What a resumed run needs, beside the seed, to get the same order."""
        return {}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:  # noqa: B027
        """The loaded state takes effect at the next `begin`."""

    def batches_left(self, position: int, size: int, drop_last: bool) -> int | None:
        if self.length is None:
            return None
        left = self.length - position
        return left // size if drop_last else -(-left // size)


class DatasetOrder(Order):
    """Every index once, in sequence or shuffled."""

    length: int

    def __init__(self, dataset: Sized, shuffle: bool, seed: int) -> None:
        self._dataset, self._shuffle, self._seed = dataset, shuffle, seed
        self.length = len(dataset)
        self._indices: range | Shuffle = range(self.length)
        self._tabled: int | None = _MOST_TABLED

    def begin(self, epoch: int) -> None:
        self.length = len(self._dataset)
        self._indices = range(self.length)  # This frees the old table before the new one is made.
        if self._shuffle:
            self._indices = Shuffle(self.length, derive_seed(self._seed, "order", epoch), self._tabled or math.inf)

    def state_dict(self) -> dict[str, Any]:
        return {"tabled": self._tabled}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._tabled = state["tabled"]

    def batch_at(self, position: int, size: int) -> Indices:
        return self._indices[position : position + size]

    def reaches(self, count: int) -> bool:
        return count <= self.length

    def preview(self) -> list[Any]:
        return spread(len(self._dataset))


class SamplerOrder(Order):
    """The indices of a user's sampler. It may be endless, so only a window of them is held."""

    # Switching the generators costs far more than reading an index.
    _READ_AT_ONCE = 1024

    _items: Iterator[Any] | None
    _window: list[Any]
    _start: int
    _ended: bool

    def __init__(self, sampler: Iterable[Any], seed: int, device: torch.device) -> None:
        self._sampler, self._seed, self._device = sampler, seed, device
        self._is_previewed = False
        self._reset(0)

    @property
    def is_stock(self) -> bool:
        """Whether the sampler is made only of torch's own, which remember nothing of an earlier pass."""
        return all(type(sampler).__module__.startswith("torch.") for sampler in nested_samplers(self._sampler))

    def begin(self, epoch: int) -> None:
        if epoch or not self._is_previewed:  # A sampler may not be able to give its first indices twice.
            self._reset(epoch, set_epoch=True)
        self._is_previewed = False

    def preview(self) -> list[Any]:
        self.begin(0)
        self.reaches(1)
        self._is_previewed = True
        return list(self._window)

    def batch_at(self, position: int, size: int) -> Indices:
        self.reaches(position + size)
        return self._window[position - self._start : position - self._start + size]

    def reaches(self, count: int) -> bool:
        while self._start + len(self._window) < count and not self._ended:
            with self._own_randomness():
                if self._items is None:
                    self._items = iter(self._sampler)
                self._ended = self._extend(islice(self._items, self._READ_AT_ONCE)) < self._READ_AT_ONCE
        return self._start + len(self._window) >= count

    def advance(self, position: int) -> None:
        while self._start < position and self.reaches(self._start + 1):
            passed = min(position - self._start, len(self._window))
            del self._window[:passed]
            self._start += passed

    def _extend(self, items: Iterator[Any]) -> int:
        """Add `items` to the window, and count them."""
        before = len(self._window)
        self._window.extend(items)
        return len(self._window) - before

    def _reset(self, epoch: int, set_epoch: bool = False) -> None:
        seed = derive_seed(self._seed, "order", epoch)
        samplers = nested_samplers(self._sampler)
        self._stream = RandomStream(self._device, seed)
        self._stand_ins = [
            (vars(sampler), name, stand_in)
            for depth, sampler in enumerate(samplers)
            for name, value in getattr(sampler, "__dict__", {}).items()
            if (stand_in := _generator_like(value, derive_seed(seed, depth, name))) is not None
        ]
        self._items, self._window, self._start, self._ended = None, [], 0, False
        with self._own_randomness():
            if set_epoch:
                for sampler in samplers:
                    call_set_epoch(sampler, epoch)
            self.length = length_of(self._sampler)

    @contextmanager
    def _own_randomness(self) -> Iterator[None]:
        """Lend the sampler this epoch's generators, in place of the global ones and of any that it holds."""
        originals = [attributes[name] for attributes, name, _ in self._stand_ins]
        for attributes, name, stand_in in self._stand_ins:
            attributes[name] = stand_in
        try:
            with self._stream:
                yield
        finally:
            for (attributes, name, _), original in zip(self._stand_ins, originals, strict=True):
                attributes[name] = original


class BatchSamplerOrder(SamplerOrder):
    """The indices of a user's batch sampler, cut where it cuts them. Its `length` counts batches."""

    _READ_AT_ONCE = 16

    def batch_at(self, position: int, size: int) -> Indices:
        if not self.reaches(position + 1):
            return []
        return super().batch_at(position, self._ends[bisect_right(self._ends, position)] - position)

    def advance(self, position: int) -> None:
        super().advance(position)
        passed = bisect_right(self._ends, position)
        del self._ends[:passed]
        self._batches_passed += passed

    def batches_left(self, position: int, size: int, drop_last: bool) -> int | None:
        return None if self.length is None else self.length - self._batches_passed

    def _extend(self, items: Iterator[Any]) -> int:
        before = len(self._ends)
        for batch in items:  # One at a time: some batch samplers refill a single list.
            self._window.extend(batch)
            self._ends.append(self._start + len(self._window))
        return len(self._ends) - before

    def _reset(self, epoch: int, set_epoch: bool = False) -> None:
        super()._reset(epoch, set_epoch)
        self._ends: list[int] = []
        self._batches_passed = 0


def nested_samplers(sampler: object) -> list[Any]:
    """`sampler` and those that it wraps, outermost first."""
    found = [sampler]
    for outer in found:
        for name in ("batch_sampler", "sampler"):
            inner = getattr(outer, name, None)
            if inner is not None and not any(inner is seen for seen in found):
                found.append(inner)
    return found


def _generator_like(value: object, seed: int) -> object:
    """A new generator of `value`'s kind, or None if it is not a generator."""
    if isinstance(value, torch.Generator):
        return torch.Generator(value.device).manual_seed(seed)
    if isinstance(value, np.random.Generator):
        return np.random.default_rng(seed)
    if isinstance(value, np.random.RandomState):
        return np.random.RandomState(seed % 2**32)
    if isinstance(value, random.Random):
        return random.Random(seed)
    return None


class Shuffle:
    """A random order of `range(length)`, read by slices. Up to a length of `tabled` it is `torch.randperm`'s table.

    A longer one is computed, so that it needs no memory. It is a Feistel network over the next power of four, applied
    again until it lands in range (Black and Rogaway, "Ciphers with Arbitrary Finite Domains", 2002). Stored runs rely
    on both orders never changing.
    """

    def __init__(self, length: int, seed: int, tabled: float) -> None:
        self._length, self._seed, self._start = length, seed, 0
        self._known: _Rows = np.empty(0, np.int64)
        if length <= tabled:
            dtype = torch.int32 if length < 2**31 else torch.int64  # The order is the same in both.
            # An array slices faster than a tensor, and reaches a worker without a shared-memory file.
            generator = torch.Generator().manual_seed(seed)
            self._known = torch.randperm(length, generator=generator, dtype=dtype, device="cpu").numpy()

    def __getitem__(self, places: slice) -> _Rows:
        start, stop, _ = places.indices(self._length)
        if start < self._start or stop > self._start + len(self._known):
            ahead = np.arange(start, min(stop + _BLOCK, self._length), dtype=np.uint64)
            self._start, self._known = start, self._rows_at(ahead)
        return self._known[start - self._start : stop - self._start].astype(np.int64)

    def _rows_at(self, places: _Rows) -> _Rows:
        keys = [np.uint64(derive_seed(self._seed, index)) for index in range(_ROUNDS)]
        half = np.uint64(((self._length - 1).bit_length() + 1) // 2)
        rows = _enciphered(places, keys, half)
        while len(outside := np.flatnonzero(rows >= self._length)):
            rows[outside] = _enciphered(rows[outside], keys, half)
        return rows


def _enciphered(values: _Rows, keys: list[np.uint64], half: np.uint64) -> _Rows:
    mask = np.uint64(2 ** int(half) - 1)
    left, right = values >> half, values & mask
    for key in keys:
        left, right = right, left ^ (_scrambled(right + key) & mask)
    joined: _Rows = (left << half) | right
    return joined


def _scrambled(values: _Rows) -> _Rows:
    """SplitMix64's output function."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        values = (values ^ (values >> np.uint64(shift))) * np.uint64(factor)
    scrambled: _Rows = values ^ (values >> np.uint64(31))
    return scrambled
