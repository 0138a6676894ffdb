"""The counters of a run: `Timer`, which the loop advances, and `Timestamp`, a snapshot of it."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, NoReturn

from stretto.time.amount import Time
from stretto.time.units import TimeUnit


@dataclass(slots=True)
class Counts:
    """A timer's counters as plain numbers, for code that reads them at every step."""

    iteration: int = 0
    epoch: int = 0
    batch: int = 0
    sample: int = 0
    token: int = 0
    epoch_in_iteration: int = 0
    token_in_iteration: int = 0
    batch_in_epoch: int = 0
    sample_in_epoch: int = 0
    token_in_epoch: int = 0
    seconds: float = 0.0
    iteration_seconds: float = 0.0
    epoch_seconds: float = 0.0
    batch_seconds: float = 0.0


_COUNTERS = {
    "iteration": TimeUnit.ITERATION,
    "epoch": TimeUnit.EPOCH,
    "batch": TimeUnit.BATCH,
    "sample": TimeUnit.SAMPLE,
    "token": TimeUnit.TOKEN,
    "epoch_in_iteration": TimeUnit.EPOCH,
    "token_in_iteration": TimeUnit.TOKEN,
    "batch_in_epoch": TimeUnit.BATCH,
    "sample_in_epoch": TimeUnit.SAMPLE,
    "token_in_epoch": TimeUnit.TOKEN,
}
_CLOCKS = {
    "total_wct": "seconds",
    "iteration_wct": "iteration_seconds",
    "epoch_wct": "epoch_seconds",
    "batch_wct": "batch_seconds",
}


def _as_count(value: int | Time, unit: TimeUnit, name: str) -> int:
    if type(value) is not int:
        time = Time.from_input(value) if isinstance(value, Time | str) else Time(value, unit)
        if time.unit is not unit:
            raise ValueError(f'{name} is counted in "{unit}", but got {time}.')
        value = int(time)
    if value < 0:
        raise ValueError(f"{name} cannot be negative, but got {value}.")
    return value


def _as_seconds(value: timedelta | float | None, name: str) -> float:
    seconds = value.total_seconds() if isinstance(value, timedelta) else float(value or 0)
    if not 0 <= seconds < math.inf:
        raise ValueError(f"{name} must be finite and not negative, but got {value}.")
    return seconds


class _Counter:
    """Shows one plain count as a read-only Time."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, reading: _Reading | None, owner: type) -> Time:
        if reading is None:
            return self  # type: ignore[return-value]
        return Time(getattr(reading._counts, self._name), _COUNTERS[self._name])


def _comparison(compare: Callable[[Any, Any], bool]) -> Callable[[_Reading, object], bool]:
    def method(self: _Reading, other: object) -> Any:
        if isinstance(other, Time | str):
            time = Time.from_input(other)
            return compare(self.get(time.unit).value, time.value)
        if isinstance(other, _Reading) and compare in (operator.eq, operator.ne):
            return compare(self._snapshot(), other._snapshot())
        return NotImplemented

    return method


class _Reading:
    """What a Timer and a Timestamp share: the counters, the wall clocks and the comparisons."""

    __slots__ = ("_counts",)

    _counts: Counts

    iteration = _Counter()
    epoch = _Counter()
    batch = _Counter()
    sample = _Counter()
    token = _Counter()
    epoch_in_iteration = _Counter()
    token_in_iteration = _Counter()
    batch_in_epoch = _Counter()
    sample_in_epoch = _Counter()
    token_in_epoch = _Counter()

    @property
    def total_wct(self) -> timedelta:
        """The wall-clock time since the run began."""
        return timedelta(seconds=self._counts.seconds)

    @property
    def iteration_wct(self) -> timedelta:
        """The wall-clock time since the iteration began."""
        return timedelta(seconds=self._counts.iteration_seconds)

    @property
    def epoch_wct(self) -> timedelta:
        """The wall-clock time since the epoch began."""
        return timedelta(seconds=self._counts.epoch_seconds)

    @property
    def batch_wct(self) -> timedelta:
        """The wall-clock time of the last batch."""
        return timedelta(seconds=self._counts.batch_seconds)

    def get(self, unit: TimeUnit | str) -> Time:
        """Returns the total so far in `unit`, such as `"ep"`. Seconds are rounded down."""
        unit = TimeUnit(unit)
        if unit is TimeUnit.DURATION:
            raise ValueError('There is no counter in "dur": it depends on the length of the run. Read state.elapsed.')
        if unit is TimeUnit.SECOND:
            return Time(int(self._counts.seconds), unit)
        return Time(getattr(self._counts, unit.name.lower()), unit)

    def state_dict(self) -> dict[str, Any]:
        """Returns a dict with the counters as ints and the wall-clock times in seconds."""
        state = {name: getattr(self._counts, name) for name in _COUNTERS}
        return state | {name: getattr(self._counts, field) for name, field in _CLOCKS.items()}

    def _snapshot(self) -> Counts:
        counters = (getattr(self._counts, name) for name in _COUNTERS)
        # To the microsecond, as a timedelta holds them, so that readings that show the same are equal.
        return Counts(*counters, *(round(getattr(self._counts, field), 6) for field in _CLOCKS.values()))

    __eq__ = _comparison(operator.eq)
    __ne__ = _comparison(operator.ne)
    __lt__ = _comparison(operator.lt)
    __le__ = _comparison(operator.le)
    __gt__ = _comparison(operator.gt)
    __ge__ = _comparison(operator.ge)


class Timestamp(_Reading):
    """An immutable copy of a run's counters at one moment.

    Each argument is also a read-only attribute. A counter is given as an int or a `Time`, and is read as a `Time`. A
    wall-clock time is given as a `timedelta` or in seconds, and is read as a `timedelta`. Comparing a timestamp with a
    time uses the run's total in that time's unit.

    Args:
        iteration: The number of iterations completed.
        epoch: The number of epochs completed.
        batch: The number of optimizer steps completed.
        sample: The number of samples trained on.
        token: The number of tokens trained on.
        epoch_in_iteration: The number of epochs since the current iteration began.
        token_in_iteration: The number of tokens since the current iteration began.
        batch_in_epoch: The number of steps since the current epoch began.
        sample_in_epoch: The number of samples since the current epoch began.
        token_in_epoch: The number of tokens since the current epoch began.
        total_wct: The wall-clock time since the run began.
        iteration_wct: The wall-clock time since the current iteration began.
        epoch_wct: The wall-clock time since the current epoch began.
        batch_wct: The wall-clock time that the last batch took.

    Examples:
        >>> Timestamp().to_next_batch(samples=32) >= "32sp"
        True
    """

    __slots__ = ()

    def __init__(
        self,
        iteration: int | Time = 0,
        epoch: int | Time = 0,
        batch: int | Time = 0,
        sample: int | Time = 0,
        token: int | Time = 0,
        epoch_in_iteration: int | Time = 0,
        token_in_iteration: int | Time = 0,
        batch_in_epoch: int | Time = 0,
        sample_in_epoch: int | Time = 0,
        token_in_epoch: int | Time = 0,
        total_wct: timedelta | float | None = None,
        iteration_wct: timedelta | float | None = None,
        epoch_wct: timedelta | float | None = None,
        batch_wct: timedelta | float | None = None,
    ) -> None:
        given = locals()
        counters = {name: _as_count(given[name], unit, name) for name, unit in _COUNTERS.items()}
        clocks: dict[str, Any] = {field: round(_as_seconds(given[name], name), 6) for name, field in _CLOCKS.items()}
        object.__setattr__(self, "_counts", Counts(**counters, **clocks))

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Any]) -> Timestamp:
        """Makes a timestamp from `state`, a result of `state_dict`."""
        return cls(**state)

    def copy(self, **changes: int | Time | timedelta | float) -> Timestamp:
        """Returns a copy in which the fields named in `changes` are replaced, as in `copy(epoch=3)`."""
        return self.from_state_dict(self.state_dict() | changes)

    def to_next_batch(
        self, samples: int | Time = 0, tokens: int | Time = 0, duration: timedelta | float | None = None
    ) -> Timestamp:
        """Returns the timestamp after one more batch.

        Args:
            samples: The number of samples in the batch.
            tokens: The number of tokens in the batch.
            duration: How long the batch took, as a `timedelta` or in seconds.
        """
        timer = self._timer()
        timer.on_batch_complete(samples, tokens, duration)
        return timer.get_timestamp()

    def to_next_epoch(self, tokens: int | Time = 0, duration: timedelta | float | None = None) -> Timestamp:
        """Returns the timestamp at the start of the next epoch.

        Args:
            tokens: The number of tokens in the epoch that no batch has counted.
            duration: The time since the epoch's last batch, as a `timedelta` or in seconds.
        """
        timer = self._timer()
        tokens = _as_count(tokens, TimeUnit.TOKEN, "tokens")
        timer.counts.token += tokens
        timer.counts.token_in_iteration += tokens
        timer.on_epoch_complete(duration)
        return timer.get_timestamp()

    def to_next_iteration(self, duration: timedelta | float | None = None) -> Timestamp:
        """Returns the timestamp at the start of the next iteration. An epoch that is in progress continues.

        Args:
            duration: The time since the last batch or epoch, as a `timedelta` or in seconds.
        """
        timer = self._timer()
        timer.on_iteration_complete(duration)
        return timer.get_timestamp()

    def _timer(self) -> Timer:
        timer = Timer()
        timer.load_state_dict(self.state_dict())
        return timer

    def __repr__(self) -> str:
        return f"Timestamp({', '.join(f'{name}={value}' for name, value in self.state_dict().items())})"

    def __hash__(self) -> int:
        return hash(tuple(self.state_dict().values()))

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise AttributeError(f"A Timestamp is immutable. Use copy({name}=...).")

    def __reduce__(self) -> tuple[type[Timestamp], tuple[Any, ...]]:
        return type(self), tuple(self.state_dict().values())


class Timer(_Reading):
    """The counters of a run, which the training loop advances. They are totals over all processes.

    It is `state.timer`. It has the same attributes and comparisons as a `Timestamp`.
    """

    __slots__ = ("counts",)  # The counters as plain numbers, for Stretto's own use. It is one object for life.

    def __init__(self) -> None:
        self.counts = self._counts = Counts()

    def on_batch_complete(
        self, samples: int | Time = 0, tokens: int | Time = 0, duration: timedelta | float | None = None
    ) -> None:
        """Counts one optimizer step, whether its update was applied or discarded.

        Args:
            samples: The number of samples in the batch.
            tokens: The number of tokens in the batch.
            duration: How long the step took, as a `timedelta` or in seconds.
        """
        if type(samples) is not int or samples < 0:
            samples = _as_count(samples, TimeUnit.SAMPLE, "samples")
        if type(tokens) is not int or tokens < 0:
            tokens = _as_count(tokens, TimeUnit.TOKEN, "tokens")
        if duration is None:
            duration = 0.0
        elif type(duration) is not float or not 0.0 <= duration < math.inf:
            duration = _as_seconds(duration, "duration")
        counts = self.counts
        counts.batch += 1
        counts.batch_in_epoch += 1
        counts.sample += samples
        counts.sample_in_epoch += samples
        counts.token += tokens
        counts.token_in_epoch += tokens
        counts.token_in_iteration += tokens
        counts.seconds += duration
        counts.iteration_seconds += duration
        counts.epoch_seconds += duration
        counts.batch_seconds = duration

    def on_epoch_complete(self, duration: timedelta | float | None = None) -> None:
        """Counts one epoch. `duration` is the time since its last batch."""
        counts, seconds = self.counts, _as_seconds(duration, "duration")
        counts.epoch += 1
        counts.epoch_in_iteration += 1
        counts.batch_in_epoch = counts.sample_in_epoch = counts.token_in_epoch = 0
        counts.seconds += seconds
        counts.iteration_seconds += seconds
        counts.epoch_seconds = counts.batch_seconds = 0.0

    def on_iteration_complete(self, duration: timedelta | float | None = None) -> None:
        """Counts one iteration. `duration` is the time since its last batch or epoch."""
        counts, seconds = self.counts, _as_seconds(duration, "duration")
        counts.iteration += 1
        counts.epoch_in_iteration = counts.token_in_iteration = 0
        counts.seconds += seconds
        # An iteration that is counted in tokens can end in the middle of an epoch.
        counts.epoch_seconds = counts.epoch_seconds + seconds if counts.batch_in_epoch else 0.0
        counts.iteration_seconds = counts.batch_seconds = 0.0

    def get_timestamp(self) -> Timestamp:
        """Returns an immutable copy of the counters."""
        timestamp = Timestamp.__new__(Timestamp)
        object.__setattr__(timestamp, "_counts", self._snapshot())
        return timestamp

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Sets the counters from `state`, the `state_dict` of a timer or a timestamp."""
        # Read everything first, so that a bad state leaves the timer as it was.
        counters = {name: _as_count(state[name], unit, name) for name, unit in _COUNTERS.items()}
        clocks = {field: _as_seconds(state[name], name) for name, field in _CLOCKS.items()}
        for field, value in (counters | clocks).items():
            setattr(self.counts, field, value)

    def __repr__(self) -> str:
        return f"<Timer at {self.get_timestamp()!r}>"
