"""The trial runs of a search, which only train: they have no schedule, evaluation, callbacks or end."""

import math
from collections.abc import Mapping
from contextlib import AbstractContextManager
from typing import Any

from stretto import Checkpoints, ConfigError, State
from stretto.run.trial import trial_arguments

_ENDLESS = "1e12ba"
"""So long that an algorithm which follows the run's progress stays at its start."""

_LEFT_OUT = (
    *("schedulers", "callbacks", "run_dir", "checkpoints"),
    *("eval_dataloader", "eval_interval", "eval_limit", "metrics", "train_metrics", "evaluators", "log_interval"),
)


def endless_trial(given: Mapping[str, Any]) -> AbstractContextManager[dict[str, Any]]:
    """Trainer arguments for a trial that trains from the first weights of the run `given`, until it is stopped."""
    for name in ("model", "phases" if given.get("phases") else "optimizers", "train_dataloader"):
        if given.get(name) is None:
            raise ConfigError(f"A trial run needs {name}. Pass the arguments that you would pass to Trainer(...).")
    arguments = {name: value for name, value in given.items() if name not in _LEFT_OUT}
    policy = given.get("checkpoints")
    if isinstance(policy, Checkpoints) and (source := policy.weights_from or policy.start_from):
        arguments["checkpoints"] = Checkpoints(weights_from=source)
    return trial_arguments(arguments | {"progress": False, "max_duration": _ENDLESS})


def step_loss(state: State) -> float:
    """The step's loss as a number. It is NaN for a step that had none, as when no phase was due."""
    return math.nan if state.loss is None else float(state.loss)
