"""The audit: it finds writes in place, which no view can see, by comparing checksums around a call."""

import pickle
import zlib
from collections.abc import Callable, Iterable
from typing import Any

from stretto.access import is_hyperparameter
from stretto.core.checksums import checksums
from stretto.core.trees import children
from stretto.data import batch as batches
from stretto.events import Event, between
from stretto.state import State

_WITH_GRADIENTS = between(Event.BEFORE_FORWARD, Event.BEFORE_STEP)


def fingerprints(state: State, event: Event, skipped: Iterable[str] = ()) -> dict[str, Any]:
    """A checksum for each key of the State but the `skipped` ones, and one for `"time"`. It takes a view too."""
    state = State(state._saved, state._current, state._context)
    skipped = set(skipped)
    if event not in _WITH_GRADIENTS:  # They are cleared before they are next used.
        skipped.add("gradients")
    contents = {key: read(state) for key, read in _CONTENTS.items() if key not in skipped}
    groups = [group for optimizer in state.optimizers for group in optimizer.param_groups]
    for name in sorted({name for group in groups for name in group} - {"params", "param_names"}):
        if (key := f"optimizer.{name}") not in skipped and is_hyperparameter(key):
            contents[key] = [group.get(name) for group in groups]
    return dict(zip(contents, checksums(contents.values()), strict=True))


def changed(before: dict[str, Any], after: dict[str, Any]) -> list[str]:
    """The keys whose fingerprints differ."""
    return [key for key in after | before if _differs(key, before.get(key), after.get(key))]


def _differs(key: str, before: Any, after: Any) -> bool:
    if is_hyperparameter(key) and before and after:
        # A new parameter group is a write to "optimizer.state", and takes no hyperparameter from its owner.
        return any(old != new for old, new in zip(before, after, strict=False))
    return bool(before != after)


def _other_fields(state: State) -> Any:
    items = children(state.batch) or {}
    parts = (batches.key_of(state.batch, "inputs"), batches.key_of(state.batch, "targets"))
    return {key: item for key, item in items.items() if key not in parts}


def _augmentation(state: State) -> object:
    transform = state.augmentation
    try:
        return zlib.crc32(pickle.dumps(transform))
    except Exception:  # A lambda, say. Pickling runs the transform's own code, which may raise anything.
        return id(transform), getattr(transform, "__dict__", None)


def _architecture(state: State) -> object:
    members = (*state.model.named_modules(), *state.model.named_parameters())
    # A module also changes when a `forward` is assigned to it.
    return [(name, id(member), id(vars(member).get("forward"))) for name, member in members]


def _trainable(state: State) -> object:
    return [p.requires_grad for p in state.model.parameters()], [module.training for module in state.model.modules()]


def _optimizer_state(state: State) -> object:
    held = [[list(map(id, group["params"])) for group in optimizer.param_groups] for optimizer in state.optimizers]
    # Looking a parameter up in `optimizer.state` adds an empty entry, which changes nothing.
    return held, [{key: kept for key, kept in optimizer.state.items() if kept} for optimizer in state.optimizers]


_CONTENTS: dict[str, Callable[[State], Any]] = {
    "architecture": _architecture,
    "inputs": lambda state: batches.find(state.batch, "inputs"),
    "targets": lambda state: batches.find(state.batch, "targets"),
    "batch": _other_fields,
    "outputs": lambda state: state.outputs,
    "loss": lambda state: state.loss,
    "parameters": lambda state: list(state.model.parameters()),
    "buffers": lambda state: list(state.model.buffers()),
    "companions": lambda state: [[*module.parameters(), *module.buffers()] for module in state.companions.values()],
    "gradients": lambda state: [parameter.grad for parameter in state.model.parameters()],
    "trainable": _trainable,
    "optimizer.state": _optimizer_state,
    "augmentation": _augmentation,
    "train_batch_size": lambda state: state.train_batch_size,
    "eval_batch_size": lambda state: [feed.batch_size for feed in state._context.eval_feeds.values()],
    "grad_accum": lambda state: state.grad_accum,
    "max_duration": lambda state: str(state.max_duration),
    "precision": lambda state: state.precision,
    "time": lambda state: state.timer.state_dict(),
}
