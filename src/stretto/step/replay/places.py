"""A step's inputs as a layout, which chooses the recording, and the tensors and numbers that are copied into it."""

from collections.abc import Hashable, Iterator
from enum import Enum
from functools import partial
from typing import Any

import torch
from torch import Tensor

from stretto.data import batch as batches
from stretto.data.targets import Share
from stretto.objective.counting import Terms
from stretto.objective.weighting import Totals
from stretto.optim.buffers import is_writable
from stretto.step.replay.operations import Obstacle
from stretto.varying import varying

_VARYING = {Terms: "count", Share: "weight", Totals: Totals._fields.index("terms")}
"""Where the numbers are that may differ from step to step. Any other is a part of the layout."""
_PLAIN = (type(None), bool, int, float, str, bytes, frozenset, Enum, torch.dtype)
_ALIGNMENT = 256


class Given:
    """Raises an `Obstacle` if `value` holds what can't be looked into."""

    def __init__(self, value: Any) -> None:
        self.value = value
        self.tensors: list[Tensor] = []
        self.numbers: list[float] = []
        self.layout = self._layout(value, varies=False)

    def _layout(self, node: Any, varies: bool) -> Hashable:
        kind = type(node)
        if kind is Tensor and not node.requires_grad and batches.is_strided(node):
            self.tensors.append(node)
            return node.shape, node.stride(), node.dtype, node.is_cpu, node.data_ptr() % 16
        if isinstance(node, _PLAIN):
            if varies:
                self.numbers.append(node)  # type: ignore[arg-type]
            return None if varies else node
        place = _VARYING.get(kind)
        if isinstance(node, (tuple, list)):
            return kind, *[self._layout(item, varies or key == place) for key, item in enumerate(node)]
        if isinstance(node, Tensor):
            raise Obstacle("the batch holds a tensor that is sparse, of a subclass, or has a gradient")
        if (items := batches.children(node)) is None:
            raise Obstacle(f"the batch holds {batches.describe(node)}, which can't be looked into")
        return kind, *[(key, self._layout(item, varies or key == place)) for key, item in items.items()]


class Places:
    """Where one recording finds its inputs."""

    def __init__(self, given: Given) -> None:
        self._tensors = list(map(_place_like, given.tensors))
        self._numbers = given.numbers
        self._shape = self._filled(given.value, iter(self._tensors), None)  # It holds on to no batch.
        self._written: list[int] = []
        self.load(given)

    def load(self, given: Given) -> None:
        self._numbers = given.numbers
        for place, tensor in zip(self._tensors, given.tensors, strict=True):
            place.copy_(tensor, non_blocking=True)

    def give_back(self, given: Given) -> None:
        """Pass on what the step wrote into its batch."""
        for index in self._written:
            given.tensors[index].copy_(self._tensors[index])

    def call(self, work: Any) -> Any:
        """`work` on the inputs as a recording sees them."""
        versions = [each._version for each in self._tensors]
        numbers = (varying(partial(self._number, index)) for index in range(len(self._numbers)))
        result = work(self._filled(self._shape, map(Tensor.detach, self._tensors), numbers))
        self._written = [index for index, each in enumerate(self._tensors) if each._version != versions[index]]
        return result

    def _number(self, index: int) -> float:
        return self._numbers[index]

    def _filled(
        self, node: Any, tensors: Iterator[Tensor], numbers: Iterator[float] | None, varies: bool = False
    ) -> Any:
        if isinstance(node, Tensor):
            return next(tensors)
        if (items := batches.children(node)) is None:
            return next(numbers) if varies and numbers is not None else node
        place = _VARYING.get(type(node))
        filled = {key: self._filled(item, tensors, numbers, varies or key == place) for key, item in items.items()}
        return batches.rebuild(node, filled)


def _place_like(tensor: Tensor) -> Tensor:
    """With its strides and its alignment, by which kernels are chosen."""
    if not tensor.numel() or not is_writable(tensor):
        return torch.empty_like(tensor)
    span = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    offset = tensor.data_ptr() % _ALIGNMENT // tensor.itemsize
    return tensor.new_empty(offset + span).as_strided(tensor.shape, tensor.stride(), offset)
