"""Puts a checkpoint's state into a run. `capture.py` is its mirror."""

import re
from collections.abc import Collection, Mapping
from copy import deepcopy
from typing import Any

from torch import Tensor

from stretto.checkpoint.optimizer_state import add_groups, restore_optimizer, sharing_kept
from stretto.checkpoint.portable import Portable
from stretto.checkpoint.reader import Checkpoint
from stretto.checkpoint.weights import check_weights, load_weights
from stretto.errors import CheckpointError, listed, raised_by, warn
from stretto.events import AFTER_INIT, Event
from stretto.models import all_weights
from stretto.optim.gate import held_by
from stretto.run.as_built import plain_names
from stretto.run.description import guarded_changes, writable_settings
from stretto.run.experiment import warn_of_changes
from stretto.run.positions import Position, find_position, saved_in_mid_epoch, saved_peers
from stretto.run.run import PendingWork, Run
from stretto.schedules.rates import scheduled_hyperparameters
from stretto.state import RunState
from stretto.step.batches import Lead
from stretto.torch_private.modules import plain_name

_RESET_SETTINGS = {"optimizer": r"optimizers", "schedule": r"schedulers|optimizers\S*\.lr:"}
"""How the changes begin that each reset is there to make."""


def restore(run: Run, checkpoint: Checkpoint, allow_changes: bool, reset: Collection[str] = ()) -> None:
    """Carry on from `checkpoint`. A Trainer that has no optimizers takes what evaluation and export need."""
    saved, topology = run.saved, run.parallel.topology
    model = saved.models.main
    tensors = all_weights(saved.models)
    weights = check_weights(model, checkpoint.read("weights", tensors, run.meta.tensors), checkpoint.place)
    stored = checkpoint.read("training", tensors)
    changes = guarded_changes(stored["settings"], run.around.description) if saved.optimizers else {}
    meant = [pattern for name, pattern in _RESET_SETTINGS.items() if name in reset]
    unmeant = [line for lines in changes.values() for line in lines if not any(re.match(each, line) for each in meant)]
    if "schedule" in reset:
        changes.setdefault("schedulers", [])
    if unmeant and not allow_changes:
        lines = "".join(f"\n  {line}" for line in unmeant)
        raise CheckpointError(
            f"The settings differ from those that '{checkpoint.place}' was saved with:{lines}\n"
            "For a new experiment, choose a new run_dir; Checkpoints(weights_from=...) begins one from these weights. "
            "To carry on with the script's values, pass checkpoints=Checkpoints(allow_changes=True)."
        )
    trains = bool(saved.optimizers) and saved.feed is not None
    position = find_position(run, checkpoint, stored) if trains and "data" not in reset else None

    load_weights(model, weights)
    run.finite.load_state_dict(checkpoint.non_finite or {})
    for name, entry in stored["other_modules"].items():
        if name in saved.models:
            load_weights(saved.models[name], check_weights(saved.models[name], entry, checkpoint.place))
    saved.clock.timer.load_state_dict(stored["timer"])
    saved.eval_metrics = stored["eval_metrics"]
    _restore_plugins(run, stored)
    if trains:
        same_processes = (checkpoint.manifest.processes, saved_peers(stored)) == (topology.size, topology.peers)
        own = checkpoint.read_own(topology.rank) if same_processes else None
        _restore_what_algorithms_own(run, stored, changes)
        _restore_position(run, stored, position, "data" in reset)
        if "optimizer" not in reset:
            _restore_optimizers(run, stored, changes)
        _restore_loose_tensors(saved, stored, changes)
        _restore_rates(run, stored, changes, reset)
        _restore_scale(run, stored)
        _restore_randomness(saved, stored, own, changes)
        run.log.load_state_dict(stored["log"])
        run.trouble.load_state_dict(stored.get("trouble"))
        _restore_pending_work(run, stored, changes)
        _restore_compiled_shapes(run, own or {})
    elif not run.plugins.has_eval_weights and checkpoint.evaluation_part != "weights":
        entry = checkpoint.read(checkpoint.evaluation_part, tensors)
        load_weights(model, check_weights(model, entry, checkpoint.place))
    run.plugins.leave_weights()
    if run.files is not None:
        run.files.length = stored["metrics_bytes"]
    if saved.optimizers and "experiment" in stored and topology.rank == 0:
        present = run.as_built.experiment
        new_data = {"train_dataloader": present["train_dataloader"]} if "data" in reset else {}
        warn_of_changes(stored["experiment"] | new_data, present, checkpoint.place)


def moves_setting(run: Run, key: str) -> bool:
    """Whether the run itself may change this writable setting. The others are the script's, whatever was saved."""
    return bool(run.plugins.plan.writers(Event, key)) or run.around.description[key] == "auto"


def may_add_groups(run: Run) -> bool:
    """Whether an algorithm may give the optimizers more parameter groups, which a restore then adds too."""
    return bool(run.plugins.plan.writers(Event, "trainable", "optimizer.state"))


def _restore_compiled_shapes(run: Run, own: Mapping[str, Any]) -> None:
    by_phase = own.get("shapes_by_phase", {"": own.get("compiled_shapes")})
    for phase in run.step.phases:
        if shapes := by_phase.get(phase.name or ""):
            phase.calls.load_state_dict(shapes)


def _restore_plugins(run: Run, stored: Mapping[str, Any]) -> None:
    """One that the checkpoint lacks is as it was built."""
    saved, as_built = run.saved, run.as_built.plugins
    classes = {name: each["class"] for name, each in stored["settings"]["algorithms"].items()}
    for kind, plugins in (("algorithms", saved.algorithms), ("callbacks", saved.callbacks)):
        for name, plugin in plugins.items():
            with raised_by(name, "load_state_dict"):
                if name in stored[kind] and (kind == "callbacks" or classes[name] == type(plugin).__name__):
                    plugin.load_state_dict(stored[kind][name])
                elif as_built is not None:
                    plugin.load_state_dict(deepcopy(as_built[kind][name]))


def _restore_what_algorithms_own(run: Run, stored: Mapping[str, Any], changes: Collection[str]) -> None:
    """A setting keeps the value that an algorithm gave it, unless the script's own value has changed."""
    saved, plan, state = run.saved, run.plugins.plan, run.state
    after_init = writable_settings(saved, run.around.eval_feeds)
    for key, value in stored["current_settings"].items():
        # It may have come back to the script's value, from which INIT has now moved it again.
        moved = value != stored["settings"][key] or (value != after_init[key] and "algorithms" not in changes)
        if moves_setting(run, key) and stored["settings"][key] == run.around.description[key] and moved:
            setattr(state, key, value)
    if plan.writers(AFTER_INIT, "trainable"):
        frozen, in_eval_mode = set(stored["frozen"]), set(stored["in_eval_mode"])
        for parameter, name in plain_names(saved).items():
            parameter.requires_grad_(name not in frozen)
        for name, module in saved.models.main.named_modules():
            module.training = plain_name(name) not in in_eval_mode


def _restore_position(run: Run, stored: Mapping[str, Any], position: Position | None, new_data: bool) -> None:
    saved, source, counts = run.saved, run.step.source, run.saved.clock.timer.counts
    assert saved.feed is not None
    if position is not None:
        saved.feed.load_state_dict(position)
    saved.in_epoch, saved.in_iteration = stored["in_epoch"], stored["in_iteration"]
    saved.phase_periods = dict(stored.get("phase_periods", {}))
    source.lead = Lead(**stored.get("data_lead", {}))
    source.forget_batch()
    source.measure_epoch()
    saved.clock.load_state_dict(stored["clock"])
    if new_data:  # An epoch that is under way goes on until the new data ends.
        saved.in_epoch, source.lead, saved.clock.extra_steps = False, Lead(epochs=-counts.epoch), counts.batch_in_epoch
    elif position is None and saved_in_mid_epoch(stored):
        lead = Lead(epochs=source.lead.epochs + 1, batches=source.lead.batches)
        saved.in_epoch, source.lead, saved.clock.extra_steps = False, lead, counts.batch_in_epoch


def _restore_pending_work(run: Run, stored: Mapping[str, Any], changes: Collection[str]) -> None:
    run.intervals = run.pending = None
    if postponed := stored.get("postponed"):
        caught_up = _is_rescheduled(run, stored, changes)
        run.pending = PendingWork(
            postponed["ends_epoch"], announced=True, evaluation_due=True, rates_stepped=caught_up, save_due=True
        )


def _restore_optimizers(run: Run, stored: Mapping[str, Any], changes: Collection[str]) -> None:
    saved = run.saved
    described = zip(stored["settings"]["optimizers"], run.around.description["optimizers"], strict=False)
    entries = zip(saved.optimizers, run.as_built.optimizers, stored["optimizers"], described, strict=False)
    portable = Portable(plain_names(saved), run.parallel.device)
    for optimizer, attributes, entry, (before, now) in entries:
        if may_add_groups(run):
            add_groups(optimizer, entry, len(before["groups"]), _unheld(saved))
        kept = (
            _moved_hyperparameters(run, entry, before, now, _is_rescheduled(run, stored, changes)) if changes else None
        )
        family = [optimizer, *attributes.inner_optimizers]
        for member, own in zip(family, [entry, *entry.get("inner", ())], strict=False):
            with sharing_kept(family):
                restore_optimizer(member, own, portable, kept)
        if entry["class"] == type(optimizer).__name__:
            attributes.restore(entry.get("attributes", {}), portable)
    run.step.gate.optimizer_state_changed()

    lost = [name for name in _unheld(saved) if any(name in entry["state"] for entry in stored["optimizers"])]
    if lost and "optimizers" not in changes:
        warn(
            f"The optimizer's saved state of {listed(lost)} is dropped, because "
            "no optimizer holds those parameters yet. Give them to it from the start, frozen until they should train.",
            RuntimeWarning,
        )


def _restore_loose_tensors(saved: RunState, stored: Mapping[str, Any], changes: Collection[str]) -> None:
    """Those that an optimizer trains and no module holds. They are known only by their place in the optimizer."""
    in_modules, values = saved.models.parameter_names(), stored.get("loose_tensors", {})
    for tensor, name in plain_names(saved).items():
        if tensor in in_modules:
            continue
        if name in values and values[name].shape == tensor.shape:
            tensor.detach().copy_(values[name])
        elif name in values or "optimizers" not in changes:
            warn(
                f"The checkpoint holds no tensor of the shape of {name}, which is trained outside the model, so it "
                "starts from the script's value.",
                RuntimeWarning,
            )


def _unheld(saved: RunState) -> dict[str, Tensor]:
    held = set(held_by(*saved.optimizers))
    return {name: parameter for parameter, name in plain_names(saved).items() if parameter not in held}


def _moved_hyperparameters(
    run: Run, entry: Mapping[str, Any], before: Mapping[str, Any], now: Mapping[str, Any], rescheduled: bool
) -> list[str]:
    """Those that a plug-in, a schedule or the optimizer itself moves, and that the script has left as they were."""
    scheduled = scheduled_hyperparameters(run.saved.schedulers)
    # What an old schedule left in these is no longer wanted.
    stale = {"lr", "initial_lr", "momentum", "betas", "max_lr", "min_lr", "max_momentum", "base_momentum"}
    moved = [
        key
        for key in entry["groups"][0]
        if (
            key not in stale
            or (f"optimizer.{key}" in scheduled and not rescheduled)
            or run.plugins.plan.writers(Event, f"optimizer.{key}")
        )
        and [group.get(key) for group in before["groups"]] == [group.get(key) for group in now["groups"]]
    ]
    # Without the rate that it was a multiple of, a scheduled rate would be scheduled a second time.
    return [*moved, "initial_lr"] if "lr" in moved else moved


def _is_rescheduled(run: Run, stored: Mapping[str, Any], changes: Collection[str]) -> bool:
    classes = [each["class"] for each in stored["optimizers"]]
    replaced = classes != [type(each).__name__ for each in run.saved.optimizers]
    return "schedulers" in changes or replaced or _has_new_rates(run, stored)


def _has_new_rates(run: Run, stored: Mapping[str, Any]) -> bool:
    before, now = (
        [[group.get("lr") for group in each["groups"]] for each in settings["optimizers"]]
        for settings in (stored["settings"], run.around.description)
    )
    return before != now


def _restore_rates(run: Run, stored: Mapping[str, Any], changes: Collection[str], reset: Collection[str]) -> None:
    saved, counts = run.saved, run.saved.clock.timer.counts
    rates = run.step.rates
    if "schedule" in reset:
        rates.count_from(stored["timer"])
        return
    rates.load_origin(stored["schedulers"])
    if "optimizer" in reset or _is_rescheduled(run, stored, changes):
        rates.catch_up(counts.batch, counts.epoch)
        if not _has_new_rates(run, stored):
            rates.keep_plateaus(stored["schedulers"])
    else:
        rates.load_state_dict(stored["schedulers"])
        portable = Portable(plain_names(saved), run.parallel.device)
        for attributes, entry in zip(run.as_built.schedulers, stored.get("scheduler_attributes", ()), strict=False):
            attributes.restore(entry, portable)
        rates.follow_functions()


def _restore_scale(run: Run, stored: Mapping[str, Any]) -> None:
    saved, scaler = run.saved, stored["scaler"]
    if (stored["current_settings"]["precision"] == "fp16") != saved.scaler.scaling:
        scaler = saved.scaler.state_dict() | {"skipped_steps": scaler["skipped_steps"]}
    saved.scaler.load_state_dict(scaler)
    gate = run.step.gate
    gate.finite = gate.finite.new_full((), bool(stored.get("step_applied", not scaler["last_step_skipped"])))


def _restore_randomness(
    saved: RunState, stored: Mapping[str, Any], own: Mapping[str, Any] | None, changes: Collection[str]
) -> None:
    """Streams that can't be carried on start from the seed and the step, so that they don't repeat themselves."""
    step = saved.clock.timer.counts.batch
    saved.streams.reseed(step)
    saved.randomness.reseed(step)
    if "seed" not in changes:
        saved.streams.load_state_dict(stored["plugin_randomness"])
        if own is not None:
            saved.streams.load_state_dict(own["plugin_randomness"])
            saved.randomness.load_state_dict(own["randomness"])
