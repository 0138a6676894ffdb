"""`check_algorithm`: every check of an algorithm, and one report."""

from collections.abc import Callable
from textwrap import indent
from typing import Any

from stretto.state import Algorithm
from stretto.testing.declarations import declaration_problems
from stretto.testing.resuming import resume_problems
from stretto.testing.workload import Workload

# Each check makes the runs that it needs from the workload, and yields its problems, each with its fix.
_CHECKS = (declaration_problems, resume_problems)


def check_algorithm(algorithm_or_factory: Algorithm | Callable[[], Algorithm], **trainer_arguments: Any) -> None:
    """Train with an algorithm under the strict audit, and raise one AssertionError that lists all its problems.

    They are: undeclared access, declarations that were never used, draws from the global generators, and a resume
    that ends on other weights than an unbroken run. The runs use copies, so the arguments and the global generators
    are left as they were.

    Args:
        algorithm_or_factory: The algorithm, or a function that makes a new one each time it is called.
        trainer_arguments: Replace the default run's: three epochs of four batches of 3x8x8 images in four classes,
            on the CPU, with a small Conv2d, BatchNorm2d and Linear network, AdamW and evaluation. `algorithms` run
            beside the one that is checked. A `train_dataloader` is evaluated on too, unless `eval_dataloader` is given.
    """
    workload = Workload(algorithm_or_factory, trainer_arguments)
    problems = [problem for check in _CHECKS for problem in check(workload)]
    if problems:
        listed = "\n".join(f"- {indent(problem, '  ').lstrip()}" for problem in problems)
        raise AssertionError(f"check_algorithm found {len(problems)} problem{'s' * (len(problems) > 1)}:\n{listed}")
