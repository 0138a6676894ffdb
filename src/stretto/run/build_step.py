"""Puts the step together from just the parts that this run needs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from stretto import cuda
from stretto.events import AFTER_INIT, IN_MICROBATCH, Event
from stretto.objective.function_objective import FunctionObjective
from stretto.objective.objective import Objective
from stretto.objective.weighting import zero_weight
from stretto.optim import Gate
from stretto.optim.closure import needs_closure
from stretto.parallel import Strategy
from stretto.plugins.dispatch import Dispatcher
from stretto.plugins.views import can_recompute_gradients
from stretto.reporting.log import TrainingLog
from stretto.run.agreement import anyone_reads_step_loss
from stretto.run.optimizers import Groups
from stretto.run.phases import callable_modules, make_phases
from stretto.run.settings import Settings
from stretto.schedules import LearningRates
from stretto.scoring.training import TrainMetrics
from stretto.state import Current, Logger, RunState
from stretto.step.batches import BatchSource
from stretto.step.calls import Calls
from stretto.step.compiled import CompiledCalls, CompiledModules
from stretto.step.compiled_blocks import CompiledBlocks
from stretto.step.extra_passes import ExtraPasses
from stretto.step.gradient_check import GradientCheck
from stretto.step.gradient_passes import GradientPasses
from stretto.step.host_bound import HostBound
from stretto.step.method import MethodChoice
from stretto.step.phases import Backpropagate, NamedPhases, SinglePhase, StepPhase
from stretto.step.preparing import Preparer
from stretto.step.rehearsals import Rehearsals
from stretto.step.repeats import (
    Closure,
    OutOfMemoryRetry,
    PaddingRetry,
    Recomputable,
    Rewinder,
    WholeBatchRetry,
    on_copies_of_batch,
)
from stretto.step.replay import graphs
from stretto.step.replay.replayer import Replayer
from stretto.step.speedups import StepSpeedups
from stretto.step.step import Passes, Runner, Step, Update
from stretto.step.train_mode import TrainMode
from stretto.step.trials import Trials
from stretto.step.whole_batch import WholeBatch


@dataclass(frozen=True)
class StepParts:
    """What most parts of the step are made from."""

    settings: Settings
    saved: RunState
    current: Current
    plugins: Dispatcher
    logger: Logger
    gate: Gate
    parallel: Strategy


def build_step(
    parts: StepParts,
    objectives: Sequence[Objective],
    groups: Groups,
    source: BatchSource,
    rates: LearningRates,
    log: TrainingLog,
    note: Callable[[str], None],
) -> Step:
    settings, saved, current, gate = parts.settings, parts.saved, parts.current, parts.gate
    plugins, logger, parallel, mark = parts.plugins, parts.logger, parts.parallel, _mark_on(parts.parallel.device)
    phases = make_phases(settings.phases, objectives, groups, partial(_calls, parts))
    switcher = (
        NamedPhases(phases, source, gate, saved, current, parallel) if settings.phases else SinglePhase(phases, source)
    )
    trials = Trials(saved, current, plugins, logger, source.filler, parallel)
    metrics = _train_metrics(parts, objectives[0], log)
    whole_batch = WholeBatch(saved, current, gate, plugins, source, trials, settings.seed, metrics)
    passes = Passes(saved, current, gate, parallel, plugins.on, whole_batch, metrics)
    choice = MethodChoice(saved, trials, settings.grad_accum == "auto")
    rehearsals = Rehearsals(saved, trials, settings.audit != "off")
    gradients = GradientPasses(saved, gate, trials)
    check = GradientCheck(gradients, replace(passes, parallel=Strategy(parallel.device)))
    prepare = Preparer(
        saved, source, trials, rehearsals, choice, check, parallel, bool(plugins.plan.writers(IN_MICROBATCH, "loss"))
    )
    rewinder = Rewinder(saved, current, gate, plugins, logger, prepare)
    has_closure = any(map(needs_closure, saved.optimizers))
    repeats = has_closure or any(map(can_recompute_gradients, plugins.plan.handlers[Event.BEFORE_STEP].values()))
    batch_loss = _batch_loss(anyone_reads_step_loss(settings, plugins.plan, parallel.channel) or has_closure, parallel)
    runner = _runner(parts, phases, passes, Update(gate, plugins.on, Closure(rewinder, batch_loss)), repeats)
    sets_modes = bool(plugins.plan.writers(AFTER_INIT, "trainable"))
    speedups = StepSpeedups(saved, current, source, plugins, gradients, _why_no_speedups(settings), bool(metrics))
    return Step(
        phases=phases,
        switcher=switcher,
        gate=gate,
        current=current,
        rates=rates,
        source=source,
        train_mode=TrainMode(saved, source, trials, switcher, phases, sets_modes),
        speedups=speedups,
        prepare=prepare,
        runner=runner,
        backpropagate=_with_repeats(runner.passes, rewinder, speedups, settings, repeats, note),
        whole_batch=whole_batch,
        batch_loss=batch_loss,
        on=plugins.on,
        log=log,
        metrics=metrics,
        host_bound=None if mark is None else HostBound(mark, current, note, settings.replay),
    )


def _train_metrics(parts: StepParts, objective: Objective, log: TrainingLog) -> TrainMetrics | None:
    if not parts.settings.train_metrics:
        return None
    handlers, events = parts.plugins.plan.handlers, (Event.AFTER_DATALOADER, *IN_MICROBATCH)
    written = {key for event in events for access in handlers[event].values() for key in access.writes}
    restores_targets = "targets" in written and "batch" not in written and objective.spec.split is None
    return TrainMetrics(parts.settings.train_metrics, objective, log.results, parts.parallel, restores_targets)


def _why_no_speedups(settings: Settings) -> str | None:
    if not settings.speedups:
        return "speedups=False"
    needs_shapes = "compile" if settings.compile else "replay" if settings.replay else None
    return needs_shapes and f"{needs_shapes} needs batches of the same shape in every step"


def _mark_on(device: torch.device) -> torch.Event | None:
    return torch.Event(device) if cuda.is_gpu(device) else None


def _runner(parts: StepParts, phases: Sequence[StepPhase], passes: Passes, update: Update, repeats: bool) -> Runner:
    if not parts.settings.replay:
        return Runner(passes, update)
    if (made := graphs.graphs_on(parts.parallel.device)) is None:
        return Runner(passes, update, f"Replay: eager, because {parts.parallel.device.type!r} has no CUDA graphs.")
    return Replayer(phases, passes, update, parts.plugins, parts.logger, made, repeats)


def _calls(parts: StepParts, objective: Objective) -> Calls:
    if not parts.settings.compile:
        return Calls(objective)
    eager = ExtraPasses(parts.current, parts.saved, parts.parallel)
    arguments = objective, parts.saved, parts.plugins, parts.parallel, eager, parts.settings.replay
    if parts.settings.compile == "blocks":
        return CompiledBlocks(*arguments)
    if isinstance(objective, FunctionObjective):
        return CompiledModules(callable_modules(parts.saved.models), *arguments)
    return CompiledCalls(*arguments)


def _with_repeats(
    passes: Backpropagate,
    rewinder: Rewinder,
    speedups: StepSpeedups,
    settings: Settings,
    repeats: bool,
    note: Callable[[str], None],
) -> Backpropagate:
    """Only a run that may need to go back pays for marking the way."""
    if settings.loss_over == "auto":
        passes = WholeBatchRetry(passes, rewinder)
    if _why_no_speedups(settings) is None:
        passes = PaddingRetry(passes, rewinder, speedups)
    if settings.grad_accum == "auto":
        passes = OutOfMemoryRetry(passes, rewinder, note)
    if repeats:
        passes = Recomputable(passes, rewinder)
    if len(settings.phases) > 1 and rewinder.algorithms_write_batch:
        passes = on_copies_of_batch(passes, rewinder)
    return passes


def _batch_loss(is_read: bool, parallel: Strategy) -> Callable[[Tensor | None], Tensor | None]:
    """The sum over the processes costs a collective, so it is taken only if something can see it."""
    if is_read and parallel.channel.size > 1:
        return lambda own: parallel.total(zero_weight(parallel.device) if own is None else own.float())
    return lambda own: own
