"""Which phases train on a batch, and what holds while one does."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from torch import Tensor

from stretto.optim.gate import Gate, held_by
from stretto.parallel import Strategy
from stretto.state import Current, RunState
from stretto.step.batches import BatchSource
from stretto.step.inputs import StepPhase
from stretto.time import TimeUnit


class Turns:
    def __init__(
        self,
        phases: Sequence[StepPhase],
        gate: Gate,
        saved: RunState,
        current: Current,
        source: BatchSource,
        parallel: Strategy,
    ) -> None:
        self._phases, self._gate, self._saved, self._current = phases, gate, saved, current
        self._source, self._parallel = source, parallel
        self._waiting: list[StepPhase] = []
        self._applied: list[Tensor] = []

    def check(self) -> None:
        for phase in self._phases:
            for argument, time in (("every", phase.every), ("start", phase.start)):
                if time is not None:
                    self._saved.clock.check(time, f"The phase {phase.name!r}'s {argument}", continuous=False)

    def due(self) -> list[StepPhase]:
        """The phases of this batch, in order, less those that had made their update when a later one failed."""
        if not self._source.partly_trained:
            self._waiting = [phase for phase in self._phases if phase.every is None or self._is_due(phase)]
            self._applied = []
        return self._waiting.copy()

    def skip(self) -> None:
        """Count a batch on which no phase is due."""
        self._source.finish()
        self._gate.sum_up([])

    def finish(self, phase: StepPhase) -> None:
        """Count a phase's update, and with the last one the batch."""
        del self._waiting[0]
        self._applied.append(self._gate.finite)
        if phase.every is not None and phase.name is not None:
            self._saved.phase_periods[phase.name] = int(self._saved.clock.periods(phase.every))
        if self._waiting:
            self._source.partly_trained = True
        else:
            self._source.finish()

    @contextmanager
    def taking(self, phase: StepPhase) -> Iterator[None]:
        """Inside it, the State names the phase. After the last, `state.step_applied` speaks for them all."""
        current = self._current
        before, current.phase, current.objective = (current.phase, current.objective), phase.name, phase.objective
        self._parallel.begin_phase(phase.name)
        try:
            yield
        finally:
            current.phase, current.objective = before
            if not self._waiting:
                self._gate.sum_up(self._applied)

    @contextmanager
    def others_frozen(self, phase: StepPhase) -> Iterator[None]:
        """Only the phase's own parameters ask for gradients, which also saves the others' activations."""
        others: list[Tensor] = []
        if phase.name is not None:
            own = set(held_by(*phase.optimizers))
            others = [each for each in self._gate.parameters.values() if each.requires_grad and each not in own]
        for each in others:
            each.requires_grad = False
        try:
            yield
        finally:
            for each in others:
                each.requires_grad = True

    def _is_due(self, phase: StepPhase) -> bool:
        clock, every = self._saved.clock, phase.every
        assert every is not None and phase.name is not None
        if phase.start is not None and not clock.reached(phase.start):
            return False
        if every.unit is TimeUnit.BATCH:
            return not (clock.timer.counts.batch + 1) % every.value
        return int(clock.periods(every)) > self._saved.phase_periods.get(phase.name, 0)
