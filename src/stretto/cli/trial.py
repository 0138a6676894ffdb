"""A run cut down to its first steps and one evaluation, with whatever would write taken out."""

from collections.abc import Mapping
from typing import Any

from stretto import Callback, Checkpoints, NonFiniteError, Phase, Precision, State
from stretto.callbacks import Profiler
from stretto.checkpoint.policy import unknown_best
from stretto.direction import known_mode, required_mode
from stretto.parallel import Mesh
from stretto.run.feeds import check_saving
from stretto.run.trial import listed_plugins, without_run_dir
from stretto.state import Logger

_STEPS, _MOST_STEPS = 3, 20
"""It goes on beyond the first only for a phase that has yet to run."""


class Trial(Callback):
    """It stops the run and leaves `max_duration` alone, so that schedules are checked against the real length.

    Attributes:
        arguments: The Trainer's arguments for the trial.
    """

    name = "stretto check"
    _is_part_of_a_command = True

    def __init__(self, arguments: Mapping[str, Any]) -> None:
        self._steps = 0
        self._applied: list[bool] = []
        phases = arguments.get("phases")
        listed = phases if isinstance(phases, list | tuple) else ()
        self._untried = [plugin.name for plugin in listed if isinstance(plugin, Phase)]
        callbacks = listed_plugins(arguments, "callbacks")
        self._left_out = [callback.name for callback in callbacks if _writes(callback)]
        kept = [callback for callback in callbacks if not _writes(callback)]
        self.arguments = without_run_dir(arguments) | {"audit": "strict", "callbacks": [*kept, self]}
        self._policy = _policy_of(arguments)

    def check_plan(self, state: State) -> None:
        """One process splits no layers, so the run itself won't look at a mesh's plan."""
        mesh = self.arguments.get("parallel")
        if isinstance(mesh, Mesh) and mesh.tensor > 1 and state.world_size == 1:
            from stretto.parallel.tensor_parallel import choose_styles

            choose_styles(state._saved.models.main, mesh.plan, mesh.tensor)

    def fit_start(self, state: State, logger: Logger) -> None:
        if self._policy is not None and state._saved.feed is not None:
            check_saving(self._policy, state.clock, state._saved.feed)

    def after_step(self, state: State, logger: Logger) -> None:
        self._applied.append(bool(state.step_applied))
        self._untried = [name for name in self._untried if name != state.phase]

    def batch_end(self, state: State, logger: Logger) -> None:
        self._steps += 1
        if self._steps >= (_MOST_STEPS if self._untried else _STEPS):
            state.request_eval()
            state.request_stop()

    def verdict(self, state: State) -> str:
        """What was tried. It raises for what would have ended the real run."""
        best = None if self._policy is None else self._policy.best
        if best is not None and self._steps and best not in state.eval_metrics:
            raise unknown_best(best, sorted(state.eval_metrics))
        if self._policy is not None and best is not None:
            required_mode(self._policy.mode or known_mode(best, state.settings["modes"]), best, "Checkpoints")
        if self._applied and not any(self._applied) and state.precision is not Precision.FP16:
            raise NonFiniteError("Every step was discarded for non-finite values. Check the data, model and loss.")
        tried = f"{self._steps} step(s){' and an evaluation' if state.eval_metrics else ''}"
        left_out = f" Left out, because they write: {', '.join(self._left_out)}." if self._left_out else ""
        untried = f" Not yet due, so not tried: {', '.join(self._untried)}." if self._untried else ""
        return f"{tried} passed the strict audit.{untried}{left_out}"


def _policy_of(arguments: Mapping[str, Any]) -> Checkpoints | None:
    """None also for one that the Trainer is going to refuse."""
    policy = arguments.get("checkpoints")
    return policy if arguments.get("run_dir") is not None and isinstance(policy, Checkpoints) else None


def _writes(callback: object) -> bool:
    is_logger = any(kind.__module__.startswith("stretto.loggers") for kind in type(callback).__mro__)
    return is_logger or isinstance(callback, Profiler)
