"""Replays a phase in three segments: the passes, the screen with the fused update, and each other optimizer's step.

Each can fall back to eager by itself. Between them come the collectives, and the one read that an optimizer off the
fused path needs.
"""

import inspect
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from operator import is_
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.optim import Optimizer

from stretto.core.trees import detached, map_tensors
from stretto.core.varying import plain, varying
from stretto.data.batch import own_copy
from stretto.events import IN_MICROBATCH, Event
from stretto.objective.weighting import LossSums
from stretto.optim.fused import FusedStep
from stretto.optim.gate import Gate, GateState
from stretto.plugins.dispatch import Dispatcher
from stretto.state import Algorithm, Current, Logger, RunState
from stretto.state.logger import Logged
from stretto.step.phases import StepInputs, StepPhase
from stretto.step.replay.dependencies import Dependencies, StepValues
from stretto.step.replay.graphs import Graph, Graphs, as_if_capturing, borrowed
from stretto.step.replay.recorder import Obstacle
from stretto.step.replay.segment import GraphPool, Recording, Segment
from stretto.step.step import Passes, Runner, Update
from stretto.torch_private import optimizers as kernels

_JOINED = "the loss is taken over the whole batch, whose slices run again in the backward pass"


class _Logs(NamedTuple):
    pending: dict[str, Any]
    means: list[Logged]


class _Passed(NamedTuple):
    losses: LossSums
    outputs: Any
    gradients: list[Tensor | None]
    logs: _Logs
    to_score: list[tuple[Any, Any]]


class _Updated(NamedTuple):
    found_inf: Tensor
    gate_state: GateState
    gradients: list[Tensor | None] | None
    logs: _Logs


@dataclass
class _Segments:
    """Those of one phase. The later ones read what `latest` wrote, so they last only as long as its `generation`."""

    passes: Segment[_Passed]
    update: Segment[_Updated]
    own_steps: dict[Optimizer, Segment[None]]
    generation: int = 0
    latest: Recording[_Passed] | None = None

    def all(self) -> list[Segment[Any]]:
        return [self.passes, self.update, *self.own_steps.values()]


class Replayer(Runner):
    """Replays each segment that has a recording, and runs the others as they are written.

    Args:
        repeats: Whether an algorithm or an optimizer may run a step's passes again, which would overwrite the first.
    """

    def __init__(
        self,
        phases: Sequence[StepPhase],
        passes: Passes,
        update: Update,
        plugins: Dispatcher,
        logger: Logger,
        graphs: Graphs,
        repeats: bool,
    ) -> None:
        super().__init__(passes, update)
        self._plugins, self._logger, self._graphs, self._repeats = plugins, logger, graphs, repeats
        self._saved: RunState = passes.saved
        self._current: Current = passes.current
        self._gate: Gate = passes.gate
        self._parallel, self._is_alone = passes.parallel, passes.parallel.topology.size == 1
        self._pools = GraphPool(graphs), GraphPool(graphs), GraphPool(graphs)
        self._phases = {phase.name: self._segments(phase) for phase in phases}
        self._in_passes, self._in_update = self._untraceable(IN_MICROBATCH), self._untraceable([Event.BEFORE_STEP])
        self._audited = True
        self._finished: list[Tensor | None] = []

    def passes(self, phase: StepPhase, inputs: StepInputs) -> LossSums:
        segments = self._phases[phase.name]
        segments.latest, current, saved = None, self._current, self._saved
        current.outputs = current.loss = None
        self._gate.gradients.clear()
        is_joined = inputs.totals is not None and phase.objective.over_batch
        if (why := self._passes_obstacle() or (_JOINED if is_joined else None)) is not None:
            segments.passes.give_up(why)
            return super().passes(phase, inputs)
        if inputs.microbatches and self._is_warm(segments.passes, phase):
            key = saved.precision, phase.calls.variant
            segments.latest = segments.passes.replay(key, (inputs.microbatches, inputs.totals))
        if segments.generation != segments.passes.generation:
            segments.generation = segments.passes.generation
            for segment in segments.all()[1:]:
                segment.retire()
        if segments.latest is None:
            with self._graphs.warming_up(), as_if_capturing():
                return super().passes(phase, inputs)

        losses, outputs, gradients, logs, to_score = segments.latest.result
        losses = losses.mapped(plain)
        if (metrics := self._passes.metrics) is not None:
            for (own_outputs, batch), microbatch in zip(to_score, inputs.microbatches, strict=True):
                metrics.add(losses, own_outputs, batch, microbatch.samples)
        self._set_gradients(gradients)
        self._log(logs)
        if not self._is_alone:
            self._passes.finish(losses)
        self._finished = gradients if self._is_alone else self._gradients()
        current.batch, current.outputs, current.borrowed = inputs.batch, outputs, (outputs, losses.loss)
        current.samples = inputs.microbatches[-1].samples
        return losses

    def update(self, phase: StepPhase) -> Tensor:
        segments, gate = self._phases[phase.name], self._gate
        recording = None
        if not self._is_alone:
            segments.update.give_up("it talks to other processes", expected=True)
        elif segments.latest is not None and self._in_update is not None:
            segments.update.give_up(self._in_update)
        elif segments.latest is not None:
            recording = segments.update.replay((segments.latest, gate.parts(), _tensor_rates(phase.optimizers)))
        if recording is None:
            return self._update(phase)
        found_inf, gate_state, gradients, logs = recording.result
        gate.restore(gate_state._replace(finite=gate_state.finite.clone()))  # It outlasts the next phase's replay.
        if gradients is not None:
            self._set_gradients(gradients)
        self._log(logs)
        self._current.borrowed += gate_state.norm, gate_state.screened_norm
        return found_inf

    def own_step(self, phase: StepPhase, step: FusedStep) -> None:
        segments, optimizer = self._phases[phase.name], step.optimizer
        if (segment := segments.own_steps.get(optimizer)) is None:
            segment = segments.own_steps[optimizer] = self._own_segment(phase, step)
        if segments.latest is not None and all(map(is_, self._gradients(), self._finished)):
            if kernels.is_observed(optimizer):
                segment.give_up("it has hooks, or its step is wrapped")
            elif segment.replay((segments.latest, _tensor_rates([optimizer]))) is not None:
                return
        with self._graphs.warming_up():
            step.own_step()

    def verify(self) -> None:
        for segments in self._phases.values():
            for segment in segments.all():
                segment.verify()

    def release(self) -> None:
        current, self._finished = self._current, []
        if any(current.outputs is value for value in current.borrowed):  # They would keep the whole pool.
            current.outputs = own_copy(current.outputs)
        current.borrowed = ()
        for segments in self._phases.values():
            segments.latest = None
            for segment in segments.all():
                segment.clear()
        for pool in self._pools:
            pool.release()

    def explain(self) -> list[str]:
        lines = [line for segments in self._phases.values() for line in map(Segment.explain, segments.all()) if line]
        if not lines:
            obstacles = {"the passes": self._passes_obstacle(), "the update": self._in_update}
            lines = [
                f"{name}: eager, because {why}" if why else f"{name}: to be recorded" for name, why in obstacles.items()
            ]
        return ["Replay:", *(f"  {line}" for line in lines)]

    def _passes_obstacle(self) -> str | None:
        if self._parallel.lockstep:
            return "FSDP and SyncBatchNorm talk to other processes inside them"
        return "an algorithm or an optimizer runs them again within a step" if self._repeats else self._in_passes

    def _is_warm(self, segment: Segment[_Passed], phase: StepPhase) -> bool:
        if self._audited:  # The audit reads checksums in a plug-in's first calls.
            left = self._plugins.audits_left([*IN_MICROBATCH, *[Event.BEFORE_STEP] * (self._in_update is None)])
            self._audited = left > 0
            if left == math.inf:
                segment.give_up('audit="strict" reads the device round every plug-in')
        is_learning = phase.calls.is_watching or not phase.objective.counting.settled
        return not (self._audited or is_learning)

    def _untraceable(self, events: Iterable[Event]) -> str | None:
        for event in events:
            for plugin in self._plugins.at([event]):
                if isinstance(plugin, Algorithm) and plugin.traceable and type(plugin).match is Algorithm.match:
                    continue
                method = inspect.unwrap(plugin.apply if isinstance(plugin, Algorithm) else getattr(plugin, event.value))
                code = getattr(method, "__code__", None)
                line = "" if code is None else f", at {code.co_filename}:{code.co_firstlineno}"
                return f"{plugin.name} runs at {event.name} and is no traceable Algorithm{line}"
        return None

    # What is recorded.

    def _segments(self, phase: StepPhase) -> _Segments:
        whose = "the" if phase.name is None else f"the {phase.name} phase's"

        def in_passes() -> dict[str, Any]:
            models = {name or "model": module for name, module in self._saved.models.items()}
            return (
                models
                | {"loss": phase.objective.code}
                | {plugin.name: plugin for plugin in self._plugins.at(IN_MICROBATCH)}
            )

        def in_update() -> dict[str, Any]:
            plugins = {plugin.name: plugin for plugin in self._plugins.at([Event.BEFORE_STEP])}
            return plugins | self._gate.held_for(phase.optimizers)

        return _Segments(
            self._segment(
                phase, f"{whose} passes", partial(self._record_passes, phase), _borrow, in_passes, self._pools[0]
            ),
            self._segment(
                phase, f"{whose} update", partial(self._record_update, phase), _own, in_update, self._pools[1]
            ),
            {},
        )

    def _own_segment(self, phase: StepPhase, step: FusedStep) -> Segment[None]:
        def work(_: None) -> None:
            with _varying_rates([step.optimizer]):
                step.own_step()

        name = type(step.optimizer).__name__
        return self._segment(phase, f"{name}'s step", work, _own, lambda: {name: step.optimizer}, self._pools[2])

    def _segment(
        self, phase: StepPhase, name: str, work: Any, keep: Any, roots: Callable[[], dict[str, Any]], pool: GraphPool
    ) -> Segment[Any]:
        saved = self._saved
        readings = {
            "eval_metrics": lambda: saved.eval_metrics,
            "max_duration": lambda: str(saved.clock.max_duration),
            "train_batch_size": lambda: saved.feed and saved.feed.batch_size,
        }
        speaks = self._parallel.topology.rank == 0
        note_step = partial(StepValues.of, saved, self._current, self._gate, phase.calls, phase.optimizers)
        return Segment(name, work, keep, lambda: Dependencies(roots(), readings), note_step, pool, saved.clock, speaks)

    def _record_passes(self, phase: StepPhase, inputs: Any) -> _Passed:
        current, (microbatches, totals) = self._current, inputs
        batch, to_score = current.batch, list[tuple[Any, Any]]()

        def keep_outputs() -> None:
            """Training metrics run outside the graph, after each replay."""
            if self._passes.metrics is not None:
                to_score.append((map_tensors(detached, current.outputs), current.batch))

        if self._graphs.device.type != "cpu":
            _refuse_recurrent_dropout(self._saved.models.values())
        try:
            with self._logs_apart() as logs, as_if_capturing():
                losses = self._passes.of_this_process(phase, microbatches, totals, keep_outputs)
                if self._is_alone:
                    self._passes.finish(losses)
            return _Passed(losses, current.outputs, self._gradients(), logs, to_score)
        finally:
            current.batch, current.outputs, current.loss = batch, None, None
            self._gate.gradients.clear()

    def _record_update(self, phase: StepPhase, _: None) -> _Updated:
        gate, gradients = self._gate, self._gradients()
        gate_state = gate.capture()
        try:
            with self._logs_apart() as logs, _varying_rates(phase.optimizers):
                found_inf = self._update(phase)
            replaced = not all(map(is_, after := self._gradients(), gradients))
            return _Updated(found_inf, gate.capture(), after if replaced else None, logs)
        finally:
            gate.restore(gate_state)
            self._set_gradients(gradients)

    @contextmanager
    def _logs_apart(self) -> Iterator[_Logs]:
        logger, logs = self._logger, _Logs({}, [])
        before = logger.pending, logger.means, logger._media
        logger.pending, logger.means = logs
        try:
            yield logs
            if logger._media is not before[2]:
                raise Obstacle("it logs images or a table")
        finally:
            logger.pending, logger.means, logger._media = before

    def _log(self, logs: _Logs) -> None:
        for name, value in logs.pending.items():
            self._logger.pending[name] = _copy(value)
        self._logger.means += [mean._replace(value=_copy(mean.value), terms=_copy(mean.terms)) for mean in logs.means]

    def _gradients(self) -> list[Tensor | None]:
        return [parameter.grad for parameter in self._gate.parameters.values()]

    def _set_gradients(self, gradients: Sequence[Tensor | None]) -> None:
        for parameter, gradient in zip(self._gate.parameters.values(), gradients, strict=True):
            parameter.grad = gradient


def _refuse_recurrent_dropout(models: Iterable[nn.Module]) -> None:
    """cuDNN draws it from a state of its own, which is seeded before each eager pass. A graph can't seed it."""
    for name, layer in (named for model in models for named in model.named_modules()):
        if isinstance(layer, nn.RNNBase) and layer.training and layer.dropout and layer.num_layers > 1:
            raise Obstacle(f"{name or 'the model'} is a recurrent layer with dropout, which cuDNN draws by itself")


def _borrow(passed: _Passed, graph: Graph) -> _Passed:
    def view(value: Any) -> Any:
        return borrowed(value, graph) if isinstance(value, Tensor) and value.numel() > 1 else detached(value)

    gradients = list(map(view, passed.gradients))
    return _Passed(passed.losses, map_tensors(view, passed.outputs), gradients, passed.logs, passed.to_score)


def _own(result: Any, _: Graph) -> Any:
    return result


def _copy(value: Any) -> Any:
    return value.clone() if isinstance(value, Tensor) else plain(value)


def _tensor_rates(optimizers: Sequence[Optimizer]) -> tuple[int | None, ...]:
    """A rate that is a tensor is read where it lies."""
    rates = (group.get("lr") for optimizer in optimizers for group in optimizer.param_groups)
    return tuple(rate.data_ptr() if isinstance(rate, Tensor) else None for rate in rates)


@contextmanager
def _varying_rates(optimizers: Sequence[Optimizer]) -> Iterator[None]:
    groups = [
        group
        for optimizer in optimizers
        for group in optimizer.param_groups
        if isinstance(group.get("lr"), int | float)
    ]
    rates = [group["lr"] for group in groups]
    stand_ins = [varying(partial(group.__getitem__, "lr")) for group in groups]
    for group, rate in zip(groups, stand_ins, strict=True):
        group["lr"] = rate
    try:
        yield
        if not all(group["lr"] is rate for group, rate in zip(groups, stand_ins, strict=True)):
            raise Obstacle("it changes the rate")
    finally:
        for group, rate in zip(groups, rates, strict=True):
            group["lr"] = rate
