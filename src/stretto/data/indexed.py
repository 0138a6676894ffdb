"""The feed for a dataset that is read by index, whose every batch follows from a seed, an epoch and a position."""

import pickle
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch.utils.data import default_collate

from stretto.arguments import count
from stretto.core.seeding import GlobalGenerators, derive_seed
from stretto.data.comparing import EXAMPLES, Digests, Sharers, digests, repeatable, spread
from stretto.data.feed import Feed, Transform, call_set_epoch, length_of, reads_data
from stretto.data.order import Indices, Order, SamplerOrder
from stretto.data.own_generators import OwnGenerators
from stretto.data.reading import SampleReader, TensorReader
from stretto.data.workers import ReadingWorkers, Task, WorkerOptions, pinned
from stretto.errors import ConfigError


class IndexedFeed(Feed):
    """Cuts `order` into global batches and reads this process's share of each.

    `batch_size` is None if a batch sampler makes the batches, or if each index names a whole batch. With
    `sized_by_sampler` it is that of a batch sampler, whose batches are cut only among the processes that hold the same.
    """

    def __init__(
        self,
        reader: SampleReader,
        order: Order,
        *,
        batch_size: int | None,
        drop_last: bool,
        workers: WorkerOptions,
        can_transform: bool,
        seed: int,
        name: str,
        rank: int,
        world_size: int,
        pin_memory: bool,
        device: torch.device,
        sized_by_sampler: bool = False,
    ) -> None:
        super().__init__(name)
        self.can_resize, self.can_transform = batch_size is not None, can_transform
        self._reader, self._order, self._options = reader, order, workers
        self._sized_by_sampler, self._global_size = sized_by_sampler, batch_size or world_size
        self._drop_last, self._pin = drop_last, pin_memory
        self._seed, self._rank, self._world_size = seed, rank, world_size
        self._generators = GlobalGenerators(device)
        self._own_generators = OwnGenerators()
        self._length = length_of(reader.dataset)
        self._epoch: int | None = None
        self._position = self._drawn = self._drawn_from = 0
        self._tensors: TensorReader | None = None
        self._workers: ReadingWorkers | None = None
        self._workers_in_step = False
        self._workers_transform: bytes | None = None
        self._workers_summary: object = None
        self._holders, self._most_readers = list(range(world_size)), world_size
        self._share_among(self._holders)

    def compare(self, sharers: Sharers) -> None:
        found = sharers.on_each(self._preview)
        samples = repeatable([reading for _, reading in found])
        self._share_among(sharers.holders([(facts, own) for (facts, _), own in zip(found, samples, strict=True)]))

    @reads_data
    def _preview(self) -> tuple[object, list[tuple[Digests, Digests]]]:
        """The lengths and the first indices, and the digests of a few samples, each read twice under one seed."""
        dataset, seed = self._reader.dataset, derive_seed(self._seed, "epoch", 0)
        with self._generators.seeded(seed):
            call_set_epoch(dataset, 0)
        keys, reader = self._order.preview(), SampleReader(dataset, digests, batched=self._reader.batched)
        tasks: list[Task] = [([keys[place]], derive_seed(seed, place)) for place in spread(len(keys)) for _ in range(2)]
        # The other samples decide if one can't be read. It fails again at the step that needs it.
        reads = self._read_aside(reader, tasks, seed)
        found: list[Digests] = [[] if isinstance(read, Exception) else read for read in reads]
        return (length_of(dataset), digests(keys)), list(zip(found[::2], found[1::2], strict=True))

    def _read_aside(self, reader: SampleReader, tasks: Sequence[Task], seed: int) -> list[Any]:
        """Each task's batch, or the error that reading it raised. The position stays as it is."""
        own, found = reader.own_generators(), list[Any]()
        with ExitStack() as held:
            workers = None
            if tasks and self.has_workers:
                # A dataset may open its files on the first read, and must not do so before its workers are forked.
                workers = ReadingWorkers(reader, iter(tasks), replace(self._options, num_workers=1), seed, False)
                held.callback(workers.close)
            for indices, task_seed in tasks:
                try:
                    with self._generators.seeded(task_seed), own.seeded(task_seed):
                        found.append(reader.read(indices) if workers is None else next(workers))
                except Exception as error:
                    found.append(error.with_traceback(None))
        return found

    def _share_among(self, holders: list[int]) -> None:
        """Cut the batches among the ranks that hold this data. Together they read their part of the global batch."""
        if self._sized_by_sampler:
            self._global_size = self._global_size * len(self._holders) // len(holders)
        self._holders, self.shared = holders, len(holders) == self._world_size
        size, extra = divmod(self._global_size, self._world_size)
        self._size, self._workers_in_step = max(sum(size + (rank < extra) for rank in holders), 1), False

    @property
    def next_batch_size(self) -> int:
        """The samples in the next global batch, which may be short."""
        return len(self._order.batch_at(self._position, self._size))

    def read_on_first(self, processes: int) -> None:
        """From the next batch on, give shares only to that many of the processes."""
        if processes != self._most_readers:
            self._most_readers, self._workers_in_step = processes, False

    @property
    def dataset(self) -> Any:
        return self._reader.dataset

    @reads_data
    def start_epoch(self, epoch: int) -> None:
        dataset = self._reader.dataset
        with self._generators.seeded(derive_seed(self._seed, "epoch", epoch)):
            announced = call_set_epoch(dataset, epoch)
        length = length_of(dataset)
        is_stale = self._workers is not None and self._workers_summary != self._reader.summary()
        if announced or is_stale or length != self._length or not self._options.persistent_workers:
            self.close()  # Workers hold copies of the dataset as it was.
        self._epoch, self._length, self._position, self._drawn = epoch, length, 0, 0
        self._workers_in_step = False
        self._tensors, self._own_generators = TensorReader.replacing(self._reader), self._reader.own_generators()
        self._order.begin(epoch)
        self.exhausted = not self._has_batch_at(0)

    @reads_data
    def draw(self) -> Any:
        if self.exhausted:
            return None
        start, share, end = self._cut(self._position)
        if self._tensors is None and self._options.num_workers:
            batch = self._receive()
        elif not len(share):
            batch = None
        else:
            batch = self._read(start, share) if self._tensors is None else self._tensors.read(share)
            if self._pin:
                batch = self._pinned(batch)
        self._drawn_from, self.drawn_indices = start, share if self._reader.batched else None
        self.drawn_samples = len(share) if self._reader.batched else None
        self._advance(end)
        return batch

    def pass_over(self, batches: int) -> int:
        """Skip batches without reading them."""
        first, self._workers_in_step = self._drawn, False
        while not self.exhausted and self._drawn - first < batches:
            self._advance(self._cut(self._position)[2])
        return self._drawn - first

    def _advance(self, end: int) -> None:
        self._position, self._drawn = end, self._drawn + 1
        self._order.advance(end)
        if not self._has_batch_at(end):
            self.exhausted = True
            if not self._options.persistent_workers:
                self.close()

    @property
    def is_repeatable(self) -> bool:
        return not isinstance(self._order, SamplerOrder) or self._order.is_stock

    @property
    def collates_in_order(self) -> bool:
        return self._reader.collate_fn is default_collate

    @property
    def collator(self) -> Callable[[list[Any]], Any] | None:
        return self.collate or (self._reader.collate_fn if self._reader.batched else None)

    @reads_data
    def drawn_again(self) -> list[Any]:
        with self._seeded_at(self._drawn_from):
            samples: list[Any] = replace(self._reader, collate_fn=list).read(self.drawn_indices)
        return samples

    def drawn_singly(self) -> list[Any]:
        samples = self.drawn_again()
        with self._seeded_at(self._drawn_from):
            return [self._reader.collate_fn([sample]) for sample in samples]

    @property
    def has_workers(self) -> bool:  # type: ignore[override]
        return bool(self._options.num_workers) and TensorReader.replacing(self._reader) is None

    @reads_data
    def examples(self, times: int) -> list[Any]:
        if self._epoch is None:
            with self._generators.seeded(derive_seed(self._seed, "epoch", 0)):
                call_set_epoch(self.dataset, 0)
        keys = self._example_keys()
        # A batch has two samples that lie far apart, so that sorted data gives it two classes.
        batches = -(-len(keys) // 2) if self._reader.batched else len(keys)
        found = self._read_aside(self._reader, [(keys[first::batches], first) for first in range(batches)] * times, 0)
        return [] if any(isinstance(read, Exception) for read in found) else found

    def _example_keys(self) -> list[Any]:
        return spread(len(self.dataset), EXAMPLES)

    @property
    def steps_per_epoch(self) -> int | None:
        left = self._order.batches_left(self._position, self._size, self._drop_last)
        if left is None or self._epoch is None:
            return left
        return self._drawn if self.exhausted else self._drawn + max(left, 1)

    @property
    def batch_size(self) -> int | None:
        return self._global_size if self.can_resize else None

    @batch_size.setter
    def batch_size(self, size: int) -> None:
        if not self.can_resize:
            raise self._cannot_resize()
        size = count(size, "The batch size")
        # `exhausted` stands, as the loop has acted on it. So a batch that was promised is still drawn, short if the
        # new size is more than remains, even under drop_last.
        if size != self._global_size:
            self._global_size = size
            self._share_among(self._holders)

    @property
    def transform(self) -> Transform | None:
        return self._reader.transform

    @transform.setter
    def transform(self, transform: Transform | None) -> None:
        if not self.can_transform:
            raise self._cannot_transform()
        check_function("transform", transform, "a sample to a sample")
        if transform is self._reader.transform:
            self.refresh()
            return
        self.close()
        self._reader = replace(self._reader, transform=transform)
        self._tensors, self._own_generators = TensorReader.replacing(self._reader), self._reader.own_generators()

    def refresh(self) -> None:
        if self._workers is not None:
            now = _pickled(self._reader.transform)
            if now is None or now != self._workers_transform:
                self.close()

    def close(self) -> None:
        if self._workers is not None:
            workers, self._workers = self._workers, None
            workers.close()

    def why_empty(self) -> str:
        if self._length == 0:
            return f"The dataset of {self.name} has no samples. Check its path, split and filters."
        samples = len(self._order.batch_at(0, self._size))
        if samples:
            return (
                f"{self.name} has {samples} samples, fewer than one batch of {self._size}, and drop_last=True drops "
                "them all. Use a smaller batch size or drop_last=False."
            )
        again = " It must start again each time it is iterated." if isinstance(self._order, SamplerOrder) else ""
        return f"The sampler of {self.name} gave no indices. Check what it draws from.{again}"

    @reads_data
    def state_dict(self) -> dict[str, Any]:
        return {
            "kind": "indexed",
            "length": self._length,
            "epoch": self._epoch,
            "samples": self._position,
            "batches": self._drawn,
            "exhausted": self.exhausted,
            "holders": None if self.shared else self._holders,
            **self._order.state_dict(),
        }

    @reads_data
    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._check_saved("kind", state.get("kind"), "indexed")
        self._order.load_state_dict(state)
        self._share_among(list(state["holders"] or range(self._world_size)))
        if state["epoch"] is None:
            self._epoch, self._position, self._drawn, self.exhausted = None, 0, 0, True
            return
        self.start_epoch(state["epoch"])
        self._check_saved("number of samples", state["length"], self._length)
        self._position, self._drawn, self.exhausted = state["samples"], state["batches"], state["exhausted"]
        if not self.exhausted:
            self._order.advance(self._position)
            if not self._order.reaches(self._position + 1):
                self._check_saved("sampler's length", f"over {self._position}", "less")

    def _has_batch_at(self, position: int) -> bool:
        return self._order.reaches(position + (self._size if self._drop_last else 1))

    def _cut(self, position: int) -> tuple[int, Indices, int]:
        """Where this process's share of the batch at `position` starts, its indices, and where the batch ends."""
        indices = self._order.batch_at(position, self._size)
        if len(self._holders) == 1:
            return position, indices, position + len(indices)
        readers = min(len(self._holders), self._most_readers)
        (size, extra), place = divmod(len(indices), readers), self._holders.index(self._rank)
        offset = place * size + min(place, extra)
        return position + offset, indices[offset : offset + size + (place < extra)], position + len(indices)

    def _seed_at(self, position: int) -> int:
        assert self._epoch is not None
        return derive_seed(self._seed, "batch", self._epoch, position, *([] if self.shared else [self._rank]))

    @contextmanager
    def _seeded_at(self, position: int) -> Iterator[None]:
        seed = self._seed_at(position)
        with self._generators.seeded(seed), self._own_generators.seeded(seed):
            yield

    def _read(self, start: int, share: Indices) -> Any:
        with self._seeded_at(start):
            return self._reader.read(share)

    def _pinned(self, batch: Any) -> Any:
        try:
            return pinned(batch)
        except RuntimeError:  # The data is on the device already.
            self._pin = False
            return batch

    def _tasks(self, position: int) -> Iterator[Task]:
        # Weak, or the running workers would keep an abandoned feed alive, and so themselves.
        feed: IndexedFeed = weakref.proxy(self)

        def tasks(position: int) -> Iterator[Task]:
            while True:
                start, share, position = feed._cut(position)
                yield share, feed._seed_at(start)
                if not feed._has_batch_at(position):
                    return

        return tasks(position)

    def _receive(self) -> Any:
        try:
            if self._workers is None:
                seed = derive_seed(self._seed_at(self._position), "workers", self._rank)
                self._workers = ReadingWorkers(
                    self._reader, self._tasks(self._position), self._options, seed, self._pin
                )
                self._workers_transform = _pickled(self._reader.transform)
                self._workers_summary = self._reader.summary() if self._options.persistent_workers else None
            elif not self._workers_in_step:
                self._workers.assign(self._tasks(self._position))
            self._workers_in_step = True
            return next(self._workers)
        except BaseException:
            self.close()  # They have moved past the batch that failed, and the position has not.
            raise


def check_function(what: str, value: object, maps: str) -> None:
    if value is not None and not callable(value):
        raise ConfigError(f"{what} must be None or one function from {maps}, not a {type(value).__name__}.")


def _pickled(transform: Transform | None) -> bytes | None:
    try:
        return pickle.dumps(transform)
    except Exception:  # Pickling runs the user's code, and fails with many types of error.
        return None
