"""Evaluation, which leaves no trace in training."""

from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

from stretto.core.rewind import Rewind
from stretto.data import Feed
from stretto.errors import ConfigError
from stretto.events import Event
from stretto.loop.evaluators import run_evaluators
from stretto.loop.inference import Interrupted
from stretto.loop.metrics import Tally
from stretto.loop.scoring import LoaderScores
from stretto.run.feeds import open_eval_feeds
from stretto.run.modes import Weights, evaluation_mode
from stretto.run.run import Run
from stretto.state.logger import merged
from stretto.step.trials import plugin_copies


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


def evaluate_unless_signalled(run: Run, feeds: Mapping[str, Feed]) -> dict[str, float] | None:
    """None if a signal cuts it short. The run is then as it was before, so that it can be saved."""
    before_the_end = (Event.EVAL_START, Event.EVAL_BATCH_END)
    if any(access.writes for event in before_the_end for access in run.plugins.plan.handlers[event].values()):
        return evaluate(run, feeds)  # What an algorithm writes can't be taken back.
    start = Rewind(others=lambda: plugin_copies(run.plugins.at(before_the_end), run.saved, run.logger)).mark()
    try:
        return evaluate(run, feeds, interruptible=True)
    except Interrupted:
        start.restore()
        return None


def evaluate(
    run: Run, feeds: Mapping[str, Feed], interruptible: bool = False, weights: Weights = None
) -> dict[str, float]:
    """The loss and the metrics on each feed, and what the evaluators return."""
    fire, logger = run.plugins.fire, run.logger
    results: dict[str, float] = {}
    logged, earlier, checks = Tally({}, run.parallel), logger._take_means(), run.step.prepare.check.evaluation_is_due()
    with evaluation_mode(run, weights) as mark, ExitStack() as held:
        held.callback(lambda: setattr(logger, "means", earlier + logger.means))  # Training's belong to its next line.
        with mark.accepting_attributes():
            fire(Event.EVAL_START)
        for prefix, feed in feeds.items():
            scores = LoaderScores(run, feed, checks).results(logged, interruptible)
            results = merged(results, {f"{prefix}/{name}": value for name, value in scores.items()})
        results = merged(results, run_evaluators(run, interruptible))
        logged.add_logged(logger._take_means())
        results = merged(results, logged.results())
        run.saved.eval_metrics = dict(results)
        with mark.accepting_attributes():
            fire(Event.EVAL_END)
    return results
