"""The losses and the metrics of one pass through an evaluation loader."""

from collections.abc import Callable
from typing import Any

from stretto.data import Feed
from stretto.data.batch import own_copy
from stretto.data.spec import targets_of
from stretto.events import IN_EVALUATION
from stretto.loop.eval_loss import EvalLoss
from stretto.loop.inference import own_batches
from stretto.objective.splitting import Portion
from stretto.objective.watching import Watch, watching
from stretto.run.run import Run
from stretto.scoring.tally import Tally
from stretto.step.speedups import reader_of_outputs
from stretto.time import Time


class LoaderScores:
    """Scores one loader: each phase's loss by an `EvalLoss`, and the metrics by a `Tally`."""

    def __init__(self, run: Run, feed: Feed) -> None:
        self._run, self._feed = run, feed
        self._tally = Tally(run.settings.metrics, run.parallel, run.objective.ignore_index)
        phases = run.step.phases if run.settings.eval_loss else ()
        self._losses = [EvalLoss(run, phase, feed, self._tally.check_name) for phase in phases]
        # An objective keeps the model's outputs to itself, so metrics then need a pass of their own.
        self._shared = next((loss for loss in self._losses if loss.objective is run.objective), None)
        self._own_pass = self._shared is None and bool(run.settings.metrics or not self._losses)
        self._is_shifted: bool | None = None
        self._spare: Any = None

    def add_batches(self, limit: Time | None, interruptible: bool, after_each: Callable[[], object]) -> None:
        """Score the loader's batches, up to the `limit`."""
        run, feed = self._run, self._feed
        together = self._tally.needs_every_batch or (bool(self._losses) and run.parallel.topology.data_size > 1)
        reader = "a metric" if run.settings.metrics else reader_of_outputs(run.plugins, list(IN_EVALUATION))
        with own_batches(run, feed, together, self._keep_spare, self._try, reader, interruptible, limit) as portions:
            for turn, portion in enumerate(portions):
                if portion is not None and portion.collated is None:
                    portion = portion._replace(samples=run.objective.count_samples(portion.host))
                self._score(turn, portion)
                if portion is not None:
                    run.current.samples = portion.samples
                    after_each()
        run.parallel.release()

    def results(self) -> dict[str, float]:
        run = self._run
        losses = {name: value for loss in self._losses for name, value in loss.results().items()}
        in_outputs = losses["loss"] if self._shared is not None and run.objective.in_forward else None
        return losses | self._tally.results(in_outputs)

    def _try(self, batch: Any) -> tuple[Any, Any]:
        """The outputs and the losses of a batch, which count for nothing."""
        run, results = self._run, [loss.try_on(own_copy(batch)) for loss in self._losses]
        outputs = [outputs for outputs, _ in results]
        outputs += [run.objective.outputs(batch, run.saved.precision)] if self._own_pass else []
        return outputs, [loss for _, loss in results]

    def _keep_spare(self, batch: Any) -> None:
        self._spare = batch

    def _score(self, turn: int, portion: Portion | None) -> None:
        run, topology = self._run, self._run.parallel.topology
        self._spare = self._spare if portion is None else portion.batch
        for loss in self._losses:
            is_last = loss is self._losses[-1] and not self._own_pass
            own = portion if is_last or portion is None else portion._replace(batch=own_copy(portion.batch))
            loss.add(turn, own, self._spare)
        if self._own_pass:
            self._forward_for_metrics(portion)
        if not run.settings.metrics:
            return
        whole = None if self._shared is None else self._shared.whole
        if whole is not None and turn % topology.data_size == topology.data_rank:  # The processes take turns.
            self._tally.add_metrics(whole.outputs, whole.targets, whole.samples, False, False)
        elif whole is not None or portion is None:
            self._tally.add_nothing()
        else:
            targets, drawn = targets_of(run.current.batch, run.objective.spec), self._feed.drawn_samples
            is_shifted = bool(self._is_shifted) if self._shared is None else self._shared.is_shifted
            has_other_rows = drawn is not None and portion.samples > drawn and run.objective.spec.count_samples is None
            self._tally.add_metrics(run.current.outputs, targets, portion.samples, is_shifted, has_other_rows)

    def _forward_for_metrics(self, portion: Portion | None) -> None:
        """A loss that the model takes anyway tells how its outputs line up with the labels."""
        run = self._run
        if portion is None:
            if run.parallel.sharded:
                run.objective.outputs(self._spare, run.saved.precision)
            return
        watch = Watch(portion.batch) if self._is_shifted is None and run.objective.in_forward else None
        with watching(watch):
            run.current.outputs = run.objective.outputs(portion.batch, run.saved.precision)
        if watch is not None:
            self._is_shifted = watch.scores_next_labels
