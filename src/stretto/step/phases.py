"""The phases of a step: what each one is given, and which of them train on a batch."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor
from torch.optim import Optimizer

from stretto.objective.objective import Objective
from stretto.objective.weighting import LossSums, Microbatch, Totals
from stretto.optim.gate import Gate, held_by
from stretto.parallel import Strategy
from stretto.plugins.dispatch import StepEvents
from stretto.state import Current, RunState
from stretto.step.batches import BatchSource, Filler
from stretto.step.calls import Calls
from stretto.time import Time, TimeUnit


@dataclass(frozen=True, slots=True, eq=False)
class StepPhase:
    """An objective, the way that it is called, and the optimizers that apply its gradient.

    A run that was given no phases has one, with no name, which runs on every batch and trains every parameter.
    """

    objective: Objective
    calls: Calls
    optimizers: Sequence[Optimizer]
    name: str | None = None
    every: Time | None = None
    start: Time | None = None


class StepInputs(NamedTuple):
    """What the host has worked out for one phase of a step. Any count in it may be a tensor on the device.

    The learning rates are not here. They are in the optimizers' own groups, where plug-ins can see and change them.

    Attributes:
        batch: This process's whole share, or None.
        parts: The `grad_accum` that it was split by.
        totals: What each microbatch is weighted against. None if there is only one, on one process.
        fillers: How many passes follow the microbatches, on the `filler`, because other processes have more.
    """

    batch: Any
    parts: int
    microbatches: list[Microbatch]
    totals: Totals | None
    fillers: int
    filler: Filler


Backpropagate = Callable[[StepPhase, StepInputs], LossSums]


def show_outputs(current: Current, on: StepEvents, outputs: Any) -> tuple[Any, Any]:
    """Fire the events between the forward pass and the loss. Returns the outputs and the batch that they leave."""
    current.outputs = outputs
    on.after_forward()
    on.before_loss()
    return current.outputs, current.batch


class SinglePhase:
    """For a run that was given no phases. Its one phase trains every parameter on every batch."""

    def __init__(self, phases: Sequence[StepPhase], source: BatchSource) -> None:
        self._phases, self._source = phases, source

    def due(self) -> Sequence[StepPhase]:
        """The phases that train on this batch, in order."""
        return self._phases

    def train(self, phase: StepPhase, train: Callable[[StepPhase], None], after_step: Callable[[], object]) -> None:
        """Train a phase. The update is counted before `after_step`, so it stands even if a plug-in fails there."""
        train(phase)
        self._source.finish()
        after_step()

    def active(self, phase: StepPhase) -> AbstractContextManager[None]:
        """Inside it, the State names the phase."""
        return nullcontext()


class NamedPhases(SinglePhase):
    """Switches between named phases, each of which trains its own parameters at its own interval."""

    def __init__(
        self,
        phases: Sequence[StepPhase],
        source: BatchSource,
        gate: Gate,
        saved: RunState,
        current: Current,
        parallel: Strategy,
    ) -> None:
        super().__init__(phases, source)
        self._gate, self._saved, self._current, self._parallel = gate, saved, current, parallel
        self._waiting: list[StepPhase] = []
        self._applied: list[Tensor] = []
        if saved.feed is not None:
            self._check_times()

    def due(self) -> list[StepPhase]:
        """After a failure in a later phase, those that had already made their update are left out."""
        if not self._source.partly_trained:
            self._waiting, self._applied = list(filter(self._is_due, self._phases)), []
        if not self._waiting:
            self._source.finish()
            self._gate.sum_up([])
        return self._waiting.copy()

    def train(self, phase: StepPhase, train: Callable[[StepPhase], None], after_step: Callable[[], object]) -> None:
        with self.active(phase):
            self._gate.open()
            with self._others_frozen(phase):
                train(phase)
            self._count_update(phase)
            after_step()

    @contextmanager
    def active(self, phase: StepPhase) -> Iterator[None]:
        current = self._current
        self._parallel.begin_phase(phase.name)
        before = current.phase, current.objective
        current.phase, current.objective = phase.name, phase.objective
        try:
            yield
        finally:
            current.phase, current.objective = before
            if not self._waiting:  # After the last phase, `state.step_applied` speaks for them all.
                self._gate.sum_up(self._applied)

    @contextmanager
    def _others_frozen(self, phase: StepPhase) -> Iterator[None]:
        """Only the phase's own parameters ask for gradients, which also saves the others' activations."""
        own = set(held_by(*phase.optimizers))
        others = [tensor for tensor in self._gate.parameters.values() if tensor.requires_grad and tensor not in own]
        for parameter in others:
            parameter.requires_grad = False
        try:
            yield
        finally:
            for parameter in others:
                parameter.requires_grad = True

    def _count_update(self, phase: StepPhase) -> None:
        """Count a phase's update, and with the last one the batch."""
        assert phase.every is not None and phase.name is not None
        del self._waiting[0]
        self._applied.append(self._gate.finite)
        self._saved.phase_periods[phase.name] = int(self._saved.clock.periods(phase.every))
        if self._waiting:
            self._source.partly_trained = True
        else:
            self._source.finish()

    def _check_times(self) -> None:
        for phase in self._phases:
            for argument, time in (("every", phase.every), ("start", phase.start)):
                if time is not None:
                    self._saved.clock.check(time, f"The phase {phase.name!r}'s {argument}", continuous=False)

    def _is_due(self, phase: StepPhase) -> bool:
        clock, every = self._saved.clock, phase.every
        assert every is not None and phase.name is not None
        if phase.start is not None and not clock.reached(phase.start):
            return False
        if every.unit is TimeUnit.BATCH:
            return not (clock.timer.counts.batch + 1) % every.value
        return int(clock.periods(every)) > self._saved.phase_periods.get(phase.name, 0)
