"""Which phases train on a batch, and what holds while one does."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext

from torch import Tensor

from stretto.optim.gate import Gate, held_by
from stretto.parallel import Strategy
from stretto.state import Current, RunState
from stretto.step.batches import BatchSource
from stretto.step.inputs import StepPhase
from stretto.time import TimeUnit

_NOTHING = nullcontext()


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

    def taking(self, phase: StepPhase) -> AbstractContextManager[None]:
        """Inside it, the State names the phase. After the last, `state.step_applied` speaks for them all."""
        self._parallel.begin_phase(phase.name)
        return _Turn(self._current, phase, self._sum_up)

    def others_frozen(self, phase: StepPhase) -> AbstractContextManager[None]:
        """Only the phase's own parameters ask for gradients, which also saves the others' activations."""
        if phase.name is None:
            return _NOTHING
        own = set(held_by(*phase.optimizers))
        return _frozen([each for each in self._gate.parameters.values() if each.requires_grad and each not in own])

    def _sum_up(self) -> None:
        if not self._waiting:
            self._gate.sum_up(self._applied)

    def _is_due(self, phase: StepPhase) -> bool:
        clock, every = self._saved.clock, phase.every
        assert every is not None and phase.name is not None
        if phase.start is not None and not clock.reached(phase.start):
            return False
        if every.unit is TimeUnit.BATCH:
            return not (clock.timer.counts.batch + 1) % every.value
        return int(clock.periods(every)) > self._saved.phase_periods.get(phase.name, 0)


class _Turn:
    """A class, because a small model's step would feel a generator."""

    def __init__(self, current: Current, phase: StepPhase, end: Callable[[], None]) -> None:
        self._current, self._phase, self._end = current, phase, end

    def __enter__(self) -> None:
        current = self._current
        self._before = current.phase, current.objective
        current.phase, current.objective = self._phase.name, self._phase.objective

    def __exit__(self, *_: object) -> None:
        self._current.phase, self._current.objective = self._before
        self._end()


@contextmanager
def _frozen(parameters: Sequence[Tensor]) -> Iterator[None]:
    for each in parameters:
        each.requires_grad = False
    try:
        yield
    finally:
        for each in parameters:
            each.requires_grad = True
