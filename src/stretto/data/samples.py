"""`BatchSpec(split="samples")`: a loader that hands on its samples, so that any share of them can be collated again."""

import copy
import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from stretto.core.seeding import GlobalGenerators, derive_seed
from stretto.data.loader import Loader, collate_fn_of
from stretto.data.own_generators import OwnGenerators
from stretto.torch_private.data_loading import is_stock

Collate = Callable[[list[Any]], Any]


class Collated:
    """A batch, and the samples that it was made of. It is not a container, so `flatten` takes it for a leaf."""

    def __init__(self, batch: Any, samples: list[Any], seed: int) -> None:
        self.batch, self.samples, self.seed = batch, samples, seed

    def rows(self, rows: slice, collate: Collate, device: torch.device) -> "Collated":
        """Some of the samples, collated by themselves under a seed of their own."""
        samples, seed = self.samples[rows], derive_seed(self.seed, rows.start, rows.stop)
        with GlobalGenerators(device).seeded(seed), OwnGenerators(collate).seeded(seed):
            return Collated(collate(_copies(samples)), samples, seed)


def without_samples(drawn: Any) -> Any:
    """The batch alone, whether or not its samples were kept."""
    return drawn.batch if type(drawn) is Collated else drawn


@dataclass(frozen=True)
class _KeepingSamples:
    collate: Collate

    def __call__(self, samples: list[Any]) -> Collated | None:
        batch = self.collate(_copies(samples))
        kept = [sample for sample in samples if sample is not None]  # One that couldn't be read has no weight.
        return None if batch is None else Collated(batch, kept, random.getrandbits(63))


def collator_of(loader: Any) -> Collate | None:
    """The loader's collate function, or None if its batches come ready made."""
    if isinstance(loader, Loader):
        return collate_fn_of(loader)
    return loader.collate_fn if is_stock(loader) and loader.batch_sampler is not None else None


def keeping_samples(loader: Any) -> Any:
    """A copy of `loader` that gives `Collated` batches, if it collates."""
    if (collate := collator_of(loader)) is None:
        return loader
    twin = copy.copy(loader)
    twin.collate_fn = _KeepingSamples(collate)
    return twin


def _copies(samples: list[Any]) -> list[Any]:
    """Shallow copies of the samples, because many collators remove fields from those that they are given."""
    return [copy.copy(sample) if hasattr(sample, "pop") else sample for sample in samples]
