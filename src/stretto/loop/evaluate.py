"""Evaluates the run on its loaders and with its `evaluators`, and leaves no trace in training."""

import math
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, nullcontext
from typing import Any

from stretto.core.rewind import Rewind
from stretto.core.seeding import GlobalGenerators, derive_seed
from stretto.data import Feed
from stretto.data.batch import describe
from stretto.errors import ConfigError, noting
from stretto.events import Event
from stretto.loop.inference import Interrupted
from stretto.loop.loader_scores import LoaderScores
from stretto.mean import Mean
from stretto.parallel import autocast
from stretto.plugins.views import read_only_view
from stretto.run.evaluation_mode import Weights, evaluation_mode
from stretto.run.feeds import open_eval_feeds
from stretto.run.run import Run
from stretto.run.stall import EVALUATOR
from stretto.scoring.tally import Tally
from stretto.state.logger import MeanSums, merged
from stretto.step.trials import plugin_copies
from stretto.time import Time
from stretto.waiting import waiting_for


def evaluate_loaders(run: Run, loaders: Any, weights: Weights = None) -> dict[str, float]:
    """Evaluate outside the fit loop: on `loaders`, or by default on the run's own."""
    feeds = (
        run.context.eval_feeds
        if loaders is None
        else open_eval_feeds(loaders, run.settings.seed, run.settings.batch_spec, run.parallel)
    )
    if not feeds and not run.settings.evaluators:
        raise ConfigError(
            "There is nothing to evaluate. Pass a loader to evaluate(), or eval_dataloader or evaluators to Trainer."
        )
    with run.step.source.vocabulary.explaining(), ExitStack() as held:
        for feed in feeds.values():
            held.callback(feed.close)
        held.callback(setattr, run.logger, "_media", run.logger._media)  # Only a fit writes to the log.
        # Scores on other data or weights must not pass for the run's own.
        if loaders is not None or weights is not None:
            held.callback(setattr, run.saved, "eval_metrics", run.saved.eval_metrics)
        return evaluate(run, feeds, weights=weights)


def evaluate_unless_signalled(run: Run, feeds: Mapping[str, Feed], limit: Time | None) -> dict[str, float] | None:
    """As `evaluate`, but None if a signal cuts it short. The run is then as it was before, so that it can be saved."""
    before_the_end = (Event.EVAL_START, Event.EVAL_BATCH_END)
    if any(access.writes for event in before_the_end for access in run.plugins.plan.handlers[event].values()):
        return evaluate(run, feeds, limit)  # What an algorithm writes can't be taken back.
    start = Rewind(others=lambda: plugin_copies(run.plugins.at(before_the_end), run.saved, run.logger)).mark()
    try:
        return evaluate(run, feeds, limit, interruptible=True)
    except Interrupted:
        start.restore()
        return None


def evaluate(
    run: Run, feeds: Mapping[str, Feed], limit: Time | None = None, interruptible: bool = False, weights: Weights = None
) -> dict[str, float]:
    """The loss and the metrics on each feed, up to the `limit`, and what the evaluators return."""
    fire, logger = run.plugins.fire, run.logger
    results: dict[str, float] = {}
    logged, earlier = Tally({}, run.parallel), logger._take_means()

    def after_batch() -> None:
        fire(Event.EVAL_BATCH_END)
        logged.add_logged(logger._take_means())

    with evaluation_mode(run, weights) as mark, ExitStack() as held:
        held.callback(lambda: setattr(logger, "means", earlier + logger.means))  # Training's belong to its next line.
        with mark.accepting_attributes():
            fire(Event.EVAL_START)
        for prefix, feed in feeds.items():
            scores = LoaderScores(run, feed)
            with nullcontext() if limit is None else feed.read_in_part():
                scores.add_batches(limit, interruptible, after_batch)
            results = merged(results, {f"{prefix}/{name}": value for name, value in scores.results().items()})
        results = merged(results, run_evaluators(run, interruptible))
        logged.add_logged(logger._take_means())
        results = merged(results, logged.results())
        run.saved.eval_metrics = dict(results)
        with mark.accepting_attributes():
            fire(Event.EVAL_END)
    return results


_Score = tuple[float, float | None]
"""A value, and its count if it is a `Mean`."""


def run_evaluators(run: Run, interruptible: bool) -> dict[str, float]:
    """Call the `evaluators`, on a run that is in evaluation mode. Each has its own seed, the same every time."""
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
            raise ConfigError(
                f"The evaluator {evaluator!r} gave each process another {name}: {numbers[name]:.6g} and {value:.6g}. "
                "If each process scores a share of the data, or draws its own samples, return "
                "stretto.Mean(value, count). If the first process scores all of it, return None on the others."
            )
    return numbers | means.means()
