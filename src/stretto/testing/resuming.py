"""Whether a run with the algorithm ends on the same bits after a stop and a resume."""

import tempfile
from collections.abc import Iterator

from stretto.checksums import checksum
from stretto.errors import CheckpointError, StateAccessError
from stretto.modules import plain_weights
from stretto.run.trial import listed_plugins
from stretto.state import Callback, Logger, State
from stretto.testing.workload import Workload
from stretto.trainer import Trainer


class _StopAfter(Callback):
    def __init__(self, steps: set[int]) -> None:
        self._steps = steps

    def batch_end(self, state: State, logger: Logger) -> None:
        if state.step in self._steps:
            state.request_stop()


def resume_problems(workload: Workload) -> Iterator[str]:
    try:
        unbroken = _fit(workload, None, set())
    except StateAccessError:
        return  # The check of the declarations reports it.
    steps = unbroken.state.step
    stops = {steps // 4, steps // 3, steps * 3 // 5, steps - 1} & set(range(1, steps))
    with tempfile.TemporaryDirectory() as run_dir:
        try:
            resumed = [_fit(workload, run_dir, stops) for _ in range(len(stops) + 1)][-1]
        except CheckpointError as error:
            yield f"The run can't be saved and resumed: {error}"
            return
    if _outcome(resumed) != _outcome(unbroken):
        yield (
            f"A run that was stopped and resumed after steps {sorted(stops)} ends on other weights than an unbroken "
            "one.\nReturn all that the algorithm remembers from state_dict(), take it back in load_state_dict(), and "
            "don't reset it at FIT_START, which a resume fires again."
        )


def _fit(workload: Workload, run_dir: str | None, stops: set[int]) -> Trainer:
    with workload.trial() as (algorithm, arguments):
        arguments["algorithms"].insert(0, algorithm)
        arguments["callbacks"] = [*listed_plugins(arguments, "callbacks"), _StopAfter(stops)]
        arguments.update(run_dir=run_dir, audit="off")
        trainer = Trainer(**arguments)
        trainer.fit()
    return trainer


def _outcome(trainer: Trainer) -> object:
    """The training weights, and the evaluation results, which show the evaluation weights."""
    return checksum([plain_weights(trainer.state.model), dict(trainer.state.eval_metrics)])
