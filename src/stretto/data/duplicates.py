"""Notices processes that should each have a share of a stream, and are given the same batches."""

import hashlib
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stretto.core.trees import flatten
from stretto.data.batch import is_strided

_STEPS_WATCHED = 4


class DuplicateWatch:
    """Compares the processes' first few batches, by a number for each that travels with the step's counts.

    It takes two different batches to warn, since a job that makes its own data may be driven by a constant one.
    """

    def __init__(self, watching: bool, warns: bool) -> None:
        self._left, self._warns = _STEPS_WATCHED * watching, warns
        self._matched: dict[tuple[int, int], float] = {}

    def mark(self, batch: Any) -> int:
        """Its fingerprint, or 0 for a batch that isn't compared."""
        if not self._left:
            return 0
        self._left -= 1
        return fingerprint(batch)

    def compare(self, fingerprints: Sequence[float], peers: int) -> None:
        """Each run of `peers` processes is meant to draw alike."""
        if not self._warns or not any(fingerprints):
            return
        first_with: dict[float, int] = {}
        for rank, mark in list(enumerate(fingerprints))[::peers]:
            other = first_with.setdefault(mark, rank)
            if mark and other != rank and self._matched.setdefault((other, rank), mark) != mark:
                self._warns = False
                warnings.warn(
                    f"Processes {other} and {rank} draw identical batches from train_dataloader, so the same samples "
                    "are trained on more than once in a step. An iterable is not shared out: give each process its "
                    "own shard, by its rank, or pass Loader(dataset, batch_size=...), which does that.",
                    RuntimeWarning,
                    stacklevel=1,
                )
                return


def fingerprint(batch: Any) -> int:
    """A number that a float holds exactly, or 0 for a batch with nothing to compare."""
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
        flat = torch.empty(leaf.numel(), dtype=leaf.dtype, device="cpu").copy_(leaf.detach().flatten())
        digest.update(flat.view(torch.uint8).numpy())
        return len(flat) > 1
    return False
