"""Follows what each tensor depends on while a loss is watched: the batch, its targets, or a trained weight."""

import weakref
from collections.abc import Sequence
from enum import Flag, auto
from typing import Any

import torch
from torch import Tensor

from stretto.mean import Mean
from stretto.objective.torch_functions import CASTS, takes_only_shape, tensors_made, writes_in_place

_DRAWS = {
    *("rand", "randn", "randint", "randperm", "rand_like", "randn_like", "randint_like"),
    *("bernoulli", "bernoulli_", "multinomial", "normal", "normal_", "uniform_"),
}
_SELECTIONS = {"masked_select", "nonzero", "argwhere", "unique", "unique_consecutive", "bincount"}


class Depends(Flag):
    """What went into a tensor. Random draws count as a part of the batch.

    Attributes:
        GRADIENT: It has a gradient, or would have one if gradients were on.
        SELECTION: Values in the batch decide its shape.
        STATISTIC: A sum, a mean or the like of the whole batch went into its elements.
    """

    NOTHING = 0
    BATCH = auto()
    TARGETS = auto()
    GRADIENT = auto()
    SELECTION = auto()
    STATISTIC = auto()


class Dependence:
    """What each tensor depends on. It keeps no large tensor alive."""

    def __init__(self) -> None:
        self._marks: dict[int, tuple[weakref.ref[Tensor], Depends]] = {}
        self._casts: dict[int, Tensor | None] = {}

    def mark(self, tensor: Tensor, depends: Depends) -> None:
        self._marks[id(tensor)] = weakref.ref(tensor), depends

    def is_marked(self, tensor: Tensor) -> bool:
        return id(tensor) in self._marks and self._marks[id(tensor)][0]() is tensor

    def of(self, tensor: Tensor) -> Depends:
        if isinstance(tensor, Mean):
            return self.of(tensor.value) | Depends.BATCH
        if self.is_marked(tensor):
            depends = self._marks[id(tensor)][1]
        else:  # One with a history comes from code that can't be seen into, such as a compiled module.
            depends = Depends.BATCH if tensor.grad_fn is not None and tensor.ndim else Depends.NOTHING
        return depends | Depends.GRADIENT if tensor.requires_grad else depends

    def of_result(self, name: str, args: Sequence[Any], given: Sequence[Tensor], result: Any) -> Depends:
        """What the result of the function `name` depends on. `given` holds all the tensors among its arguments."""
        depends = Depends.NOTHING
        for tensor in given[:1] if name in CASTS else given:  # `x.to(y)` takes only a type from `y`.
            depends |= self.of(tensor)
        if takes_only_shape(name):
            is_number = isinstance(result, Tensor) and not result.ndim
            depends &= Depends.NOTHING if is_number else Depends.BATCH | Depends.SELECTION
        if name in _DRAWS:
            return depends | Depends.BATCH
        if name in ("detach", "data"):
            return depends & ~Depends.GRADIENT
        return depends | Depends.SELECTION if Depends.BATCH in depends and _selects(name, args, given) else depends

    def pass_on(self, depends: Depends, name: str, args: Sequence[Any], result: Any) -> None:
        """Mark the tensors that the function `name` returned or wrote to."""
        first = args[0]
        for tensor in tensors_made(name, args, result):
            if tensor is first and not writes_in_place(name):
                continue
            # Where gradients are on, `requires_grad` is exact, and needs no mark.
            may_have_gradient = tensor.is_floating_point() and not torch.is_grad_enabled()
            self.mark(tensor, depends if may_have_gradient else depends & ~Depends.GRADIENT)
            if tensor.ndim == 1:
                is_cast = name in CASTS and Depends.BATCH not in depends
                self._casts[id(tensor)] = self.lasting(first) if is_cast else None

    def lasting(self, vector: Tensor) -> Tensor | None:
        """The tensor from before the watch that `vector` is, or is a cast of. None if it was computed."""
        return self._casts.get(id(vector)) if self.is_marked(vector) else vector


def _selects(name: str, args: Sequence[Any], given: Sequence[Tensor]) -> bool:
    """Whether the shape of the result depends on values."""
    if name == "__getitem__":
        return any(index.dtype in (torch.bool, torch.uint8) or not index.ndim for index in given[1:])
    if name == "repeat_interleave":
        return len(given) > 1
    return name in _SELECTIONS or (name == "where" and len(args) == 1)
