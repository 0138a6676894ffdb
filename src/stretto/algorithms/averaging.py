"""Evaluating an average of the weights: EMA and SWA."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from stretto import Access, Event, State, arguments
from stretto.algorithms.parts import check_part, restrict
from stretto.algorithms.stability import PARTLY_BOUNDED
from stretto.core.modules import submodule
from stretto.errors import warn
from stretto.functional.averaging import averaged_weights, update_average
from stretto.plugins.eval_weights import AverageOfWeights
from stretto.state import Logger
from stretto.time import Interval, TimeLike, parse_time

_SPARSE = "parameters:sparse"
# An average stays within what it averages.
_RANGES = {"parameters:magnitude_bounded", "parameters:away_from_zero", *PARTLY_BOUNDED}
_WEIGHTS = {"parameters", "buffers", "trainable"}


class _Updates:
    """Whether one module's weights have been updated, by whichever phase gave them gradients."""

    def __init__(self, module: str) -> None:
        self._module, self._under_way = module, False
        self.made: Tensor | None = None

    def before_step(self, state: State) -> None:
        self._under_way = any(
            parameter.grad is not None for parameter in submodule(state.model, self._module).parameters()
        )

    def after_step(self, state: State) -> None:
        if self._under_way:
            applied, self._under_way = state.step_applied, False
            self.made = applied.clone() if self.made is None else self.made.to(applied.device) | applied

    def take(self, state: State) -> Tensor | None:
        """Whether an update was applied since the last call, as a boolean tensor. It is None if none was tried."""
        self.after_step(state)  # In case a failure at AFTER_STEP came first.
        made, self.made = self.made, None
        return None if made is None else made.to(state.device)


class WeightAveraging(AverageOfWeights):
    """An average of the weights from `start` on, which evaluation uses and training never does."""

    access = {
        Event.INIT: Access(),
        Event.FIT_START: Access(reads=_WEIGHTS),
        Event.BATCH_END: Access(reads=_WEIGHTS, preserves={_SPARSE, *_RANGES}),
        Event.EPOCH_END: Access(reads=_WEIGHTS),  # Only here is an epoch of unknown length seen to be over.
        Event.FIT_END: Access(),
    }
    _average: dict[str, Tensor]
    _count: Tensor | None

    def __init__(self, start: TimeLike, every: TimeLike, module: str | None) -> None:
        self.start = parse_time(start, "start", allow_zero=True)
        self.every = parse_time(every, "every")
        self.module = restrict(self, module)
        if module is not None:
            self.access = {**self.access, Event.BEFORE_STEP: Access(reads={"gradients"}), Event.AFTER_STEP: Access()}
        self._ranges: list[str] = []
        self._begin()

    def apply(self, event: Event, state: State, logger: Logger) -> None:
        if event is Event.INIT:
            self._begin()
        elif event is Event.FIT_START:
            self._prepare(state)
        elif event is Event.FIT_END:
            self._warn_if_unused(state)
        elif self._updates is not None and event is Event.BEFORE_STEP:
            self._updates.before_step(state)
        elif self._updates is not None and event is Event.AFTER_STEP:
            self._updates.after_step(state)
        else:
            self._update_if_due(state)

    def eval_weights(self, state: State) -> AbstractContextManager[None]:
        return averaged_weights(state.model, self._average, keep_zeros=_SPARSE in state.weight_facts)

    def state_dict(self) -> dict[str, Any]:
        updated = {} if self._updates is None else {"updated": self._updates.made}
        return {"average": dict(self._average), "ranges": list(self._ranges), "count": self._count, **updated}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._begin()
        self._average = {name: tensor.clone() for name, tensor in state["average"].items()}
        self._ranges, self._count = list(state["ranges"]), state["count"]
        if self._updates is not None:
            self._updates.made = state.get("updated")

    def _update_if_due(self, state: State) -> None:
        assert self._interval is not None
        applied = None
        if self._interval.due():
            applied = state.step_applied if self._updates is None else self._updates.take(state)
        if not state.clock.reached(self.start):
            self._reset()  # A longer max_duration can put the start ahead again, and an old average would go stale.
        elif applied is not None:
            # After a discarded step the share is 0. The weights that it multiplies are the last good step's.
            share = torch.where(applied, self._share(applied), 0)
            update_average(self._average, state.model, share, module=self.module)

    def _share(self, applied: Tensor) -> float | Tensor:
        """How far to move towards the latest weights. It is called once for each update, `applied` or not."""
        raise NotImplementedError

    def _counted(self, applied: Tensor) -> Tensor:
        """The updates so far. They are counted on the device, since the host doesn't know which were discarded."""
        self._count = applied.long() if self._count is None else self._count.to(applied.device) + applied
        return self._count

    def _begin(self) -> None:
        self._interval: Interval | None = None
        self._updates = None if self.module is None else _Updates(self.module)
        self._reset()

    def _is_empty(self) -> bool:
        return not self._average

    def _reset(self) -> None:
        self._average, self._count = {}, None

    def _prepare(self, state: State) -> None:
        check_part(self, WeightAveraging, state)
        state.clock.check(self.start, f"{self.name}'s start", continuous=False)
        state.clock.check(self.every, f"{self.name}'s every", continuous=False)
        if self._interval is None:  # Kept from fit to fit: a step that failed after its update is still to be taken in.
            self._interval = Interval(self.every, state.clock)
        ranges = state.weight_facts - {_SPARSE}
        if not ranges.issubset(self._ranges):  # A bound that is new on a resume doesn't hold of the average so far.
            self._reset()
        self._ranges = sorted(ranges)

    def _warn_if_unused(self, state: State) -> None:
        if state.clock.finished and not self._average:
            warn(
                f'The run ended before {self.name} averaged anything, with start="{self.start}" and '
                f'every="{self.every}". Give it an earlier start or a shorter interval.',
                stacklevel=2,
            )


class EMA(WeightAveraging):
    """Keeps an exponential moving average of the weights, and uses it for evaluation, prediction and export.

    Each update sets `average = decay * average + (1 - decay) * weights`. A discarded step does not change the average.
    Training goes on with the model's own weights.

    From Polyak and Juditsky, "Acceleration of Stochastic Approximation by Averaging", 1992, in its exponential form.

    Args:
        decay: The fraction of the old average that each update keeps. The average covers about the last
            `1 / (1 - decay)` updates.
        start: When averaging begins. Until then, the model's own weights are evaluated.
        every: How often the average is updated.
        warmup: Whether to limit the decay of update `n` to `(1 + n) / (10 + n)`, so that the average soon forgets the
            initial weights.
        module: The name of one submodule to average, such as `"generator"`. Only the steps that train it then update
            the average. By default the whole model is averaged.
    """

    def __init__(
        self,
        decay: float = 0.999,
        *,
        start: TimeLike = "0ba",
        every: TimeLike = "1ba",
        warmup: bool = False,
        module: str | None = None,
    ) -> None:
        self.decay = arguments.share(decay, "EMA's decay")
        self.warmup = arguments.flag(warmup, "EMA's warmup")
        super().__init__(start, every, module)

    def _share(self, applied: Tensor) -> float | Tensor:
        return (9 / (10 + self._counted(applied))).clamp(min=1 - self.decay) if self.warmup else 1 - self.decay

    def _prepare(self, state: State) -> None:
        super()._prepare(state)
        # A bound holds only once a step has been made, so under one the average waits for that step's weights.
        # After a later start it waits for its first update too, or a resume before that would begin it sooner.
        if not self._average and not self._ranges and not self.start.value:
            update_average(self._average, state.model, 0, module=self.module)


class SWA(WeightAveraging):
    """Keeps an equally weighted average of the weights, and uses it for evaluation, prediction and export.

    This is stochastic weight averaging. It does not change the learning rate, so use a schedule that stays well above
    zero after `start`.

    From Izmailov, Podoprikhin, Garipov, Vetrov and Wilson, "Averaging Weights Leads to Wider Optima and Better
    Generalization", 2018.

    Args:
        start: When averaging begins. Until then, the model's own weights are evaluated.
        every: How often the current weights are added to the average.
        module: The name of one submodule to average. Only the steps that train it then update the average. By default
            the whole model is averaged.
    """

    def __init__(self, *, start: TimeLike = "0.75dur", every: TimeLike = "1ba", module: str | None = None) -> None:
        super().__init__(start, every, module)

    def _share(self, applied: Tensor) -> Tensor:
        return self._counted(applied).clamp(min=1).float().reciprocal()
