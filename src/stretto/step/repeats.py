"""Repeats a step's forward and backward passes: after running out of memory, by another method, or for an algorithm."""

import gc
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from stretto.access import BATCH_KEYS
from stretto.core.copies import Copy, Fields
from stretto.core.rewind import Mark, Rewind
from stretto.data.batch import own_copy
from stretto.events import IN_MICROBATCH, Event
from stretto.objective.counting import UncountedError
from stretto.objective.weighting import LossSums
from stretto.optim import Gate
from stretto.plugins.dispatch import Dispatcher
from stretto.speedups.passes import on_all_tokens
from stretto.state import Current, Logger, RunState
from stretto.step.phases import Backpropagate, StepInputs, StepPhase
from stretto.step.preparing import Preparer
from stretto.step.speedups import StepSpeedups
from stretto.step.trials import plugin_copies


@dataclass
class Rewinder:
    """Takes all that the passes change, apart from the gradients, back to an earlier point in the step."""

    saved: RunState
    current: Current
    gate: Gate
    plugins: Dispatcher
    logger: Logger
    prepare: Preparer

    def __post_init__(self) -> None:
        models, device = self.saved.models.values(), self.prepare.parallel.device
        self.rewind = Rewind(models, buffers="in place", device=device, others=self._others)

    def _others(self) -> list[Copy]:
        plugins = plugin_copies(self.plugins.at(IN_MICROBATCH), self.saved, self.logger)
        return [Fields(self.current, "batch", "outputs", "loss"), *plugins]

    def mark(self) -> Mark:
        self.current.outputs = self.current.loss = None  # A mark would keep those of the last step in memory.
        return self.rewind.mark()

    @property
    def algorithms_write_batch(self) -> bool:
        """Whether the passes may change their microbatches, so that a second attempt needs copies."""
        return bool(self.plugins.plan.writers(IN_MICROBATCH, *BATCH_KEYS))

    def inputs_for_attempt(self, phase: StepPhase, inputs: StepInputs) -> StepInputs:
        """`inputs` for one attempt: split as `grad_accum` now says, and copied if an algorithm might write to them."""
        if self.algorithms_write_batch:
            return self.prepare(phase, own_copy(inputs.batch), inputs)
        return inputs if inputs.parts == self.saved.grad_accum else self.prepare(phase, inputs.batch, inputs)


@dataclass(frozen=True)
class OutOfMemoryRetry:
    """`grad_accum="auto"`: doubles it for good each time that the passes run out of memory, and tries again."""

    passes: Backpropagate
    rewinder: Rewinder
    note: Callable[[str], None]

    def __call__(self, phase: StepPhase, inputs: StepInputs) -> LossSums:
        saved, start = self.rewinder.saved, self.rewinder.mark()
        while True:
            try:
                return self.passes(phase, self.rewinder.inputs_for_attempt(phase, inputs))
            except RuntimeError as error:
                if not _is_out_of_memory(error):
                    raise
                samples = sum(microbatch.samples for microbatch in inputs.microbatches)
                if saved.grad_accum >= samples:
                    error.add_note('grad_accum="auto" is down to one sample at a time. Use a smaller model or "bf16".')
                    raise
            # Out here the traceback, which holds the failed attempt's activations, is gone.
            saved.grad_accum = min(saved.grad_accum * 2, samples)
            self.rewinder.gate.gradients.clear()
            start.restore()
            gc.collect()
            if (device := self.rewinder.gate.finite.device).type != "cpu":
                torch.get_device_module(device).empty_cache()
            self.note(f"Out of memory: batches are now split into {saved.grad_accum} microbatches.")


@dataclass(frozen=True)
class WholeBatchRetry:
    """Takes a step again by the whole-batch method, if its loss turns out to have a part that was not counted."""

    passes: Backpropagate
    rewinder: Rewinder

    def __call__(self, phase: StepPhase, inputs: StepInputs) -> LossSums:
        prepare, start, first = self.rewinder.prepare, None, inputs
        # One of torch's own losses can't grow a part, so its steps pay for no mark and for no word between processes.
        if inputs.totals is not None and prepare.may_misfit(phase.objective):
            start = self.rewinder.mark()
            if self.rewinder.algorithms_write_batch:
                copies = [microbatch._replace(batch=own_copy(microbatch.batch)) for microbatch in inputs.microbatches]
                first = inputs._replace(microbatches=copies)
        try:
            return self.passes(phase, first)
        except UncountedError as error:
            if phase.objective.method != "terms" or start is None:
                raise
            prepare.choice.give_up_counting(phase.objective, error.why)
        start.restore()
        return self.passes(phase, prepare(phase, inputs.batch, inputs))


@dataclass(frozen=True)
class PaddingRetry:
    """Takes a step again on all the tokens, if its loss turns out to read padded places that the speed-ups left out."""

    passes: Backpropagate
    rewinder: Rewinder
    speedups: StepSpeedups

    def __call__(self, phase: StepPhase, inputs: StepInputs) -> LossSums:
        if not self.speedups.watches_padding:
            return self.passes(phase, inputs)
        start = self.rewinder.mark()
        losses = self.passes(phase, self.rewinder.inputs_for_attempt(phase, inputs))
        if not self.speedups.has_read_padding(phase):
            return losses
        start.restore()
        with on_all_tokens():
            return self.passes(phase, self.rewinder.prepare(phase, inputs.batch, inputs))


@dataclass
class Recomputable:
    """Runs the passes, and offers `state.recompute_gradients`, which runs them again from the same starting point."""

    passes: Backpropagate
    rewinder: Rewinder
    _least_split: int = 1

    def __call__(self, phase: StepPhase, inputs: StepInputs) -> LossSums:
        saved, current = self.rewinder.saved, self.rewinder.current
        saved.grad_accum = max(saved.grad_accum, self._least_split)
        current.recompute = partial(self._recompute, phase, inputs, self.rewinder.mark())
        return self.passes(phase, self.rewinder.inputs_for_attempt(phase, inputs))

    def _recompute(self, phase: StepPhase, inputs: StepInputs, start: Mark) -> Tensor | None:
        saved, plugins = self.rewinder.saved, self.rewinder.plugins
        split = saved.grad_accum
        try:
            with start.revisited(), plugins.repeating(), torch.enable_grad():
                losses = self.passes(phase, self.rewinder.inputs_for_attempt(phase, inputs))
            # For the next step: no setting may change inside an event.
            self._least_split = saved.grad_accum if saved.grad_accum > split else 1
        finally:
            saved.grad_accum = split
        self.rewinder.gate.collect()
        self.rewinder.gate.screen_again()  # At once, since clipping can hide an overflow.
        return losses.loss


@dataclass(frozen=True)
class Closure:
    """What an optimizer such as L-BFGS calls, for the loss and the gradients at the weights that it is trying.

    The algorithms that write gradients shape those as they did the first, and then forget that they were called.
    """

    rewinder: Rewinder
    batch_loss: Callable[[Tensor | None], Tensor | None]

    def __call__(self, is_first: bool) -> Any:
        saved, current, plugins = self.rewinder.saved, self.rewinder.current, self.rewinder.plugins
        if is_first:
            return current.loss
        assert current.recompute is not None
        loss = self.batch_loss(current.recompute())
        shapers = plugins.plan.writers(Event.BEFORE_STEP, "gradients")
        copies = partial(plugin_copies, [saved.algorithms[name] for name in shapers], saved, self.rewinder.logger)
        with Rewind(others=copies).undoing(), plugins.without_callbacks(only=shapers):
            plugins.fire(Event.BEFORE_STEP)
        return loss


def on_copies_of_batch(passes: Backpropagate, rewinder: Rewinder) -> Backpropagate:
    """What algorithms write into one phase's microbatches must not reach the next phase."""

    def run(phase: StepPhase, inputs: StepInputs) -> LossSums:
        losses = passes(phase, rewinder.inputs_for_attempt(phase, inputs))
        rewinder.current.batch = inputs.batch
        return losses

    return run


def _is_out_of_memory(error: RuntimeError) -> bool:
    words = ("out of memory", "can't allocate memory", "CUBLAS_STATUS_ALLOC_FAILED", "CUDNN_STATUS_ALLOC_FAILED")
    return isinstance(error, torch.OutOfMemoryError) or any(phrase in str(error) for phrase in words)
