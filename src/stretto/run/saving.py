"""Saves and loads a whole run: the model's weights, and then each of its parts (see `parts.py`)."""

import re
from collections.abc import Callable, Collection, Mapping
from typing import Any, cast

import torch
from torch import Tensor

from stretto.checkpoint import Checkpoints
from stretto.checkpoint.base_origin import inherit_base
from stretto.checkpoint.codec import check_returns, round_trip
from stretto.checkpoint.export import describe_pretrained, tokenizer_folder
from stretto.checkpoint.frozen import FrozenFile
from stretto.checkpoint.manifest import DamagedError
from stretto.checkpoint.reader import Checkpoint, locate, open_newest
from stretto.checkpoint.saved_folder import stored_files
from stretto.checkpoint.staging import OWN_PART, HostMemory, Staged
from stretto.checkpoint.store import CheckpointStore
from stretto.checkpoint.weight_files import load_checkpoint_weights, load_weight_files
from stretto.checkpoint.weights import check_restorable, check_weights, load_weights
from stretto.core.modules import plain_weights
from stretto.errors import CheckpointError
from stretto.events import AFTER_INIT
from stretto.models import all_weights
from stretto.run.data_position import find_position, saved_peers
from stretto.run.description import guarded_changes
from stretto.run.evaluation_mode import evaluation_mode, has_eval_weights
from stretto.run.experiment import Experiment
from stretto.run.optimizer_parts import tensor_names
from stretto.run.run import Resume, Run
from stretto.storage import Place
from stretto.torch_private.modules import plain_name

_RESET_SETTINGS = {"optimizer": r"optimizers", "schedule": r"schedulers|optimizers\S*\.lr:"}
"""For each value of `Checkpoints(reset=...)`, a pattern for the changes of settings that it allows."""


def state_dict(run: Run) -> dict[str, Any]:
    """All that `restore` reads, by the name of the checkpoint's file. The tensors are the run's own, not copies."""
    return {
        "weights": plain_weights(run.saved.models.main),
        "training": {key: value for part in run.parts.values() for key, value in part.state_dict(run).items()},
        OWN_PART: {key: value for part in run.parts.values() for key, value in part.process_state_dict(run).items()},
    }


def restore(run: Run, checkpoint: Checkpoint, allow_changes: bool, reset: Collection[str] = ()) -> None:
    """Carry on from `checkpoint`. A Trainer that does not train takes only what evaluation and export need."""
    saved, topology = run.saved, run.parallel.topology
    model, tensors = saved.models.main, all_weights(saved.models)
    trains = bool(saved.optimizers) and saved.feed is not None

    # Other weights, settings or processes are refused before any part is loaded.
    weights = check_weights(model, checkpoint.read("weights", tensors, run.meta.tensors), checkpoint.place)
    state = checkpoint.read("training", tensors)
    same_processes = (checkpoint.manifest.processes, saved_peers(state)) == (topology.size, topology.peers)
    resume = Resume(
        source=checkpoint.place,
        reset=reset,
        changes=_allowed_changes(run, state["settings"], checkpoint.place, allow_changes, reset),
        position=find_position(run, checkpoint, state) if trains and "data" not in reset else None,
        process_state=checkpoint.read_own(topology.rank) if trains and same_processes else None,
        earlier_types=_earlier_types(run, weights, state) if trains else {},
    )

    if not allow_changes:
        _experiment(run).check_data(run, state, checkpoint.place, reset)

    load_weights(model, weights)
    run.changed_in_base = inherit_base(model, checkpoint.pretrained() or {})
    run.finite.load_state_dict(checkpoint.non_finite or {})
    for part in run.parts.values():
        if trains or not part.only_for_training:
            part.load_state_dict(run, state, resume)
    if not trains and not run.plugins.has_eval_weights and checkpoint.evaluation_part != "weights":
        eval_weights = checkpoint.read(checkpoint.evaluation_part, tensors)
        load_weights(model, check_weights(model, eval_weights, checkpoint.place))
    run.plugins.leave_weights()
    if not allow_changes:
        _experiment(run).check_loss(run, state, resume)


def _experiment(run: Run) -> Experiment:
    return cast(Experiment, run.parts["experiment"])


def _earlier_types(run: Run, weights: Mapping[str, Any], state: Mapping[str, Any]) -> dict[Tensor, torch.dtype]:
    stored = {**weights, **state["loose_tensors"]}
    for prefix, own in state["other_modules"].items():
        stored |= {f"{prefix}.{name}": value for name, value in own.items()}
    found = {tensor: stored[name].dtype for tensor, name in tensor_names(run).items() if name in stored}
    return {tensor: dtype for tensor, dtype in found.items() if dtype is not tensor.dtype}


def _allowed_changes(
    run: Run, settings: Mapping[str, Any], source: Place, allow_changes: bool, reset: Collection[str]
) -> set[str]:
    """The names of the settings that have changed since the save. It raises if the script has not allowed that."""
    changes = guarded_changes(settings, run.context.description) if run.saved.optimizers else {}
    allowed = [pattern for name, pattern in _RESET_SETTINGS.items() if name in reset]
    lines = [line for lines in changes.values() for line in lines]
    refused = "".join(f"\n  {line}" for line in lines if not any(re.match(pattern, line) for pattern in allowed))
    if refused and not allow_changes:
        raise CheckpointError(
            f"The settings differ from those that '{source}' was saved with:{refused}\n"
            "For a new experiment, choose a new run_dir, and name these weights in Checkpoints(weights_from=...) if "
            "you want them. To carry on with the script's values, pass checkpoints=Checkpoints(allow_changes=True)."
        )
    return {*changes, "schedulers"} if "schedule" in reset else set(changes)


def mark(run: Run) -> Callable[[], None]:
    """Return a function that prepares the run for loading a checkpoint from its past. See `Stateful.mark`."""
    marks = [part.mark(run) for part in run.parts.values()]

    def go_back() -> None:
        for part_back in marks:
            part_back()

    return go_back


def forget_updates(run: Run) -> None:
    """Drop what training has added to the parts, where a run has no mark to go back to."""
    for part in run.parts.values():
        part.forget(run)


def stage(run: Run, memory: HostMemory, frozen: Mapping[str, FrozenFile]) -> Staged:
    """Copy the state of a run that is between two steps, but for what the `frozen` files already hold."""
    model, channel = run.saved.models.main, run.parallel.channel
    run.finite.check_training_weights()
    fingerprint = {"fingerprint": _experiment(run).fingerprint(run)}
    staged = Staged(channel.rank, memory, frozen)
    share_frozen(staged, run)
    for name, part in state_dict(run).items():
        staged.add(name, part | fingerprint if name == "training" else part)
    if described := describe_pretrained(model, trained_names(run)):
        staged.add("pretrained", described)
    if companions := run.saved.models.companions.items():
        staged.add(
            "companions", {name: describe_pretrained(module, trained_names(run, name)) for name, module in companions}
        )
    if has_eval_weights(run):
        with evaluation_mode(run):
            run.finite.check("evaluation weights")
            share_frozen(staged, run)
            staged.add("eval_weights", plain_weights(model))
    staged.add("non_finite", run.finite.state_dict())
    return staged


def trained_names(run: Run, companion: str | None = None) -> list[str]:
    """Every name of each parameter of the model that is trained, or was in this run or in the one it began from.

    For a `companion` that an algorithm updates, they are all of its own but those that the model keeps frozen.
    """
    if companion is not None:
        if not run.plugins.plan.writers(AFTER_INIT, "companions"):
            return []
        frozen = plain_weights(run.saved.models.main).keys() - trained_names(run)
        own = run.saved.models.companions[companion].named_parameters(remove_duplicate=False)
        return [plain_name(name) for name, _ in own if plain_name(name) not in frozen]
    stepped = {parameter for optimizer in run.saved.optimizers for parameter, state in optimizer.state.items() if state}
    return [
        plain_name(name)
        for name, parameter in run.saved.models.main.named_parameters(remove_duplicate=False)
        if parameter.requires_grad or parameter in stepped or plain_name(name) in run.changed_in_base
    ]


def share_frozen(staged: Staged, run: Run) -> None:
    """Store frozen weights once for all checkpoints. Companions count as frozen unless an algorithm updates them."""
    weights, companions = all_weights(run.saved.models), all_weights(run.saved.models.companions_by_prefix)
    if run.plugins.plan.writers(AFTER_INIT, "companions"):
        weights, companions = {name: weight for name, weight in weights.items() if name not in companions}, {}
    staged.share_frozen(weights, run.parallel.channel, lasting=companions)


def check_storable(run: Run) -> None:
    """Raise before training if some state could not be saved, or would not come back the same on a resume."""

    def check() -> None:
        saved = run.saved
        weights = plain_weights(saved.models.main)
        others = {name: plain_weights(module) for name, module in saved.models.items() if name}
        round_trip({"model": weights, "other_modules": others}, all_weights(saved.models))
        for module in saved.models.values():
            check_restorable(module)
        for part in run.parts.values():
            part.check(run)
        for name in ("optimizers", "loose_tensors", "schedulers"):
            check_returns(run.parts[name].state_dict(run), weights)
        position = saved.feed.state_dict() if saved.feed is not None and saved.in_epoch else None
        check_returns({**run.parts["plugins"].state_dict(run), "data": position}, weights, may_be_gathered=True)

    run.parallel.channel.on_each(check)


def warm_start(run: Run, policy: Checkpoints) -> Place | None:
    """Act on `start_from` or `weights_from`. Returns the checkpoint that the run now continues, if it does."""
    model, channel = run.saved.models.main, run.parallel.channel
    argument = "start_from" if policy.start_from is not None else "weights_from"
    if getattr(policy, argument) is None:
        return None
    given = Place.of(getattr(policy, argument), argument)
    place, empty = channel.on_first(lambda: locate(given)), run.meta.tensors
    if place is None and argument == "start_from":
        raise CheckpointError(
            f"There is no checkpoint at start_from='{given}'. Name a checkpoint folder or a run_dir; for an export, "
            "use weights_from."
        )
    if place is None:
        run.changed_in_base = load_weight_files(given, model, channel, empty)
        return None
    try:
        with open_newest(given, place, channel) as checkpoint:
            place = checkpoint.place
            if argument == "weights_from":
                run.changed_in_base = load_checkpoint_weights(checkpoint, model, empty)
                return None
            restore(run, checkpoint, policy.allow_changes, policy.reset)
    except DamagedError as error:
        raise CheckpointError(f"{argument}='{place}' is damaged: {error}. Name another checkpoint.") from None
    store = CheckpointStore(place.parent)
    with place.explaining(f"The run at start_from='{given}' can't be read"):
        if "data" not in policy.reset:
            run.step.source.skips = channel.on_first(store.history).skips
        if run.settings.tokenizer is None and (run_dir := store.run_dir) is not None:
            run.inherited_tokenizer = channel.on_first(lambda: stored_files(tokenizer_folder(run_dir)))
    run.trouble.load_state_dict(None)  # The steps that it could go back to are the other run's.
    if run.files is not None:
        run.files.length = 0
    return place
