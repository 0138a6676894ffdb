"""Random orders of `range(length)`: a table of them all, or a formula that needs no memory."""

from typing import Any

import numpy as np
import torch

from stretto.seeding import derive_seed

Rows = np.ndarray[Any, Any]

_ROUNDS = 8
_BLOCK = 4096


class Shuffle:
    """One order, read by slices. Up to a length of `tabled` it is `torch.randperm`'s.

    Beyond that it is a Feistel network over the next power of four, applied again until it lands in range (Black and
    Rogaway, "Ciphers with Arbitrary Finite Domains", 2002). Stored runs rely on both orders never changing.
    """

    def __init__(self, length: int, seed: int, tabled: float) -> None:
        self._length, self._seed, self._start = length, seed, 0
        self._known: Rows = np.empty(0, np.int64)
        if length <= tabled:
            dtype = torch.int32 if length < 2**31 else torch.int64  # The order is the same in both.
            # An array slices faster than a tensor, and reaches a worker without a shared-memory file.
            generator = torch.Generator().manual_seed(seed)
            self._known = torch.randperm(length, generator=generator, dtype=dtype, device="cpu").numpy()

    def __getitem__(self, places: slice) -> Rows:
        start, stop, _ = places.indices(self._length)
        if start < self._start or stop > self._start + len(self._known):
            ahead = np.arange(start, min(stop + _BLOCK, self._length), dtype=np.uint64)
            self._start, self._known = start, self._rows_at(ahead)
        return self._known[start - self._start : stop - self._start].astype(np.int64)

    def _rows_at(self, places: Rows) -> Rows:
        keys = [np.uint64(derive_seed(self._seed, index)) for index in range(_ROUNDS)]
        half = np.uint64(((self._length - 1).bit_length() + 1) // 2)
        rows = _enciphered(places, keys, half)
        while len(outside := np.flatnonzero(rows >= self._length)):
            rows[outside] = _enciphered(rows[outside], keys, half)
        return rows


def _enciphered(values: Rows, keys: list[np.uint64], half: np.uint64) -> Rows:
    mask = np.uint64(2 ** int(half) - 1)
    left, right = values >> half, values & mask
    for key in keys:
        left, right = right, left ^ (_scrambled(right + key) & mask)
    joined: Rows = (left << half) | right
    return joined


def _scrambled(values: Rows) -> Rows:
    """SplitMix64's output function."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        values = (values ^ (values >> np.uint64(shift))) * np.uint64(factor)
    scrambled: Rows = values ^ (values >> np.uint64(31))
    return scrambled
