"""From the settings to a run that is ready for its first step, in one pass: each part is made from those above it."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import TypedDict

from torch.optim import Optimizer

from stretto.checkpoint.owner import FolderOwner
from stretto.core.device_queue import DeviceQueue
from stretto.core.seeding import Streams, TrainingStream
from stretto.direction import known_mode
from stretto.events import AFTER_INIT, Event
from stretto.integrations.quantized import keep_quantized_layout
from stretto.models import Models
from stretto.objective.objective import Objective
from stretto.optim.gate import Gate, LateWrites
from stretto.optim.scaler import DeviceScaler
from stretto.parallel import Precision, Strategy, autocast, on_device, resolve_precision
from stretto.parallel.launch import make_strategy
from stretto.plugins.assumptions import (
    check_hyperparameters,
    check_writes_fit_batches,
    check_writes_reach_objectives,
    check_writes_take_effect,
)
from stretto.plugins.dispatch import Dispatcher
from stretto.plugins.plan import Plan, make_plan
from stretto.reporting.files import RunFiles
from stretto.reporting.log import TrainingLog
from stretto.reporting.media import MediaFiles
from stretto.reporting.progress import Display
from stretto.run import agreement, phases
from stretto.run.build_step import StepParts, build_step
from stretto.run.checkpointer import Checkpointer
from stretto.run.description import describe_arguments, describe_experiment, describe_optimizers
from stretto.run.feeds import check_times, open_eval_feeds, open_train_feed
from stretto.run.finite_weights import FiniteWeights
from stretto.run.half_weights import settle_half_weights, takes_widened_batches
from stretto.run.in_memory import copy_as_built
from stretto.run.meta_model import MetaModel
from stretto.run.optimizers import (
    Groups,
    all_optimizers,
    check_closures,
    check_coverage,
    distinct,
    move_state,
    ready_optimizers,
    rebind,
)
from stretto.run.parts import make_parts
from stretto.run.rollback import TroubleWatch
from stretto.run.run import Run
from stretto.run.saving import warm_start
from stretto.run.seed import choose_seed
from stretto.run.settings import Settings
from stretto.run.stall import StallWatch
from stretto.schedules import LearningRates
from stretto.schedules.rates import adopt_edited_rates, scheduled_hyperparameters
from stretto.state import Callback, Current, Logger, RunContext, RunState, State
from stretto.state.snapshots import Snapshots
from stretto.step.batches import BatchSource
from stretto.step.extra_passes import ExtraPasses
from stretto.step.step import Step
from stretto.time import Clock, Timer


def build(settings: Settings) -> tuple[Run, Checkpointer | None]:
    """Build the run, and resume it from its own checkpoints, or else from those that the script names."""
    parallel = make_strategy(settings.parallel, settings.device)
    if (policy := settings.checkpoints).mode is None:  # Filled in now, so that the run's records have it.
        mode = known_mode(policy.best or "eval/loss", settings.modes)
        settings = replace(settings, checkpoints=replace(policy, mode=mode))
    owner = None if settings.run_dir is None else FolderOwner(settings.run_dir, parallel.channel)
    if owner is not None:  # So that every part writes through the owner's check.
        settings = replace(settings, run_dir=owner.folder)
    if not settings.seed_is_given:
        seed, from_script = parallel.channel.on_first(lambda: choose_seed(settings, owner))
        settings = replace(settings, seed=seed, seed_from_script=from_script)
    meta = MetaModel(settings, parallel)
    with parallel.reporting_failures(), on_device(settings.device), meta.checked():
        run = _build_run(settings, parallel, meta)
        if owner is None:
            warm_start(run, settings.checkpoints)
            return run, None
        agreement.check_folder_is_shared(parallel.channel, owner.folder)
        checkpointer = Checkpointer(run, owner, settings.checkpoints)
        run.as_built = copy_as_built(run)
        checkpointer.resume()
        return run, checkpointer


def _build_run(settings: Settings, parallel: Strategy, meta: MetaModel) -> Run:
    listed, channel = settings.plugins, parallel.channel
    plan = make_plan(listed.declarations, listed.chains, scheduled_hyperparameters(settings.schedulers))
    agreement.check_can_run_together(settings, plan, parallel)

    # What plug-ins can reach, from INIT on.
    ready = ready_optimizers(settings)
    writes_companions = bool(plan.writers(AFTER_INIT, "companions"))
    phases.settle_companions(settings.companions, settings.model, distinct(ready), writes_companions)
    phases.prepare_models(settings)
    objective = Objective(
        settings.model,
        settings.loss,
        settings.batch_spec,
        settings.device,
        settings.loss_over,
        settings.companions,
        bool(settings.objectives),
    )
    keep_quantized_layout(objective.models)
    results, current = DeviceQueue(settings.device), Current()
    saved = _initial_state(settings, objective.models, distinct(ready), results, parallel)
    names = [phase.name for phase in settings.phases]

    def samples() -> int:
        """Those of the data that the plug-in which is logging has been shown."""
        is_unsplit = logger._event is Event.AFTER_DATALOADER
        return current.source.portion(current.batch, objective).samples if is_unsplit else current.samples

    logger = Logger(samples, lambda: saved.clock.timer.counts.batch, names)
    if settings.objectives:
        check_writes_reach_objectives(plan)
    check_writes_take_effect(plan, saved.feed, objective.in_forward)
    check_writes_fit_batches(plan, settings.batch_spec)
    source = BatchSource(saved.feed, saved.clock, current, objective, plan, parallel)
    context = _make_context(
        settings, saved, plan, ExtraPasses(current, saved, parallel), objective.ignore_index, parallel
    )
    if saved.feed is not None:
        saved.feed.autocast = lambda: autocast(saved.precision, settings.device)
        saved.feed.logger = logger
    state = State(saved, current, context)
    objectives = phases.make_objectives(settings, objective, state, parallel)
    current.objective = objectives[0] if len(objectives) == 1 else None
    plugins = Dispatcher(listed, plan, state, parallel, logger, settings.audit)
    if saved.feed is not None:
        source.measure_epoch()

    experiment = describe_experiment(settings)
    groups = _initialise(settings, saved, ready, context, plugins, parallel, meta)
    for caller in (objective, *objectives):
        caller.widens_batches = takes_widened_batches(saved.models)

    # What needs the finished model and its optimizers.
    rates = LearningRates(saved.schedulers, saved.optimizers, saved.clock)
    if saved.feed is not None and saved.clock.max_duration is not None:
        check_times(settings, saved.clock, saved.feed, context.eval_feeds, parallel.topology.data_size)
        if saved.optimizers:
            rates.check(has_evaluation=settings.evaluates)
            rates.check_modes(settings.modes)
    late_writes, may_discard = _late_writes(saved, plan), bool(plan.writers(Event.BEFORE_STEP, "step"))
    shares_late = plugins.last_buffer_writer is not None
    gate = Gate(saved.models, saved.optimizers, saved.scaler, parallel, late_writes, may_discard, shares_late)
    current.gate = gate
    parts = StepParts(settings, saved, current, plugins, logger, gate, parallel)
    loop = _build_loop(parts, objectives, groups, source, rates, results)
    run = Run(
        settings=settings,
        meta=meta,
        saved=saved,
        current=current,
        context=context,
        state=state,
        parallel=parallel,
        plugins=plugins,
        objective=objective,
        logger=logger,
        files=None if settings.run_dir is None or channel.rank else RunFiles(settings.run_dir, context.description),
        stall=StallWatch(settings.stall, saved.clock, parallel),
        **loop,
    )
    run.parts = make_parts(run, experiment)
    return run


def build_in_place(run: Run, callback: Callback) -> Run:
    """A trial that borrows the model, optimizers and data of `run`, where a copy would not fit or is sharded.

    It has one callback, and no files, display, replay or rollback. The caller puts back what the trial changes.
    """
    saved, current, parallel, plan = run.saved, run.current, run.parallel, run.plugins.plan
    settings = replace(
        run.settings,
        plugins=replace(run.settings.plugins, callbacks={callback.name: callback}),
        checkpoints=replace(run.settings.checkpoints, rollback=None),
        audit="off",
        train_metrics={},
        run_dir=None,
        replay=False,
        progress=False,
    )
    plugins = Dispatcher(settings.plugins, plan, run.state, parallel, run.logger, settings.audit)
    source = BatchSource(saved.feed, saved.clock, current, run.objective, plan, parallel)
    source.lead = replace(run.step.source.lead)
    objectives, groups = zip(*((phase.objective, phase.optimizers) for phase in run.step.phases), strict=True)
    parts = StepParts(settings, saved, current, plugins, run.logger, run.step.gate, parallel)
    loop = _build_loop(parts, objectives, list(groups), source, run.step.rates, run.log.results)
    loop["log"].load_state_dict(run.log.state_dict())
    loop["step"].speedups.imitate(run.step.speedups)
    pending = None if run.pending is None else replace(run.pending)
    return replace(run, settings=settings, plugins=plugins, files=None, intervals=None, pending=pending, **loop)


@contextmanager
def under_seed(run: Run, seed: int) -> Iterator[Run]:
    """A `run` to pass to `build_in_place`, whose data and random streams start anew from `seed` inside the block."""
    settings, saved, context, parallel = replace(run.settings, seed=seed), run.saved, run.context, run.parallel
    old, share = run.step.source.feed, parallel.topology.data_rank
    feed = open_train_feed(settings.train_dataloader, seed, settings.batch_spec, parallel)
    for name in ("batch_size", "transform", "collate"):  # Algorithms may have set them.
        if getattr(feed, name) != getattr(old, name):
            setattr(feed, name, getattr(old, name))
    fresh = {"feed": feed, "randomness": TrainingStream(settings.device, seed, share), "streams": Streams(seed, share)}
    eval_feeds = open_eval_feeds(settings.eval_dataloader, seed, settings.batch_spec, parallel)
    with ExitStack() as held:
        held.callback(feed.close)
        for name, value in fresh.items():
            held.callback(setattr, saved, name, getattr(saved, name))
            setattr(saved, name, value)
        held.callback(context.eval_feeds.update, dict(context.eval_feeds))
        held.callback(context.description.update, seed=run.settings.seed)
        context.eval_feeds.update(eval_feeds)
        context.description.update(seed=seed)
        yield replace(run, settings=settings)


class _Loop(TypedDict):
    """The fields of a `Run` that take its steps and report on them."""

    step: Step
    snapshots: Snapshots
    finite: FiniteWeights
    log: TrainingLog
    trouble: TroubleWatch
    progress: Display


def _build_loop(
    parts: StepParts,
    objectives: Sequence[Objective],
    groups: Groups,
    source: BatchSource,
    rates: LearningRates,
    results: DeviceQueue,
) -> _Loop:
    settings, saved, parallel, plugins = parts.settings, parts.saved, parts.parallel, parts.plugins
    is_first = parallel.channel.rank == 0
    trouble = TroubleWatch(settings.checkpoints, saved.clock)
    media = MediaFiles(settings.run_dir, writes=is_first)
    observe = trouble.observe if trouble.is_on else None
    log = TrainingLog(saved, parts.logger, results, parts.gate, parallel, media, observe)
    progress = Display(settings.progress and is_first, saved.clock)
    return _Loop(
        step=build_step(parts, objectives, groups, source, rates, log, progress.note),
        snapshots=Snapshots(saved, parts.current, parallel.sharded, lambda: plugins.watching),
        finite=FiniteWeights(saved, results, parallel.channel),
        log=log,
        trouble=trouble,
        progress=progress,
    )


def _initial_state(
    settings: Settings, models: Models, optimizers: tuple[Optimizer, ...], results: DeviceQueue, parallel: Strategy
) -> RunState:
    loader, seed, share = settings.train_dataloader, settings.seed, parallel.topology.data_rank
    return RunState(
        models=models,
        clock=Clock(Timer(), settings.max_duration, settings.iteration_length),
        feed=None if loader is None else open_train_feed(loader, seed, settings.batch_spec, parallel),
        optimizers=optimizers,
        schedulers=settings.schedulers,
        scaler=DeviceScaler(settings.device, max(len(models.parameter_names()), 1), settings.scaler, results),
        grad_accum=1 if settings.grad_accum == "auto" else settings.grad_accum,
        precision=resolve_precision(settings.precision or Precision.FP32, settings.device),
        algorithms=settings.plugins.algorithms,
        callbacks=settings.plugins.callbacks,
        randomness=TrainingStream(settings.device, seed, share),
        streams=Streams(seed, share),
    )


def _make_context(
    settings: Settings, saved: RunState, plan: Plan, passes: ExtraPasses, ignore_index: int, parallel: Strategy
) -> RunContext:
    eval_feeds = open_eval_feeds(settings.eval_dataloader, settings.seed, settings.batch_spec, parallel)
    return RunContext(
        device=settings.device,
        topology=parallel.topology,
        channel=parallel.channel,
        train_dataloader=settings.train_dataloader,
        eval_dataloader=settings.eval_dataloader,
        eval_feeds=eval_feeds,
        run_dir=settings.run_dir,
        batch_spec=settings.batch_spec,
        ignore_index=ignore_index,
        weight_facts=frozenset(plan.weight_facts),
        description=describe_arguments(settings, saved, eval_feeds, parallel),
        passes=passes,
    )


def _initialise(
    settings: Settings,
    saved: RunState,
    ready: Groups,
    context: RunContext,
    plugins: Dispatcher,
    parallel: Strategy,
    meta: MetaModel,
) -> Groups:
    """Let algorithms change the model, place, shard and fill it, and make or rebind each phase's optimizers."""
    plan, channel, models = plugins.plan, parallel.channel, saved.models
    with saved.randomness:
        with meta.refusing_values(plan):
            plugins.fire(Event.INIT)
        after_init = saved.precision
        settle_half_weights(settings, saved, plan)
        if saved.precision is not after_init:
            context.description["precision"] = str(saved.precision)
        agreement.check_same(channel, agreement.shared_facts(plan, models, saved.feed, context))
        with meta.filled_once_placed(saved.optimizers):
            rebind(saved.optimizers, parallel.place(models))
        groups = all_optimizers(settings, ready, models.main)
        saved.optimizers = distinct(groups)
    names = models.parameter_names()
    check_coverage(groups, names, any(plan.writers(Event, key) for key in ("trainable", "optimizer.state")))
    check_closures(groups, parallel)
    agreement.check_all_are_reduced(saved.optimizers, names, channel)
    agreement.check_no_lone_passes(plan, parallel)
    check_hyperparameters(plan, saved.optimizers)
    move_state(saved.optimizers)
    adopt_edited_rates(saved.schedulers, saved.optimizers)
    described = context.description["optimizers"] = describe_optimizers(saved.optimizers, saved.schedulers, models.main)
    context.description["phases"] = phases.describe_phases(settings.phases, groups)
    agreement.check_same(channel, {"optimizers": described, "phases": context.description["phases"]})
    saved.scaler.switch(saved.precision is Precision.FP16, names)
    return groups


def _late_writes(saved: RunState, plan: Plan) -> LateWrites:
    if not (writers := plan.writers(Event.BEFORE_STEP, "gradients", "buffers")):
        return LateWrites.NONE
    # A traceable algorithm that sees only the gradients has nothing that differs between the processes.
    declared = plan.handlers[Event.BEFORE_STEP]
    alike = all(
        saved.algorithms[name].traceable and declared[name].reads | declared[name].writes == {"gradients"}
        for name in writers
    )
    return LateWrites.ALIKE if alike else LateWrites.MAY_DIFFER
