"""Calls the functions given as `evaluators`, and makes one result of what they return on each process."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from stretto.data.batch import describe
from stretto.errors import ConfigError, noting, warn
from stretto.loop.inference import Interrupted
from stretto.mean import Mean
from stretto.parallel import autocast
from stretto.plugins.views import read_only_view
from stretto.run.run import Run
from stretto.run.stall import EVALUATOR
from stretto.seeding import GlobalGenerators, derive_seed
from stretto.state.logger import MeanSums
from stretto.waiting import waiting_for

_Score = tuple[float, float | None]
"""A value, and its count if it is a `Mean`."""


def run_evaluators(run: Run, interruptible: bool) -> dict[str, float]:
    """The run must be in evaluation mode. Each one has its own random draws, the same every time."""
    parallel, models, results = run.parallel, run.saved.models, dict[str, float]()
    view = read_only_view(run.state, parallel, "An evaluator")
    for name, evaluator in run.settings.evaluators.items():
        if interruptible and any(parallel.channel.exchange([run.context.requests.signal])[0]):
            raise Interrupted
        seed = derive_seed(run.settings.seed, f"evaluator {name}", parallel.topology.rank)
        run.current.samples = 1
        run.stall.advance()
        with (
            noting(f"Raised by the evaluator {name!r}."),
            waiting_for(EVALUATOR, name),
            GlobalGenerators(parallel.device).seeded(seed),
            parallel.gathered(models.values()),
            autocast(run.saved.precision, parallel.device),
        ):
            own = dict(_scores(f"eval/{name}", evaluator(models.main, view, run.logger)))
        results |= _merged(name, parallel.channel.gather(own))
    return results


def _scores(name: str, value: Any) -> Iterator[tuple[str, _Score]]:
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from _scores(f"{name}/{key}", item)
    elif isinstance(value, Mean):
        yield name, (float(value), 1.0 if value.count is None else float(value.count))
    elif hasattr(value, "__float__") and math.prod(getattr(value, "shape", ())) == 1:
        yield name, (float(value), None)
    elif value is not None:  # One may only log, or leave the work to the first process.
        raise ConfigError(f"{name} is {describe(value)}. Return a number, a stretto.Mean, or a dict of them.")


def _merged(evaluator: str, shares: list[dict[str, _Score]]) -> dict[str, float]:
    means, numbers = MeanSums(), dict[str, float]()
    for name, (value, count) in (item for share in shares for item in share.items()):
        if count is not None:
            means.add(name, value, count)
        elif not math.isclose(numbers.setdefault(name, value), value, rel_tol=1e-5) and not math.isnan(value):
            warn(
                f"The evaluator {evaluator!r} gave each process another {name}, and only the first one's is kept. If "
                "each scores a share of the data, return stretto.Mean(value, count).",
            )
    return numbers | means.means()
