"""One training step, from top to bottom.

A step draws a batch and splits it into microbatches. `Passes` runs each one forward and backward, weighted so that the
gradients add up to those of the whole batch. `Update` screens the gradients for NaN and infinity, and the optimizer's
kernel applies them only if they pass. That choice is made on the device, so nothing here waits for it. Plug-ins run at
the `on.` calls. Whatever differs between runs is a part that `run/build_step.py` has chosen beforehand.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from stretto.core.rewind import Rewind
from stretto.objective.objective import watched
from stretto.objective.weighting import LossSums, Microbatch, Totals, backward, weightless
from stretto.optim import Gate
from stretto.optim.fused import FusedStep
from stretto.parallel import Strategy
from stretto.parallel.sync_batch_norm import adding_no_samples
from stretto.plugins.dispatch import StepEvents
from stretto.reporting.log import TrainingLog
from stretto.schedules import LearningRates
from stretto.scoring.training import TrainMetrics
from stretto.state import Current, RunState
from stretto.step.batches import BatchSource
from stretto.step.host_bound import HostBound
from stretto.step.phases import Backpropagate, SinglePhase, StepInputs, StepPhase, show_outputs
from stretto.step.preparing import Preparer
from stretto.step.speedups import StepSpeedups
from stretto.step.train_mode import TrainMode
from stretto.step.whole_batch import WholeBatch


@dataclass(frozen=True, slots=True, kw_only=True)
class Step:
    """Trains each phase on one batch. Most runs have only one phase.

    Attributes:
        switcher: Says which phases are due, and switches between them.
        train_mode: Puts the trained parts of the model in training mode.
        speedups: Leaves out the tokens and the logits that can't change the gradient.
        prepare: Splits the batch into microbatches, and counts the terms that weight their losses.
        backpropagate: Runs the forward and backward passes, and repeats them where the run needs that.
        whole_batch: Stands in for the microbatches' passes where the loss must see the whole batch at once.
        runner: Runs `Passes`, `Update` and the optimizers' own steps, or replays them as CUDA graphs.
        batch_loss: Adds up this process's loss with the others', if a plug-in can read the sum as `state.loss`.
        on: Fires the events at which plug-ins run.
        metrics: Scores the model's outputs, if the run has `train_metrics`.
        host_bound: On a GPU, notices when the GPU is waiting for the host.
    """

    phases: Sequence[StepPhase]
    switcher: SinglePhase
    gate: Gate
    current: Current
    rates: LearningRates
    source: BatchSource
    train_mode: TrainMode
    speedups: StepSpeedups
    prepare: Preparer
    backpropagate: Backpropagate
    whole_batch: WholeBatch
    runner: "Runner"
    batch_loss: Callable[[Tensor | None], Tensor | None]
    on: StepEvents
    log: TrainingLog
    metrics: TrainMetrics | None
    host_bound: HostBound | None

    def run(self) -> None:
        """Draw a batch, and train every phase that is due on it."""
        current, on = self.current, self.on
        on.batch_start()
        self.rates.apply()
        current.batch = self.source.draw()
        if self.host_bound is not None:
            self.host_bound.batch_arrived()

        if due := self.switcher.due():
            self.gate.open()  # From here on, changes to the model's buffers can be undone.
            if current.batch is not None:  # With several processes, this one's share may be empty.
                on.after_dataloader()
            if self.train_mode.undecided:
                self.train_mode.decide(current.batch)
        for phase in due:
            self.switcher.train(phase, self._train, on.after_step)

        if self.host_bound is not None:
            self.host_bound.step_queued()

    def _train(self, phase: StepPhase) -> None:
        """The host's half of a phase: it works out all that `learn` needs, and queues the result for the log."""
        current, gate = self.current, self.gate
        if self.metrics is not None:
            self.metrics.begin_step(self.source.loaded)
        with self.speedups.of(phase, current.batch):
            inputs = self.prepare(phase, current.batch)
            if self.source.is_dropped:  # It keeps its place in time, so that an epoch is as long as schedules know.
                gate.skip()
                current.outputs, current.loss = None, torch.full((), torch.nan, device=gate.finite.device)
                return
            losses, found_inf = self.learn(phase, inputs)
        self.log.add_step(phase.name, losses.loss, losses.terms, losses.parts, found_inf, gate.reasons)
        if self.metrics is not None:
            self.metrics.add_step(losses, gate.finite)

    def learn(self, phase: StepPhase, inputs: StepInputs) -> tuple[LossSums, Tensor]:
        """The device's half of a phase. Returns the losses, and 1 if the step was not finite or else 0."""
        losses = self.backpropagate(phase, inputs)
        self.current.loss = self.batch_loss(losses.loss)
        found_inf = self.runner.update(phase)
        self.gate.finish_update(partial(self.runner.own_step, phase))
        return losses, found_inf


@dataclass(frozen=True, slots=True)
class Passes:
    """Leaves the global batch's gradient in the parameters, and returns this process's part of its losses.

    Attributes:
        whole_batch: Takes over where the batch is split, and its loss must see all of it at once.
    """

    saved: RunState
    current: Current
    gate: Gate
    parallel: Strategy
    on: StepEvents
    whole_batch: Backpropagate
    metrics: TrainMetrics | None

    def __call__(self, phase: StepPhase, inputs: StepInputs) -> LossSums:
        if inputs.totals is not None and phase.objective.over_batch:
            return self.whole_batch(phase, inputs)
        losses = LossSums(phase.objective.counting, inputs.totals, self.saved.clock)
        self.gate.gradients.clear()
        with phase.calls.in_force(self.saved.precision):
            for index in range(passes := len(inputs.microbatches) + inputs.fillers):
                self.parallel.before_microbatch(last=index == passes - 1)
                if index < len(inputs.microbatches):
                    self.accumulate(phase, inputs.microbatches[index], losses)
                    if self.metrics is not None:
                        self.metrics.add(losses, self.current.outputs, self.current.batch, self.current.samples)
                    if self.parallel.lockstep:
                        inputs.filler.batch = self.current.batch
                else:
                    self._run_filler(phase, inputs.filler.batch)
        self.finish(losses)
        self.current.batch = inputs.batch
        return losses

    def of_this_process(
        self,
        phase: StepPhase,
        microbatches: Sequence[Microbatch],
        totals: Totals | None,
        after_each: Callable[[], object] = lambda: None,
    ) -> LossSums:
        """Run the passes without talking to other processes, so that a CUDA graph can hold them. `finish` follows."""
        losses = LossSums(phase.objective.counting, totals, self.saved.clock)
        with phase.calls.in_force(self.saved.precision):
            for microbatch in microbatches:
                self.accumulate(phase, microbatch, losses)
                after_each()
        return losses

    def finish(self, losses: LossSums) -> None:
        self.parallel.finish_gradients()
        losses.finish(self.gate.gradients, self.parallel)

    def accumulate(self, phase: StepPhase, microbatch: Microbatch, losses: LossSums) -> None:
        """Add one microbatch's share to the gradients and to `losses`."""
        current, on = self.current, self.on
        current.batch, current.samples = microbatch.batch, microbatch.samples
        current.outputs = current.loss = None  # Frees the last ones before the next are made.

        on.before_forward()
        halves, between = phase.calls.of(microbatch), partial(show_outputs, current, on)
        halves, watch = watched(halves, phase.objective, current.batch) if microbatch.is_watched else (halves, None)
        current.loss = as_returned = phase.objective(current.batch, self.saved.precision, halves, between)[1]
        on.after_loss()

        on.before_backward()
        parts = losses.add(current.loss, microbatch, as_returned, watch)
        backward(parts, current.outputs, self.parallel.gradient_factor, self.gate.scaler)
        on.after_backward()

    def _run_filler(self, phase: StepPhase, batch: object) -> None:
        """Run a pass that adds nothing, because another process has one more microbatch and needs our collectives."""
        device, models = self.parallel.device, self.saved.models.values()
        with self.parallel.filling(), Rewind(models, device=device).undoing(seed=0), adding_no_samples(models):
            outputs, loss = phase.objective(batch, self.saved.precision)
            backward(weightless(loss, device), outputs, 1, self.gate.scaler)


@dataclass(frozen=True, slots=True)
class Update:
    """Screens the finished gradients, and applies the fused update. Returns 1 if the step is not finite.

    Attributes:
        closure: What an optimizer such as L-BFGS calls to run the passes again.
    """

    gate: Gate
    on: StepEvents
    closure: Callable[[bool], object]

    def __call__(self, phase: StepPhase) -> Tensor:
        self.gate.screen()  # Before the algorithms, since clipping can hide an overflow.
        self.on.before_step()
        return self.gate.update(phase.optimizers, self.closure)


class Runner:
    """Runs the passes and the update eagerly. Its subclass in `replay/` records them as CUDA graphs.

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
