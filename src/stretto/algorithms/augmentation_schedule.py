"""Augmentation that changes as the run goes on."""

import math
from collections.abc import Callable, Mapping, Sequence
from itertools import combinations
from typing import Any

from stretto import Access, Algorithm, ConfigError, Event, State, Time
from stretto.direction import Mode, check_mode, known_mode, required_mode
from stretto.plugins.monitored import is_fitting, latest_value, require_evaluation
from stretto.state import Logger
from stretto.time import TimeLike, parse_time

Transform = Callable[[Any], Any] | None


class AugmentationSchedule(Algorithm):
    """Changes the training Loader's `transform` in stages, either at given times or when a result stops improving.

    Stage 0 uses the Loader's own transform. A change applies from the next batch, in worker processes too. The number
    of the stage is logged as `augmentation_stage`.

    Args:
        stages: A dict from each time to the transform that starts then, in order. With `monitor`, it is a list of
            transforms. None as a transform means no augmentation. The default, `{"0.9dur": None}`, turns augmentation
            off for the last tenth of the run.
        monitor: The name of an evaluation result, such as `"eval/loss"`. The next stage starts when it stops improving.
        mode: `"min"` if a lower value of `monitor` is better, and `"max"` if a higher one is. You can leave it out for
            a loss, and for a metric that has a `higher_is_better` attribute.
        patience: How long a stage may go on without improving on its own best result. By default the stage ends at the
            first evaluation that does not improve.
    """

    mode: Mode | None = None

    def __init__(
        self,
        stages: Mapping[Any, Transform] | Sequence[Transform] | None = None,
        *,
        monitor: str | None = None,
        mode: Mode | None = None,
        patience: TimeLike | None = None,
    ) -> None:
        stages = {"0.9dur": None} if stages is None else stages
        by_time = isinstance(stages, Mapping) and monitor is None and patience is None
        if not (by_time or (isinstance(stages, list | tuple) and isinstance(monitor, str))) or not stages:
            raise ConfigError(
                'AugmentationSchedule takes transforms by time, as in AugmentationSchedule({"2ep": strong}), or a list '
                'with a result to watch, as in AugmentationSchedule([strong], monitor="eval/loss", patience="2ep").'
            )
        check_mode(mode, "AugmentationSchedule")
        self._times = _in_order(list(stages)) if by_time else []
        self._transforms = list(stages.values() if isinstance(stages, Mapping) else stages)
        for transform in self._transforms:
            if transform is not None and not callable(transform):
                raise ConfigError(f"A stage must be a function from a sample to a sample, or None, not {transform!r}.")
        self.stages = dict(zip(map(str, self._times), self._transforms, strict=True)) if by_time else tuple(stages)
        self.monitor, self._sign = monitor, 1
        if mode is not None:  # A mode that is left out is no setting for a resume to compare.
            self.mode = mode
        self.patience = None if patience is None else parse_time(patience, "patience")
        self.access = {
            Event.INIT: Access(reads={"augmentation"}),
            Event.FIT_START: Access(writes={"augmentation"}),
            Event.BATCH_START: Access(writes={"augmentation"}),
        } | ({} if by_time else {Event.EVAL_END: Access(), Event.FIT_END: Access()})
        self._reset(None)

    def _reset(self, original: Transform) -> None:
        self._original = original
        self._installed = self._plateaus = 0
        self._logged: int | None = None
        self._best: list[float] = []  # This stage's best score and its time, counted in patiences, once there is one.
        self._fitting = False

    def match(self, event: Event, state: State) -> bool:
        # Any call that may write the transform makes workers drop what they have prefetched, so calls are kept rare.
        return event is not Event.BATCH_START or self._stage(state) != self._installed

    def apply(self, event: Event, state: State, logger: Logger) -> None:
        if event is Event.INIT:
            self._reset(state.augmentation)
        elif event is Event.EVAL_END:
            if self._fitting and is_fitting(state):  # A call to evaluate() between fits must not change the run.
                self._judge(state)
        elif event is Event.FIT_END:
            self._fitting = False
        else:
            if event is Event.FIT_START:
                self._check(state)
                self._fitting = True
            self._installed = stage = self._stage(state)
            state.augmentation = [self._original, *self._transforms][stage]
            if stage != self._logged:  # A resumed run logs as an unbroken one does.
                self._logged = stage
                logger.log_metrics({"augmentation_stage": stage})

    def state_dict(self) -> dict[str, Any]:
        return {"plateaus": self._plateaus, "best": list(self._best), "logged": self._logged}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._plateaus, self._best, self._logged = state["plateaus"], list(state["best"]), state["logged"]

    def _stage(self, state: State) -> int:
        if self.monitor is not None:
            return min(self._plateaus, len(self._transforms))
        return max((stage for stage, time in enumerate(self._times, 1) if state.clock.reached(time)), default=0)

    def _check(self, state: State) -> None:
        for time in self._times:
            state.clock.check(time, "AugmentationSchedule's stage", continuous=False)
        if self.patience is not None:
            state.clock.check(self.patience, "AugmentationSchedule's patience", continuous=False)
        if self.monitor is not None:
            require_evaluation(state, self.monitor, "AugmentationSchedule")
            mode = self.mode or known_mode(self.monitor, state.settings["modes"])
            self._sign = 1 if required_mode(mode, self.monitor, "AugmentationSchedule") == "min" else -1

    def _judge(self, state: State) -> None:
        assert self.monitor is not None
        score = latest_value(state, self.monitor, "AugmentationSchedule") * self._sign
        now = 0.0 if self.patience is None else state.clock.periods(self.patience)
        if math.isfinite(score) and (not self._best or score < self._best[0]):
            self._best = [score, now]
        elif self._best and (self.patience is None or now - self._best[1] >= 1 - 1e-9):
            self._plateaus, self._best = self._plateaus + 1, []


def _in_order(given: list[Any]) -> list[Time]:
    times = [parse_time(time, "stages", allow_zero=True) for time in given]
    for earlier, later in combinations(times, 2):
        if earlier.unit is later.unit and earlier >= later:
            raise ConfigError(f'AugmentationSchedule lists "{earlier}" before "{later}". Put the stages in order.')
    return times
