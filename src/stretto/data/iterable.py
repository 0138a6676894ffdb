"""The feed for an iterable of batches that can't be read by index."""

import inspect
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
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
from stretto.data.comparing import PLACES_COMPARED, Digests, Sharers, digests
from stretto.data.dealing import DealtFeed
from stretto.data.feed import call_set_epoch, length_of, reads_data
from stretto.data.order import nested_samplers
from stretto.data.own_generators import OwnGenerators
from stretto.data.reachable import held_values
from stretto.data.workers import Workers, iterate_afresh
from stretto.errors import CheckpointError, ConfigError
from stretto.torch_private.data_loading import is_stock

_END: Any = object()


class IterableFeed(DealtFeed):
    """Reads one batch ahead, so that the epoch ends on its last batch whatever `len(source)` claims.

    With no live iterator, after `load_state_dict` or `close`, the next read first finds its way back to the position:
    through the source's own state if that was kept, else by reading the epoch again from its start.

    All processes read under one seed, so that they shuffle alike. `_seeding` says what it covers: the "global"
    generators, or "all" those that the source holds too, if the script seeded them differently on each process.
    A run that was saved with a seed for each process carries on "by rank".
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
        self.has_stateful_source = self._stateful is not None
        self._seed, self._rank, self._world_size, self._pin = seed, rank, world_size, pin_memory
        self._generators = GlobalGenerators(device)
        with self._generators.seeded(seed):
            self._length, self._is_cursor = length_of(source), is_cursor(source)
        self.can_rewind = self._stateful is not None or not self._is_cursor
        self.length_slack = getattr(self._loader, "num_workers", 0)  # Each worker's last batch may be short.
        self._sharers: Sharers | None = None
        self._seeding, self._own_generators = "global", OwnGenerators()
        self._epoch: int | None = None
        self._iterator: Iterator[Any] | None = None
        self._ahead: Any = _END
        self._previewed: deque[tuple[Any, dict[str, Any] | None]] = deque()  # What the reads after `_ahead` gave.
        self._refills: bool | None = None  # Whether the source writes each batch over the last. Two reads tell.
        # The source's state from before the latest read. Until an epoch's first batch is drawn it stays that of the
        # epoch before: a generator that has not started yet would report a stale position.
        self._kept: dict[str, Any] | None = None
        self._source_lags = False
        self._at_end: Any = None  # Its restored state from after an epoch's end, until the next epoch is opened.

    def compare(self, sharers: Sharers) -> None:
        """The batches are compared as the first epoch starts, because a stream may not be able to give them twice."""
        self._sharers = sharers
        states = sharers.on_each(lambda: digests(OwnGenerators(self._source).states()))
        self._use_seeding("global" if len(sharers.holders(states)) == sharers.size else "all")

    def _use_seeding(self, seeding: str) -> None:
        self._seeding = seeding
        self._own_generators = OwnGenerators(self._source) if seeding == "all" else OwnGenerators()

    def start_epoch(self, epoch: int) -> None:
        if self._turn is None and self._sharers is not None:
            self._find_turn(self._sharers, lambda: self._preview(epoch))
        else:
            super().start_epoch(epoch)

    @reads_data
    def _preview(self, epoch: int) -> tuple[int | None, list[Digests]]:
        """Start the epoch, and read its first batches. They are kept until they are drawn."""
        super().start_epoch(epoch)
        if self.exhausted:
            return self._length, []
        latest = self._ahead
        self._ahead = own_copy(latest)
        try:
            for index in range(1, PLACES_COMPARED // 2):
                with self._seeded(self._seed_at(index)):
                    batch, kept = self._read(index)
                if batch is _END:
                    self._previewed.append((batch, kept))
                    break
                self._note_refills(latest, batch)
                self._previewed.append((own_copy(latest := batch), kept))
        except BaseException:
            self._let_go()
            raise
        batches = [self._ahead, *(batch for batch, _ in self._previewed if batch is not _END)]
        return self._length, [digests(batch) for batch in batches]

    @reads_data
    def _begin(self, epoch: int) -> None:
        self._let_go()
        if not self.exhausted and self._drawn and self._kept is not None:
            self._kept |= {"is_cut_short": True}  # As when another loader of a Combined has ended the epoch.
        self._epoch, self._drawn, self.exhausted = epoch, 0, False
        self._open()

    @reads_data
    def _next(self) -> Any:
        if self._iterator is None and not self.exhausted:
            self._open()
        if self.exhausted:
            return None
        batch, is_copy = self._ahead, bool(self._previewed)
        spared = batch if self._refills is False else own_copy(batch)
        try:
            with self._seeded(self._seed_at(self._drawn + 1)):
                self._read_ahead(self._drawn + 1)
        except BaseException:
            if not self._is_cursor:  # A generator that has raised would pass for one that has ended.
                self._let_go()
            raise
        self._drawn += 1
        if not self.exhausted and not is_copy:
            self._note_refills(batch, self._ahead)
        return spared if self._refills or (self._refills is None and not self.exhausted) else batch

    def _note_refills(self, batch: Any, following: Any) -> None:
        if self._refills is None and batch is not None and following is not None:  # A dropped batch tells nothing.
            self._refills = bool(_addresses(batch) & _addresses(following))

    @property
    def steps_per_epoch(self) -> int | None:
        if self._length is None:
            return None
        if self._epoch is None:
            return self._steps_with(self._length)
        return self._steps_with(0 if self.exhausted else max(self._length - self._drawn, 1))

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
            **super().state_dict(),
            "seeding": self._seeding,
            "source": deepcopy(self._kept),
            "source_at_end": deepcopy(self._state_at_end()),
        }

    @reads_data
    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._check_saved("kind", state.get("kind"), "iterable")
        kept = None if self._stateful is None else deepcopy(state["source"])
        self._let_go()
        self._use_seeding(state["seeding"] or self._seeding)
        if state["batches"] and not state["exhausted"] and kept is None:
            with self._seeded(self._seed):
                self._set_epoch(state["epoch"])
            for what, now in self._layout().items():
                self._check_saved(what, state["layout"].get(what), now)
        super().load_state_dict(state)
        self._epoch, self._kept, self._source_lags = state["epoch"], kept, True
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

    @contextmanager
    def read_in_part(self) -> Iterator[None]:
        start = None if self._stateful is None else deepcopy(self._stateful.state_dict())
        try:
            yield
        finally:
            self._let_go()
            if self._stateful is not None:
                self._stateful.load_state_dict(start)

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
        return derive_seed(self._seed, "stream", self._rank if self._seeding == "by rank" else 0, epoch, index)

    @contextmanager
    def _seeded(self, seed: int) -> Iterator[None]:
        with self._generators.seeded(seed), self._own_generators.seeded(seed):
            yield

    def _reseed(self, seed: int) -> None:
        self._generators.seed(seed)
        self._own_generators.seed(seed)

    def _open(self) -> None:
        assert self._epoch is not None
        kept = self._kept if self._source_lags else None
        try:
            with self._seeded(self._seed):
                if kept is not None and not self._drawn:
                    self._finish_epoch(kept)
                    kept = None
                elif self._at_end is not None:
                    self._stateful.load_state_dict(deepcopy(self._at_end))
                self._iterator = self._iterate(self._epoch, kept)
                if kept is None:
                    self._replay(self._iterator)
                self._reseed(self._seed_at(self._drawn))
                self._read_ahead(self._drawn)
                if self.exhausted and self._epoch and not self._drawn and self._stateful is not None:
                    # An epoch that was cut short may have left it just before its end.
                    self.exhausted, self._iterator = False, self._iterate(self._epoch, None)
                    self._read_ahead(0)
        except BaseException:
            self._let_go()
            raise
        self._source_lags, self._at_end = False, None
        if self.exhausted and self._drawn:
            raise self._ended_early()

    def _set_epoch(self, epoch: int) -> None:
        self._reseed(self._seed_at("start", epoch))
        if self._loader is not None or self._seeding != "by rank":  # Such a run's wrapped loaders were never told.
            announce_epoch(self._source, epoch)
        else:
            call_set_epoch(self._source, epoch)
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
            self._reseed(self._seed_at(index))
            if next(iterator, _END) is _END:
                raise self._ended_early()

    def _finish_epoch(self, kept: Mapping[str, Any]) -> None:
        """Read once past the last batch that was drawn, as the unbroken run did. A source may then find its end."""
        iterator = self._iterate(kept["epoch"], kept)
        self._reseed(self._seed_at(kept["batch"], kept["epoch"]))
        if next(iterator, _END) is not _END and not kept.get("is_cut_short"):
            del iterator  # It had already turned to the next epoch, so undo that read.
            self._stateful.load_state_dict(deepcopy(kept["state"]))

    def _read(self, index: int) -> tuple[Any, dict[str, Any] | None]:
        """The source's next batch, and the state to keep from before it."""
        assert self._iterator is not None
        kept = self._kept if index == 0 else None
        if index and self.keep_state and self._stateful is not None:
            kept = {"epoch": self._epoch, "batch": index, "state": deepcopy(self._stateful.state_dict())}
        return next(self._iterator, _END), kept

    def _read_ahead(self, index: int) -> None:
        self._ahead, self._kept = self._previewed.popleft() if self._previewed else self._read(index)
        if self._ahead is _END:
            self.exhausted = True
            self._let_go()

    def _let_go(self) -> None:
        iterator, self._iterator, self._ahead = self._iterator, None, _END
        self._previewed.clear()
        if iterator is not None and not self.exhausted:
            self._source_lags = True
        if isinstance(iterator, Workers):
            iterator.close()

    def _ended_early(self) -> CheckpointError:
        return CheckpointError(
            f"{self.name} ended before the saved position, {self._drawn} batches into epoch {self._epoch}. "
            "Pass the data as it was, or start a new run_dir with Checkpoints(weights_from=...)."
        )


def announce_epoch(source: object, epoch: int) -> None:
    """Tell the epoch to `source` or, if it has no `set_epoch`, to the datasets and samplers of the loaders in it."""
    if call_set_epoch(source, epoch):
        return
    loaders = [source, *(held for _, held in held_values([source]) if issubclass(type(held), DataLoader))]
    parts = [part for loader in loaders for part in (getattr(loader, "dataset", None), *nested_samplers(loader))]
    for part in {id(part): part for part in parts}.values():
        call_set_epoch(part, epoch)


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


def has_state(source: object) -> bool:
    return hasattr(source, "state_dict") and hasattr(source, "load_state_dict")


def state_holder(source: Any) -> Any:
    """The object that can save the source's position, or None. A dataset can't if workers read copies of it."""
    candidates = [source, source.dataset] if is_stock(source) and not source.num_workers else [source]
    for candidate in candidates:
        if has_state(candidate) and not _has_shuffle_buffer(getattr(candidate, "_ex_iterable", None)):
            return candidate
    return None


def _has_shuffle_buffer(stage: Any) -> bool:
    """Whether a Hugging Face stream shuffles. Its state leaves the buffer out, so loading it would lose samples."""
    if stage is None:
        return False
    earlier = [getattr(stage, "ex_iterable", None), *getattr(stage, "ex_iterables", ())]
    return type(stage).__name__.startswith("BufferShuffled") or any(map(_has_shuffle_buffer, earlier))
