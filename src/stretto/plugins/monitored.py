"""Checks for the plug-ins that act on one result of evaluation, such as `EarlyStopping`."""

from stretto.errors import ConfigError
from stretto.state import State


def require_evaluation(state: State, result: str, owner: str) -> None:
    """Refuse a run that never evaluates, in which `owner` would wait for `result` for ever."""
    if state.eval_dataloader is None and not state.settings["evaluators"]:
        raise ConfigError(f"{owner} waits for {result!r}, which never comes. Pass an eval_dataloader or evaluators.")


def is_fitting(state: State) -> bool:
    """Whether `fit` is running. No event tells an algorithm that one has ended with an exception."""
    return state._current.is_fitting


def latest_value(state: State, result: str, owner: str) -> float:
    """The value of `result` in the latest evaluation, which must have it."""
    if result not in state.eval_metrics:
        raise ConfigError(
            f"{owner} watches {result!r}, but evaluation gives {', '.join(state.eval_metrics)}. Name one of those."
        )
    return state.eval_metrics[result]
