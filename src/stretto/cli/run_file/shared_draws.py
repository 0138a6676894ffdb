"""Tells whether an evaluation set was drawn from the same random numbers as the training set.

Every key of a run file is built from one seed, which a random split needs: both loaders must cut the data alike. But
data that is made at random then comes out the same for both.
"""

import copy
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sized
from contextlib import suppress
from functools import cache, partial
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset

from stretto import Loader
from stretto.core.checksums import raw_bytes
from stretto.core.seeding import GlobalGenerators, derive_seed
from stretto.core.trees import flatten
from stretto.data import Combined

_COMPARED = 16
_MOST_SEARCHED = 10_000

_Sample = dict[int, Hashable]
"""A fingerprint of each of a sample's fields, by position."""


def drawn_apart(train: Any, evaluation: Any, build_again: Callable[[], Any]) -> Any:
    """`evaluation`, with each loader that repeats the training set's draws replaced by one from another seed."""
    again = cache(build_again)
    if isinstance(evaluation, Mapping):
        return {
            name: drawn_apart(train, loader, partial(lambda name: again()[name], name))
            for name, loader in evaluation.items()
        }
    if not (fields := _repeated_fields(_samples(train, _COMPARED), _samples(evaluation, _COMPARED, 1))):
        return evaluation
    # If another seed gives training samples too, the file chooses among fixed data, and means to evaluate on those.
    redrawn = {item for sample in _samples(again(), _COMPARED, 1) for item in sample.items()}
    for sample in _samples(train, _MOST_SEARCHED):
        if not (fields := fields - {field for field, _ in redrawn.intersection(sample.items())}):
            return evaluation
    return again()


def _repeated_fields(first: Iterator[_Sample], second: Iterator[_Sample]) -> set[int]:
    """Those that are mostly equal at the same index. Each value counts once, because labels match by chance."""
    pairs = list(zip(first, second, strict=False))
    equal = {item for one, other in pairs for item in one.items() & other.items()}
    return {field for field, values in Counter(field for field, _ in equal).items() if values > len(pairs) / 2}


def _samples(loader: Any, count: int, stream_seed: int = 0) -> Iterator[_Sample]:
    """The first few. A stream draws from `stream_seed` as it is read, since a run gives each its own seed too."""
    if isinstance(loader, Combined):
        for parts in zip(*(_samples(part, count, stream_seed) for part in loader.loaders.values()), strict=False):
            yield dict(enumerate(field for part in parts for field in part.values()))
        return
    data: Any = loader.dataset if isinstance(loader, Loader | DataLoader) else loader
    is_indexed = isinstance(data, Sized) and hasattr(data, "__getitem__") and not isinstance(data, IterableDataset)
    with suppress(LookupError, TypeError, NotImplementedError):  # Its keys are not positions, as in a Mixture.
        for sample in _by_index(data, count) if is_indexed else _from_copy(data, count, stream_seed):
            yield dict(enumerate(map(_fingerprint, flatten(sample)[0])))


def _by_index(data: Any, count: int) -> Iterator[Any]:
    for index in range(min(count, len(data))):
        with GlobalGenerators().seeded(index):  # So that an augmentation does the same to a sample of either set.
            sample = data[index]
        yield sample


def _from_copy(stream: Iterable[Any], count: int, seed: int) -> Iterator[Any]:
    """Reading the stream itself might use it up."""
    try:
        twin = copy.deepcopy(stream)
    except Exception:  # Copying runs the user's code, and fails with many types of error.
        return
    with GlobalGenerators().seeded(derive_seed(seed, "start")):
        samples = iter(twin)
    for index in range(count):
        with GlobalGenerators().seeded(derive_seed(seed, index)):
            found = list(islice(samples, 1))
        if not found:
            return
        yield found[0]


def _fingerprint(leaf: object) -> Hashable:
    if isinstance(leaf, torch.Tensor) and leaf.layout is torch.strided:
        return raw_bytes(leaf)
    if isinstance(leaf, np.ndarray):
        return leaf.tobytes()
    return leaf if isinstance(leaf, str | bytes | int | float | np.generic) else None
