"""Finds out which processes hold the same data, by comparing digests of a little of it."""

import hashlib
import io
import pickle
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stretto.core.checksums import raw_bytes
from stretto.core.trees import flatten
from stretto.data.batch import is_strided

Digests = list[bytes | None]
"""One for each field of a sample or a batch. A field that can't be compared has None."""

PLACES_COMPARED = 8
EXAMPLES = 16
"""How many samples, or batches of a list, go into a checkpoint's fingerprint."""


@dataclass(frozen=True)
class Sharers:
    """The processes that train on different shares of the data.

    Attributes:
        rank: This process's share.
        size: The number of shares.
        on_each: Runs a function on every process, and returns its result for each share.
    """

    rank: int
    size: int
    on_each: Callable[[Callable[[], Any]], list[Any]]

    def holders(self, evidence: Sequence[object]) -> list[int]:
        """The ranks whose evidence equals that of this one."""
        return [rank for rank, other in enumerate(evidence) if other == evidence[self.rank]]


def spread(length: int, count: int = PLACES_COMPARED) -> list[int]:
    """A few places in a sequence, from its first to its last."""
    return sorted({place * (length - 1) // (count - 1) for place in range(count if length else 0)})


def digests(value: Any) -> Digests:
    leaves, _ = flatten(value, lambda node: type(node) is list and bool(node) and type(node[0]) in (int, float))
    return [_digest(leaf) for leaf in leaves]


def _digest(leaf: object) -> bytes | None:
    try:
        _ByValue(buffer := io.BytesIO()).dump(leaf)
    except Exception:  # Pickling runs the user's code, and fails with many types of error.
        return None
    return hashlib.blake2b(buffer.getbuffer(), digest_size=8).digest()


class _ByValue(pickle.Pickler):
    """Leaves out what differs between equal values: a tensor's address and device, and the order of a set."""

    def persistent_id(self, value: object) -> object:
        if isinstance(value, set | frozenset):
            return sorted(_digest(member) or b"" for member in value)
        if not isinstance(value, Tensor):
            return None
        if value.is_nested:
            return list(value.unbind())
        if value.layout is not torch.strided:
            sparse = value.to_sparse_coo().coalesce()
            return [sparse.indices(), sparse.values()]
        return f"{value.dtype} {tuple(value.shape)} {hashlib.blake2b(raw_bytes(value)).hexdigest()}"


def repeatable(readings: Sequence[Sequence[tuple[Digests, Digests]]]) -> list[list[Digests]]:
    """Each process's digests of some samples, which it has read twice, less the fields that changed on any process.

    Those are drawn from a source of randomness that can't be seeded, so they say nothing about the data.
    """
    samples, fields = set(), set()
    for reading in readings:
        for sample, (first, second) in enumerate(reading):
            if not first or len(first) != len(second):
                samples.add(sample)
            else:
                fields |= {(sample, field) for field, digest in enumerate(first) if digest != second[field]}
    return [
        [
            [digest for field, digest in enumerate(first) if (sample, field) not in fields]
            for sample, (first, _) in enumerate(reading)
            if sample not in samples
        ]
        for reading in readings
    ]


def batch_hash(batch: Any) -> int:
    """A hash of the batch's data, or 0 if it has none. A float holds it exactly, so `Channel.exchange` can send it."""
    digest = hashlib.blake2b(digest_size=6)
    has_data = [_absorb(digest, leaf) for leaf in flatten(batch)[0]]
    return int.from_bytes(digest.digest()) if any(has_data) else 0


def _absorb(digest: Any, leaf: Any) -> bool:
    """Add `leaf` to the digest. Returns whether it is data, and not a counter or an object that can't be compared."""
    if isinstance(leaf, str | bytes | int | float):
        digest.update(repr(leaf).encode())
        return isinstance(leaf, str | bytes)
    if isinstance(leaf, np.ndarray) and leaf.dtype != object:
        digest.update(leaf.tobytes())
        return leaf.size > 1
    if type(leaf) is Tensor and is_strided(leaf) and not leaf.is_meta:
        digest.update(raw_bytes(leaf))
        return leaf.numel() > 1
    return False
