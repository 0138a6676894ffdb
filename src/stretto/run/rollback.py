"""Decides when a run must roll back, and how far.

It is told each step's loss whenever the log reads them. The verdict follows from those losses in order, and from where
the clock stood at each, so it is the same however late they are read.
"""

import math
from collections import deque
from collections.abc import Mapping
from statistics import median
from typing import Any, NamedTuple

from stretto.checkpoint import Checkpoints
from stretto.reporting.log import MOST_DISCARDED_IN_A_ROW
from stretto.time import Clock, Interval, TimeUnit, parse_time

LOSS, NON_FINITE, REQUESTED = "high loss", "non-finite values", "requested"

_WINDOW, _FEWEST = 64, 8
_SIGMAS, _SIGMAS_PER_DEVIATION = 6, 1.4826  # The second makes a median absolute deviation a standard one.
_LEAST_RISE = 0.1  # Of the median, for a loss that hardly varies.
_WHOLE = 1 - 1e-9  # One period, less the rounding of a difference.


class Moment(NamedTuple):
    """A point between two steps.

    Attributes:
        data: The batches that have been trained on or passed over.
        back, patience: How many of each have passed.
        skip: How many batches that comes to, at the run's pace so far.
    """

    step: int
    data: int
    back: float
    patience: float
    skip: int


class Trouble(NamedTuple):
    """A reason to roll back. `began` is the moment before the first step that showed it."""

    reason: str
    began: Moment


class TroubleWatch:
    """Watches each phase's loss. With no `Rollback` it is off, and is never called.

    A run goes back only to steps that every attempt at it would choose: its first, and the multiples of
    `Checkpoints.every` or, where that is a clock time, of `back`. It trains up to one that has no checkpoint.

    Attributes:
        found: The first trouble since the last rollback.
    """

    def __init__(self, policy: Checkpoints, clock: Clock) -> None:
        self._clock, self.is_on = clock, policy.rollback is not None
        self._times = {} if policy.rollback is None else policy.rollback._times()
        every = parse_time(policy.every, "Checkpoints.every")
        self._period = self._times.get("back", every) if every.unit is TimeUnit.SECOND else every
        self._interval: Interval | None = None
        self._moments: deque[Moment] = deque()  # After each step that is yet to be read, and before the first of them.
        self._targets: deque[Moment] = deque()
        self._windows: dict[str, deque[float]] = {}
        self._high: dict[str, Moment] = {}
        self._failing: dict[str, tuple[Moment, int]] = {}
        self.found: Trouble | None = None

    def begin(self, passed_over: int) -> None:
        self._interval = Interval(self._period, self._clock)
        if not self._moments:
            self._moments.append(self._now(passed_over))

    def note_step(self, passed_over: int) -> None:
        """Call it after each step, when its epoch has been counted too."""
        assert self._interval is not None
        if (now := self._now(passed_over)).step > self._moments[-1].step:
            self._moments.append(now)
            if self._interval.due() or not self._targets:
                self._targets.append(now)

    @property
    def needs_checkpoint(self) -> bool:
        """Whether this is the first step that the run could go back to."""
        return bool(self._targets) and self._targets[0].step == self._moments[-1].step

    def observe(self, step: int, phase: str, loss: float | None, non_finite: bool) -> None:
        """Take in a step's result. `loss` is None if it had no terms."""
        if self.found is not None:
            return
        before, after = self._around(step)
        if non_finite:
            began, count = self._failing.get(phase, (before, 0))
            self._failing[phase] = began, count + 1
            if count + 1 >= MOST_DISCARDED_IN_A_ROW:
                self.note_non_finite()
                return
        else:
            self._failing.pop(phase, None)
            if loss is not None and math.isfinite(loss):
                self._compare(phase, loss, before)
        if phase in self._high and after.patience - self._high[phase].patience >= _WHOLE:
            self.found = Trouble(LOSS, self._high[phase])

    def note_request(self) -> None:
        self.found = self.found or Trouble(REQUESTED, self._around(self._moments[-1].step)[0])

    def note_non_finite(self) -> None:
        """Weights that are found spoilt now would have had the next step discarded, so both give one beginning."""
        self.found = self.found or Trouble(NON_FINITE, self._earliest())

    def clear(self) -> None:
        """Forget the trouble in progress, once the data that caused it has been skipped."""
        self.found, self._high, self._failing = None, {}, {}

    def target(self) -> int:
        """The step to go back to for the trouble that was found, or else for any that may yet be."""
        began = self._earliest() if self.found is None else self.found.began
        while len(self._targets) > 1 and began.back - self._targets[1].back >= _WHOLE:
            self._targets.popleft()
        return self._targets[0].step if self._targets else began.step

    def state_dict(self) -> dict[str, Any] | None:
        """The recent losses and the steps to go back to. Call it only after the log has been read."""
        if not self.is_on:
            return None
        if self._moments:  # There are none before the first fit.
            self.target()
        return {
            "times": self._described(),
            "moments": [list(moment) for moment in self._moments][-1:],
            "targets": [list(moment) for moment in self._targets],
            "windows": {phase: list(losses) for phase, losses in self._windows.items()},
            "high": {phase: list(began) for phase, began in self._high.items()},
            "failing": {phase: [list(began), count] for phase, (began, count) in self._failing.items()},
            "found": self.found and [self.found.reason, list(self.found.began)],
        }

    def load_state_dict(self, state: Mapping[str, Any] | None) -> None:
        """Begin afresh if `state` is None, or was saved under other `Rollback` times."""
        state = state if state is not None and state["times"] == self._described() else {}
        self._moments = deque(Moment(*moment) for moment in state.get("moments", ()))
        self._targets = deque(Moment(*moment) for moment in state.get("targets", ()))
        self._windows = {phase: deque(losses, _WINDOW) for phase, losses in state.get("windows", {}).items()}
        self._high = {phase: Moment(*began) for phase, began in state.get("high", {}).items()}
        self._failing = {phase: (Moment(*began), count) for phase, (began, count) in state.get("failing", {}).items()}
        self.found = Trouble(state["found"][0], Moment(*state["found"][1])) if state.get("found") else None

    def _compare(self, phase: str, loss: float, before: Moment) -> None:
        """A high loss stays out of the window, and counts as high until it has come half of the way back."""
        window = self._windows.setdefault(phase, deque(maxlen=_WINDOW))
        if len(window) >= _FEWEST and loss > (middle := median(window)):
            sigma = _SIGMAS_PER_DEVIATION * median([abs(earlier - middle) for earlier in window])
            rise = max(_SIGMAS * sigma, _LEAST_RISE * abs(middle))
            if loss - middle > (rise / 2 if phase in self._high else rise):
                self._high.setdefault(phase, before)
                return
        self._high.pop(phase, None)
        window.append(loss)

    def _around(self, step: int) -> tuple[Moment, Moment]:
        """The moments before and after a step. One that an exception cut short has only the first."""
        moments = self._moments
        while len(moments) > 1 and moments[1].step < step:
            moments.popleft()
        if len(moments) == 1:
            return moments[0], moments[0]
        before, after = moments[0], moments[1]
        return before._replace(data=after.data - 1, skip=before.skip or after.skip), after

    def _earliest(self) -> Moment:
        return min([self._moments[-1], *self._high.values(), *(began for began, _ in self._failing.values())])

    def _now(self, passed_over: int) -> Moment:
        step = self._clock.timer.counts.batch
        back, skip, patience = (self._clock.periods(self._times[name]) for name in ("back", "skip", "patience"))
        return Moment(step, step + passed_over, back, patience, max(round(step / skip), 1) if skip else 0)

    def _described(self) -> dict[str, str]:
        return {name: str(time) for name, time in self._times.items()}
