"""The learning rate range test."""

import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from statistics import fmean, median
from typing import Any

from torch import Tensor

from stretto import Access, Algorithm, ConfigError, Event, NonFiniteError, State, Trainer, arguments
from stretto.errors import warn
from stretto.run.trial import listed_plugins
from stretto.schedules.lr_scale import scales_to_apply
from stretto.state import Logger
from stretto.tuning.trial import endless_trial, step_loss

_WINDOW = 9
_MOST_DISCARDED_IN_A_ROW = 25  # More than fp16 needs to bring its scale down to 1.


@dataclass(frozen=True)
class RangeTest:
    """The result of `find_learning_rate`.

    Attributes:
        suggestion: The learning rate at which the smoothed loss was halfway from its first value to its lowest. It is
            None if the loss never fell by more than its noise.
        rates: The learning rates that were tried, in rising order. They are those of the first parameter group.
        losses: The training loss at each of those rates.
    """

    suggestion: float | None
    rates: tuple[float, ...] = field(repr=False)
    losses: tuple[float, ...] = field(repr=False)


def find_learning_rate(
    *, lowest: float = 1e-7, highest: float = 10.0, steps: int = 100, **trainer_arguments: Any
) -> RangeTest:
    """Suggests a learning rate, by training with an exponentially rising rate until the loss diverges.

    It trains a copy. Your model, optimizers and algorithms, the position in the data and the global random generators
    are left as they were.

    From Smith, "Cyclical Learning Rates for Training Neural Networks", 2017.

    Args:
        lowest: The first learning rate.
        highest: The last learning rate.
        steps: How many rates to try, for one step each.
        **trainer_arguments: The Trainer's arguments for the real run. Its schedules, duration, callbacks, evaluation
            and `run_dir` are ignored. Parameter groups keep the ratios between their learning rates.
    """
    lowest = arguments.positive(lowest, "find_learning_rate's lowest")
    highest = arguments.positive(highest, "find_learning_rate's highest")
    if lowest >= highest:
        raise ConfigError(f"find_learning_rate's lowest={lowest:g} must be below its highest={highest:g}.")
    if arguments.count(steps, "find_learning_rate's steps") < 2 * _WINDOW:
        raise ConfigError(f"find_learning_rate needs at least {2 * _WINDOW} steps to tell a trend, but got {steps}.")
    if len(trainer_arguments.get("phases") or ()) > 1:
        raise ConfigError("find_learning_rate follows one loss, but there are several phases. Try each by itself.")
    sweep = _Sweep([lowest * (highest / lowest) ** (index / (steps - 1)) for index in range(steps)])
    with endless_trial(trainer_arguments) as trial, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Discarded step")  # The test is meant to end in divergence.
        trial["algorithms"] = [*listed_plugins(trial, "algorithms"), sweep]
        try:
            Trainer(**trial).fit()
        except NonFiniteError:
            if not sweep.losses:  # Then it was no rate that did it.
                raise
    rates = tuple(sweep.rates[: len(sweep.losses)])
    if (index := _halfway_down(sweep.losses)) is None:
        warn(
            f"The loss did not fall by more than its noise in {len(rates)} step(s) from a rate of {lowest:g}, so no "
            "rate is suggested. Try a wider range, more steps or larger batches, and check that the loss is finite.",
            stacklevel=2,
        )
    return RangeTest(None if index is None else rates[index], rates, tuple(sweep.losses))


class _Sweep(Algorithm):
    """Tries each rate for one applied step, and keeps the losses."""

    name = "find_learning_rate"
    access = {
        Event.FIT_START: Access(reads={"optimizer.lr"}),
        Event.BATCH_START: Access(writes={"optimizer.lr"}),
        Event.BATCH_END: Access(reads={"loss"}),
    }

    def __init__(self, rates: Sequence[float]) -> None:
        self.rates = rates
        self.losses: list[float] = []
        self._discarded = 0

    def apply(self, event: Event, state: State, logger: Logger) -> None:
        if event is Event.BATCH_END:
            self._note(step_loss(state), bool(state.step_applied))
            if self._is_over():
                state.request_stop()
        elif event is Event.FIT_START:
            groups = [group for optimizer in state.optimizers for group in optimizer.param_groups]
            own = [float(group.get("initial_lr", group.get("lr")) or 0) for group in groups]
            scales = [scale for optimizer in state.optimizers for scale in scales_to_apply(optimizer)]
            ratios = [scale * (rate / own[0] if own[0] else 1.0) for rate, scale in zip(own, scales, strict=True)]
            self._ratios = list(zip(groups, ratios, strict=True))
        else:
            for group, ratio in self._ratios:
                rate = self.rates[len(self.losses)] * ratio
                group["lr"] = group["lr"].fill_(rate) if isinstance(group.get("lr"), Tensor) else rate

    def _note(self, loss: float, applied: bool) -> None:
        if applied and math.isfinite(loss):
            self.losses.append(loss)
            self._discarded = 0
        else:
            self._discarded += 1

    def _is_over(self) -> bool:
        if len(self.losses) == len(self.rates) or self._discarded == _MOST_DISCARDED_IN_A_ROW:
            return True
        if len(self.losses) < _WINDOW:
            return False
        first = median(self.losses[:_WINDOW])
        # Measured so as to hold for losses below zero too, and by a median, which one odd batch doesn't move.
        return median(self.losses[-3:]) > first + 3 * max(abs(first), first - min(self.losses))


def _halfway_down(losses: Sequence[float]) -> int | None:
    """Where the smoothed loss passed the middle of its fall: near the steepest slope, which noise would hide."""
    if len(losses) < _WINDOW:
        return None
    reach = _WINDOW // 2
    smooth = [fmean(losses[max(index - reach, 0) : index + reach + 1]) for index in range(len(losses))]
    first, lowest = smooth[reach], min(smooth)
    noise = median(abs(after - before) for before, after in pairwise(losses[: 2 * _WINDOW]))
    if first - lowest <= max(1.5 * noise, 1e-6 * abs(first)):
        return None
    index = smooth.index(lowest)
    while index and smooth[index - 1] <= (first + lowest) / 2:
        index -= 1
    return index
