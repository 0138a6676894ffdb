"""The training step, top to bottom. Nothing in it waits for the device, or decides by a value that is there."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from stretto.events import Event
from stretto.objective.objective import Halves
from stretto.objective.weighting import LossSums, Microbatch, Totals, backward, weightless
from stretto.optim import Gate
from stretto.optim.buffers import buffers_untouched
from stretto.optim.fused import FusedStep
from stretto.parallel import Strategy, matrix_products
from stretto.schedules import LearningRates
from stretto.seeding import GlobalGenerators
from stretto.state import Current, RunState
from stretto.step.batches import BatchSource
from stretto.step.host_bound import HostBound
from stretto.step.inputs import Backpropagate, StepInputs, StepPhase, StepResult, show_outputs
from stretto.step.preparing import Preparer
from stretto.step.turns import Turns


@dataclass(frozen=True, slots=True, kw_only=True)
class Step:
    """Trains each phase on one batch.

    Attributes:
        runner: Runs `Passes`, `Update` and the optimizers' own steps, or replays them.
        backpropagate: Its passes, inside whatever from `repeats.py` and `gradient_cache.py` runs them again.
        batch_loss: Makes what plug-ins see as `state.loss` out of this process's part of it.
        report: Copies a result into the queue that the log and the loss scaler read.
    """

    phases: Sequence[StepPhase]
    turns: Turns
    gate: Gate
    current: Current
    rates: LearningRates
    source: BatchSource
    prepare: Preparer
    runner: "Runner"
    backpropagate: Backpropagate
    batch_loss: Callable[[Tensor | None], Tensor | None]
    fire: Callable[[Event], None]
    report: Callable[[StepPhase, StepResult], None]
    host_bound: HostBound

    def run(self) -> None:
        """The host's half: it works out all that `learn` needs, and queues what that gives."""
        current, fire, turns, gate = self.current, self.fire, self.turns, self.gate
        fire(Event.BATCH_START)
        self.rates.apply()
        current.batch = self.source.draw()
        self.host_bound.batch_arrived()
        if due := turns.due():
            gate.open()
            if current.batch is not None:  # With several processes, this one's share may be empty.
                fire(Event.AFTER_DATALOADER)
        else:
            turns.skip()

        for phase in due:
            with turns.taking(phase):
                result = self._train(phase)
                turns.finish(phase)
                if result is not None:
                    self.report(phase, result)
                fire(Event.AFTER_STEP)
        self.host_bound.step_queued()

    def _train(self, phase: StepPhase) -> StepResult | None:
        current, gate = self.current, self.gate
        gate.open()
        with self.turns.others_frozen(phase):
            phase.calls.begin(current.batch)
            inputs = self.prepare(phase, current.batch)
            if not self.source.is_dropped:
                return self.learn(phase, inputs)
        gate.skip()  # A dropped batch keeps its place in time, so that the epoch has the length that schedules know.
        current.outputs, current.loss = None, torch.full((), torch.nan, device=gate.finite.device)
        return None

    def learn(self, phase: StepPhase, inputs: StepInputs) -> StepResult:
        """The device's half, from tensors to tensors: the passes, the screen and the gated update."""
        losses = self.backpropagate(phase, inputs)
        self.current.loss = self.batch_loss(losses.loss)
        self.gate.sample_half_weights(phase.optimizers)
        found_inf = self.runner.update(phase)
        self.gate.finish_update(partial(self.runner.own_step, phase))
        return StepResult(losses, found_inf, self.gate.reasons)


@dataclass(frozen=True, slots=True)
class Passes:
    """Leaves the global batch's gradient in the parameters, and returns this process's part of its losses."""

    saved: RunState
    current: Current
    gate: Gate
    parallel: Strategy
    fire: Callable[[Event], None]

    def __call__(self, phase: StepPhase, inputs: StepInputs) -> LossSums:
        losses = LossSums(phase.objective.counting, inputs.totals, self.saved.clock)
        self.gate.gradients.clear()
        with phase.calls.in_force(), matrix_products(self.saved.precision):
            for index in range(passes := len(inputs.microbatches) + inputs.fillers):
                self.parallel.before_microbatch(last=index == passes - 1)
                if index < len(inputs.microbatches):
                    self._accumulate(phase, inputs.microbatches[index], losses)
                    inputs.filler.remember(self.current.batch)
                else:
                    self._run_filler(phase, inputs.filler.batch)
        self.finish(losses)
        self.current.batch = inputs.batch
        return losses

    def of_this_process(self, phase: StepPhase, microbatches: Sequence[Microbatch], totals: Totals | None) -> LossSums:
        """The same passes with no collective among them, which leaves all of those to `finish`."""
        losses = LossSums(phase.objective.counting, totals, self.saved.clock)
        with phase.calls.in_force(), matrix_products(self.saved.precision):
            for microbatch in microbatches:
                self._accumulate(phase, microbatch, losses)
        return losses

    def finish(self, losses: LossSums) -> None:
        self.parallel.finish_gradients()
        losses.finish(self.gate.gradients, self.parallel)

    def _accumulate(self, phase: StepPhase, microbatch: Microbatch, losses: LossSums) -> None:
        """Add one microbatch's share to the gradients and to `losses`."""
        current, fire = self.current, self.fire
        current.batch, current.samples = microbatch.batch, microbatch.samples
        current.outputs = current.loss = None  # Frees the last ones before the next are made.

        fire(Event.BEFORE_FORWARD)
        halves, between = phase.calls.of(microbatch), partial(show_outputs, current, fire)
        current.loss = as_returned = phase.objective(current.batch, self.saved.precision, halves, between)[1]
        fire(Event.AFTER_LOSS)

        fire(Event.BEFORE_BACKWARD)
        parts = losses.add(current.loss, microbatch, as_returned)
        backward(parts, current.outputs, self.parallel.gradient_factor, self.gate.scaler)
        fire(Event.AFTER_BACKWARD)

    def _run_filler(self, phase: StepPhase, batch: object) -> None:
        """Go through the collectives of a microbatch that only other processes have, and leave no trace."""
        device = self.parallel.device
        with self.parallel.filling(), buffers_untouched(self.saved.models), GlobalGenerators(device).seeded(0):
            halves = Halves(phase.objective.forward, lambda *_: 0.0) if phase.objective.over_batch else None
            outputs, loss = phase.objective(batch, self.saved.precision, halves)
            backward(weightless(loss, device), outputs, 1, self.gate.scaler)


@dataclass(frozen=True, slots=True)
class Update:
    """From finished gradients to the fused update. Returns 1 if the step is not finite.

    Attributes:
        closure: For an optimizer that runs the passes again by itself.
    """

    gate: Gate
    fire: Callable[[Event], None]
    closure: Callable[[bool], object]

    def __call__(self, phase: StepPhase) -> Tensor:
        self.gate.screen()  # Before the algorithms, since clipping can hide an overflow.
        self.fire(Event.BEFORE_STEP)
        return self.gate.update(phase.optimizers, self.closure)


class Runner:
    """Runs each stretch of the step as it is written. `replay/` has the one that records them.

    Attributes:
        note: What to say as training starts.
    """

    def __init__(self, passes: Passes, update: Update, note: str | None = None) -> None:
        self._passes, self._update, self.note = passes, update, note

    def passes(self, phase: StepPhase, inputs: StepInputs) -> LossSums:
        return self._passes(phase, inputs)

    def update(self, phase: StepPhase) -> Tensor:
        return self._update(phase)

    def own_step(self, phase: StepPhase, step: FusedStep) -> None:
        step.own_step()

    def verify(self) -> None:
        """Raise if a step that was replayed may differ from the step as it is written."""

    def release(self) -> None:
        """Let go of what was recorded."""

    def explain(self) -> list[str]:
        return [] if self.note is None else [self.note]
