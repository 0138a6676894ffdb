"""The training step, top to bottom. Nothing in it waits for the device, or decides by a value that is there."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from stretto.events import Event
from stretto.objective.weighting import LossSums, Microbatch, backward, weightless
from stretto.optim.buffers import buffers_untouched
from stretto.parallel import Strategy, autocast
from stretto.schedules import LearningRates
from stretto.seeding import GlobalGenerators
from stretto.state import Current, RunState
from stretto.step.batches import BatchSource
from stretto.step.inputs import Backpropagate, Phase, StepInputs, StepResult
from stretto.step.preparing import Preparer


@dataclass(frozen=True, slots=True, kw_only=True)
class Step:
    """Trains each phase on one batch.

    Attributes:
        backpropagate: `Passes`, inside whatever from `repeats.py` and `gradient_cache.py` runs them again.
        batch_loss: Makes what plug-ins see as `state.loss` out of this process's part of it.
        report: Copies a result into the queue that the log and the loss scaler read.
    """

    phases: Sequence[Phase]
    current: Current
    rates: LearningRates
    source: BatchSource
    prepare: Preparer
    backpropagate: Backpropagate
    batch_loss: Callable[[Tensor | None], Tensor | None]
    fire: Callable[[Event], None]
    report: Callable[[StepResult], None]

    def run(self) -> None:
        """The host's half: it works out all that `learn` needs, and queues what that gives."""
        current, fire = self.current, self.fire
        fire(Event.BATCH_START)
        self.rates.apply()
        current.batch = self.source.draw()
        self.phases[0].gate.open()
        if current.batch is not None:  # With several processes, this one's share may be empty.
            fire(Event.AFTER_DATALOADER)

        for phase in self.phases:
            current.gate = phase.gate
            phase.calls.begin(current.batch)
            inputs = self.prepare(phase, current.batch)
            if self.source.is_dropped:
                self._pass_over(phase)
            else:
                result = self.learn(phase, inputs)
                self.source.finish()
                self.report(result)
            fire(Event.AFTER_STEP)

    def _pass_over(self, phase: Phase) -> None:
        """A dropped batch keeps its place in time, so that the epoch has the length that schedules were told."""
        phase.gate.skip()
        self.source.finish()
        self.current.outputs, self.current.loss = None, torch.full((), torch.nan, device=phase.gate.finite.device)

    def learn(self, phase: Phase, inputs: StepInputs) -> StepResult:
        """The device's half, from tensors to tensors: the passes, the screen and the gated update."""
        losses = self.backpropagate(phase, inputs)
        self.current.loss = self.batch_loss(losses.loss)
        phase.gate.screen()  # Before the algorithms, since clipping can hide an overflow.
        self.fire(Event.BEFORE_STEP)
        return StepResult(losses, phase.gate.update())


@dataclass(frozen=True, slots=True)
class Passes:
    """Leaves the global batch's gradient in the parameters, and returns this process's part of its losses."""

    saved: RunState
    current: Current
    parallel: Strategy
    fire: Callable[[Event], None]

    def __call__(self, phase: Phase, inputs: StepInputs) -> LossSums:
        losses = LossSums(phase.objective.counting, inputs.totals, self.saved.clock)
        phase.gate.gradients.clear()
        for index in range(passes := len(inputs.microbatches) + inputs.fillers):
            self.parallel.before_microbatch(last=index == passes - 1)
            if index < len(inputs.microbatches):
                self._accumulate(phase, inputs.microbatches[index], losses)
                inputs.filler.remember(self.current.batch)
            else:
                self._run_filler(phase, inputs.filler.batch)
        self.parallel.finish_gradients()
        losses.finish(phase.gate.gradients, self.parallel)
        self.current.batch = inputs.batch
        return losses

    def _accumulate(self, phase: Phase, microbatch: Microbatch, losses: LossSums) -> None:
        """Add one microbatch's share to the gradients and to `losses`."""
        current, fire, precision, device = self.current, self.fire, self.saved.precision, self.parallel.device
        current.batch, current.samples = microbatch.batch, microbatch.samples
        current.outputs = current.loss = None  # Frees the last ones before the next are made.

        fire(Event.BEFORE_FORWARD)
        with autocast(precision, device):
            current.outputs = phase.calls.forward(microbatch, current.batch)
        fire(Event.AFTER_FORWARD)

        fire(Event.BEFORE_LOSS)
        with autocast(precision, device):
            current.loss = as_returned = phase.calls.loss(microbatch, current.outputs, current.batch)
        fire(Event.AFTER_LOSS)

        fire(Event.BEFORE_BACKWARD)
        parts = losses.add(current.loss, microbatch, as_returned)
        backward(parts, current.outputs, self.parallel.gradient_factor, phase.gate.scaler)
        fire(Event.AFTER_BACKWARD)

    def _run_filler(self, phase: Phase, batch: object) -> None:
        """Go through the collectives of a microbatch that only other processes have, and leave no trace."""
        device = self.parallel.device
        with self.parallel.filling(), buffers_untouched(self.saved.models), GlobalGenerators(device).seeded(0):
            with autocast(self.saved.precision, device):
                outputs = phase.objective.forward(batch)
                loss = 0.0 if phase.objective.over_batch else phase.objective.loss(outputs, batch)
            backward(weightless(loss, device), outputs, 1, phase.gate.scaler)
