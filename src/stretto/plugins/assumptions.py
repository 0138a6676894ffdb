"""Checks of what the plan took on trust, made as soon as the data or the optimizers exist."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from stretto.access import BATCH_KEYS, is_hyperparameter
from stretto.core.trees import Part
from stretto.data import BatchSpec, Feed
from stretto.data import batch as batches
from stretto.data.spec import is_integer
from stretto.errors import ConfigError, ConflictError, DataError
from stretto.events import BETWEEN_FORWARD_AND_LOSS, Event
from stretto.plugins.plan import Plan
from stretto.plugins.plan.declaration import suggestion

_MEANINGS: dict[str, tuple[str, Callable[[Any], bool]]] = {
    "targets:indices": ("a tensor of integer classes", lambda x: is_integer(x)),
    "targets:classes": ("a tensor of integer classes, which algorithms may go on to weight", lambda x: is_integer(x)),
    "inputs:floats": ("a floating-point tensor", lambda x: isinstance(x, Tensor) and x.is_floating_point()),
    "inputs:images": ("a tensor of shape (N, C, H, W)", lambda x: isinstance(x, Tensor) and x.ndim == 4),
    "inputs:tokens": ("an integer tensor of shape (N, length)", lambda x: is_integer(x) and x.ndim == 2),
}


def check_loaded_facts(plan: Plan, batch: Any) -> None:
    for fact, need in plan.assumed.items():
        part: Part = "targets" if fact.startswith("targets") else "inputs"
        (meaning, holds), value = _MEANINGS[fact], batches.find(batch, part)
        if not holds(value):
            found = batches.describe(value) + (f" and type {value.dtype}" if isinstance(value, Tensor) else "")
            raise DataError(
                f"{need.of(fact)}, which means {meaning}, but the loaded {part} are "
                f"{'missing' if value is None else found}. Load such {part}, or remove {need.name}."
            )


def check_writes_take_effect(plan: Plan, feed: Feed | None, loss_in_forward: bool) -> None:
    """Refuse a declared write that this run has nothing to apply to, or that it would ignore."""
    for event in BETWEEN_FORWARD_AND_LOSS if loss_in_forward else ():
        for name, access in plan.handlers[event].items():
            if "targets" in access.writes:
                raise ConflictError(
                    f"{name} writes 'targets' at {event.name}, but the model has already computed its loss in the "
                    "forward pass, so the write would be ignored.\nPass the loss apart from the model, such as "
                    "loss=lambda outputs, labels: F.cross_entropy(outputs.logits, labels)"
                )
    if feed is not None:
        for key, possible in (("augmentation", feed.can_transform), ("train_batch_size", feed.can_resize)):
            for name in () if possible else plan.writers(Event, key):
                raise ConfigError(
                    f"{name} writes {key!r}, which this train_dataloader can't change. "
                    "Pass train_dataloader=Loader(dataset, batch_size=...)."
                )


def check_writes_reach_objectives(plan: Plan) -> None:
    """An objective takes its loss by itself, so nothing can come between the model and that."""
    for name in plan.writers(BETWEEN_FORWARD_AND_LOSS, *BATCH_KEYS, "outputs"):
        raise ConflictError(
            f"{name} changes the outputs or the batch after the forward pass, but an objective has taken its loss by "
            f"then.\nMake the change in the objective, or remove {name}."
        )


def check_writes_fit_batches(plan: Plan, spec: BatchSpec) -> None:
    """Refuse the writes that would be lost, given how batches are split and where their targets are."""
    for name in plan.writers(Event.AFTER_DATALOADER, *BATCH_KEYS) if spec.split == "samples" else ():
        raise ConflictError(
            f'{name} changes the batch at AFTER_DATALOADER, but BatchSpec(split="samples") collates each microbatch '
            f"anew, so the change would be lost.\nMake it in the Loader's transform or collate_fn, or remove {name}."
        )
    for name in plan.writers(Event, "targets") if spec.targets is not None else ():
        raise ConflictError(
            f"{name} writes 'targets', but BatchSpec(targets=...) can only find them, not put them back.\n"
            f'Load them as the second of a pair, or in a field called "labels", or remove {name}.'
        )


def check_hyperparameters(plan: Plan, optimizers: Sequence[Optimizer]) -> None:
    known = {f"optimizer.{name}" for optimizer in optimizers for group in optimizer.param_groups for name in group}
    known -= {"optimizer.params"}
    for event in Event if optimizers else ():
        for name, access in plan.handlers[event].items():
            for key in sorted(filter(is_hyperparameter, access.reads | access.writes)):
                if key not in known:
                    raise ConfigError(
                        f"{name} declares {key!r} at {event.name}, which no optimizer has. {suggestion(key, known)}"
                        f"They have {', '.join(sorted(known))}."
                    )
