"""Evaluation, which leaves no trace in training."""

from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

from torch import Tensor

from stretto.data import Feed
from stretto.errors import ConfigError
from stretto.events import Event
from stretto.loop.inference import forward_passes
from stretto.loop.metrics import Tally
from stretto.objective.weighting import total_and_parts
from stretto.parallel import autocast
from stretto.run.eval_mode import evaluation_mode
from stretto.run.feeds import open_eval_feeds
from stretto.run.run import Run


def evaluate_loaders(run: Run, loaders: Any) -> dict[str, float]:
    """Evaluate outside the fit loop: on `loaders`, or by default on the run's own."""
    feeds = run.around.eval_feeds if loaders is None else open_eval_feeds(loaders, run.settings.seed, run.parallel)
    if not feeds:
        raise ConfigError("There is nothing to evaluate. Pass a loader to evaluate(), or eval_dataloader to Trainer.")
    with ExitStack() as held:
        for feed in feeds.values():
            held.callback(feed.close)
        if loaders is not None:  # Scores on other data must not pass for the run's own.
            held.callback(setattr, run.saved, "eval_metrics", run.saved.eval_metrics)
        return evaluate(run, feeds)


def evaluate(run: Run, feeds: Mapping[str, Feed]) -> dict[str, float]:
    """The loss and the metrics on each feed."""
    fire = run.plugins.fire
    results: dict[str, float] = {}
    with evaluation_mode(run):
        fire(Event.EVAL_START)
        for prefix, feed in feeds.items():
            tally = Tally(run.settings.metrics, run.parallel)
            with forward_passes(run, feed, together=tally.needs_every_batch) as passes:
                for loaded in passes:
                    _score(run, loaded, tally)
                    if loaded is not None:
                        fire(Event.EVAL_BATCH_END)
            run.parallel.release()
            results |= {f"{prefix}/{name}": value for name, value in tally.results().items()}
        run.saved.eval_metrics = dict(results)
        fire(Event.EVAL_END)
    return results


def _score(run: Run, loaded: Any, tally: Tally) -> None:
    current, objective = run.current, run.objective
    if loaded is None:
        tally.add_nothing()
        return
    with autocast(run.saved.precision, run.parallel.device):
        current.loss = objective.loss(current.outputs, current.batch)
    total, parts = total_and_parts(current.loss)
    terms = objective.count_terms(loaded)
    losses: dict[str, Tensor] = {"loss": total} | {f"loss/{key}": part for key, part in (parts or {}).items()}
    for name, loss in losses.items():
        tally.add_mean(name, loss, terms)
    if run.settings.metrics:
        tally.add_metrics(
            current.outputs, objective.targets(current.batch), objective.count_terms(loaded, weighted=False)
        )
