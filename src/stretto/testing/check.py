"""`check_algorithm`: every check of an algorithm, and one report."""

import tempfile
from collections.abc import Callable, Iterator
from textwrap import indent
from typing import Any

from stretto.core.checksums import checksum
from stretto.core.modules import plain_weights
from stretto.errors import CheckpointError, StateAccessError
from stretto.run.trial import listed_plugins
from stretto.state import Algorithm, Callback, Logger, State
from stretto.testing.declarations import declaration_problems
from stretto.testing.workload import Workload
from stretto.trainer import Trainer


def check_algorithm(algorithm_or_factory: Algorithm | Callable[[], Algorithm], **trainer_arguments: Any) -> None:
    """Tests an algorithm in a few short training runs, and raises one `AssertionError` that lists all its problems.

    It reports these problems:

    - The algorithm uses a part of the `State` that it did not declare.
    - It declares something that it never uses.
    - It draws from a global random generator, in place of `state.rng`.
    - A run that is stopped and resumed ends with other weights than an uninterrupted run.

    The runs use copies, so your arguments and the global generators are left as they were.

    Args:
        algorithm_or_factory: The algorithm, or a function that makes a new one each time it is called.
        **trainer_arguments: Arguments of the Trainer, to replace those of the default run. That run trains a small
            convolutional network with BatchNorm and AdamW, on the CPU, and evaluates it. It has three epochs of four
            batches, of 3x8x8 images in four classes. Any `algorithms` run beside the one that is tested. A
            `train_dataloader` is also used for evaluation, unless you give an `eval_dataloader`.
    """
    workload = Workload(algorithm_or_factory, trainer_arguments)
    problems = [problem for check in (declaration_problems, resume_problems) for problem in check(workload)]
    if problems:
        listed = "\n".join(f"- {indent(problem, '  ').lstrip()}" for problem in problems)
        raise AssertionError(f"check_algorithm found {len(problems)} problem{'s' * (len(problems) > 1)}:\n{listed}")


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
