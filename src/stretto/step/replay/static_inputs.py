"""A CUDA graph reads its inputs from fixed addresses. This copies each step's tensors and numbers to them."""

from collections.abc import Hashable, Iterator
from enum import Enum
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from stretto.core.copies import is_writable
from stretto.core.trees import Layout, Structure, flatten
from stretto.core.varying import varying
from stretto.data import batch as batches
from stretto.data.targets import Share
from stretto.objective.weighting import Microbatch, Totals
from stretto.step.replay.recorder import Obstacle
from stretto.torch_private.tensors import version

_VARYING = {Microbatch: Microbatch._fields.index("terms"), Share: "weight", Totals: Totals._fields.index("terms")}
"""Where the numbers are that may differ from step to step. Any other is a part of the layout."""
_PLAIN = (type(None), bool, int, float, str, bytes, frozenset, Enum, torch.dtype)
_ALIGNMENT = 256


class FlatInputs:
    """One step's inputs, split into tensors, varying numbers, and a `layout` that chooses the recording.

    It raises an `Obstacle` if `value` holds an object that can't be looked into.
    """

    def __init__(self, value: Any) -> None:
        self.value = value
        self.tensors: list[Tensor] = []
        self.numbers: list[float] = []
        leaves, layout = flatten(value)
        self.layout: Hashable = layout.structure, *map(self._add, leaves, _varying_leaves(layout.structure))

    def _add(self, leaf: Any, varies: bool) -> Hashable:
        """Collect a tensor or a varying number. Returns what a recording takes for granted about the leaf."""
        if type(leaf) is Tensor and not leaf.requires_grad and batches.is_strided(leaf):
            self.tensors.append(leaf)
            return leaf.shape, leaf.stride(), leaf.dtype, leaf.is_cpu, leaf.data_ptr() % 16
        if isinstance(leaf, Tensor):
            raise Obstacle("the batch holds a tensor that is sparse, of a subclass, or has a gradient")
        if not isinstance(leaf, _PLAIN):
            raise Obstacle(f"the batch holds {batches.describe(leaf)}, which can't be looked into")
        if varies:
            self.numbers.append(leaf)  # type: ignore[arg-type]
        return None if varies else leaf


@lru_cache
def _varying_leaves(structure: Structure) -> list[bool]:
    """For each leaf, whether it lies in one of the `_VARYING` places."""
    return [any(step in _VARYING.items() for step in route) for route in Layout(structure).routes()]


class StaticInputs:
    """The tensors and numbers from which one recording reads its inputs."""

    def __init__(self, flat: FlatInputs) -> None:
        self._tensors = list(map(_static_like, flat.tensors))
        self._numbers = flat.numbers
        self._shape = _filled(flat.value, iter(self._tensors), None)  # It holds on to no batch.
        self._written: list[int] = []
        self.load(flat)

    def load(self, flat: FlatInputs) -> None:
        self._numbers = flat.numbers
        for static, tensor in zip(self._tensors, flat.tensors, strict=True):
            static.copy_(tensor, non_blocking=True)

    def copy_back(self, flat: FlatInputs) -> None:
        """Pass on what the step wrote into its batch."""
        for index in self._written:
            flat.tensors[index].copy_(self._tensors[index])

    def call(self, work: Any) -> Any:
        """`work` on the inputs as a recording sees them."""
        versions = [version(tensor) for tensor in self._tensors]
        numbers = (varying(partial(self._number, index)) for index in range(len(self._numbers)))
        result = work(_filled(self._shape, map(Tensor.detach, self._tensors), numbers))
        self._written = [index for index, tensor in enumerate(self._tensors) if version(tensor) != versions[index]]
        return result

    def _number(self, index: int) -> float:
        return self._numbers[index]


def _filled(tree: Any, tensors: Iterator[Tensor], numbers: Iterator[float] | None) -> Any:
    """`tree` with these tensors in place of its own and, if they are given, these numbers for its varying ones."""
    leaves, layout = flatten(tree)
    for position, varies in enumerate(_varying_leaves(layout.structure)):
        if isinstance(leaves[position], Tensor):
            leaves[position] = next(tensors)
        elif varies and numbers is not None:
            leaves[position] = next(numbers)
    return layout.unflatten(leaves)


def _static_like(tensor: Tensor) -> Tensor:
    """With its strides and its alignment, by which kernels are chosen."""
    if not tensor.numel() or not is_writable(tensor):
        return torch.empty_like(tensor)
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    offset = tensor.data_ptr() % _ALIGNMENT // tensor.itemsize
    return tensor.new_empty(offset + span).as_strided(tensor.shape, tensor.stride(), offset)
