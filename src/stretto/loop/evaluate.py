"""Evaluation, which leaves no trace in training."""

import math
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

from torch import Tensor

from stretto.data import Feed
from stretto.data.spec import targets_of
from stretto.errors import ConfigError
from stretto.events import Event
from stretto.loop.inference import Interrupted, Loaded, forward_passes
from stretto.loop.metrics import Tally
from stretto.mean import Mean
from stretto.objective.counting import Terms
from stretto.objective.parts import name_of, parts_of, trained_parts, value_of, weight_of
from stretto.objective.splitting import Portion, Splitter
from stretto.objective.watching import watching
from stretto.objective.whole_batch import Piece, detached, everyones, joined
from stretto.parallel import autocast
from stretto.run.eval_mode import evaluation_mode
from stretto.run.feeds import open_eval_feeds
from stretto.run.run import Run
from stretto.state.logger import merged
from stretto.step.trials import plugin_mark


def evaluate_loaders(run: Run, loaders: Any) -> dict[str, float]:
    """Evaluate outside the fit loop: on `loaders`, or by default on the run's own."""
    feeds = (
        run.around.eval_feeds
        if loaders is None
        else open_eval_feeds(loaders, run.settings.seed, run.settings.batch_spec, run.parallel)
    )
    if not feeds:
        raise ConfigError("There is nothing to evaluate. Pass a loader to evaluate(), or eval_dataloader to Trainer.")
    with ExitStack() as held:
        for feed in feeds.values():
            held.callback(feed.close)
        held.callback(setattr, run.logger, "_media", run.logger._media)  # Only a fit writes to the log.
        if loaders is not None:  # Scores on other data must not pass for the run's own.
            held.callback(setattr, run.saved, "eval_metrics", run.saved.eval_metrics)
        return evaluate(run, feeds)


def evaluate_unless_signalled(run: Run, feeds: Mapping[str, Feed]) -> dict[str, float] | None:
    """None if a signal cuts it short. The run is then as it was before, so that it can be saved."""
    before_the_end = (Event.EVAL_START, Event.EVAL_BATCH_END)
    if any(access.writes for event in before_the_end for access in run.plugins.plan.handlers[event].values()):
        return evaluate(run, feeds)  # What an algorithm writes can't be taken back.
    rewind = plugin_mark(run.plugins.at(before_the_end), run.saved, run.logger)
    try:
        return evaluate(run, feeds, interruptible=True)
    except Interrupted:
        rewind()
        return None


def evaluate(run: Run, feeds: Mapping[str, Feed], interruptible: bool = False) -> dict[str, float]:
    """The loss and the metrics on each feed."""
    fire, logger = run.plugins.fire, run.logger
    results: dict[str, float] = {}
    logged, earlier, checks = Tally({}, run.parallel), logger._take_means(), run.step.prepare.check.evaluation_is_due()
    with evaluation_mode(run), ExitStack() as held:
        held.callback(lambda: setattr(logger, "means", earlier + logger.means))  # Training's belong to its next line.
        fire(Event.EVAL_START)
        for prefix, feed in feeds.items():
            scores = _LoaderEvaluation(run, feed, checks).results(logged, interruptible)
            results = merged(results, {f"{prefix}/{name}": value for name, value in scores.items()})
        logged.add_logged(logger._take_means())
        results = merged(results, logged.results())
        run.saved.eval_metrics = dict(results)
        fire(Event.EVAL_END)
    return results


class _LoaderEvaluation:
    """One pass through one loader. The loss's terms are learnt anew, since its data and its mode are not training's."""

    def __init__(self, run: Run, feed: Feed, checks: bool) -> None:
        self._run, self._feed, self._objective, self._check = run, feed, run.objective, run.step.prepare.check
        self._counting = run.objective.counting.fresh()
        self._tally = Tally(run.settings.metrics, run.parallel, self._check.warn if checks else None)
        self._checks = checks and not run.objective.over_batch
        self._weights: dict[str, float] = {}
        self._first: tuple[Portion, int | None] | None = None

    def results(self, logged: Tally, interruptible: bool) -> dict[str, float]:
        run, counting, batches = self._run, self._counting, 0
        together = self._tally.needs_every_batch or self._objective.over_batch
        with forward_passes(
            run, self._feed, together, lambda: not counting.settled or bool(counting.unseen), interruptible
        ) as passes:
            for loaded in passes:
                if loaded is not None and loaded.portion.collated is None:
                    samples = self._objective.count_samples(loaded.portion.host)
                    loaded = loaded._replace(portion=loaded.portion._replace(samples=samples))
                (self._score_whole if self._objective.over_batch else self._score)(loaded)
                if loaded is not None:
                    batches, run.current.samples = batches + 1, loaded.portion.samples
                    run.plugins.fire(Event.EVAL_BATCH_END)
                    logged.add_logged(run.logger._take_means())
        run.parallel.release()
        if self._checks and (batches > 1 or run.parallel.topology.data_size > 1):
            split = Splitter(self._objective, self._feed.collate, run.parallel.device)
            first = None if self._first is None or split.cuts_other_rows(*self._first) else self._first[0]
            self._check.after_evaluation(split, counting, first)
        return self._with_total(self._tally.results())

    def _score(self, loaded: Loaded | None) -> None:
        if loaded is None:
            self._tally.add_nothing()
            return
        current, counting, (portion, watch) = self._run.current, self._counting, loaded
        with autocast(self._run.saved.precision, self._run.parallel.device), watching(watch):
            current.loss = self._objective.loss(current.outputs, current.batch)
        if watch is not None and not counting.settled:
            counting.learn(watch, current.loss, portion.host, portion.samples)
        if self._checks and self._first is None:
            self._first = portion, self._feed.drawn_samples
        self._add_loss(counting.measure(current.loss, portion.host, portion.samples, watch), portion.samples)
        if self._run.settings.metrics:
            targets = targets_of(current.batch, self._objective.spec)
            terms = counting.unweighted(portion.host, portion.samples)
            is_shifted = counting.labels is not None and counting.labels.skips_first
            self._tally.add_metrics(current.outputs, targets, portion.samples, terms, is_shifted)

    def _score_whole(self, loaded: Loaded | None) -> None:
        """Every process takes the loss of the global batch, and the first counts it."""
        run, current, own = self._run, self._run.current, []
        if loaded is not None:
            own = [Piece(loaded.portion.samples, detached(current.outputs), self._objective.targets(current.batch))]
        if not (pieces := everyones(own, run.parallel)):
            return
        self._counting.settled, whole = True, joined(pieces)
        with autocast(run.saved.precision, run.parallel.device):
            current.loss = self._objective.loss_of_whole(whole.outputs, whole.targets)
        if run.parallel.channel.rank:
            self._tally.add_nothing()
            return
        counts = {key: part.count if isinstance(part, Mean) else None for key, part in parts_of(current.loss).items()}
        terms = {key: Terms(whole.samples if count is None else count, stated=True) for key, count in counts.items()}
        self._add_loss({key: (part, terms[key]) for key, part in parts_of(current.loss).items()}, whole.samples)
        self._tally.add_metrics(whole.outputs, whole.targets, whole.samples, whole.samples, is_shifted=False)

    def _add_loss(self, measured: Mapping[str, tuple[Tensor, Terms]], samples: int) -> None:
        trained = trained_parts({key: part for key, (part, _) in measured.items()}, self._counting.has_total)
        for key, (part, terms) in measured.items():
            name = name_of(key, part)
            self._tally.add_mean(name, value_of(part), terms.count, samples * (not terms.stated))
            if key in trained:
                self._weights[name] = weight_of(part, self._run.saved.clock)

    def _with_total(self, results: dict[str, float]) -> dict[str, float]:
        """The loss is the weighted sum of its parts' means over all the data. One with no terms adds nothing."""
        weights = {
            name: weight for share in self._run.parallel.channel.gather(self._weights) for name, weight in share.items()
        }
        parts = [weight * results[name] for name, weight in weights.items() if self._tally.has_terms(name)]
        return {"loss": sum(parts) if parts else math.nan} | {
            name: value for name, value in results.items() if name != "loss"
        }
