"""`Clock`, which tells where a run is in any unit, and `Interval` and `ClockSince`, which count on a clock.

Positions and lengths are kept as ratios of ints and divided once, at the end. Python rounds that division correctly, so
two ways of naming one moment (step 3 of 30, and "0.1dur") give the very same float.
"""

import copy
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from stretto.errors import ConfigError
from stretto.time.amount import Time
from stretto.time.timer import Timer
from stretto.time.units import TimeUnit

# Looking a member up on its enum costs more than the arithmetic around it.
_ITERATION, _EPOCH, _BATCH = TimeUnit.ITERATION, TimeUnit.EPOCH, TimeUnit.BATCH
_SAMPLE, _TOKEN, _SECOND, _DURATION = TimeUnit.SAMPLE, TimeUnit.TOKEN, TimeUnit.SECOND, TimeUnit.DURATION
_COUNTED = (_ITERATION, _EPOCH, _BATCH, _SAMPLE, _TOKEN, _SECOND)

_Moment = dict[str, float]  # One point of the run, as its position in each counted unit.


class Clock:
    """Tells how far a run has come, in any unit of time.

    It is `state.clock`, and every `Schedule` is called with it. Some times can't be measured in some runs, such as half
    an epoch of data that has no length. So before the first step, pass each time that you will use to one of the
    `check` methods.
    """

    def __init__(self, timer: Timer, max_duration: Time | None, iteration_length: Time | None = None) -> None:
        if iteration_length is not None and iteration_length.unit not in (_EPOCH, _TOKEN):
            raise ConfigError(
                f'iteration_length="{iteration_length}" must count epochs or tokens. '
                'Write, for example, iteration_length="2ep" or "1e6tok".'
            )
        self.timer = timer
        self.max_duration = max_duration  # This and steps_per_epoch may be assigned at any time.
        self.iteration_length = iteration_length
        self.steps_per_epoch: int | None = None
        self.extra_steps = 0  # How many more steps this epoch has than its data has batches, if the two have parted.
        self.endless = False  # Whether the data's first epoch is known never to end.
        self.uses_tokens: list[str] = []  # The checked arguments that need batches with tokens.
        self.uses_epoch_length: list[str] = []  # Those that need to know how much of an epoch has passed.
        self._counts = timer.counts
        self._starts: set[Time] = set()
        self._marks: dict[tuple[str, float], _Moment] = {}
        self._previous: _Moment | None = None
        self._watching = False
        self._watched_budget = max_duration
        if max_duration is not None:
            self._check_budget()
        if iteration_length is not None:
            self.check(iteration_length, "iteration_length", continuous=False)

    def position(self, unit: TimeUnit) -> float:
        """Returns how far the run has come in `unit`. Parts of epochs and iterations count where they are known."""
        done, scale = self._done(unit)
        return done / scale

    def reached(self, time: Time) -> bool:
        """Returns whether the run has reached `time`."""
        done, scale = self._done(time.unit)
        return bool(done / scale >= time.value)

    def periods(self, period: Time) -> float:
        """Returns how many times `period` has passed since the run began, as a float."""
        done, scale = self._done(period.unit)
        length, parts = period._ratio
        return done * parts / (scale * length)

    @property
    def finished(self) -> bool:
        """Whether the run has reached `max_duration`."""
        if (budget := self.max_duration) is None:
            return False
        done, scale = self._done(budget.unit)
        return bool(done / scale >= budget.value)

    @property
    def elapsed(self) -> float:
        """The fraction of the run that is done, at most 1."""
        return 0.0 if self.max_duration is None else min(self.periods(self.max_duration), 1.0)

    @property
    def iteration_due(self) -> bool:
        """Whether a multiple of `iteration_length` has been reached since this iteration began."""
        return self.iteration_length is not None and self._iterations(self.iteration_length)[0]

    def fraction(self, start: Time | None, end: Time) -> float:
        """Returns how much of a span has passed: 0 up to `start`, 1 from `end` on, and linear in between.

        If the two times have different units, the result is linear in the unit of `end`. Such a span must have been
        passed to `check_span`, so that the clock records the moment at which it starts.

        Args:
            start: When the span begins. None is the start of the run.
            end: When the span ends.
        """
        unit, last = self._resolve(end)
        now = self.position(unit)
        if now >= last:
            return 1.0
        if start is None or not start.value:
            return now / last
        start_unit, first = self._resolve(start)
        if start_unit is not unit:
            mark = self._marks.get((start_unit, first))
            if mark is None:
                if start not in self._starts:
                    raise ConfigError(
                        f"The span from {start} to {end} mixes units, so the clock must watch for its start. "
                        "Pass it to clock.check_span before the first step."
                    )
                if self.position(start_unit) <= first:
                    return 0.0
                mark = self._crossing(start_unit, first, self._moment())
            first = mark[unit]
        return (now - first) / (last - first) if now > first else 0.0

    def remaining(self, length: Time) -> float:
        """Returns how many times `length` fits into the rest of the run. Check it first with `check_remaining`."""
        budget = self._budget()
        done, scale = self._done(budget.unit)
        left = max(budget.value * scale - done, 0)
        size, parts = length._ratio
        if length.unit is _DURATION:
            return float(left * parts / (scale * size * budget.value))
        if length.unit is not budget.unit:
            self._check_convertible(length, "length")
            left *= self._smallest(budget.unit)[1]
            size *= self._smallest(length.unit)[1]
        return float(left / (scale * size))

    def _forecast(self, batches: int, samples: int) -> "Clock":
        """A copy that is so much further on in the epoch, with tokens and seconds passing as they have so far."""
        twin, now = copy.copy(self), self._counts
        twin._counts = replace(
            now,
            batch=now.batch + batches,
            batch_in_epoch=now.batch_in_epoch + batches,
            sample=now.sample + samples,
            token=now.token + samples * now.token // max(now.sample, 1),
            seconds=now.seconds + batches * now.seconds / max(now.batch, 1),
        )
        return twin

    def advance(self) -> None:
        """Note the spans that have just started. Call it once after each step, when the timer has moved."""
        if not self._watching and self.max_duration is self._watched_budget:
            return
        now = self._moment()
        self._watching, self._watched_budget = False, self.max_duration
        for start in self._starts:
            unit, value = self._resolve(start)
            if (unit, value) in self._marks:
                continue
            if now[unit] >= value:
                self._marks[unit, value] = self._crossing(unit, value, now)
            else:
                self._watching = True
        self._previous = now if self._watching else None

    def check(self, time: Time, argument: str, *, continuous: bool) -> None:
        """Raises a `ConfigError` if this run can't measure a time.

        Args:
            time: The time that you will pass to `reached` or `periods`.
            argument: The name of the argument that gave it, for the error message.
            continuous: Whether you need to know how much of the time has passed at every step. Pass False if you only
                need to know when it, or a multiple of it, has been reached.
        """
        given = f'{argument}="{time}"'
        unit, (size, parts) = time.unit, time._ratio
        if unit is _DURATION:
            if self.max_duration is None:
                raise ConfigError(f"{given} is a fraction of the run, which has no length. Set max_duration.")
            self._check_budget()
            given += f' with max_duration="{self.max_duration}"'
            unit, size = self.max_duration.unit, size * self.max_duration.value
        if unit is _ITERATION:
            if self.iteration_length is None:
                raise ConfigError(
                    f"{given} counts iterations, which have no length. "
                    'Set iteration_length, such as "2ep" or "1e6tok", or use another unit.'
                )
            unit, size = self.iteration_length.unit, size * self.iteration_length.value
        if not size:
            return
        if unit is _EPOCH and self.endless:
            raise ConfigError(
                f"{given} counts epochs, but the training data is endless, so none would ever pass. "
                'Count in steps, samples or tokens: "1000ba", say.'
            )
        needs_length = unit is _EPOCH and (continuous or size % parts)
        if needs_length and given not in self.uses_epoch_length:
            self.uses_epoch_length.append(given)
        if needs_length and self.steps_per_epoch is None:
            culprit = "max_duration" if time.unit is _DURATION else argument
            raise ConfigError(
                f"{given} needs the length of an epoch, but the training data has no len(). "
                f'Give it a __len__, or count in steps, samples or tokens: {culprit}="1000ba", say.'
            )
        if unit is _TOKEN and argument not in self.uses_tokens:
            self.uses_tokens.append(argument)

    def check_span(self, start: Time | None, end: Time, argument: str) -> None:
        """Raises a `ConfigError` if `fraction(start, end)` can't be computed, and otherwise prepares the clock for it.

        Args:
            start: When the span begins. None is the start of the run.
            end: When the span ends.
            argument: The name of the argument that gave the span, for the error message.
        """
        self.check(end, argument, continuous=True)
        if start is not None and start.value:
            self.check(start, argument, continuous=True)
            # Even if the units agree today: max_duration may be given another unit later.
            if start.unit is not end.unit:
                self._starts.add(start)
                self._watching = True

    def check_remaining(self, length: Time, argument: str) -> None:
        """Raises a `ConfigError` if `remaining(length)` can't be computed at every step.

        Args:
            length: A length of time that is counted back from the end of the run.
            argument: The name of the argument that gave it, for the error message.
        """
        if self.max_duration is None:
            raise ConfigError(f'{argument}="{length}" counts back from the end of the run. Set max_duration.')
        self.check(length, argument, continuous=True)
        self.check(self.max_duration, "max_duration", continuous=True)
        if length.unit is not _DURATION:
            self._check_convertible(length, argument)

    def state_dict(self) -> dict[str, Any]:
        """Where the watched spans started. The timer and `max_duration` are saved by their owners."""
        marks = [[str(unit), value, dict(mark)] for (unit, value), mark in sorted(self._marks.items())]
        return {"marks": marks, "previous": self._previous and dict(self._previous), "extra_steps": self.extra_steps}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._marks = {(unit, value): dict(mark) for unit, value, mark in state["marks"]}
        self._previous = state["previous"] and dict(state["previous"])
        self._watching, self.extra_steps = bool(self._starts), state["extra_steps"]

    def _done(self, unit: TimeUnit) -> tuple[float, int]:
        """The position in `unit`, as a numerator and a denominator."""
        counts = self._counts
        if unit is _BATCH:
            return counts.batch, 1
        if unit is _EPOCH:
            steps = self.steps_per_epoch
            if not steps:
                return counts.epoch, 1
            step, steps = counts.batch_in_epoch, max(steps + self.extra_steps, 1)
            return counts.epoch * steps + (step if step < steps else steps), steps
        if unit is _DURATION:
            budget = self._budget()
            done, scale = self._done(budget.unit)
            return done, scale * budget.value
        if unit is _TOKEN:
            return counts.token, 1
        if unit is _SAMPLE:
            return counts.sample, 1
        if unit is _SECOND:
            return counts.seconds, 1
        if unit is not _ITERATION:
            return self._done(TimeUnit(unit))
        if self.iteration_length is None:
            return counts.iteration, 1
        due, part, scale = self._iterations(self.iteration_length)
        return (counts.iteration + due) * scale + part, scale

    def _iterations(self, length: Time) -> tuple[bool, float, int]:
        """Whether an iteration is complete but not yet counted, and the part of one since the last multiple."""
        counts = self._counts
        if length.unit is _TOKEN:
            began = counts.token - counts.token_in_iteration
        else:
            began = counts.epoch - counts.epoch_in_iteration
        done, scale = self._done(length.unit)
        multiples, part = divmod(done, scale * length.value)
        return multiples > began // length.value, part, scale * length.value

    def _budget(self) -> Time:
        budget = self.max_duration
        if budget is None:
            raise ConfigError('A time in "dur" is a fraction of the run, which has no length. Set max_duration.')
        if budget.unit is _DURATION:
            self._check_budget()
        return budget

    def _check_budget(self) -> None:
        if self.max_duration is not None and self.max_duration.unit is _DURATION:
            raise ConfigError(
                f'max_duration="{self.max_duration}" is a fraction of itself. '
                'Write, for example, max_duration="10ep" or "10ba".'
            )

    def _resolve(self, time: Time) -> tuple[TimeUnit, float]:
        """`time` in a counted unit: a fraction of the run becomes that much of `max_duration`."""
        if time.unit is not _DURATION:
            return time.unit, time.value
        budget = self._budget()
        size, parts = time._ratio
        return budget.unit, size * budget.value / parts

    def _smallest(self, unit: TimeUnit) -> tuple[TimeUnit, int]:
        """The smallest unit that `unit` is a known multiple of, and that multiple."""
        size = 1
        if unit is _ITERATION and self.iteration_length is not None:
            unit, size = self.iteration_length.unit, self.iteration_length.value
        if unit is _EPOCH and self.steps_per_epoch:
            unit, size = _BATCH, size * self.steps_per_epoch
        return unit, size

    def _check_convertible(self, length: Time, argument: str) -> None:
        budget = self._budget()
        if {length.unit, budget.unit} == {_EPOCH, _BATCH} and argument not in self.uses_epoch_length:
            self.uses_epoch_length.append(argument)
        if self._smallest(length.unit)[0] is not self._smallest(budget.unit)[0]:
            raise ConfigError(
                f'{argument}="{length}" counts back from max_duration="{budget}", but the number of '
                f"{length.unit.name.lower()}s left cannot be known beforehand. "
                f'Give it in "{budget.unit}", or as a fraction of the run such as "0.1dur".'
            )

    def _moment(self) -> _Moment:
        return {str(unit): self.position(unit) for unit in _COUNTED}

    def _crossing(self, unit: TimeUnit, value: float, now: _Moment) -> _Moment:
        """The moment at which `unit` passed `value`, interpolated within the step."""
        before = self._previous
        if before is None or before[unit] >= value:
            # It was passed unwatched, as when a resume changes a setting; take the run so far as even.
            before = dict.fromkeys(now, 0.0)
        overshoot = (now[unit] - value) / (now[unit] - before[unit])
        return {name: position - overshoot * (position - before[name]) for name, position in now.items()}


class Interval:
    """Tells a plug-in when some periodic work is due.

    It is due after each step that reaches or passes a multiple of `period`, so it never drifts. It has no state to
    save. If you make it at `FIT_START` of a resumed run, it is next due at the first multiple that lies ahead.

    Args:
        period: The length of the interval.
        clock: The run's clock, `state.clock`.
    """

    __slots__ = ("_budget", "_clock", "_passed", "_position", "_relative", "period")

    def __init__(self, period: Time, clock: Clock) -> None:
        self.period = period
        self._clock = clock
        self._relative = period.unit is TimeUnit.DURATION
        self._passed = int(clock.periods(period))
        self._budget = clock.max_duration
        self._position = clock._done(period.unit)

    def due(self) -> bool:
        """Returns whether a multiple of the period has been reached since the previous call."""
        if self._relative:
            self._follow_budget()
        before = self._passed
        self._passed = passed = int(self._clock.periods(self.period))
        return passed > before

    def _follow_budget(self) -> None:
        """A new `max_duration` moves the multiples; recount those that lie behind the previous step."""
        old, new = self._budget, self._clock.max_duration
        if new is not old and old is not None and new is not None and new.unit is old.unit:
            (done, scale), (length, parts) = self._position, self.period._ratio
            self._passed = int(done * old.value * parts / (scale * new.value * length))
        self._budget = new
        self._position = self._clock._done(self.period.unit)


class ClockSince(Clock):
    """Tells time as if the run had begun at `origin`, a timer's `state_dict`, and what was left were all of it."""

    def __init__(self, clock: Clock, origin: Mapping[str, Any]) -> None:
        super().__init__(Timer(), None, clock.iteration_length)
        self._whole, self.origin = clock, Timer()
        self.origin.load_state_dict(origin)
        self.uses_tokens = clock.uses_tokens
        self._whole_duration: Time | None = None
        self.follow()

    def follow(self) -> None:
        """Catch up with the run's own clock."""
        whole, own, origin = self._whole, self.timer.counts, self.origin.counts
        now, earlier = whole.timer.counts, own.batch
        for name in ("iteration", "epoch", "batch", "sample", "token", "seconds"):
            setattr(own, name, getattr(now, name) - getattr(origin, name))
        before = 0 if own.epoch else origin.batch_in_epoch
        own.batch_in_epoch = now.batch_in_epoch - before
        own.epoch_in_iteration = min(now.epoch_in_iteration, own.epoch)
        own.token_in_iteration = min(now.token_in_iteration, own.token)
        self.steps_per_epoch, self.extra_steps = whole.steps_per_epoch, whole.extra_steps - before
        if (duration := whole.max_duration) is not self._whole_duration and duration is not None:
            left = duration.value - self.origin.get(duration.unit).value
            self._whole_duration, self.max_duration = duration, Time(max(left, 1), duration.unit)
        if own.batch != earlier:
            self.advance()

    def state_dict(self) -> dict[str, Any]:
        self.follow()
        return super().state_dict() | {"origin": self.origin.state_dict()}
