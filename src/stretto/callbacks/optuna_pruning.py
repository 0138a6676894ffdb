"""Lets an Optuna study end a trial that is going badly."""

from collections.abc import Mapping
from typing import Any

from stretto import Callback, ConfigError, State
from stretto.plugins.monitored import latest_value, require_evaluation
from stretto.state import Logger


class OptunaPruning(Callback):
    """Reports each evaluation during `fit` to an Optuna trial, and raises `optuna.TrialPruned` if it should be pruned.

    The evaluations are reported as steps 0, 1, 2 and so on, so trials with different batch sizes can be compared. A
    trial that has finished its training is never pruned.

    Args:
        trial: The trial that Optuna passed to your objective function. With several processes, give each a
            `TorchDistributedTrial`.
        metric: The name of the evaluation result that the study optimises.
    """

    def __init__(self, trial: Any, metric: str = "eval/loss") -> None:
        if not (hasattr(trial, "report") and hasattr(trial, "should_prune")):
            raise ConfigError(f"OptunaPruning takes the trial that Optuna gave to the objective, not {trial!r:.60}.")
        self._trial, self.metric = trial, metric
        self._reported, self._fitting = 0, False

    def fit_start(self, state: State, logger: Logger) -> None:
        require_evaluation(state, self.metric, "OptunaPruning")
        self._fitting = True

    def eval_end(self, state: State, logger: Logger) -> None:
        if not self._fitting:  # A call of evaluate() between fits, perhaps on other data.
            return
        value = latest_value(state, self.metric, "OptunaPruning")
        self._trial.report(value, self._reported)
        # A trial that has done all its training has nothing left to save, and its result should count.
        if not state.clock.finished and self._trial.should_prune():
            import optuna

            raise optuna.TrialPruned(f"{self.metric} is {value:.6g} after step {state.step}.")
        self._reported += 1

    def close(self) -> None:
        self._fitting = False

    def state_dict(self) -> dict[str, Any]:
        return {"reported": self._reported}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._reported = state["reported"]
