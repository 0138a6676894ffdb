"""`Mixture`: an endless blend of datasets, with the order and the feed that read it.

A batch's weights are read from the run's clock as it is drawn, as its learning rate is, and the position is how many
samples each source has given. So nothing that changes later, such as the run's length, can alter the past. Workers read
ahead on a forecast of the clock, which is checked at each draw: it decides the speed, and never the samples.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.utils.data import Dataset, IterableDataset, default_collate

from stretto.arguments import is_number
from stretto.core.seeding import derive_seed
from stretto.data.comparing import EXAMPLES, spread
from stretto.data.feed import length_of
from stretto.data.indexed import IndexedFeed
from stretto.data.order import Order, Shuffle
from stretto.data.reading import read_samples
from stretto.errors import CheckpointError, ConfigError, DataError
from stretto.schedules import Schedule
from stretto.time import Clock

Key = tuple[str, int]
_MOST_TABLED = 2**16
_ROUNDING = 1e-9


class Mixture(Dataset[Any]):
    """An endless mix of several datasets in given proportions, to be read with a `Loader`.

    Each dataset is shuffled, and is shuffled again whenever it has been used up. At any point, the number of samples
    taken from each is within two of its exact proportion. The log shows `data/<name>/samples` and `data/<name>/epochs`.

    A mixture has no epochs, so give the run's times in steps, samples or tokens.

    Args:
        sources: A dict of map-style datasets by name.
        weights: A dict with a number or a schedule for each name. A dataset's proportion is its weight divided by the
            sum of the weights.

    Examples:
        >>> from stretto import Loader
        >>> next(iter(Loader(Mixture({"web": [0], "code": [1]}, weights={"web": 3, "code": 1}), 8))).sum()
        tensor(2)
    """

    def __init__(self, sources: Mapping[str, Any], weights: Mapping[str, float | Schedule]) -> None:
        if not isinstance(sources, Mapping) or not sources or not all(isinstance(name, str) for name in sources):
            raise ConfigError('Mixture takes datasets by name, as in Mixture({"web": web, "code": code}, weights=...).')
        if not isinstance(weights, Mapping) or weights.keys() != sources.keys():
            raise ConfigError(
                f"Mixture needs a dict with one weight for each of {list(sources)}, but got {weights!r:.200}."
            )
        names = sorted(sources)  # Ties go by this order, so moving an entry changes nothing.
        self.sources = {name: _checked_source(name, sources[name]) for name in names}
        self.weights = {name: _checked_weight(name, weights[name]) for name in names}
        if not any(self.weights.values()):
            raise ConfigError("Every weight of the Mixture is 0. Give at least one source more.")

    def __getitem__(self, key: Key) -> Any:
        if not isinstance(key, tuple):
            raise TypeError(f"A Mixture is read by (source, row), not by {key!r}. Put it in a stretto.Loader.")
        return self.sources[key[0]][key[1]]

    def __getitems__(self, keys: Sequence[Key]) -> list[Any]:
        if type(self).__getitem__ is not Mixture.__getitem__:  # A subclass's own must not be bypassed.
            return _with_positions([self[key] for key in keys])
        rows: dict[str, list[int]] = {}
        for name, row in keys:
            rows.setdefault(name, []).append(row)
        samples = {name: iter(read_samples(self.sources[name], indices)) for name, indices in rows.items()}
        return _with_positions([next(samples[name]) for name, _ in keys])


def _with_positions(samples: list[Any]) -> list[Any]:
    """If some samples are packed rows, give the others `position_ids` too. Each of those is one document."""
    if not any(isinstance(sample, Mapping) and "position_ids" in sample for sample in samples):
        return samples
    return [
        {**sample, "position_ids": torch.arange(len(sample["input_ids"]))}
        if isinstance(sample, Mapping) and "input_ids" in sample and "position_ids" not in sample
        else sample
        for sample in samples
    ]


def collate_alike(samples: list[Any]) -> Any:
    """Collate samples, and refuse those whose fields differ. `default_collate` would keep only the first one's."""
    fields = [set(sample) for sample in samples if isinstance(sample, Mapping)]
    if 0 < len(fields) < len(samples):
        raise DataError(
            "Only some of the Mixture's samples are dicts, so they can't be collated. Give every source the same "
            "fields. TokenFiles gives dicts with pairs=False."
        )
    if fields and (partial := set.union(*fields) - set.intersection(*fields)):
        raise DataError(
            f"Only some of the Mixture's samples have {', '.join(sorted(map(repr, partial)))}, so they can't be "
            "collated. Give every source the same fields, or add the missing ones in the Loader's transform."
        )
    return default_collate(samples)


def _checked_source(name: str, source: Any) -> Any:
    if isinstance(source, IterableDataset | str) or not hasattr(source, "__getitem__") or length_of(source) is None:
        raise ConfigError(
            f"Mixture's source {name!r} is a {type(source).__name__}. It must be a dataset with __len__ and "
            "__getitem__, such as TokenFiles."
        )
    if hasattr(source, "set_epoch"):
        raise ConfigError(
            f"Mixture's source {name!r} has set_epoch, which can't be honoured: one batch may hold two of its epochs. "
            "Draw what varies from torch's generator, and remove the method."
        )
    if not len(source):
        raise DataError(f"Mixture's source {name!r} has no samples. Check its path, split and filters.")
    return source


def _checked_weight(name: str, weight: Any) -> float | Schedule:
    if isinstance(weight, Schedule):
        return weight
    if not is_number(weight) or not 0 <= weight < math.inf:
        raise ConfigError(f"Mixture's weight for {name!r} must be a schedule or a number from 0 up, not {weight!r}.")
    return float(weight)


class _Tally(NamedTuple):
    """For each source, how many samples it has given, and how far that falls short of its share."""

    given: list[int]
    owed: list[float]


class _Batch(NamedTuple):
    before: _Tally
    weights: list[float]
    keys: list[Key]
    after: _Tally


class MixtureOrder(Order):
    """Takes each sample from a source that is behind its share: the one that would soonest be a whole sample behind."""

    length = None

    def __init__(self, mixture: Mixture, seed: int) -> None:
        self.weights, self._seed = mixture.weights, seed
        self.lengths = {name: len(source) for name, source in mixture.sources.items()}
        self.clock: Clock | None = None
        self.begin(0)

    def begin(self, epoch: int) -> None:
        self.tally = _Tally([0] * len(self.lengths), [0.0] * len(self.lengths))
        self.planned: dict[int, _Batch] = {}  # By position: the next batch, and the forecasts after it.
        self._epoch, self._position = epoch, 0
        self._shuffles: dict[str, tuple[int, Shuffle]] = {}

    def batch_at(self, position: int, size: int) -> list[Key]:
        if position not in self.planned:
            before = next(reversed(self.planned.values())).after if self.planned else self.tally
            weights = self._weights_after(len(self.planned), position - self._position)
            # The run may well end before a forecast of no weight at all comes true.
            self.planned[position] = self._blend(before, weights if any(weights) else [1.0] * len(weights), size)
        return self.planned[position].keys

    def confirm(self, size: int) -> bool:
        """Settle the next batch by the clock as it is. Returns whether it is the one that was forecast."""
        weights, forecast = self._weights_after(0, 0), self.planned.get(self._position)
        if not any(weights) or not all(0 <= weight < math.inf for weight in weights):
            raise DataError(
                f"The Mixture's weights are {dict(zip(self.lengths, weights, strict=True))} at this step. They must "
                "be finite and not negative, and one above 0. A schedule's warmup starts at 0."
            )
        if forecast and (forecast.before, forecast.weights, len(forecast.keys)) == (self.tally, weights, size):
            return True
        batch = self._blend(self.tally, weights, size)
        holds = forecast is not None and forecast.keys == batch.keys
        if not holds:
            self.planned.clear()
        self.planned[self._position] = batch
        return holds

    def reaches(self, count: int) -> bool:
        return True

    def advance(self, position: int) -> None:
        if (batch := self.planned.pop(self._position, None)) is not None:
            self.tally = batch.after
        self._position = position

    def _weights_after(self, batches: int, samples: int) -> list[float]:
        if self.clock is None and any(isinstance(weight, Schedule) for weight in self.weights.values()):
            raise ConfigError("A Mixture's schedules follow a run's clock. Outside a Trainer, give it plain numbers.")
        clock: Any = self.clock._forecast(batches, samples) if self.clock and batches else self.clock
        return [float(weight(clock)) if isinstance(weight, Schedule) else weight for weight in self.weights.values()]

    def preview(self) -> list[Any]:
        return [(name, row) for name, length in self.lengths.items() for row in spread(length)]

    def _blend(self, before: _Tally, weights: list[float], size: int) -> _Batch:
        total = math.fsum(weights)
        shares = [weight / total for weight in weights]
        owed, given, picks = list(before.owed), list(before.given), []
        for _ in range(size):
            pick, soonest = 0, math.inf
            for source, share in enumerate(shares):
                owed[source] = debt = owed[source] + share
                if debt > _ROUNDING and (due := (1 - debt) / (share or _ROUNDING**2)) < soonest:
                    pick, soonest = source, due
            owed[pick] -= 1
            given[pick] += 1
            picks.append(pick)
        names = list(self.lengths)
        rows = [iter(self._rows(*span)) for span in zip(names, before.given, given, strict=True)]
        return _Batch(before, weights, [(names[pick], next(rows[pick])) for pick in picks], _Tally(given, owed))

    def _rows(self, name: str, start: int, stop: int) -> list[int]:
        """The rows that a source gives as its samples `start` to `stop`, counted over all its epochs."""
        length, rows = self.lengths[name], list[int]()
        while left := stop - start - len(rows):
            epoch, place = divmod(start + len(rows), length)
            if name not in self._shuffles or self._shuffles[name][0] != epoch:
                seed = derive_seed(self._seed, "mixture", self._epoch, name, epoch)
                self._shuffles[name] = epoch, Shuffle(length, seed, _MOST_TABLED)
            rows += self._shuffles[name][1][place : place + left].tolist()
        return rows


class MixtureFeed(IndexedFeed):
    endless = True
    _order: MixtureOrder

    @property
    def collates_in_order(self) -> bool:
        return super().collates_in_order or self._reader.collate_fn is collate_alike

    def _example_keys(self) -> list[Any]:
        lengths = self._order.lengths
        count = max(EXAMPLES // len(lengths), 2)
        return [(name, row) for name in sorted(lengths) for row in spread(lengths[name], count)]

    def follow(self, clock: Clock) -> None:
        self._order.clock = clock
        for weight in self._order.weights.values():
            if isinstance(weight, Schedule):
                weight.check(clock)

    def draw(self) -> Any:
        if not self.exhausted and not self._order.confirm(self._size):
            self._workers_in_step = False
        return super().draw()

    def pass_over(self, batches: int) -> int:
        """Skip the batches that the run would have drawn if its clock had gone on."""
        self._order.planned.clear()
        for ahead in range(batches):
            self._order.batch_at(self._position + ahead * self._size, self._size)
        return super().pass_over(batches)

    def metrics(self) -> dict[str, float]:
        found: dict[str, float] = {}
        for (name, length), given in zip(self._order.lengths.items(), self._order.tally.given, strict=True):
            found |= {f"data/{name}/samples": given, f"data/{name}/epochs": given / length}
        return found

    def state_dict(self) -> dict[str, Any]:
        columns = zip(self._order.lengths.items(), *self._order.tally, strict=True)
        sources = {name: {"length": length, "samples": given, "owed": owed} for (name, length), given, owed in columns}
        return {**super().state_dict(), "kind": "mixture", "sources": sources}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._check_saved("kind", state.get("kind"), "mixture")
        lengths = {name: source["length"] for name, source in state["sources"].items()}
        if lengths != self._order.lengths:
            raise CheckpointError(
                f"The sources of {self.name} had the lengths {lengths}, and now have {self._order.lengths}. Pass them "
                'as they were, or go on in a new run_dir with Checkpoints(start_from=..., reset={"data"}).'
            )
        super().load_state_dict({**state, "kind": "indexed"})
        saved = [state["sources"][name] for name in self._order.lengths]
        self._order.tally = _Tally([source["samples"] for source in saved], [source["owed"] for source in saved])
