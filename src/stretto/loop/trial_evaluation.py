"""Tries one batch of each evaluation loader before the first step, so that a broken metric or loss fails at once."""

import warnings
from contextlib import closing, suppress

from torch.nn.parameter import is_lazy

from stretto.core.copies import Copy, Fields
from stretto.data import Feed
from stretto.errors import noting
from stretto.events import Event
from stretto.loop.loader_scores import LoaderScores
from stretto.run.evaluation_mode import evaluation_mode
from stretto.run.run import Run
from stretto.scoring.tally import is_stateful
from stretto.step.trials import attempt, leaving_no_trace
from stretto.time import Time, TimeUnit


def try_evaluation(run: Run) -> None:
    """Make the trial, once for each Trainer. It fires no event and leaves no trace. All processes must call it."""
    if run.has_tried_evaluation or not run.context.eval_feeds:
        return
    # A lazy layer would be made from other random numbers, and the model may need what an algorithm sets up.
    tensors = [tensor for model in run.saved.models.values() for tensor in (*model.parameters(), *model.buffers())]
    is_ready = not any(map(is_lazy, tensors))
    is_ready &= not any(access.writes for access in run.plugins.plan.handlers[Event.EVAL_START].values())
    feeds = list(run.context.eval_feeds.values())
    verdicts = run.parallel.channel.exchange([is_ready and feed.is_repeatable for feed in feeds])
    for feed, can_try in zip(feeds, verdicts, strict=True):
        if all(can_try):
            with noting(f"Raised by the trial of {feed.name}, which comes before the first step."), closing(feed):
                _try(run, feed)
    run.has_tried_evaluation = True


def _try(run: Run, feed: Feed) -> None:
    def others() -> list[Copy]:
        fields = Fields(run, "counted_in_evaluation"), Fields(run.current, "samples"), Fields(run.step.gate, "finite")
        return [run.logger._copy(), *fields]

    def scored(limit: Time | None) -> LoaderScores:
        scores = LoaderScores(run, feed)
        scores.add_batches(limit, interruptible=False, after_each=lambda: None)
        return scores

    with (
        warnings.catch_warnings(action="ignore"),  # They would be about a batch that nobody asked to score.
        leaving_no_trace(run.saved.models, run.parallel, others=others, sped_up=True),
        evaluation_mode(run, "raw"),
    ):
        # A limit in tokens is tried too, since the batches may have none to count.
        unit = TimeUnit.BATCH if run.settings.eval_limit is None else run.settings.eval_limit.unit
        results = attempt(scored(Time(1, unit)).results)
        # A sound metric may need more than one batch, as the area under a curve needs both classes.
        if any(run.parallel.channel.exchange([isinstance(results, Exception)])[0]):
            scores = scored(run.settings.eval_limit)
            with suppress(ZeroDivisionError):  # As precision may raise, for a model that has learnt nothing yet.
                scores.results()
    for metric in filter(is_stateful, run.settings.metrics.values()):
        metric.reset()
