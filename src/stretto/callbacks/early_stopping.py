"""Stopping a run that no longer improves, or that is good enough."""

import math
from collections.abc import Mapping
from typing import Any

from stretto import Callback, ConfigError, State, Time, TimeUnit, arguments
from stretto.direction import Mode, check_mode, known_mode, required_mode
from stretto.plugins.monitored import latest_value, require_evaluation
from stretto.state import Logger
from stretto.time import TimeLike, parse_time

_ROUNDING = 1e-9  # Epochs count in fractions, and 7/3 - 1/3 must pass for 2.


class EarlyStopping(Callback):
    """Stops the run when an evaluation result has stopped improving, or has reached a target.

    It decides after each evaluation during `fit`. If you resume a run that it has stopped, the run stops again at once,
    unless you have changed these arguments to allow more training.

    Args:
        metric: The name of the evaluation result to watch.
        mode: `"min"` if a lower value is better, and `"max"` if a higher one is. You can leave it out for a loss, and
            for a metric that has a `higher_is_better` attribute.
        patience: How long to keep training after the best value, such as `"3ep"` or `"500ba"`. By default it is three
            epochs, or unlimited if there is a `target`.
        min_delta: How much better than the best a value must be to count as an improvement.
        target: A value that is good enough. The run stops when the result reaches it.
    """

    def __init__(
        self,
        metric: str = "eval/loss",
        *,
        mode: Mode | None = None,
        patience: TimeLike | None = None,
        min_delta: float = 0.0,
        target: float | None = None,
    ) -> None:
        if not isinstance(metric, str) or not metric.startswith("eval/"):
            raise ConfigError(f'EarlyStopping watches a result of evaluation, such as "eval/loss", not {metric!r}.')
        check_mode(mode, "EarlyStopping")
        if not arguments.is_number(min_delta) or not 0 <= min_delta < math.inf:
            raise ConfigError(f"EarlyStopping's min_delta must be a finite number, 0 or more, but got {min_delta!r}.")
        if patience is None and target is None:
            patience = "3ep"
        self.metric, self.mode, self.min_delta = metric, mode, min_delta
        self.target = None if target is None else arguments.finite(target, "EarlyStopping's target")
        self.patience = None if patience is None else parse_time(patience, "patience")
        self.name = f"{type(self).__name__}({metric})"
        self._mode, self._sign = mode, 1
        self._fitting = False
        self._reset()

    def _reset(self) -> None:
        self._best = self._latest = math.nan
        # Each is a position in every unit, since a resume may bring a patience in another.
        self._best_at: dict[str, float] = {}
        self._latest_at: dict[str, float] = {}

    def init(self, state: State, logger: Logger) -> None:
        self._mode = self.mode or known_mode(self.metric, state.settings["modes"])
        self._reset()

    def fit_start(self, state: State, logger: Logger) -> None:
        require_evaluation(state, self.metric, "EarlyStopping")
        self._sign = 1 if required_mode(self._mode, self.metric, "EarlyStopping") == "min" else -1
        if self.patience is not None:
            state.clock.check(self.patience, "EarlyStopping's patience", continuous=False)
        self._fitting = True
        self._stop_if_due(state)

    def eval_end(self, state: State, logger: Logger) -> None:
        if not self._fitting:  # A call of evaluate() between fits, perhaps on other data.
            return
        self._latest = value = latest_value(state, self.metric, "EarlyStopping")
        self._latest_at = {unit.value: state.clock.position(unit) for unit in TimeUnit if unit is not TimeUnit.DURATION}
        if math.isfinite(value) and (math.isnan(self._best) or self._sign * (self._best - value) > self.min_delta):
            self._best, self._best_at = value, self._latest_at
        self._best_at = self._best_at or self._latest_at  # A run that never gives a number runs out of patience too.
        self._stop_if_due(state)

    def close(self) -> None:
        self._fitting = False

    def state_dict(self) -> dict[str, Any]:
        return {
            "mode": self._mode,
            "best": [self._best, dict(self._best_at)],
            "latest": [self._latest, dict(self._latest_at)],
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state["mode"] == self._mode:
            (self._best, self._best_at), (self._latest, self._latest_at) = state["best"], state["latest"]

    def _stop_if_due(self, state: State) -> None:
        if self.target is not None and math.isfinite(self._latest) and self._sign * (self._latest - self.target) <= 0:
            state.request_stop(f"{self.metric} is {self._latest:.6g}, which reaches the target of {self.target:g}.")
        elif self.patience is not None and self._latest_at and self._has_waited(self.patience, state.max_duration):
            step = int(self._best_at[TimeUnit.BATCH])
            state.request_stop(
                f"{self.metric} has not improved for {self.patience}, since it was {self._best:.6g} at step {step}."
            )

    def _has_waited(self, patience: Time, max_duration: Time | None) -> bool:
        unit, length = patience.unit, patience.value
        if unit is TimeUnit.DURATION and max_duration is not None:
            unit, length = max_duration.unit, length * max_duration.value
        return self._latest_at[unit] - self._best_at[unit] >= float(length) * (1 - _ROUNDING)
