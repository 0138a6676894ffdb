"""The losses and the metrics of one pass through an evaluation loader."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from stretto.data import Feed
from stretto.data.batch import own_copy
from stretto.data.spec import targets_of
from stretto.errors import noting
from stretto.events import Event
from stretto.loop.inference import own_batches
from stretto.loop.metrics import Tally
from stretto.mean import Mean
from stretto.objective.counting import Terms
from stretto.objective.objective import Halves, loss_in
from stretto.objective.parts import name_of, parts_of, trained_parts, value_of, weight_of
from stretto.objective.splitting import MicrobatchOutputs, Portion, detached, everyones, joined
from stretto.objective.watching import AutogradCalls, Watch, watching
from stretto.run.run import Run
from stretto.step.phases import StepPhase


class LoaderScores:
    def __init__(self, run: Run, feed: Feed) -> None:
        self._run, self._feed = run, feed
        self._tally = Tally(run.settings.metrics, run.parallel, run.objective.ignore_index)
        self._losses = [_Loss(run, phase, self._tally) for phase in run.step.phases if run.settings.eval_loss]
        # An objective keeps the model's outputs to itself, so metrics then need a pass of their own.
        shared = next((loss for loss in self._losses if loss.objective is run.objective), None)
        self._own_pass = shared is None and bool(run.settings.metrics or not self._losses)
        self._counting = run.objective.counting.fresh() if shared is None else shared.counting
        self._over_batch = run.objective.over_batch and shared is not None

    def results(self, logged: Tally, interruptible: bool) -> dict[str, float]:
        run = self._run
        together = self._tally.needs_every_batch or self._over_batch
        with own_batches(run, self._feed, together, self._idle, interruptible) as portions:
            for portion in portions:
                if portion is not None and portion.collated is None:
                    portion = portion._replace(samples=run.objective.count_samples(portion.host))
                (self._score_whole if self._over_batch else self._score)(portion)
                if portion is not None:
                    run.current.samples = portion.samples
                    run.plugins.fire(Event.EVAL_BATCH_END)
                    logged.add_logged(run.logger._take_means())
        run.parallel.release()
        means = self._tally.means()
        totals = {loss.name: loss.total(means) for loss in self._losses}
        results = self._tally.with_metrics(means, totals.get("loss") if run.objective.in_forward and not self._own_pass else None)
        return totals | {name: value for name, value in results.items() if name not in totals}

    def _idle(self, batch: Any) -> None:
        for loss in self._losses:
            with self._run.step.switcher.active(loss.phase):
                # The loss is taken too, since it may call a companion.
                (loss.objective.outputs if self._over_batch else loss.objective)(batch, self._run.saved.precision)
        if self._own_pass:
            self._run.objective.outputs(batch, self._run.saved.precision)

    def _score(self, portion: Portion | None) -> None:
        if portion is None:
            self._tally.add_nothing()
            return
        run, current, counting = self._run, self._run.current, self._counting
        for loss in self._losses:
            is_last = loss is self._losses[-1] and not self._own_pass
            loss.add(portion if is_last else portion._replace(batch=own_copy(portion.batch)))
        if self._own_pass:
            self._forward_for_metrics(portion)
        if run.settings.metrics:
            targets = targets_of(current.batch, run.objective.spec)
            is_shifted = counting.labels is not None and counting.labels.skips_first
            self._tally.add_metrics(current.outputs, targets, portion.samples, is_shifted, self._has_other_rows(portion))

    def _has_other_rows(self, portion: Portion) -> bool:
        drawn = self._feed.drawn_samples
        return drawn is not None and portion.samples > drawn and self._run.objective.spec.count_samples is None

    def _forward_for_metrics(self, portion: Portion) -> None:
        """A loss that the model takes anyway tells how its outputs line up with the labels."""
        run, counting = self._run, self._counting
        watch = None if counting.settled or not run.objective.in_forward else Watch(portion.batch)
        with watching(watch):
            run.current.outputs = run.objective.outputs(portion.batch, run.saved.precision)
        if watch is not None and (loss := loss_in(run.current.outputs)) is not None:
            counting.learn(watch, loss, portion.host, portion.samples)
        counting.settled = True

    def _score_whole(self, portion: Portion | None) -> None:
        """Every process takes the loss of the global batch, and the first counts it."""
        run, current, objective, own = self._run, self._run.current, self._run.objective, []
        if portion is not None:
            current.outputs = objective.outputs(portion.batch, run.saved.precision)
            own = [MicrobatchOutputs(portion.samples, detached(current.outputs), objective.targets(portion.batch))]
        if not (pieces := everyones(own, run.parallel)):
            return
        whole = joined(pieces)
        current.loss = objective.loss_of_whole(whole.outputs, whole.targets, run.saved.precision)
        if run.parallel.channel.rank:
            self._tally.add_nothing()
            return
        parts = parts_of(current.loss)
        counts = {key: part.count if isinstance(part, Mean) else None for key, part in parts.items()}
        terms = {key: Terms(whole.samples if count is None else count, stated=True) for key, count in counts.items()}
        self._losses[0].tally({key: (part, terms[key]) for key, part in parts.items()}, whole.samples)
        self._tally.add_metrics(whole.outputs, whole.targets, whole.samples, False, False)


class _Loss:
    """One phase's loss. Its terms are learnt anew, since the data and the mode are not training's."""

    def __init__(self, run: Run, phase: StepPhase, tally: Tally) -> None:
        self._run, self._tally, self.phase, self.objective = run, tally, phase, phase.objective
        self._prefix = "" if phase.name is None else f"{phase.name}/"
        self.name, self.counting = f"{self._prefix}loss", phase.objective.counting.fresh()
        self._weights: dict[str, float] = {}
        self._takes_gradients = False

    def add(self, portion: Portion) -> None:
        with self._run.step.switcher.active(self.phase):
            try:
                watch = self._take(portion.batch)
            except RuntimeError:  # A gradient penalty or a PDE's residual needs autograd in eval mode too.
                if self._takes_gradients:
                    raise
                self._takes_gradients = True
                with AutogradCalls() as autograd:
                    watch = self._take(portion.batch)
                if not autograd.happened:
                    raise
        loss, counting = self._run.current.loss, self.counting
        if watch is not None and not counting.settled:
            counting.learn(watch, loss, portion.host, portion.samples)
        self.tally(counting.measure(loss, portion.host, portion.samples, watch), portion.samples)

    def _take(self, batch: Any) -> Watch | None:
        current, objective = self._run.current, self.objective
        watch = Watch(batch) if not self.counting.settled or self.counting.unseen else None
        forward = watching(watch if objective.in_forward else None)(objective.forward)
        loss = noting("If the model has no loss in eval mode, pass eval_loss=False.")(watching(watch)(objective.loss))
        with torch.set_grad_enabled(self._takes_gradients):
            current.outputs, current.loss = objective(batch, self._run.saved.precision, Halves(forward, loss))
        return watch

    def tally(self, measured: Mapping[str, tuple[Tensor, Terms]], samples: int) -> None:
        trained = trained_parts({key: part for key, (part, _) in measured.items()}, self.counting.has_total)
        for key, (part, terms) in measured.items():
            name = self._prefix + name_of(key, part)
            self._tally.add_mean(name, value_of(part), terms.count, samples * (not terms.stated))
            if key in trained:
                self._weights[name] = weight_of(part, self._run.saved.clock)

    def total(self, means: Mapping[str, float]) -> float:
        """The weighted sum of the parts' means over all the data. One with no terms adds nothing."""
        shares = self._run.parallel.channel.gather(self._weights)
        weights = {name: weight for share in shares for name, weight in share.items()}
        parts = [weight * means[name] for name, weight in weights.items() if self._tally.has_terms(name)]
        return sum(parts) if parts else math.nan
