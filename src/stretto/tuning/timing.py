"""Timing two trial runs that take turns, and telling a difference from noise."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from statistics import median
from time import perf_counter
from typing import Any

import torch

from stretto import Callback, State, Trainer
from stretto.state import Logger
from stretto.tuning.trial import endless_trial, step_loss

FEWEST_ROUNDS = 6  # With fewer, even winning them all is too likely by chance.
_WARM_UP = 12
_TURN_SECONDS, _MOST_STEPS_IN_A_TURN = 0.25, 2000
_SMALLEST_GAIN, _CHANCE = 0.03, 0.025
_HOPELESS = 1.5


class _Stopwatch(Callback):
    """Reads the clock after a fit's first step and after its last, so that starting and ending it are left out."""

    name = "find_fastest"

    def __init__(self) -> None:
        self.losses: list[float] = []
        self.wind(0)

    def wind(self, steps: int) -> None:
        self.steps, self.left = steps, steps
        self.times: list[float] = []

    def batch_end(self, state: State, logger: Logger) -> None:
        if len(self.losses) < _WARM_UP:
            self.losses.append(step_loss(state))
        if self.left in (self.steps, 0):
            if state.device.type != "cpu":
                torch.accelerator.synchronize(state.device)
            self.times.append(perf_counter())
        if not self.left:
            state.request_stop()
        self.left -= 1


class TimedRun:
    """A run that has warmed up.

    Attributes:
        losses: Those of its first steps.
    """

    def __init__(self, arguments: Mapping[str, Any]) -> None:
        began, self._watch = perf_counter(), _Stopwatch()
        self._trainer = Trainer(**arguments, callbacks=[self._watch])
        self.step_seconds(_WARM_UP - 1)
        self._warming = perf_counter() - began
        self.state, self.losses = self._trainer.state, self._watch.losses

    def step_seconds(self, steps: int) -> float:
        """Train on, and return the mean time of that many steps."""
        self._watch.wind(steps)
        while self._watch.left >= 0:  # An algorithm may stop a fit sooner.
            before = self._watch.left
            self._trainer.fit()
            if self._watch.left == before:
                raise RuntimeError("An algorithm has ended the run, so it can't be timed. Leave that one out.")
        first, last = self._watch.times
        return (last - first) / steps

    def start_seconds(self, step_seconds: float) -> float:
        """What building and warming up took, beyond the steps themselves."""
        return max(0.0, self._warming - _WARM_UP * step_seconds)


@contextmanager
def timed_run(given: Mapping[str, Any]) -> Iterator[TimedRun]:
    with endless_trial(given) as arguments:
        yield TimedRun(arguments)


@dataclass(frozen=True)
class Comparison:
    """How the step times of two trial runs compare.

    Attributes:
        step_seconds: The challenger's median.
        ratio: The median over the rounds of the challenger's time over the other's.
        low: With `high`, a range that holds the true median 19 times in 20, whatever the shape of the noise.
    """

    step_seconds: float
    ratio: float
    low: float
    high: float

    @property
    def is_faster(self) -> bool:
        return self.high < 1 and self.ratio <= 1 - _SMALLEST_GAIN

    @property
    def is_slower(self) -> bool:
        return self.low > 1

    @property
    def is_hopeless(self) -> bool:
        return self.low > _HOPELESS


def compare(challenger: TimedRun, holder: TimedRun, rounds: int) -> Comparison:
    """Both take the same batches in each round, and each goes first in every other one."""
    slower = max(challenger.step_seconds(2), holder.step_seconds(2))
    steps = max(2, math.ceil(_TURN_SECONDS / max(slower, _TURN_SECONDS / _MOST_STEPS_IN_A_TURN)))
    own, ratios = list[float](), list[float]()
    for turn in range(rounds):
        seconds = {run: run.step_seconds(steps) for run in ((holder, challenger) if turn % 2 else (challenger, holder))}
        own.append(seconds[challenger])
        ratios.append(seconds[challenger] / seconds[holder])
        if len(ratios) == FEWEST_ROUNDS and min(ratios) > _HOPELESS:
            break
    return Comparison(median(own), median(ratios), *_range_of_median(ratios))


def _range_of_median(values: Sequence[float]) -> tuple[float, float]:
    """The sign test: drop as many from each end as could, plausibly, be all that fell on that side."""
    ordered, count, dropped = sorted(values), len(values), 0
    while sum(math.comb(count, index) for index in range(dropped + 2)) / 2**count <= _CHANCE:
        dropped += 1
    return ordered[dropped], ordered[-1 - dropped]
