"""Evaluating an average of the weights: EMA and SWA."""

import warnings
from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from stretto import Access, Algorithm, Event, State, arguments
from stretto.functional.averaging import averaged_weights, update_average
from stretto.state import Logger
from stretto.time import Interval, TimeLike, parse_time

_SPARSE = "parameters:sparse"
_RANGES = {"parameters:magnitude_bounded", "parameters:away_from_zero"}  # An average stays within what it averages.
_WEIGHTS = {"parameters", "buffers", "trainable"}


class WeightAveraging(Algorithm):
    """An average of the weights from `start` on, which evaluation uses and training never does."""

    access = {
        Event.INIT: Access(),
        Event.FIT_START: Access(reads=_WEIGHTS),
        Event.BATCH_END: Access(reads=_WEIGHTS, preserves={_SPARSE, *_RANGES}),
        Event.EPOCH_END: Access(reads=_WEIGHTS),  # Only here is an epoch of unknown length seen to be over.
        Event.FIT_END: Access(),
    }
    _average: dict[str, Tensor]

    def __init__(self, start: TimeLike, every: TimeLike) -> None:
        self.start = parse_time(start, "start", allow_zero=True)
        self.every = parse_time(every, "every")
        self._ranges: list[str] = []
        self._reset()

    def apply(self, event: Event, state: State, logger: Logger) -> None:
        if event is Event.INIT:
            self._reset()
        elif event is Event.FIT_START:
            self._prepare(state)
        elif event is Event.FIT_END:
            self._warn_if_unused(state)
        elif not state.clock.reached(self.start):
            self._interval.due()
            self._reset()  # A longer max_duration can put the start ahead again, and an old average would go stale.
        elif self._interval.due():
            applied = state.step_applied
            # After a discarded step the share is 0. The weights that it multiplies are the last good step's.
            update_average(self._average, state.model, torch.where(applied, self._share(applied), 0))

    def eval_weights(self, state: State) -> AbstractContextManager[None]:
        return averaged_weights(state.model, self._average, keep_zeros=_SPARSE in state.weight_facts)

    def state_dict(self) -> dict[str, Any]:
        return {"average": dict(self._average), "ranges": list(self._ranges)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._average = {name: tensor.clone() for name, tensor in state["average"].items()}
        self._ranges = list(state["ranges"])

    def _share(self, applied: Tensor) -> float | Tensor:
        """How far to move towards the latest weights. It is called once for each update, `applied` or not."""
        raise NotImplementedError

    def _reset(self) -> None:
        self._average = {}

    def _prepare(self, state: State) -> None:
        state.clock.check(self.start, f"{self.name}'s start", continuous=False)
        state.clock.check(self.every, f"{self.name}'s every", continuous=False)
        self._interval = Interval(self.every, state.clock)
        ranges = state.weight_facts - {_SPARSE}
        if not ranges.issubset(self._ranges):  # A bound that is new on a resume doesn't hold of the average so far.
            self._reset()
        self._ranges = sorted(ranges)

    def _warn_if_unused(self, state: State) -> None:
        if state.clock.finished and not self._average:
            warnings.warn(
                f'The run ended before {self.name} averaged anything, with start="{self.start}" and '
                f'every="{self.every}". Give it an earlier start or a shorter interval.',
                stacklevel=2,
            )


class EMA(WeightAveraging):
    """Evaluates and exports `average = decay * average + (1 - decay) * weights`, updated after each applied step.

    Polyak and Juditsky, "Acceleration of Stochastic Approximation by Averaging", 1992, in its exponential form.

    Args:
        decay: What each update keeps. The average remembers about `1 / (1 - decay)` updates.
        start: The average begins as the weights of this moment. Until then the training weights are evaluated.
        every: How often it is updated.
    """

    def __init__(self, decay: float = 0.999, *, start: TimeLike = "0ba", every: TimeLike = "1ba") -> None:
        self.decay = arguments.share(decay, "EMA's decay")
        super().__init__(start, every)

    def _share(self, applied: Tensor) -> float:
        return 1 - self.decay

    def _prepare(self, state: State) -> None:
        super()._prepare(state)
        # A bound holds only once a step has been made, so under one the average waits for that step's weights.
        if not self._average and not self._ranges and state.clock.reached(self.start):
            update_average(self._average, state.model, 0)


class SWA(WeightAveraging):
    """Evaluates and exports the plain mean of the weights at each multiple of `every`, from `start` on.

    The learning rate is left to the run's schedule, which should stay well above zero after `start`.

    Izmailov, Podoprikhin, Garipov, Vetrov and Wilson, "Averaging Weights Leads to Wider Optima and Better
    Generalization", 2018.
    """

    _count: Tensor | None

    def __init__(self, *, start: TimeLike = "0.75dur", every: TimeLike = "1ba") -> None:
        super().__init__(start, every)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"count": self._count}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self._count = state["count"]

    def _share(self, applied: Tensor) -> Tensor:
        # Counted on the device, since the host doesn't know which steps were discarded.
        self._count = applied.long() if self._count is None else self._count.to(applied.device) + applied
        return self._count.clamp(min=1).float().reciprocal()

    def _reset(self) -> None:
        super()._reset()
        self._count = None
