"""`Loader`, which says how a dataset is batched."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, default_collate

from stretto.arguments import count
from stretto.data.feed import Feed, Transform, length_of
from stretto.data.indexed import IndexedFeed, check_function
from stretto.data.mixture import Mixture, MixtureFeed, MixtureOrder, collate_alike
from stretto.data.order import DatasetOrder
from stretto.data.reading import SampleReader
from stretto.data.workers import WorkerOptions
from stretto.errors import ConfigError
from stretto.seeding import CPU


class Loader:
    """Batches a dataset so that every batch depends only on the seed, the epoch and its position.

    The torch, NumPy and Python generators are seeded for each batch, so the number of workers never changes a result.
    Outside a Trainer a Loader can be iterated like any other: the seed is 0, and each pass is the next epoch.

    Args:
        dataset: Anything with `__len__` and `__getitem__`. A TensorDataset, or a Subset of one, is batched straight
            from its tensors and needs no workers, unless there is a `transform` or a `collate_fn`. Or a `Mixture`,
            which is endless and always shuffled.
        batch_size: Samples in a batch, over all processes.
        shuffle: Whether each epoch has its own random order.
        drop_last: Whether to leave out an epoch's last batch if it is short.
        num_workers: Processes that read batches ahead. With 0, the training process reads them.
        transform: Maps a sample to a sample, before collation.
        collate_fn: Maps a list of samples to a batch, or to None to drop it. The default is torch's `default_collate`.

    Example:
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
        feed = loader_feed(self, seed=0, name="this Loader", rank=0, world_size=1, pin_memory=False)
        feed.start_epoch(self._passes)
        self._passes += 1
        return _rest_of_epoch(feed)


def collate_fn_of(loader: Loader) -> Callable[[list[Any]], Any]:
    if loader.collate_fn is not None:
        return loader.collate_fn
    return collate_alike if isinstance(loader.dataset, Mixture) else default_collate


def loader_feed(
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
