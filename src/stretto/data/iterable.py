"""The feed for an iterable of batches that can't be read by index. Each process reads its own iterable."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from copy import deepcopy
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, strided
from torch.utils.data import DataLoader

from stretto.core.seeding import GlobalGenerators, derive_seed
from stretto.core.trees import flatten
from stretto.data.batch import own_copy
from stretto.data.feed import Feed, call_set_epoch, length_of, reads_data
from stretto.data.order import nested_samplers
from stretto.data.workers import Workers, iterate_afresh
from stretto.errors import CheckpointError, ConfigError, warn
from stretto.torch_private.data_loading import is_stock

_END: Any = object()


class IterableFeed(Feed):
    """Reads one batch ahead, so that the epoch ends on its last batch whatever `len(source)` claims.

    With no live iterator, after `load_state_dict` or `close`, the next read first finds its way back to the position:
    through the source's own state if that was kept, else by reading the epoch again from its start.
    """

    def __init__(
        self,
        source: Iterable[Any],
        *,
        seed: int,
        name: str,
        rank: int,
        world_size: int,
        pin_memory: bool,
        device: torch.device,
    ) -> None:
        super().__init__(name)
        self.one_shot = is_one_shot(source)
        self._source, self._loader = source, source if isinstance(source, DataLoader) else None
        self._stateful = state_holder(source)
        self._seed, self._rank, self._world_size, self._pin = seed, rank, world_size, pin_memory
        self._generators = GlobalGenerators(device)
        with self._generators.seeded(seed):
            self._length, self._is_cursor = length_of(source), is_cursor(source)
        self.can_rewind = self._stateful is not None or not self._is_cursor
        self._warned = False
        self._epoch: int | None = None
        self._drawn = 0
        self._iterator: Iterator[Any] | None = None
        self._ahead: Any = _END
        self._refills: bool | None = None  # Whether the source writes each batch over the last. Two reads tell.
        # The source's state from before the latest read. Until an epoch's first batch is drawn it stays that of the
        # epoch before: a generator that has not started yet would report a stale position.
        self._kept: dict[str, Any] | None = None
        self._source_lags = False
        self._at_end: Any = None  # Its restored state from after an epoch's end, until the next epoch is opened.

    @reads_data
    def start_epoch(self, epoch: int) -> None:
        self._let_go()
        if not self.exhausted and self._drawn:
            self._kept = None
        self._epoch, self._drawn, self.exhausted = epoch, 0, False
        self._open()

    @reads_data
    def draw(self) -> Any:
        if self._iterator is None and not self.exhausted:
            self._open()
        if self.exhausted:
            return None
        batch = self._ahead
        spared = batch if self._refills is False else own_copy(batch)
        try:
            with self._generators.seeded(self._seed_at(self._drawn + 1)):
                self._read_ahead(self._drawn + 1)
        except BaseException:
            if not self._is_cursor:  # A generator that has raised would pass for one that has ended.
                self._let_go()
            raise
        self._drawn += 1
        if self._length is not None and (self._drawn >= self._length) != self.exhausted:
            self._warn_of_length()
        if batch is None or self._ahead is None:  # A dropped batch tells nothing.
            return spared
        if self._refills is None and not self.exhausted:
            self._refills = bool(_addresses(batch) & _addresses(self._ahead))
        return spared if self._refills else batch

    @property
    def steps_per_epoch(self) -> int | None:
        if self._length is None or self._epoch is None:
            return self._length
        return self._drawn if self.exhausted else max(self._length, self._drawn + 1)

    @property
    def batch_size(self) -> int | None:
        size = None if self._loader is None else getattr(self._loader, "batch_size", None)
        return None if size is None else size * self._world_size

    @batch_size.setter
    def batch_size(self, size: int) -> None:
        raise self._cannot_resize()

    def close(self) -> None:
        # Any other iterator stays, since coming back to its position may be slow or impossible.
        if getattr(self._loader, "num_workers", 0):
            self._let_go()

    def why_empty(self) -> str:
        if self._is_cursor:
            return (
                f"{self.name} is an iterator ({type(self._source).__name__}) with no batches left: it can be read only "
                "once. Pass something that starts again each time it is iterated, such as a Loader, a list, or an "
                "object whose __iter__ makes the generator."
            )
        if self._loader is not None and getattr(self._loader, "drop_last", False):
            return (
                f"{self.name} gave no batches: its dataset is empty, or drop_last=True dropped its only batch. "
                "Use a smaller batch size or drop_last=False."
            )
        return f"{self.name} gave no batches. Check that it has data, and that its __iter__ starts again each time."

    @reads_data
    def state_dict(self) -> dict[str, Any]:
        return {
            "kind": "iterable",
            "layout": self._layout(),
            "epoch": self._epoch,
            "batches": self._drawn,
            "exhausted": self.exhausted,
            "source": deepcopy(self._kept),
            "source_at_end": deepcopy(self._state_at_end()),
        }

    @reads_data
    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._check_saved("kind", state.get("kind"), "iterable")
        kept = None if self._stateful is None else deepcopy(state["source"])
        self._let_go()
        if state["batches"] and not state["exhausted"] and kept is None:
            with self._generators.seeded(self._seed):
                self._set_epoch(state["epoch"])
            for what, now in self._layout().items():
                self._check_saved(what, state["layout"].get(what), now)
        self._epoch, self._drawn, self.exhausted = state["epoch"], state["batches"], state["exhausted"]
        self._kept, self._source_lags = kept, True
        self._at_end = None if self._stateful is None else deepcopy(state["source_at_end"])

    def mark_source(self) -> Callable[[], None]:
        if self._stateful is None or self._kept is not None:
            return super().mark_source()
        if not self.exhausted:
            raise ConfigError(
                f"{self.name} could not be put back where it is in its epoch, as a Trainer with no run_dir doesn't "
                "keep its state. Use a new Trainer."
            )
        return partial(self._stateful.load_state_dict, deepcopy(self._stateful.state_dict()))

    def _state_at_end(self) -> Any:
        """What the source takes into its next epoch. Unlike `_kept`, it is no position in this process's share."""
        if self._source_lags:
            return self._at_end
        return self._stateful.state_dict() if self.exhausted and self._kept is not None else None

    def _layout(self) -> dict[str, int | None]:
        """What must be unchanged for a replay to skip the very batches that were drawn."""
        return {
            "batch_size": getattr(self._loader, "batch_size", None),
            "num_workers": getattr(self._loader, "num_workers", None),
            "number of batches": self._length,
        }

    def _seed_at(self, index: int | str, epoch: int | None = None) -> int:
        epoch = self._epoch if epoch is None else epoch
        assert epoch is not None
        return derive_seed(self._seed, "stream", self._rank, epoch, index)

    def _open(self) -> None:
        assert self._epoch is not None
        kept = self._kept if self._source_lags else None
        try:
            with self._generators.seeded(self._seed):
                if kept is not None and not self._drawn:
                    self._finish_epoch(kept)
                    kept = None
                elif self._at_end is not None:
                    self._stateful.load_state_dict(deepcopy(self._at_end))
                self._iterator = self._iterate(self._epoch, kept)
                if kept is None:
                    self._replay(self._iterator)
                self._generators.seed(self._seed_at(self._drawn))
                self._read_ahead(self._drawn)
        except BaseException:
            self._let_go()
            raise
        self._source_lags, self._at_end = False, None
        if self.exhausted and self._drawn:
            raise self._ended_early()

    def _set_epoch(self, epoch: int) -> None:
        self._generators.seed(self._seed_at("start", epoch))
        if not call_set_epoch(self._source, epoch) and self._loader is not None:
            for part in (getattr(self._loader, "dataset", None), *nested_samplers(self._loader)[1:]):
                call_set_epoch(part, epoch)
        self._length = length_of(self._source)

    def _iterate(self, epoch: int, kept: Mapping[str, Any] | None) -> Iterator[Any]:
        self._set_epoch(epoch)  # First, because set_epoch may rewind the source.
        if kept is not None:
            self._stateful.load_state_dict(deepcopy(kept["state"]))
        if self._loader is not None and is_stock(self._loader):
            return iterate_afresh(self._loader, self._pin)
        return iter(self._source)

    def _replay(self, iterator: Iterator[Any]) -> None:
        for index in range(self._drawn):
            self._generators.seed(self._seed_at(index))
            if next(iterator, _END) is _END:
                raise self._ended_early()

    def _finish_epoch(self, kept: Mapping[str, Any]) -> None:
        """Let a source saved at its last batch find that it has ended, as it did in the unbroken run."""
        iterator = self._iterate(kept["epoch"], kept)
        self._generators.seed(self._seed_at(kept["batch"], kept["epoch"]))
        if next(iterator, _END) is not _END:  # It had already turned to the next epoch, so undo that read.
            del iterator
            self._stateful.load_state_dict(deepcopy(kept["state"]))

    def _read_ahead(self, index: int) -> None:
        assert self._iterator is not None
        kept = self._kept if index == 0 else None
        if index and self.keep_state and self._stateful is not None:
            kept = {"epoch": self._epoch, "batch": index, "state": deepcopy(self._stateful.state_dict())}
        batch = next(self._iterator, _END)
        self._ahead, self._kept = batch, kept
        if batch is _END:
            self.exhausted = True
            self._let_go()

    def _let_go(self) -> None:
        iterator, self._iterator, self._ahead = self._iterator, None, _END
        if iterator is not None and not self.exhausted:
            self._source_lags = True
        if isinstance(iterator, Workers):
            iterator.close()

    def _ended_early(self) -> CheckpointError:
        return CheckpointError(
            f"{self.name} ended before the saved position, {self._drawn} batches into epoch {self._epoch}. "
            "Pass the data as it was, or start a new run_dir with Checkpoints(weights_from=...)."
        )

    def _warn_of_length(self) -> None:
        if not self._warned:
            self._warned = True
            found = self._drawn if self.exhausted else "more"
            warn(
                f"len({self.name}) is {self._length}, but it has {found} batches. All of them are used, but progress "
                "and schedules in epochs go by its length. Correct its __len__, or remove it.",
                stacklevel=2,
            )


def _addresses(batch: Any) -> set[int]:
    """Where the batch's tensors and arrays lie in memory."""
    leaves, _ = flatten(batch)
    tensors = {leaf.data_ptr() for leaf in leaves if type(leaf) is Tensor and leaf.layout is strided}
    arrays = {leaf.ctypes.data for leaf in leaves if isinstance(leaf, np.ndarray) and leaf.size}
    return (tensors | arrays) - {0}


def is_cursor(source: object) -> bool:
    """Whether `source` is an iterator that carries on where it is when it is iterated again, and does not rewind."""
    if not isinstance(source, Iterator):
        return False
    if is_one_shot(source):
        return True
    # Calling iter(source) might open files or start workers. But an __iter__ that rewinds has to use `self`, so one
    # that hands back an object with no attributes at all only returns itself.
    blank: Any = object()
    try:
        return type(source).__iter__(blank) is blank
    except Exception:  # It needed the real object, and the user's code can say so with any type of error.
        return False


def is_one_shot(source: object) -> bool:
    """Whether `source` is sure to have no second epoch. An iterator written in Python may rewind itself as it ends."""
    return isinstance(source, Iterator) and not inspect.isfunction(type(source).__iter__)


def state_holder(source: Any) -> Any:
    """The object that can save the source's position, or None. A dataset can't if workers read copies of it."""
    candidates = [source, source.dataset] if is_stock(source) and not source.num_workers else [source]
    for candidate in candidates:
        is_stateful = hasattr(candidate, "state_dict") and hasattr(candidate, "load_state_dict")
        if is_stateful and not _has_shuffle_buffer(getattr(candidate, "_ex_iterable", None)):
            return candidate
    return None


def _has_shuffle_buffer(stage: Any) -> bool:
    """Whether a Hugging Face stream shuffles. Its state leaves the buffer out, so loading it would lose samples."""
    if stage is None:
        return False
    earlier = [getattr(stage, "ex_iterable", None), *getattr(stage, "ex_iterables", ())]
    return type(stage).__name__.startswith("BufferShuffled") or any(map(_has_shuffle_buffer, earlier))
