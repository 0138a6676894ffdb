"""`Combined`, which gives a batch from each of several loaders in every step, and the feed that reads it."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, Literal

from stretto.core.trees import CombinedBatch
from stretto.data.comparing import Sharers
from stretto.data.feed import Feed
from stretto.data.indexed import IndexedFeed
from stretto.errors import ConfigError, DataError
from stretto.time import Clock


class Combined:
    """Reads several loaders side by side. Each batch is a dict with one batch from each of them.

    The loaders may have different batch sizes. When a batch is split by `grad_accum` or over processes, every
    microbatch gets some samples from each loader. So there are never more microbatches than there are samples in the
    smallest of the loaders' batches.

    Args:
        loaders: A dict of loaders by name. With several processes, each must be a `Loader`, or a `DataLoader` over a
            map-style dataset.
        until: When an epoch ends. With `"longest"` it ends when every loader has been read to its end, and the shorter
            ones start again meanwhile. With `"shortest"` it ends as soon as one loader does.

    Examples:
        >>> list(Combined({"a": [1, 2, 3], "b": [10, 20]}))
        [{'a': 1, 'b': 10}, {'a': 2, 'b': 20}, {'a': 3, 'b': 10}]
    """

    def __init__(self, loaders: Mapping[str, Iterable[Any]], until: Literal["longest", "shortest"] = "longest") -> None:
        if not isinstance(loaders, Mapping) or not loaders or not all(isinstance(name, str) for name in loaders):
            raise ConfigError('Combined takes a dict of loaders by name, such as {"a": Loader(...), "b": Loader(...)}.')
        if until not in ("longest", "shortest"):
            raise ConfigError(f'Combined\'s until must be "longest" or "shortest", not {until!r}.')
        self.loaders, self.until = dict(loaders), until

    def __len__(self) -> int:
        return (max if self.until == "longest" else min)(len(loader) for loader in self.loaders.values())  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[dict[str, Any]]:
        iterators = {name: iter(loader) for name, loader in self.loaders.items()}
        ended: set[str] = set()
        while True:
            batch = {name: next(iterator, _END) for name, iterator in iterators.items()}
            ending = [name for name, part in batch.items() if part is _END]
            ended.update(ending)
            if len(ended) >= (len(batch) if self.until == "longest" else 1):
                return
            for name in ending:
                iterators[name] = iter(self.loaders[name])
                batch[name] = next(iterators[name], _END)
                if batch[name] is _END:
                    raise DataError(f"Combined's loader {name!r} is empty, or can't be iterated again.")
            yield CombinedBatch(batch)


_END: Any = object()


class CombinedFeed(Feed):
    """Draws from a feed for each loader. Each feed counts its own epochs, so one that cycles is shuffled anew."""

    def __init__(self, feeds: Mapping[str, Feed], until: str, name: str, world_size: int) -> None:
        super().__init__(name)
        for feed in feeds.values():
            if feed.follows_model or feed.one_shot:
                raise ConfigError(
                    f"{feed.name} is {'a Stream' if feed.follows_model else 'a one-shot iterator'}, which Combined "
                    "can't start again. Pass a Loader, a list, or an object whose __iter__ starts again each time."
                )
        self._feeds, self._cycles, self._world_size = feeds, until == "longest", world_size
        self._indexed = [feed for feed in feeds.values() if isinstance(feed, IndexedFeed)]
        self.shared = len(self._indexed) == len(feeds)
        self.endless = (any if self._cycles else all)(feed.endless for feed in feeds.values())
        self.can_rewind = all(feed.can_rewind for feed in feeds.values())
        self.has_stateful_source = any(feed.has_stateful_source for feed in feeds.values())
        self.length_slack = min(feed.length_slack for feed in feeds.values())
        self._epochs = dict.fromkeys(feeds, -1)
        self._cycled: set[str] = set()  # The loaders that have started again within this epoch.
        self._parts: dict[str, Any] = {}  # The step's batches so far, which outlast a read that fails.
        self._empty: Feed | None = None

    def compare(self, sharers: Sharers) -> None:
        for feed in self._feeds.values():
            feed.compare(sharers)
        for feed in self._feeds.values():
            if not feed.shared:
                raise ConfigError(
                    f"Combined shares every loader out among the processes, but {feed.name} is not read by index, or "
                    "has other data on each process. Give all processes the same Loader(dataset, batch_size=...)."
                )

    def start_epoch(self, epoch: int) -> None:
        self._cycled, self._parts = set(), {}
        for name, feed in self._feeds.items():
            if not epoch or not feed.endless or feed.exhausted:
                self._begin(name, max(self._epochs[name] + 1, epoch) if epoch else 0)
        self._empty = next((feed for feed in self._feeds.values() if feed.exhausted), None)
        self.exhausted = self._empty is not None

    def _begin(self, name: str, epoch: int) -> None:
        self._feeds[name].keep_state = self.keep_state
        self._feeds[name].start_epoch(epoch)
        self._epochs[name] = epoch

    def draw(self) -> Any:
        if self.exhausted:
            return None
        if not self._parts:
            self._prepare()
        for name, feed in self._feeds.items():
            if name not in self._parts:
                self._parts[name] = feed.draw()
        batch, self._parts = CombinedBatch(self._parts), {}
        self._note_end()
        return None if any(part is None for part in batch.values()) else batch

    def pass_over(self, batches: int) -> int:
        for passed in range(batches):
            if self.exhausted:
                return passed
            self._prepare()
            for feed in self._feeds.values():
                feed.pass_over(1)
            self._note_end()
        return batches

    def _prepare(self) -> None:
        """Start the loaders that have ended again, and use only as many processes as get a sample of every loader."""
        for name, feed in self._feeds.items():
            feed.keep_state = self.keep_state
            if feed.exhausted:
                self._begin(name, self._epochs[name] + 1)
                self._cycled.add(name)
                if feed.exhausted:
                    raise DataError(feed.why_empty())
        if self._world_size > 1:
            readers = min(self._world_size, *(feed.next_batch_size for feed in self._indexed))
            for indexed in self._indexed:
                indexed.read_on_first(readers)

    def _note_end(self) -> None:
        ended = (feed.exhausted or name in self._cycled for name, feed in self._feeds.items())
        self.exhausted = all(ended) if self._cycles else any(ended)

    @property
    def steps_per_epoch(self) -> int | None:
        feeds = [feed for name, feed in self._feeds.items() if name not in self._cycled and not feed.endless]
        known = [steps for feed in feeds if (steps := feed.steps_per_epoch) is not None]
        if 0 in known:
            return 0
        return None if self.endless or len(known) < len(feeds) else (max if self._cycles else min)(known)

    @property
    def rows(self) -> int | None:
        return min((rows for feed in self._feeds.values() if (rows := feed.rows) is not None), default=None)

    @property
    def has_workers(self) -> bool:  # type: ignore[override]
        return any(feed.has_workers for feed in self._feeds.values())

    @property
    def collates_in_order(self) -> bool:
        return all(feed.collates_in_order for feed in self._feeds.values())

    @property
    def collator(self) -> Callable[[list[Any]], Any] | None:
        collators = {name: collate for name, feed in self._feeds.items() if (collate := feed.collator) is not None}
        return partial(_collate_by_name, collators) if len(collators) == len(self._feeds) else None

    def drawn_again(self) -> list[Any]:
        """The latest batch's samples, each with the name of its loader, by which `collator` groups them."""
        return [(name, sample) for name, feed in self._feeds.items() for sample in feed.drawn_again()]

    def examples(self, times: int) -> list[Any]:
        found = {name: feed.examples(times) for name, feed in self._feeds.items()}
        counts = {name: len(batches) // times for name, batches in found.items()}
        return [
            CombinedBatch({name: found[name][time * count + place % count] for name, count in counts.items()})
            for time in range(times if all(counts.values()) else 0)
            for place in range(max(counts.values()))
        ]

    def why_empty(self) -> str:
        empty = self._empty or next(feed for feed in self._feeds.values() if feed.steps_per_epoch == 0)
        return empty.why_empty()

    def state_dict(self) -> dict[str, Any]:
        return {
            "kind": "combined",
            "until": "longest" if self._cycles else "shortest",
            "loaders": {name: feed.state_dict() for name, feed in self._feeds.items()},
            "epochs": dict(self._epochs),
            "cycled": sorted(self._cycled),
            "exhausted": self.exhausted,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._check_saved("kind", state.get("kind"), "combined")
        self._check_saved("until", state["until"], "longest" if self._cycles else "shortest")
        self._check_saved("list of loaders", sorted(state["loaders"]), sorted(self._feeds))
        for name, feed in self._feeds.items():
            feed.load_state_dict(state["loaders"][name])
        self._epochs, self._cycled, self._parts = dict(state["epochs"]), set(state["cycled"]), {}
        self.exhausted = state["exhausted"]

    def mark_source(self) -> Callable[[], None]:
        restoring = ExitStack()
        for feed in self._feeds.values():
            restoring.callback(feed.mark_source())
        return restoring.close

    def follow(self, clock: Clock) -> None:
        for feed in self._feeds.values():
            feed.follow(clock)

    def metrics(self) -> dict[str, float]:
        return {
            key.replace("data/", f"data/{name}/", 1): value
            for name, feed in self._feeds.items()
            for key, value in feed.metrics().items()
        }

    @property
    def is_repeatable(self) -> bool:
        return all(feed.is_repeatable for feed in self._feeds.values())

    @contextmanager
    def read_in_part(self) -> Iterator[None]:
        with ExitStack() as held:
            for feed in self._feeds.values():
                held.enter_context(feed.read_in_part())
            yield

    def refresh(self) -> None:
        for feed in self._feeds.values():
            feed.refresh()

    def close(self) -> None:
        for feed in self._feeds.values():
            feed.close()


def _collate_by_name(collators: Mapping[str, Callable[[list[Any]], Any]], samples: list[Any]) -> CombinedBatch:
    return CombinedBatch(
        {name: collate([sample for owner, sample in samples if owner == name]) for name, collate in collators.items()}
    )
