"""A fingerprint of a few samples, which is equal for the same data on any hardware and differs for other data."""

import hashlib
import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from stretto.core.trees import flatten
from stretto.data.batch import is_strided, own_copy
from stretto.data.combined import Combined
from stretto.data.feed import Feed, length_of
from stretto.data.mixture import Mixture
from stretto.data.samples import without_samples

Summary = int | list[float] | None
"""Of one field of a batch: a hash, or a few numbers if rounding may change it, or None if it is not compared."""

Fingerprint = list[list[Summary]]
"""For each batch that was read, a summary of each of its fields."""

_MOST_VALUES = 8192
_TOLERANCE = 0.02  # Of a field's root mean square. It allows for bfloat16, and for another image decoder.
_MOST_BYTE_LABELS = 256  # A larger field of bytes is an image.
_PATH = re.compile(r"\S*[/\\]\S*")  # The same file may lie elsewhere on another machine.


class Examples(NamedTuple):
    """The fingerprint of a feed's examples, and the first of them if it was the same each time that it was read."""

    fingerprint: Fingerprint
    batch: Any


def read_examples(feed: Feed, times: int) -> Examples | None:
    """Read the examples that many times, and leave out each field that varied. None if they can't be read."""
    try:
        batches = [without_samples(batch) for batch in feed.examples(times)]
        summaries = [[_summary(leaf) for leaf in flatten(batch)[0]] for batch in batches]
    except Exception:  # The user's dataset may need keys or a setting that only training gives it.
        return None
    if not (count := len(batches) // times):
        return None
    first, again = summaries[:count], summaries[count:]
    if any(len(one) != len(other) for one, other in zip(first * times, again, strict=False)):
        return None
    # One sample that varies shows that the field is random, although the others may be equal by chance.
    varied = {field for one, other in zip(first * times, again, strict=False) for field in _differing(one, other)}
    fingerprint = [[None if field in varied else value for field, value in enumerate(batch)] for batch in first]
    return Examples(fingerprint, None if varied else own_copy(batches[0]))


def is_same_data(first: Fingerprint, second: Fingerprint) -> bool:
    return len(first) == len(second) and all(
        len(one) == len(other) and not _differing(one, other) for one, other in zip(first, second, strict=True)
    )


def _differing(first: Sequence[Summary], second: Sequence[Summary]) -> list[int]:
    return [field for field, pair in enumerate(zip(first, second, strict=True)) if not _is_close(*pair)]


def _is_close(first: Summary, second: Summary) -> bool:
    if isinstance(first, list) and isinstance(second, list):
        return math.dist(first, second) <= _TOLERANCE * max(first[0], second[0])
    return first is None or second is None or first == second


def _summary(leaf: Any) -> Summary:
    if isinstance(leaf, str):
        return None if _PATH.fullmatch(leaf) else _hash(leaf.encode(errors="replace"))
    if isinstance(leaf, np.ndarray | np.generic | int | float):
        array = np.asarray(leaf)
        leaf = torch.from_numpy(array.flatten()) if array.dtype.kind in "biuf" else None
    if not isinstance(leaf, Tensor) or not is_strided(leaf) or leaf.is_complex():
        return None
    values = leaf.detach().flatten()[:: leaf.numel() // _MOST_VALUES | 1].cpu()
    if not leaf.is_floating_point() and not (leaf.dtype is torch.uint8 and leaf.numel() > _MOST_BYTE_LABELS):
        return _hash(values.long().numpy().tobytes())
    numbers = values.double().nan_to_num(0, 0, 0).numpy() / math.sqrt(max(len(values), 1))
    # Two projections on fixed directions. They are of the size of the root mean square, however large the field is.
    angles = np.arange(1, len(numbers) + 1) ** 2.0
    return [math.hypot(*numbers.tolist()), float(numbers @ np.cos(angles)), float(numbers @ np.sin(angles))]


def _hash(data: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(data, digest_size=6).digest())


def lengths_of(loader: Any) -> list[int | None]:
    """Those of the dataset, of a Mixture's sources, of a list of batches, or of all that is in a Combined."""
    if isinstance(loader, Combined):
        return [length for part in loader.loaders.values() for length in lengths_of(part)]
    data = getattr(loader, "dataset", loader)
    return [length_of(part) for part in (data.sources.values() if isinstance(data, Mixture) else [data])]


def selection_of(loader: Any) -> dict[str, int]:
    """A hash of the rows that a `Subset` or a `SubsetRandomSampler` selects. Two folds may differ in very few."""
    if isinstance(loader, Combined):
        parts = loader.loaders.items()
        return {f"{name}/{kind}": rows for name, part in parts for kind, rows in selection_of(part).items()}
    sampler = getattr(getattr(loader, "batch_sampler", None), "sampler", None)
    found = {}
    for holder in (getattr(loader, "dataset", None), sampler):
        if isinstance(holder, torch.utils.data.Subset | torch.utils.data.SubsetRandomSampler):
            rows: Any = holder.indices
            rows = np.asarray(rows.cpu() if isinstance(rows, Tensor) else rows)
            if rows.dtype.kind in "iu":  # A sum of cubes, so that their order doesn't count.
                kind = "sampler" if holder is sampler else "dataset"
                found[kind] = _hash(((rows.astype(np.uint64) + np.uint64(1)) ** 3).sum().tobytes())
    return found
