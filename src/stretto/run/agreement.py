"""What must hold before several processes can train together."""

import time
import uuid
from collections.abc import Container, Mapping, Sequence
from contextlib import suppress
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from stretto.access import BATCH_KEYS, MODEL_KEYS, covered
from stretto.data import Feed
from stretto.errors import CheckpointError, ConfigError, ConflictError, listed, listed_lines
from stretto.events import ON_OWN_DATA, REACHED_UNEQUALLY, Event, between
from stretto.models import Models
from stretto.optim.gate import held_by
from stretto.parallel import Channel, Strategy
from stretto.plugins.listing import PluginList
from stretto.plugins.plan import Plan
from stretto.run.description import differences, spelt
from stretto.run.settings import Settings
from stretto.state import RunContext
from stretto.storage import Place

_WITH_STEP_LOSS = between(Event.BEFORE_STEP, Event.BATCH_END)
_MAY_DIFFER = BATCH_KEYS | {"outputs", "loss", "buffers", "augmentation"}
_LOOKS, _SECONDS_BETWEEN_LOOKS = 20, 0.25  # A network file system may take a moment to show a new file.


def check_can_run_together(settings: Settings, plan: Plan, parallel: Strategy) -> None:
    """Refuse, with the reason, what works in one process but not under this strategy."""
    if parallel.channel.size == 1:
        return
    # These decide what the very next collective is, so they can't wait for the comparison of the rest.
    trains = "none" if settings.train_dataloader is None else "one"
    check_same(parallel.channel, {"parallel": "fsdp" if parallel.sharded else "ddp", "train_dataloader": trains})
    given = settings.eval_dataloader
    check_same(
        parallel.channel, {"loaders": list(map(str, given)) if isinstance(given, Mapping) else given is not None}
    )
    if parallel.sharded:
        check_same(parallel.channel, {"mesh": parallel.mesh_shape})
    if settings.grad_accum == "auto":
        raise ConfigError(
            'grad_accum="auto" needs one process: one that runs out of memory can\'t make the others start the step '
            "again. Find the number with one process, and pass it."
        )
    check_algorithms_can_share(settings.plugins, plan, parallel.sharded)


def check_algorithms_can_share(plugins: PluginList, plan: Plan, sharded: bool) -> None:
    """Refuse the algorithms whose declarations rule out several processes, or sharding."""
    for name, algorithm in sorted(plugins.algorithms.items()):
        if sharded and algorithm.needs_whole_parameters:
            raise ConflictError(
                f"{name} needs whole parameters, but under FSDP each process holds only some rows of each.\n"
                f'Pass parallel="ddp", or remove {name}.'
            )
    for event in REACHED_UNEQUALLY:
        for name, access in plan.handlers[event].items():
            where = f"at {event.name}, which processes reach unequally often"
            for key in sorted(covered(access.writes) - _MAY_DIFFER):
                raise ConflictError(
                    f"{name} writes {key!r} {where}, but it must stay the same on all of them.\n"
                    f"Move it to BATCH_START, or remove {name}."
                )
            for key in sorted((access.reads | access.writes) & MODEL_KEYS) if sharded else ():
                raise ConflictError(
                    f"{name} uses {key!r} {where}, but under FSDP every use of the model needs all of them.\n"
                    f'Pass parallel="ddp", or remove {name}.'
                )


def check_no_lone_passes(plan: Plan, parallel: Strategy) -> None:
    """Refuse extra passes that would wait for a process that isn't coming. The model must have been placed."""
    for event in ON_OWN_DATA if parallel.lockstep else ():
        for name, access in plan.handlers[event].items():
            keys = covered(access.reads | access.writes)
            if "inputs" in keys and keys & MODEL_KEYS:
                raise ConflictError(
                    f"{name} uses the model and 'inputs' at {event.name}, which processes reach unequally often, but "
                    f"SyncBatchNorm needs all of them in every pass.\nUse plain BatchNorm, or remove {name}."
                )


def check_all_are_reduced(optimizers: Sequence[Optimizer], known: Container[Tensor], channel: Channel) -> None:
    """Refuse to train a tensor outside the model, which each process would move its own way."""
    for optimizer in optimizers if channel.size > 1 else ():
        for tensor in held_by(optimizer):
            if tensor.requires_grad and tensor not in known:
                raise ConfigError(
                    f"{type(optimizer).__name__} holds a tensor of shape {tuple(tensor.shape)} that is no parameter of "
                    "the model, so the processes would not add up its gradients. Register it on the model."
                )


def check_folder_is_shared(channel: Channel, folder: Place) -> None:
    """Refuse a `run_dir` that some process can't see, because the first save would fail there."""
    if channel.size == 1 or (name := channel.on_first(lambda: _leave_mark(folder))) is None:
        return
    try:
        sightings = channel.on_each(lambda: _finds(folder, name))
    finally:
        if channel.rank == 0:
            (folder / name).remove()
    if blind := [str(rank) for rank, seen in enumerate(sightings) if not seen]:
        raise ConfigError(
            f"run_dir '{folder}' is not shared: what process 0 writes there can't be seen by process "
            f"{listed(blind, 12)}. Use a folder on a file system that all hosts mount, or a URL such as s3://."
        )


def _leave_mark(folder: Place) -> str | None:
    mark = folder / f".shared-{uuid.uuid4().hex}"
    # A run may be opened only to read it. If not, fit says why it can't be written.
    with suppress(CheckpointError, ConfigError), folder.explaining("run_dir can't be written"):
        folder.make_folder()
        mark.create([b"?"])
        return mark.name
    return None


def _finds(folder: Place, name: str) -> bool:
    for _ in range(_LOOKS):
        if name in folder.names():
            return True
        with suppress(OSError):
            folder.parent.names()  # Makes an NFS client forget that the folder wasn't there.
        time.sleep(_SECONDS_BETWEEN_LOOKS)
    return False


def check_same(channel: Channel, facts: Mapping[str, Any]) -> None:
    """Raise on every process if any has other `facts` than the first."""
    first, *others = channel.gather(facts)
    lines = [
        f"{spelt(path)}: {ours} on process 0, but {theirs} on process {rank}"
        for rank, other in enumerate(others, 1)
        for path, ours, theirs in differences(first, other)
    ]
    if lines:
        raise ConfigError(
            f"The processes were not given the same run:{listed_lines(lines)}\n"
            "Build the Trainer alike on all of them. It shares out the data and derives each one's randomness itself."
        )


def shared_facts(plan: Plan, models: Models, feed: Feed | None, context: RunContext) -> dict[str, Any]:
    """What the processes must agree on. Callbacks may differ, and so may the length of an iterable."""
    feeds = {"train_dataloader": feed, **context.eval_feeds}
    tensors = [
        f"{name} {tuple(tensor.shape)} {tensor.dtype}{' trainable' * tensor.requires_grad}"
        for prefix, module in models.items()
        for name, tensor in module.state_dict(prefix=prefix, keep_vars=True).items()
        if hasattr(tensor, "requires_grad") and not nn.parameter.is_lazy(tensor)
    ]
    own_sizes = {"train_batch_size", "eval_batch_size"} if not all(f and f.shared for f in feeds.values()) else set()
    return {
        **{key: value for key, value in context.description.items() if key not in {"callbacks", *own_sizes}},
        "run_dir": None if context.run_dir is None else str(context.run_dir),
        "plan": plan.explain({}).splitlines(),
        "tensors": tensors,
        "batches": {name: feed.steps_per_epoch if feed and feed.shared else None for name, feed in feeds.items()},
    }


def anyone_reads_step_loss(settings: Settings, plan: Plan, channel: Channel) -> bool:
    """Whether a plug-in on any process can see `state.loss` once it is the global batch's."""
    if channel.size == 1:
        return False
    callbacks = settings.plugins.callbacks.values()
    watched = any(hasattr(callback, event.value) for callback in callbacks for event in _WITH_STEP_LOSS)
    read = any("loss" in access.reads for event in _WITH_STEP_LOSS for access in plan.handlers[event].values())
    return any(channel.gather(watched or read))
