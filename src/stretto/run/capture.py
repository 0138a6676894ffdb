"""Everything that affects a run's future, as the parts of a checkpoint. `restore.py` is its mirror."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from stretto.checkpoint.descriptions import describe_pretrained
from stretto.checkpoint.extra_entries import check_restorable
from stretto.checkpoint.frozen import FrozenFile
from stretto.checkpoint.host_memory import HostMemory
from stretto.checkpoint.optimizer_state import capture_optimizer
from stretto.checkpoint.portable import Portable
from stretto.checkpoint.round_trip import check_returns, round_trip
from stretto.checkpoint.staging import OWN_PART, Staged
from stretto.events import AFTER_INIT
from stretto.models import all_weights
from stretto.modules import plain_weights
from stretto.run.as_built import plain_names, plugin_state
from stretto.run.description import writable_settings
from stretto.run.eval_mode import evaluation_mode, has_eval_weights
from stretto.run.run import Run
from stretto.torch_private.modules import plain_name


def stage(run: Run, memory: HostMemory, frozen: Mapping[str, FrozenFile]) -> Staged:
    """Copy the state of a run that is between two steps, but for what the `frozen` files already hold."""
    model, channel = run.saved.models.main, run.parallel.channel
    run.finite.check_training_weights()
    staged = Staged(channel.rank, memory, frozen)
    share_frozen(staged, run)
    for name, part in training_parts(run).items():
        staged.add(name, part)
    if described := describe_pretrained(model, trained_names(run)):
        staged.add("pretrained", described)
    if has_eval_weights(run):
        with evaluation_mode(run):
            run.finite.check("evaluation weights")
            share_frozen(staged, run)
            staged.add("eval_weights", plain_weights(model))
    staged.add("non_finite", run.finite.state_dict())
    return staged


def training_parts(run: Run) -> dict[str, Any]:
    """What `restore` reads. The tensors are the run's own."""
    return {"weights": plain_weights(run.saved.models.main), "training": _shared_state(run), OWN_PART: _own_state(run)}


def trained_names(run: Run) -> list[str]:
    """Every name of each parameter of the model that is trained, or that an optimizer has state for from earlier."""
    stepped = {parameter for optimizer in run.saved.optimizers for parameter, state in optimizer.state.items() if state}
    named = run.saved.models.main.named_parameters(remove_duplicate=False)
    return [plain_name(name) for name, parameter in named if parameter.requires_grad or parameter in stepped]


def share_frozen(staged: Staged, run: Run) -> None:
    """A companion that an algorithm updates is stored with each checkpoint, and any other once, whatever its size."""
    weights, companions = all_weights(run.saved.models), all_weights(run.saved.models.companions_by_prefix)
    if run.plugins.plan.writers(AFTER_INIT, "companions"):
        weights, companions = {name: each for name, each in weights.items() if name not in companions}, {}
    staged.share_frozen(weights, run.parallel.channel, lasting=companions)


def check_storable(run: Run) -> None:
    """Refuse now, by name, the state that a save would refuse hours from now, or a resume not get back."""

    def check() -> None:
        saved = run.saved
        weights = plain_weights(saved.models.main)
        others = {name: plain_weights(module) for name, module in saved.models.items() if name}
        round_trip({"model": weights, "other_modules": others}, all_weights(saved.models))
        for module in saved.models.values():
            check_restorable(module)
        check_returns(_update_state(run), weights)
        position = saved.feed.state_dict() if saved.feed is not None and saved.in_epoch else None
        check_returns({**plugin_state(saved), "data": position}, weights, may_be_gathered=True)

    run.parallel.channel.on_each(check)


def _shared_state(run: Run) -> dict[str, Any]:
    saved = run.saved
    assert saved.feed is not None
    return {
        "settings": run.around.description,
        "experiment": run.as_built.experiment,
        "current_settings": writable_settings(saved, run.around.eval_feeds),
        "timer": saved.clock.timer.state_dict(),
        "clock": saved.clock.state_dict(),
        "in_epoch": saved.in_epoch,
        "in_iteration": saved.in_iteration,
        "phase_periods": saved.phase_periods,
        "step_applied": run.step.gate.finite,
        "data": saved.feed.state_dict() if saved.feed.shared else None,
        "data_lead": asdict(run.step.source.lead),
        "other_modules": {name: plain_weights(module) for name, module in saved.models.items() if name},
        "frozen": [name for parameter, name in plain_names(saved).items() if not parameter.requires_grad],
        "in_eval_mode": [plain_name(name) for name, module in saved.models.main.named_modules() if not module.training],
        **_update_state(run),
        "scaler": saved.scaler.state_dict(),
        **plugin_state(saved),
        "plugin_randomness": saved.streams.state_dict(own=False),
        "eval_metrics": saved.eval_metrics,
        "postponed": {"ends_epoch": run.pending.ends_epoch} if run.pending and run.pending.postponed else None,
        "log": run.log.state_dict(),
        "trouble": run.trouble.state_dict(),
        "metrics_bytes": 0 if run.files is None else run.files.length,
    }


def _own_state(run: Run) -> dict[str, Any]:
    saved = run.saved
    assert saved.feed is not None
    return {
        "randomness": saved.randomness.state_dict(),
        "plugin_randomness": saved.streams.state_dict(own=True),
        "shapes_by_phase": {phase.name or "": phase.calls.state_dict() for phase in run.step.phases},
        "data": None if saved.feed.shared else saved.feed.state_dict(),
    }


def _update_state(run: Run) -> dict[str, Any]:
    """That of the optimizers and schedulers, and the tensors that they train outside any module."""
    saved, built = run.saved, run.as_built
    portable, in_modules = Portable(plain_names(saved), run.parallel.device), saved.models.parameter_names()
    optimizers = [
        capture_optimizer(optimizer, portable)
        | {"inner": [capture_optimizer(each, portable) for each in attributes.inner_optimizers]}
        | {"attributes": attributes.capture(portable)}
        for optimizer, attributes in zip(saved.optimizers, built.optimizers, strict=True)
    ]
    return {
        "optimizers": optimizers,
        "loose_tensors": {name: each for each, name in portable.names.items() if each not in in_modules},
        "schedulers": run.step.rates.state_dict(),
        "scheduler_attributes": [each.capture(portable) for each in built.schedulers],
    }
