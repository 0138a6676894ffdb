"""The whole-batch method: the loss runs once on the whole global batch, and only the model's layers are split.

Every process takes the same loss, so a loss that changes state changes it once a step, and alike everywhere. There are
two ways to get there. They give the same gradient, and differ in what is gathered and in what plug-ins see.

**Gathering the outputs** serves a `loss=fn` whose model as a whole treats rows independently. Each microbatch goes
through the model, and only the outputs and the targets are joined. Every event from BEFORE_FORWARD to AFTER_BACKWARD
fires once for each microbatch, with that microbatch in `state.batch` and its outputs in `state.outputs`. All forward
passes come first. `state.loss` is then the whole batch's, and one backward pass lies between the last BEFORE_BACKWARD
and the first AFTER_BACKWARD.

**Gathering the batch** serves all else, and any run in which an algorithm writes the loss. The objective runs on the
whole batch, with its row-wise layers in slices. Each event fires once. At BEFORE_FORWARD `state.batch` is this
process's share, and a process with no share leaves that event out. From AFTER_FORWARD to AFTER_BACKWARD `state.batch`,
`state.outputs` and `state.loss` are those of the whole global batch, on every process.

Either way, `state.batch` is this process's share again afterwards. Gao, Zhang, Han and Callan describe the first way
in "Scaling Deep Contrastive Learning Batch Size under Memory Limited Setup", 2021.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from stretto.access import BATCH_KEYS
from stretto.core.copies import same
from stretto.core.rewind import Rewind
from stretto.core.seeding import derive_seed
from stretto.core.trees import flatten, map_tensors, tensors_in
from stretto.data.batch import host_copy, move, own_copy
from stretto.errors import DataError
from stretto.events import IN_MICROBATCH, Event, between
from stretto.integrations.packing import positions_of
from stretto.objective.cuts import agree
from stretto.objective.global_batch import global_batch, own_collator
from stretto.objective.joining import MicrobatchOutputs, joinable, joined, stands_for_tensor
from stretto.objective.layers import RowWise, in_slices, unsliced
from stretto.objective.objective import Halves, Objective
from stretto.objective.parts import WHOLE
from stretto.objective.slices import run_and_gather
from stretto.objective.splitting import Portion, Splitter
from stretto.objective.weighting import LossSums, Microbatch, backward
from stretto.optim import Gate
from stretto.parallel import matrix_products
from stretto.plugins.dispatch import Dispatcher
from stretto.scoring.training import TrainMetrics
from stretto.state import Current, RunState
from stretto.step.batches import BatchSource
from stretto.step.layer_search import LayerSearch
from stretto.step.phases import StepInputs, StepPhase, show_outputs
from stretto.step.preparing import parts_for
from stretto.step.trials import Trials


class WholeBatch:
    """Leaves the global batch's gradient in the parameters. One process returns the losses, and the others none.

    Attributes:
        search: Finds the layers to run in slices. A checkpoint saves what it has found.
    """

    def __init__(
        self,
        saved: RunState,
        current: Current,
        gate: Gate,
        plugins: Dispatcher,
        source: BatchSource,
        trials: Trials,
        seed: int,
        metrics: TrainMetrics | None,
    ) -> None:
        self._saved, self._current, self._gate, self._on = saved, current, gate, plugins.on
        self._source, self._trials, self._seed, self._parallel = source, trials, seed, trials.parallel
        self.search, self._metrics = LayerSearch(saved, trials), metrics
        self._is_as_loaded = not plugins.plan.writers(
            between(Event.AFTER_DATALOADER, Event.BEFORE_FORWARD), *BATCH_KEYS
        )
        self._writes_loss = bool(plugins.plan.writers(IN_MICROBATCH, "loss"))
        self._rewind = Rewind(saved.models.values(), device=self._parallel.device)
        self._has_rows: dict[Objective, bool] = {}

    def __call__(self, phase: StepPhase, inputs: StepInputs) -> LossSums:
        current, parallel = self._current, self._parallel
        assert inputs.totals is not None
        current.outputs = current.loss = None
        self._gate.gradients.clear()
        microbatches = self._microbatches(phase, inputs.batch)
        phase.calls.is_bypassed = microbatches is None
        # DDP is told that more is to come, or it would send buckets between the collectives that gather the outputs.
        start = partial(parallel.before_microbatch, last=parallel.sharded)
        if microbatches is None:
            losses = self._gathering_batch(phase, inputs.batch, inputs.totals.samples, start)
        else:
            losses = self._gathering_outputs(phase, microbatches, start)
        parallel.finish_gradients()
        current.batch = inputs.batch
        if parallel.topology.data_rank != parallel.leader // parallel.topology.peers:
            losses.loss, losses.parts = None, []
        return losses

    def global_batch(self, objective: Objective, share: Any) -> Any:
        """The whole global batch of this step, given this process's share or None. All processes must call it."""
        seed = derive_seed(self._seed, "collate", self._saved.clock.timer.counts.batch)
        portion = None if share is None else self._source.portion(share, objective)
        if portion is not None and not self._is_as_loaded:
            portion = Portion(share, share, objective.count_samples(share))
        return global_batch(portion, self._source.feed, self._parallel, seed, self._is_as_loaded)

    def _gathering_batch(self, phase: StepPhase, share: Any, samples: int, start: Callable[[], None]) -> LossSums:
        current, on, objective, parallel = self._current, self._on, phase.objective, self._parallel
        layers = self._layers(phase, share)
        if share is not None:
            current.batch, current.samples = share, objective.count_samples(share)
            on.before_forward()
            share = current.batch
        current.batch, current.samples = self.global_batch(objective, share), samples
        parts = parts_for(max(samples // parallel.topology.data_size, 1), self._saved, parallel)
        # A plug-in may call the model on one process alone. One that writes the loss is a part of it, and can't.
        for_plugins = nullcontext if self._writes_loss else unsliced

        def between_halves(outputs: Any) -> tuple[Any, Any]:
            with for_plugins():
                return show_outputs(current, on, outputs)

        start()
        with matrix_products(self._saved.precision), in_slices(layers, parts, parallel):
            current.loss = as_returned = objective(current.batch, self._saved.precision, None, between_halves)[1]
            with for_plugins():
                on.after_loss()
                on.before_backward()
            losses = self._backward(objective, current.loss, as_returned, current.outputs, samples)
        on.after_backward()
        if self._metrics is not None:
            self._metrics.add_global(losses, current.outputs, current.batch, samples)
        return losses

    def _gathering_outputs(
        self, phase: StepPhase, microbatches: Sequence[Microbatch], start: Callable[[], None]
    ) -> LossSums:
        current, on, objective, precision = self._current, self._on, phase.objective, self._saved.precision
        shown: list[tuple[Any, int, Any]] = []

        def forward(microbatch: Microbatch) -> Any:
            # A filler runs eagerly, since a compiled graph would miss the hooks that keep it out of SyncBatchNorm.
            calls = phase.calls.of(microbatch) if microbatch.samples else objective
            return objective(microbatch.batch, precision, Halves(calls.forward))[0]

        def with_events(run: Callable[[Microbatch], Any], microbatch: Microbatch) -> MicrobatchOutputs:
            if not microbatch.samples:  # A filler.
                return MicrobatchOutputs(0, joinable(run(microbatch)), None)
            current.batch, current.samples, current.outputs = microbatch.batch, microbatch.samples, None
            on.before_forward()
            outputs, batch = show_outputs(current, on, run(microbatch._replace(batch=current.batch)))
            shown.append((batch, microbatch.samples, outputs))
            return MicrobatchOutputs(microbatch.samples, joinable(outputs), objective.targets(batch))

        def for_each_microbatch(*events: Callable[[], object]) -> None:
            for current.batch, current.samples, current.outputs in shown:
                for fire in events:
                    fire()

        fillers = [Microbatch(batch, 0, None) for batch in self._trials.fillers([own.batch for own in microbatches])]
        start()
        with phase.calls.in_force(precision):
            whole = run_and_gather(forward, microbatches, joined, self._rewind, self._parallel, fillers, with_events)
            with in_slices(RowWise(), 1, self._parallel):  # The loss draws the same noise on every process.
                current.samples = whole.samples
                current.loss = loss = objective.loss_of_whole(whole.outputs, whole.targets, precision)
            for_each_microbatch(on.after_loss, on.before_backward)
            losses = self._backward(objective, loss, loss, whole.outputs, whole.samples)
            for_each_microbatch(on.after_backward)
        if self._metrics is not None:
            for batch, samples, outputs in shown:
                self._metrics.add(losses, outputs, batch, samples)
        return losses

    def _backward(self, objective: Objective, loss: Any, as_returned: Any, outputs: Any, samples: int) -> LossSums:
        counting, parallel = objective.counting.fresh(), self._parallel  # What the counted method learnt doesn't apply.
        counting.has_unchecked_total = objective.counting.has_unchecked_total
        losses = LossSums(counting, None, self._saved.clock)
        parts = losses.add(loss, Microbatch(None, samples, {WHOLE: samples}), as_returned)
        objective.counting.has_unchecked_total = counting.has_unchecked_total
        backward(parts, outputs, parallel.gradient_factor / parallel.topology.data_size, self._gate.scaler)
        return losses

    def _microbatches(self, phase: StepPhase, share: Any) -> list[Microbatch] | None:
        """This process's microbatches, if gathering their outputs gives the whole batch's. All processes agree."""
        objective, source, parallel = phase.objective, self._source, self._parallel
        if objective.function is None or self._writes_loss:
            return None
        if objective.loss_over != "batch" and (
            objective.spec.split is not None
            or self._collates_again
            or objective.model not in self._layers(phase, share).cuts
        ):
            return None
        portions: list[Portion] | None = [] if share is None else None
        if share is not None and objective.count_samples(share) <= (source.drawn_samples or float("inf")):
            whole, split = source.portion(share, objective), Splitter(objective, source.feed.collate, parallel.device)
            with suppress(DataError):
                portions = split(whole, parts_for(whole.samples, self._saved, parallel))
            if portions is not None and callable(objective.spec.split) and _reorders(whole, portions):
                portions = None
        # A collator may have padded each share to a length of its own.
        compares = self._collates_again and objective.spec.split is None and share is not None
        widths = tuple(tensor.shape[1:] for tensor in tensors_in(share)) if compares else None
        can_split, all_widths = zip(*parallel.channel.gather((portions is not None, widths)), strict=True)
        if portions is None or not all(can_split) or len(set(all_widths) - {None}) > 1:
            return None
        if objective not in self._has_rows:
            self._has_rows[objective] = self._outputs_have_rows(objective, portions[:1])
        microbatches = [Microbatch(own.batch, own.samples, None, positions_of(own.host)) for own in portions]
        return microbatches if self._has_rows[objective] else None

    @property
    def _collates_again(self) -> bool:
        is_shared_out = self._parallel.topology.data_size > 1
        return is_shared_out and self._is_as_loaded and own_collator(self._source.feed) is not None

    def _layers(self, phase: StepPhase, share: Any) -> RowWise:
        objective, parallel, feed = phase.objective, self._parallel, self._source.feed

        def batch_to_search() -> Any:
            with suppress(DataError):  # The outputs of shares that can't be joined may yet be.
                return self.global_batch(objective, share)
            lent = host_copy(share) if parallel.channel.rank == parallel.leader else None
            return move(parallel.channel.gather(lent)[parallel.leader], parallel.device)

        is_stated = objective.loss_over == "batch" and own_collator(feed) is None
        is_in_order = parallel.topology.data_size == 1 or feed.collates_in_order or self._collates_again or is_stated
        return self.search.layers(phase, batch_to_search, checks_order=not is_in_order)

    def _outputs_have_rows(self, objective: Objective, portions: Sequence[Portion]) -> bool:
        """Whether a microbatch's outputs can be joined with others', and come out the same in a second pass."""
        trials = self._trials

        def run(batch: Any) -> MicrobatchOutputs:
            outputs, _, batch = trials.run(objective, own_copy(batch), Halves(objective.forward))
            outputs = map_tensors(Tensor.detach, outputs)
            return MicrobatchOutputs(sum(own.samples for own in portions), outputs, objective.targets(batch))

        def trial() -> list[MicrobatchOutputs]:
            with trials.traceless(), torch.enable_grad():  # A model may take gradients of its own.
                return trials.on_each([own.batch for own in portions], run, run)

        return all(self._parallel.channel.gather(all(map(_are_joinable, trial(), trial()))))


def _reorders(whole: Portion, portions: Sequence[Portion]) -> bool:
    """Whether a split has moved rows, as one does that keeps the pairs of [chosen; rejected] together."""
    fields = zip(tensors_in(whole.host), *(tensors_in(portion.host) for portion in portions), strict=False)
    return any(
        not same(torch.cat(parts), tensor)
        for tensor, *parts in fields
        if tensor.ndim > 1 and _are_rows_of(tensor, parts)  # A vector may hold indices that each part renumbers.
    )


def _are_rows_of(tensor: Tensor, parts: Sequence[Tensor]) -> bool:
    return all(part.shape[1:] == tensor.shape[1:] for part in parts) and sum(map(len, parts)) == len(tensor)


def _are_joinable(first: MicrobatchOutputs, second: MicrobatchOutputs) -> bool:
    if any(map(stands_for_tensor, flatten(first.outputs, stands_for_tensor)[0])):
        return False
    try:
        joined([result._replace(outputs=joinable(result.outputs)) for result in (first, second)])
    except DataError:
        return False
    pairs = zip(tensors_in(first.outputs), tensors_in(second.outputs), strict=True)
    return all(agree(one, other, tolerance=0.02) for one, other in pairs)
