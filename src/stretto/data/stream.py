"""`Stream`: batches that come from the model which is being trained."""

from collections import deque
from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import nullcontext
from copy import deepcopy
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stretto import arguments
from stretto.core.seeding import GlobalGenerators, derive_seed
from stretto.core.trees import flatten, map_tensors
from stretto.data.batch import own_copy
from stretto.data.feed import Feed, call_set_epoch, length_of, reads_data
from stretto.data.iterable import announce_epoch, is_cursor, is_one_shot, state_holder
from stretto.errors import CheckpointError, ConfigError, DataError

_END: Any = object()


class Stream:
    """Marks training data that the model itself produces, as in self-training or reinforcement learning.

    The Trainer normally reads ahead. From a `Stream` it reads each batch only after the previous update. The stream is
    read under the run's autocast, so the model gives it the same outputs as in the training step. Each process reads
    its own stream.

    A checkpoint holds the iterable's `state_dict()`, and any batches that have been read and not yet trained on. An
    iterable without a `state_dict` is read again from the start of the epoch when the run resumes. So it must not keep
    anything that an earlier version of the model produced.

    Args:
        iterable: Yields batches made of tensors, plain values, tuples, lists and dicts. The epoch ends when it does.
        read_ahead: How many updates earlier each batch is read. With 1, a batch is read before the update on the
            previous batch.
    """

    def __init__(self, iterable: Iterable[Any], read_ahead: int = 0) -> None:
        if isinstance(iterable, str | Mapping | Tensor | Stream) or not isinstance(iterable, Iterable):
            call = " If this function makes one, call it." * callable(iterable)
            raise ConfigError(f"Stream takes an iterable of batches, not a {type(iterable).__name__}.{call}")
        self.iterable, self.read_ahead = iterable, arguments.count(read_ahead, "Stream's read_ahead", least=0)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.iterable)

    def _source_for(self, feed: "StreamFeed") -> Iterable[Any]:
        """What the feed reads. A subclass that shares its data out, or logs, makes a source for each feed."""
        return self.iterable


class StreamFeed(Feed):
    """Reads the next batch only after an update, so it learns only then that the epoch has ended."""

    follows_model = True
    length_slack = 0

    def __init__(
        self, stream: Stream, *, seed: int, name: str, rank: int, world_size: int, device: torch.device
    ) -> None:
        super().__init__(name)
        self.seed, self.rank, self.world_size = seed, rank, world_size
        self._source, self._room = stream._source_for(self), stream.read_ahead + 1
        self.one_shot = is_one_shot(self._source)
        self._stateful = state_holder(self._source)
        self._generators = GlobalGenerators(device)
        with self._generators.seeded(seed):
            self._length = length_of(self._source)
            self.can_rewind = self._stateful is not None or not is_cursor(self._source)
        self._epoch = self._drawn = 0
        self._waiting: deque[Any] = deque()
        self._ended = True
        self._tells_samplers = True  # A run that was saved without it carries on in the order that it had.
        self._iterator: Iterator[Any] | None = None

    @reads_data
    def start_epoch(self, epoch: int) -> None:
        self._epoch, self._drawn, self._ended, self._iterator = epoch, 0, False, None
        self._waiting.clear()
        self.read_on()

    @reads_data
    def draw(self) -> Any:
        if not self._waiting:  # As in an evaluation, where there are no updates to wait for.
            self.read_on()
        batch = None
        if self._waiting:
            batch, self._drawn = self._waiting.popleft(), self._drawn + 1
        self.exhausted = self._ended and not self._waiting
        return batch

    @reads_data
    def read_on(self) -> None:
        while not self._ended and len(self._waiting) < self._room:
            batch = self._read(self._drawn + len(self._waiting))
            if batch is _END:
                self._ended, self._iterator = True, None
            else:
                self._waiting.append(self._kept(batch))
        self.exhausted = self._ended and not self._waiting

    @property
    def steps_per_epoch(self) -> int | None:
        read = self._drawn + len(self._waiting)
        if self._length is None or not read:
            return self._length
        return read if self._ended else max(self._length, read)

    def why_empty(self) -> str:
        return f"The Stream in {self.name} gave no batches. Pass an object whose __iter__ starts again each time."

    @reads_data
    def state_dict(self) -> dict[str, Any]:
        source = None if self._stateful is None else deepcopy(self._stateful.state_dict())
        position = {"epoch": self._epoch, "batches": self._drawn, "ended": self._ended, "waiting": list(self._waiting)}
        return {"kind": "stream", **position, "source": source, "tells_samplers": self._tells_samplers}

    @reads_data
    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._check_saved("kind", state.get("kind"), "stream")
        self._check_saved("use of a state_dict", state["source"] is not None, self._stateful is not None)
        self._epoch, self._drawn, self._ended = state["epoch"], state["batches"], state["ended"]
        self._waiting, self._iterator, self._tells_samplers = deque(state["waiting"]), None, state["tells_samplers"]
        self.exhausted = self._ended and not self._waiting
        if self._stateful is not None:
            self._stateful.load_state_dict(deepcopy(state["source"]))

    def _seed_at(self, index: int | str) -> int:
        return derive_seed(self.seed, "stream", self.rank, self._epoch, index)

    def _read(self, index: int) -> Any:
        with self._generators.seeded(self._seed_at(index)), self.autocast():
            if self._iterator is None:
                self._iterator = self._open(index)
            try:
                return next(self._iterator, _END)
            except BaseException:
                if isinstance(self._iterator, Generator):  # One that has raised would pass for one that has ended.
                    self._iterator = None
                raise

    def _open(self, index: int) -> Iterator[Any]:
        """An iterator whose next batch is the one at `index`."""
        state = deepcopy(self._stateful.state_dict()) if index and self._stateful is not None else None
        with self._generators.seeded(self._seed_at("start")), self.rereading() if index else nullcontext():
            # First, because it may rewind the source.
            (announce_epoch if self._tells_samplers else call_set_epoch)(self._source, self._epoch)
            self._length = length_of(self._source)
            if state is not None:
                self._stateful.load_state_dict(state)
            iterator = iter(self._source)
            for earlier in range(index if state is None else 0):
                self._generators.seed(self._seed_at(earlier))
                if next(iterator, _END) is _END:
                    raise CheckpointError(
                        f"The Stream in {self.name} ended before its position, {index} batches into epoch "
                        f"{self._epoch}. Pass the data as it was, in an object whose __iter__ starts again each time."
                    )
        return iterator

    def _kept(self, batch: Any) -> Any:
        """A copy with no graph, as a checkpoint would give it back. The source may write its next batch over it."""
        if self.keep_state and (kind := _unstorable(batch)) is not None:
            raise DataError(
                f"A checkpoint holds the Stream's next batch, and can't give back the {kind.__name__} in it. Have "
                f"{self.name} give tensors and plain values, in tuples, lists and dicts."
            )
        return own_copy(map_tensors(Tensor.detach, batch))


def _unstorable(batch: Any) -> type | None:
    """The type of the first thing in `batch` that a checkpoint would not give back, or None."""
    leaves, _ = flatten(batch, lambda node: type(node) not in (list, tuple) and not isinstance(node, Mapping))
    storable = Tensor | np.ndarray | np.generic | str | bytes | int | float | None
    return next((type(leaf) for leaf in leaves if not isinstance(leaf, storable)), None)
