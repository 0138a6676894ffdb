"""Everything that affects a run's future, as the parts of a checkpoint. `restore.py` is its mirror."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from stretto.checkpoint.frozen import FrozenFile
from stretto.checkpoint.host_memory import HostMemory
from stretto.checkpoint.optimizer_state import capture_optimizer
from stretto.checkpoint.pretrained import configs_of
from stretto.checkpoint.staging import OWN_PART, Staged, check_can_be_stored
from stretto.errors import raised_by
from stretto.models import all_weights, plain_weights
from stretto.modules import plain_name
from stretto.optim.gate import parameter_names
from stretto.run.description import writable_settings
from stretto.run.eval_mode import evaluation_mode, has_eval_weights
from stretto.run.run import Run
from stretto.state import Plugin, RunState


def stage(run: Run, memory: HostMemory, frozen: Mapping[str, FrozenFile]) -> Staged:
    """Copy the state of a run that is between two steps, but for what the `frozen` files already hold."""
    model, channel = run.saved.models.main, run.parallel.channel
    run.finite.check_training_weights()
    staged = Staged(channel.rank, memory, frozen)
    staged.share_frozen(all_weights(run.saved.models), channel)
    staged.add("weights", plain_weights(model))
    staged.add("training", _shared_state(run))
    staged.add(OWN_PART, _own_state(run))
    if configs := configs_of(model):
        staged.add("configs", configs)
    if has_eval_weights(run):
        with evaluation_mode(run):
            run.finite.check("evaluation weights")
            staged.share_frozen(all_weights(run.saved.models), channel)
            staged.add("eval_weights", plain_weights(model))
    staged.add("non_finite", run.finite.state_dict())
    return staged


def check_storable(saved: RunState) -> None:
    """Refuse now, by name, the state that a save would refuse hours from now."""
    check_can_be_stored({"model": plain_weights(saved.models.main), **_plugin_state(saved), **_optimizer_state(saved)})


def plain_names(saved: RunState) -> dict[Tensor, str]:
    """The name under which each trained tensor is stored."""
    return {each: plain_name(name) for each, name in parameter_names(saved.models, saved.optimizers).items()}


def _shared_state(run: Run) -> dict[str, Any]:
    saved = run.saved
    assert saved.feed is not None
    return {
        "settings": run.around.description,
        "current_settings": writable_settings(saved, run.around.eval_feeds),
        "timer": saved.clock.timer.state_dict(),
        "clock": saved.clock.state_dict(),
        "in_epoch": saved.in_epoch,
        "in_iteration": saved.in_iteration,
        "data": saved.feed.state_dict() if saved.feed.shared else None,
        "other_modules": {name: plain_weights(module) for name, module in saved.models.items() if name},
        "frozen": [name for parameter, name in plain_names(saved).items() if not parameter.requires_grad],
        "in_eval_mode": [plain_name(name) for name, module in saved.models.main.named_modules() if not module.training],
        **_optimizer_state(saved),
        "schedulers": run.step.rates.state_dict(),
        "scaler": saved.scaler.state_dict(),
        **_plugin_state(saved),
        "plugin_randomness": saved.streams.state_dict(own=False),
        "eval_metrics": saved.eval_metrics,
        "postponed": {"ends_epoch": run.pending.ends_epoch} if run.pending and run.pending.postponed else None,
        "log": run.log.state_dict(),
        "metrics_bytes": 0 if run.files is None else run.files.length,
    }


def _own_state(run: Run) -> dict[str, Any]:
    saved = run.saved
    assert saved.feed is not None
    return {
        "randomness": saved.randomness.state_dict(),
        "plugin_randomness": saved.streams.state_dict(own=True),
        "compiled_shapes": run.step.phases[0].calls.state_dict(),
        "data": None if saved.feed.shared else saved.feed.state_dict(),
    }


def _optimizer_state(saved: RunState) -> dict[str, Any]:
    names = plain_names(saved)
    return {"optimizers": [capture_optimizer(optimizer, names) for optimizer in saved.optimizers]}


def _plugin_state(saved: RunState) -> dict[str, Any]:
    return {
        "algorithms": {name: _state_of(algorithm) for name, algorithm in sorted(saved.algorithms.items())},
        "callbacks": {name: _state_of(callback) for name, callback in sorted(saved.callbacks.items())},
    }


def _state_of(plugin: Plugin) -> Any:
    with raised_by(plugin.name, "state_dict"):
        return plugin.state_dict()
