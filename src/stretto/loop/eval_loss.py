"""One phase's loss on an evaluation loader, by the same two methods as in training.

A counted loss is the loss of all the data. Any other is taken on each whole global batch. The evaluation chooses for
itself, since its data and its mode are not training's, and the run may never have trained.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

import torch

from stretto.core.seeding import derive_seed
from stretto.data import Feed
from stretto.data.batch import own_copy
from stretto.errors import DataError, noting
from stretto.events import Event
from stretto.loop.loss_check import adds_up
from stretto.loop.loss_totals import LossTotals
from stretto.objective.collectives import OwnCollectives
from stretto.objective.counting import Counting, Piece, UncountedError
from stretto.objective.global_batch import global_batch, own_collator
from stretto.objective.joining import MicrobatchOutputs, from_all_processes, joinable, joined
from stretto.objective.layers import in_slices
from stretto.objective.objective import Halves, Method
from stretto.objective.parts import WHOLE
from stretto.objective.splitting import Portion, Splitter
from stretto.objective.watching import AutogradCalls, Watch, watching
from stretto.objective.weighting import trained_pieces
from stretto.run.run import Run
from stretto.step.layer_search import LayerSearch
from stretto.step.phases import StepPhase
from stretto.step.trials import attempt, leaving_no_trace

T = TypeVar("T")


class EvalLoss:
    """Adds up one phase's loss over a loader. All processes must call `add` for each global batch.

    Attributes:
        is_shifted: Whether the loss scores each position against the next one's label.
        whole: The latest global batch's outputs and targets, if the user has asked that a `loss=fn` be given those.
    """

    def __init__(self, run: Run, phase: StepPhase, feed: Feed, check_name: Callable[[str], None]) -> None:
        self._run, self._phase, self._feed, self.objective = run, phase, feed, phase.objective
        self._parallel, self._check_name = run.parallel, check_name
        self._prefix = "" if phase.name is None else f"{phase.name}/"
        self._counting, self._totals = self.objective.counting.fresh(), LossTotals(run.parallel, run.saved.clock)
        self._search = LayerSearch(run.saved, run.step.prepare.trials)
        # Training may have found that it calls collectives, but its choice between the other two doesn't bind.
        is_chosen = self.objective.loss_over != "auto" or self.objective.method == "microbatch"
        self._method: Method = self.objective.method if is_chosen else "terms"
        self._is_checked = is_chosen or (phase.name, feed.name) in run.counted_in_evaluation
        self._is_shared_out = run.parallel.topology.data_size > 1
        self._calls_collectives = self.objective.calls_collectives
        self._shows_own = bool(run.settings.metrics or run.plugins.at([Event.EVAL_BATCH_END]))
        self._takes_gradients = self._has_other_counts = self.is_shifted = False
        self.whole: MicrobatchOutputs | None = None

    def add(self, turn: int, portion: Portion | None, spare: Any) -> None:
        """Score this process's share of a batch, and leave its outputs and the loss in the State.

        `spare` is a batch that a process with no share can run, if the model or the loss needs all the processes.
        """
        with self._run.step.switcher.active(self._phase):
            if not turn and self._is_shared_out and not self.objective.counting.settled:  # Else training has looked.
                self._look_for_collectives(portion, spare)
            if self._method == "terms" and self._add_counted(turn, portion, spare):
                return
            if self._method == "terms":  # It has proved to be no sum of means. Its share has been run already.
                self._method = "batch"
            elif self._is_shared_out and self._method == "batch":
                self._show_outputs(portion, spare)
            else:
                self._run_share(portion, spare)
            if self._is_shared_out and self._method == "batch":
                self._add_whole(turn, portion, spare)
            elif portion is not None:
                self._add_as_it_is(turn, portion.samples)

    def try_on(self, batch: Any) -> tuple[Any, Any]:
        """The outputs and the loss of a batch, without scoring it."""
        with self._run.step.switcher.active(self._phase):
            return self._call(batch, None)

    def results(self) -> dict[str, float]:
        return {self._prefix + name: value for name, value in self._totals.results(self._method).items()}

    def _look_for_collectives(self, portion: Portion | None, spare: Any) -> None:
        """A loss that talks to the other processes itself is written to be given each one's share."""
        batch, parallel = spare if portion is None else portion.batch, self._parallel
        collectives = OwnCollectives()  # type: ignore[no-untyped-call]
        with leaving_no_trace(self._run.saved.models, parallel), watching(Watch()), collectives:
            if batch is not None:
                attempt(partial(self._call, own_copy(batch), None))
        if any(parallel.channel.exchange([collectives.happened])[0]):
            self._calls_collectives = True
            self._method = "microbatch" if self.objective.loss_over == "auto" else self._method

    # The counted method.

    def _add_counted(self, turn: int, portion: Portion | None, spare: Any) -> bool:
        """Returns False, on all the processes, if the loss can't be counted."""
        counting, channel, current = self._counting, self._parallel.channel, self._run.current
        is_watched, was_settled = _needs_watch(counting), counting.settled
        may_be_run_again = self._is_shared_out and (is_watched or not self._is_checked)
        watch = self._run_share(portion, spare, on_copy=may_be_run_again)
        has_means = was_settled
        if not was_settled:
            has_means = any(channel.exchange([counting.settled])[0])
            counting.agree(channel)
        pieces, fits = {}, counting.why_uncounted is None
        if portion is not None and fits:
            try:
                pieces = counting.pieces(current.loss, portion.host, portion.samples, watch)
            except UncountedError:
                fits = False
        if is_watched and not all(channel.exchange([fits])[0]):
            return False
        if has_means and not self._passes_check(turn, portion, pieces, spare):
            return False
        if portion is not None:
            # Until a mean has been seen, the loss is only the short cut that it takes on a batch with no terms.
            empty = {} if has_means else {key: piece._replace(terms=0, divisor=0) for key, piece in pieces.items()}
            self._record(turn, portion.samples, pieces | empty)
        return True

    def _passes_check(self, turn: int, portion: Portion | None, pieces: dict[str, Piece], spare: Any) -> bool:
        """Whether the loss is a mean of independent terms, which is checked once for each phase and loader.

        With one process, the check is put off until the two methods could give different results.
        """
        run = self._run
        if self._is_checked:
            return True
        if not self._is_shared_out:
            samples = 0 if portion is None else portion.samples
            counts = [piece.terms for piece in trained_pieces(pieces).values()]
            # A count on the device would have to be waited for.
            self._has_other_counts |= any(
                not getattr(count, "is_cpu", True) or bool(count != samples) for count in counts
            )
            if not turn or not self._has_other_counts:
                return True
        split = Splitter(self.objective, self._feed.collate, self._parallel.device)
        verdict = adds_up(run, split, portion, self._pieces_of, spare)
        if verdict:
            self._is_checked = True
            run.counted_in_evaluation.add((self._phase.name, self._feed.name))
        return verdict is not False

    def _pieces_of(self, portion: Portion) -> dict[str, Piece]:
        watch = Watch(portion.batch) if _needs_watch(self._counting) else None
        return self._counting.pieces(self._call(portion.batch, watch)[1], portion.host, portion.samples, watch)

    # The whole-batch method.

    def _show_outputs(self, portion: Portion | None, spare: Any) -> None:
        """Metrics and plug-ins see this process's share, so it is run for them."""
        if self._gathers_outputs or (self._shows_own and self.objective.function is not None):
            self._forward(portion, spare)
        elif self._shows_own:
            self._run_share(portion, spare, on_copy=True)

    @property
    def _gathers_outputs(self) -> bool:
        is_stated = self.objective.function is not None and self.objective.loss_over == "batch"
        return is_stated and own_collator(self._feed) is None

    def _add_whole(self, turn: int, portion: Portion | None, spare: Any) -> None:
        """Every process takes the loss of the global batch, and one counts it."""
        objective, current, whole = self.objective, self._run.current, None
        if not self._gathers_outputs:
            # The outputs of shares that can't be joined may yet be.
            with suppress(*[DataError] * (objective.function is not None)):
                whole = self._run_whole(turn, portion)
            if whole is None:
                self._forward(portion, spare)
        if whole is None:
            own = (
                []
                if portion is None
                else [(portion.samples, joinable(current.outputs), objective.targets(portion.batch))]
            )
            whole = joined(from_all_processes([MicrobatchOutputs(*share) for share in own], self._parallel))
            current.loss = objective.loss_of_whole(whole.outputs, whole.targets, self._run.saved.precision)
        if objective.function is not None and objective.loss_over == "batch":
            self.whole = whole
        if not self._parallel.topology.data_rank:
            self._add_as_it_is(turn, whole.samples)

    def _run_whole(self, turn: int, portion: Portion | None) -> MicrobatchOutputs:
        objective, parallel, feed = self.objective, self._parallel, self._feed
        batch = global_batch(portion, feed, parallel, derive_seed(self._run.settings.seed, "eval collate", turn))
        samples = sum(parallel.gather_shares(0 if portion is None else portion.samples))
        is_in_order = feed.collates_in_order or own_collator(feed) is not None or objective.loss_over == "batch"
        layers = self._search.layers(self._phase, lambda: batch, checks_order=not is_in_order)
        with in_slices(layers, 1, parallel):
            outputs, self._run.current.loss = self._with_gradients_if_needed(partial(self._call, batch, None))
        return MicrobatchOutputs(samples, outputs, None if objective.function is None else objective.targets(batch))

    def _forward(self, portion: Portion | None, spare: Any) -> None:
        if portion is not None or self._parallel.sharded:
            batch = spare if portion is None else own_copy(portion.batch)
            self._run.current.outputs = self.objective.outputs(batch, self._run.saved.precision)

    def _add_as_it_is(self, turn: int, samples: int) -> None:
        pieces = self._counting.fresh().pieces(self._run.current.loss, None, samples, None, {WHOLE: samples})
        self._record(turn, samples, pieces)

    # What both use.

    def _record(self, turn: int, samples: int, pieces: dict[str, Piece]) -> None:
        for name in self._totals.add(turn, samples, pieces):
            self._check_name(self._prefix + name)

    def _run_share(self, portion: Portion | None, spare: Any, on_copy: bool = False) -> Watch | None:
        current, counting = self._run.current, self._counting
        if portion is None:
            if spare is None and self._calls_collectives:
                raise DataError(
                    f"The loss calls collectives, but this process has no share of {self._feed.name}'s first batch. "
                    "Use a batch size of at least the number of processes."
                )
            if self._parallel.sharded or self._calls_collectives:
                # The loss is taken too, since it may call a companion.
                self._with_gradients_if_needed(partial(self._call, spare, None))
            return None

        def take() -> Watch | None:
            batch = own_copy(portion.batch) if on_copy else portion.batch
            is_watched = _needs_watch(counting) if self._method == "terms" else not counting.settled
            watch = Watch(batch) if is_watched else None
            current.outputs, current.loss = self._call(batch, watch)
            return watch

        watch = self._with_gradients_if_needed(take)
        if watch is not None and not counting.settled:
            counting.learn(watch, current.loss, portion.host, portion.samples)
            self.is_shifted = watch.scores_next_labels
        return watch

    def _with_gradients_if_needed(self, take: Callable[[], T]) -> T:
        """A gradient penalty or a PDE's residual needs autograd in eval mode too."""
        try:
            return take()
        except RuntimeError:
            if self._takes_gradients:
                raise
            self._takes_gradients = True
            with AutogradCalls() as autograd:
                result = take()
            if not autograd.happened:
                raise
            return result

    def _call(self, batch: Any, watch: Watch | None) -> tuple[Any, Any]:
        """The outputs and the loss."""
        objective = self.objective
        forward = watching(watch if objective.in_forward else None)(objective.forward)
        loss = noting("If the model has no loss in eval mode, pass eval_loss=False.")(watching(watch)(objective.loss))

        def between(outputs: Any) -> tuple[Any, Any]:
            if watch is not None:
                watch.follow(outputs)
            return outputs, batch

        with torch.set_grad_enabled(self._takes_gradients):
            return objective(batch, self._run.saved.precision, Halves(forward, loss), between)


def _needs_watch(counting: Counting) -> bool:
    return not counting.settled or bool(counting.unseen) or counting.is_expanded or counting.branches
