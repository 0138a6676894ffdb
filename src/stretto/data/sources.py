"""Finds the right feed for whatever was passed as a data loader."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import fields
from typing import Any

import numpy as np
import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
)

from stretto import cuda
from stretto.data.feed import Feed, ListFeed
from stretto.data.indexed import IndexedFeed
from stretto.data.loader import Loader, loader_feed
from stretto.data.mixture import Mixture
from stretto.data.order import BatchSamplerOrder, DatasetOrder, Order, SamplerOrder, nested_samplers
from stretto.data.reading import SampleReader
from stretto.data.stream import Stream, StreamFeed
from stretto.data.streamed import StreamedFeed
from stretto.data.workers import WorkerOptions, can_pin, keep_garbage_from_forks
from stretto.errors import ConfigError
from stretto.seeding import CPU
from stretto.torch_private.data_loading import is_stock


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

    What the source draws on `device` is seeded as its draws on the host are.
    """
    _check_source(source, name)
    if cuda.is_gpu(device):
        keep_garbage_from_forks()
    if isinstance(source, Stream):
        return StreamFeed(source, seed=seed, name=name, rank=rank, device=device)
    if type(source) in (list, tuple):
        return ListFeed(source, name)
    pin = (pin_memory or (is_stock(source) and source.pin_memory)) and can_pin()
    if _iterates_like(source, Loader):
        return loader_feed(
            source, seed=seed, name=name, rank=rank, world_size=world_size, pin_memory=pin, device=device
        )
    if not is_stock(source) or isinstance(source.dataset, IterableDataset):
        # Only workers' batches are sure to be on the host; others are pinned if the user asked for it.
        pin = pin and is_stock(source) and bool(source.num_workers or source.pin_memory)
        return StreamedFeed(
            source, seed=seed, name=name, rank=rank, world_size=world_size, pin_memory=pin, device=device
        )
    order, batch_size, drop_last = _batching(source, seed, name, world_size, device)
    return IndexedFeed(
        SampleReader(source.dataset, source.collate_fn, batched=source.batch_sampler is not None),
        order,
        batch_size=batch_size,
        drop_last=drop_last,
        workers=WorkerOptions(**{field.name: getattr(source, field.name) for field in fields(WorkerOptions)}),
        can_transform=False,
        seed=seed,
        name=name,
        rank=rank,
        world_size=world_size,
        pin_memory=pin,
        device=device,
    )


def _batching(
    loader: DataLoader[Any], seed: int, name: str, world_size: int, device: torch.device
) -> tuple[Order, int | None, bool]:
    """A stock loader's order, global batch size and drop_last."""
    batches: Any = loader.batch_sampler
    if batches is None:
        return _order(loader.sampler, seed, name, world_size, device), None, False
    if type(batches) is not BatchSampler:
        _check_global(batches, name, world_size)
        return BatchSamplerOrder(batches, seed, device), None, False
    per_process = loader.batch_size is not None or _iterates_like(batches.sampler, DistributedSampler)
    batch_size = batches.batch_size * (world_size if per_process else 1)
    return _order(batches.sampler, seed, name, world_size, device), batch_size, batches.drop_last


def _order(sampler: Any, seed: int, name: str, world_size: int, device: torch.device) -> Order:
    if _iterates_like(sampler, SequentialSampler):
        return DatasetOrder(sampler.data_source, False, seed)
    if _iterates_like(sampler, DistributedSampler):
        return DatasetOrder(sampler.dataset, sampler.shuffle, seed)
    if _iterates_like(sampler, RandomSampler) and not sampler.replacement and len(sampler) == len(sampler.data_source):
        return DatasetOrder(sampler.data_source, True, seed)
    _check_global(sampler, name, world_size)
    return SamplerOrder(sampler, seed, device)


def _iterates_like(value: object, stock: Any) -> bool:
    return isinstance(value, stock) and type(value).__iter__ is stock.__iter__


def _check_global(sampler: object, name: str, world_size: int) -> None:
    for each in nested_samplers(sampler):
        replicas = getattr(each, "num_replicas", 1)
        if world_size > 1 and isinstance(replicas, int) and replicas > 1:
            raise ConfigError(
                f"The {type(each).__name__} in {name} keeps one share in {replicas}, but a custom sampler is taken as "
                "global and shared out again, so most samples would be lost. Build it with num_replicas=1, rank=0."
            )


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
