"""Traces a cross-entropy's targets back to a tensor of the batch, so that the host can count later batches."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from stretto.core.trees import flatten
from stretto.objective.torch_functions import CASTS, RESHAPES, writes_in_place

Path = tuple[Any, ...]
Operation = tuple[Callable[..., Any], Sequence[Any], Mapping[str, Any]]

_LAYOUTS = {*RESHAPES, "transpose", "permute", "t", "narrow"}


class Labels(NamedTuple):
    """The tensor of a batch that a cross-entropy scored, and whether it left out the first of each row."""

    path: Path
    skips_first: bool


class Origin(NamedTuple):
    """How a tensor was laid out from one of the batch's, by operations that look at no value."""

    path: Path
    shape: torch.Size
    operations: tuple[Operation, ...] = ()


class Origins:
    """The `Origin` of each tensor that has one."""

    def __init__(self, batch: Any) -> None:
        leaves, layout = flatten(batch)
        # By id, each beside its object, which keeps that id from being used again.
        self._origins = {
            id(leaf): (leaf, Origin(path, leaf.shape))
            for path, leaf in zip(layout.paths(), leaves, strict=True)
            if isinstance(leaf, Tensor) and not leaf.is_nested
        }

    def of(self, tensor: Tensor) -> Origin | None:
        return self._origins.get(id(tensor), (None, None))[1]

    def follow(self, name: str, operation: Operation, result: Any) -> None:
        args = operation[1]
        if name != "cat" and id(args[0]) not in self._origins:
            return
        known = [
            self._origins[id(tensor)][1]
            for tensor in (args[0] if name == "cat" else args[:1])
            if id(tensor) in self._origins
        ]
        if len(known) != 1:
            return
        (origin,) = known
        if writes_in_place(name):
            if result is None or result is args[0]:  # Written in place, so its views no longer show the batch either.
                self._origins = {key: entry for key, entry in self._origins.items() if entry[1].path != origin.path}
        elif name in CASTS and isinstance(result, Tensor):
            self._origins[id(result)] = result, origin
        elif name in _LAYOUTS or name in ("pad", "cat") or (name == "__getitem__" and _only_slices(args[1])):
            if name == "cat":  # Which of them is the one to replace by positions.
                operation = (
                    operation[0],
                    ([None if id(tensor) in self._origins else tensor for tensor in args[0]], *args[1:]),
                    operation[2],
                )
            self._origins[id(result)] = result, origin._replace(operations=(*origin.operations, operation))


def _only_slices(index: Any) -> bool:
    parts = index if isinstance(index, tuple) else (index,)
    return all(part is None or part is Ellipsis or isinstance(part, slice) for part in parts)


def labels_of(origin: Origin, targets: Tensor, ignore_index: int) -> Labels | None:
    """Put the positions of the batch's tensor through the same operations, and see which of them were scored."""
    if all(func.__name__ in RESHAPES for func, _, _ in origin.operations):
        return Labels(origin.path, skips_first=False)
    everything = positions = torch.arange(origin.shape.numel(), device="cpu").view(origin.shape)
    for func, args, options in origin.operations:
        if func.__name__ == "cat":
            added = [positions if tensor is None else torch.full(tensor.shape, -1, device="cpu") for tensor in args[0]]
            positions = func(added, *args[1:], **options)
        elif func.__name__ == "pad":
            positions = F.pad(positions, args[1], value=-1)
        else:
            positions = func(
                positions.contiguous() if func.__name__.startswith("view") else positions, *args[1:], **options
            )
    if (positions < 0).any() and not (targets.cpu()[positions < 0] == ignore_index).all():
        return None
    scored = positions[positions >= 0].sort().values
    for skips_first in (False, True)[: 1 + (everything.ndim > 1)]:
        if torch.equal(scored, (everything[..., 1:] if skips_first else everything).flatten()):
            return Labels(origin.path, skips_first)
    return None
