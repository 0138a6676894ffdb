"""`Loader`, and `open_feed`, which chooses the feed for a Loader or for any other source of batches."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import fields
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils.data import (
    BatchSampler,
    ConcatDataset,
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    Subset,
    default_collate,
)

from stretto import cuda
from stretto.arguments import count
from stretto.core.seeding import CPU, derive_seed
from stretto.data.combined import Combined, CombinedFeed
from stretto.data.dealing import ListFeed
from stretto.data.feed import Feed, Transform, length_of
from stretto.data.indexed import IndexedFeed, check_function
from stretto.data.iterable import IterableFeed
from stretto.data.mixture import Mixture, MixtureFeed, MixtureOrder, collate_alike
from stretto.data.order import BatchSamplerOrder, DatasetOrder, Order, SamplerOrder
from stretto.data.reading import SampleReader
from stretto.data.stream import Stream, StreamFeed
from stretto.data.workers import WorkerOptions, can_pin, keep_garbage_from_forks
from stretto.errors import ConfigError
from stretto.torch_private.data_loading import is_stock


class Loader:
    """Makes batches from a dataset, in such a way that a run can resume exactly at any batch.

    Each batch depends only on the Trainer's seed, the epoch and the batch's position. The torch, NumPy and Python
    generators are seeded for each batch, so the number of workers never changes a result.

    You can also iterate over a Loader outside a Trainer. The seed is then 0, and each pass is the next epoch.

    Args:
        dataset: Any object with `__len__` and `__getitem__`, or a `Mixture`, which is endless and always shuffled. A
            `TensorDataset`, or a `Subset` of one, is sliced directly and needs no workers, unless there is a
            `transform` or a `collate_fn`.
        batch_size: The number of samples in a batch, over all processes together.
        shuffle: Whether each epoch has a new random order.
        drop_last: Whether to leave out an epoch's last batch if it is short.
        num_workers: How many worker processes read batches ahead. With 0, the training process reads them.
        transform: A function that is applied to each sample before the samples are collated.
        collate_fn: A function that turns a list of samples into a batch. It may return None to drop the batch. The
            default is the dataset's own `collate` method if it has one, and otherwise torch's `default_collate`. That
            method is also found inside a `Subset`, a `ConcatDataset` or a `Mixture`.

    Examples:
        >>> [batch.tolist() for batch in Loader(range(5), batch_size=2, transform=lambda x: 10 * x)]
        [[0, 10], [20, 30], [40]]
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int,
        shuffle: bool = False,
        drop_last: bool = False,
        num_workers: int = 0,
        transform: Transform | None = None,
        collate_fn: Callable[[list[Any]], Any] | None = None,
    ) -> None:
        _check_dataset(dataset)
        check_function("transform", transform, "a sample to a sample")
        check_function("collate_fn", collate_fn, "a list of samples to a batch")
        self.dataset = dataset
        self.batch_size = count(batch_size, "batch_size")
        self.shuffle = shuffle
        self.drop_last = drop_last
        self.num_workers = count(num_workers, "num_workers", least=0)
        self.transform = transform
        self.collate_fn = collate_fn
        self._passes = 0

    def __len__(self) -> int:
        if isinstance(self.dataset, Mixture):
            raise TypeError("A Loader of a Mixture is endless, and has no len().")
        batches, rest = divmod(len(self.dataset), self.batch_size)
        return batches + (rest > 0 and not self.drop_last)

    def __iter__(self) -> Iterator[Any]:
        feed = _loader_feed(self, seed=0, name="this Loader", rank=0, world_size=1, pin_memory=False)
        feed.start_epoch(self._passes)
        self._passes += 1
        return _rest_of_epoch(feed)


def collate_fn_of(loader: Loader) -> Callable[[list[Any]], Any]:
    if loader.collate_fn is not None:
        return loader.collate_fn
    return _own_collate(loader.dataset) or (collate_alike if isinstance(loader.dataset, Mixture) else default_collate)


def _own_collate(dataset: Any) -> Callable[[list[Any]], Any] | None:
    """The dataset's `collate`, or else the one that the datasets inside it share."""
    if callable(collate := getattr(dataset, "collate", None)):
        return collate  # type: ignore[no-any-return]
    if isinstance(dataset, Subset):
        return _own_collate(dataset.dataset)
    if not isinstance(dataset, ConcatDataset | Mixture):
        return None
    first, *others = map(_own_collate, dataset.sources.values() if isinstance(dataset, Mixture) else dataset.datasets)
    if any(getattr(other, "__func__", other) != getattr(first, "__func__", first) for other in others):
        raise ConfigError(
            f"The datasets in this {type(dataset).__name__} do not all have the same collate. Pass the Loader a "
            "collate_fn that suits them all. To mix Chats with rows of one length, use Packed(chats, length)."
        )
    return first


def _loader_feed(
    loader: Loader, *, seed: int, name: str, rank: int, world_size: int, pin_memory: bool, device: torch.device = CPU
) -> Feed:
    mixed = isinstance(loader.dataset, Mixture)
    return (MixtureFeed if mixed else IndexedFeed)(
        SampleReader(loader.dataset, collate_fn_of(loader), loader.transform),
        MixtureOrder(loader.dataset, seed) if mixed else DatasetOrder(loader.dataset, loader.shuffle, seed),
        batch_size=loader.batch_size,
        drop_last=loader.drop_last,
        workers=WorkerOptions(loader.num_workers),
        can_transform=True,
        seed=seed,
        name=name,
        rank=rank,
        world_size=world_size,
        pin_memory=pin_memory,
        device=device,
    )


def _rest_of_epoch(feed: Feed) -> Iterator[Any]:
    try:
        while not feed.exhausted:
            if (batch := feed.draw()) is not None:
                yield batch
    finally:
        feed.close()


def _check_dataset(dataset: object) -> None:
    kind = type(dataset).__name__
    if isinstance(dataset, Mixture):
        return
    if isinstance(dataset, Loader | DataLoader):
        raise ConfigError(
            f"Loader takes a dataset, not a {kind}. Pass its .dataset, or give it to the Trainer as it is."
        )
    if isinstance(dataset, str | bytes):
        raise ConfigError(f"Loader takes a dataset, not a {kind}. Load the data first, and pass its samples.")
    if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__getitem__") or length_of(dataset) is None:
        raise ConfigError(
            f"Loader reads samples by index, so it needs a dataset with __len__ and __getitem__, which {kind} is not. "
            "For an IterableDataset, give the Trainer torch.utils.data.DataLoader(dataset, batch_size=...)."
        )


def open_feed(
    source: Any,
    *,
    seed: int,
    name: str,
    rank: int = 0,
    world_size: int = 1,
    pin_memory: bool = False,
    device: torch.device = CPU,
) -> Feed:
    """This process's feed from `source`, the argument called `name`. No sample is read.

    Random numbers that the source draws on `device` are seeded, just like those that it draws on the host.
    """
    _check_source(source, name)
    if cuda.is_gpu(device):
        keep_garbage_from_forks()
    if isinstance(source, Combined):
        open_part = partial(open_feed, rank=rank, world_size=world_size, pin_memory=pin_memory, device=device)
        feeds = {
            key: open_part(loader, seed=derive_seed(seed, "combined", key), name=f"{name}[{key!r}]")
            for key, loader in source.loaders.items()
        }
        return CombinedFeed(feeds, source.until, name, world_size)
    if isinstance(source, Stream):
        return StreamFeed(source, seed=seed, name=name, rank=rank, world_size=world_size, device=device)
    if type(source) in (list, tuple):
        return ListFeed(source, name)
    pin = (pin_memory or (is_stock(source) and source.pin_memory)) and can_pin()
    if _iterates_like(source, Loader):
        return _loader_feed(
            source, seed=seed, name=name, rank=rank, world_size=world_size, pin_memory=pin, device=device
        )
    if not is_stock(source) or isinstance(source.dataset, IterableDataset):
        # Only workers' batches are sure to be on the host; others are pinned if the user asked for it.
        pin = pin and is_stock(source) and bool(source.num_workers or source.pin_memory)
        return IterableFeed(
            source, seed=seed, name=name, rank=rank, world_size=world_size, pin_memory=pin, device=device
        )
    order, batch_size, drop_last = _batching(source, seed, world_size, device)
    return IndexedFeed(
        SampleReader(source.dataset, source.collate_fn, batched=source.batch_sampler is not None),
        order,
        batch_size=batch_size,
        drop_last=drop_last,
        workers=WorkerOptions(**{field.name: getattr(source, field.name) for field in fields(WorkerOptions)}),
        can_transform=False,
        sized_by_sampler=batch_size is not None and not _is_per_process(source),
        seed=seed,
        name=name,
        rank=rank,
        world_size=world_size,
        pin_memory=pin,
        device=device,
    )


def _batching(
    loader: DataLoader[Any], seed: int, world_size: int, device: torch.device
) -> tuple[Order, int | None, bool]:
    """A stock loader's order, global batch size and drop_last."""
    batches: Any = loader.batch_sampler
    if batches is None:
        return _order(loader.sampler, seed, device), None, False
    if type(batches) is not BatchSampler:
        return BatchSamplerOrder(batches, seed, device), None, False
    batch_size = batches.batch_size * (world_size if _is_per_process(loader) else 1)
    return _order(batches.sampler, seed, device), batch_size, batches.drop_last


def _is_per_process(loader: Any) -> bool:
    return loader.batch_size is not None or _iterates_like(loader.batch_sampler.sampler, DistributedSampler)


def _order(sampler: Any, seed: int, device: torch.device) -> Order:
    if _iterates_like(sampler, SequentialSampler):
        return DatasetOrder(sampler.data_source, False, seed)
    if _iterates_like(sampler, DistributedSampler):
        return DatasetOrder(sampler.dataset, sampler.shuffle, seed)
    if _iterates_like(sampler, RandomSampler) and not sampler.replacement and len(sampler) == len(sampler.data_source):
        return DatasetOrder(sampler.data_source, True, seed)
    return SamplerOrder(sampler, seed, device)


def _iterates_like(value: object, stock: Any) -> bool:
    return isinstance(value, stock) and type(value).__iter__ is stock.__iter__


def _check_source(source: Any, name: str) -> None:
    kind = type(source).__name__
    if isinstance(source, torch.Tensor | np.ndarray):
        raise ConfigError(
            f"{name} is a {kind}, not an iterable of batches. "
            f"Pass {name}=Loader(TensorDataset(inputs, targets), batch_size=...)."
        )
    if isinstance(source, DataLoader) and isinstance(getattr(source, "dataset", None), Mixture):
        raise ConfigError(f"A DataLoader can't read a Mixture. Pass {name}=Loader(mixture, batch_size=...).")
    if _is_dataset(source):
        raise ConfigError(
            f"{name} is a dataset ({kind}), which gives samples, not batches. "
            f"Pass {name}=Loader(dataset, batch_size=...)."
        )
    if isinstance(source, str | bytes | os.PathLike | Mapping) or not isinstance(source, Iterable):
        call = " If this function makes one, call it." if callable(source) else ""
        call += " To read several loaders side by side, pass Combined({...})." * isinstance(source, Mapping)
        raise ConfigError(f"{name} must be a Loader, a DataLoader or another iterable of batches, not a {kind}.{call}")
    if type(source) in (list, tuple):
        for item in source:
            if item is None or isinstance(item, Loader | DataLoader):
                raise ConfigError(
                    f"{name} is a {kind} that holds a {type(item).__name__} where a batch should be. "
                    "Pass one loader, or only batches."
                )


def _is_dataset(source: object) -> bool:
    if isinstance(source, IterableDataset | Mapping):
        return False
    # Hugging Face datasets and many hand-written ones do not derive from torch's class.
    indexed_only = hasattr(source, "__getitem__") and not isinstance(source, Iterable)
    return isinstance(source, Dataset) or hasattr(source, "__getitems__") or indexed_only
