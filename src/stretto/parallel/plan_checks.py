"""Tests on the running job that split layers compute what whole ones would. A wrong plan often raises no error."""

import math
import re
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from stretto.errors import ConfigError
from stretto.parallel.channel import Channel
from stretto.parallel.shards import local
from stretto.parallel.tensor_parallel import generator_of, splits_output, takes_split_input

_TOLERANCE = 0.02

SplitLayers = dict[str, tuple[nn.Module, Any]]
"""Each layer and its style, by name."""


def check_outputs(
    layers: SplitLayers, mesh: DeviceMesh, device: torch.device, channel: Channel, run_pass: Callable[[], None]
) -> None:
    """Raise if the split model computes something else than the whole one. A wrong plan often raises nothing.

    It runs the model twice. In the second run the column-wise layers gather all their features, and the row-wise layers
    must still get the same inputs.
    """
    if not any(takes_split_input(style) for _, style in layers.values()):
        return
    apart, joined = (_RowwiseInputs(mesh, device, joins).of(layers, run_pass) for joins in (False, True))
    wrong = [name for name in apart if name in joined and _differ_beyond_rounding(apart[name], joined[name])]
    for name in (name for names in channel.gather(wrong) for name in names):
        raise ConfigError(
            f"Split by Mesh's plan, the model computes something else: the input of {name} is not what it is with "
            "whole layers. What comes after a 'colwise' layer must treat its features, or its heads, one by one. Give "
            "a layer whose output is cut up or normalised, such as a fused qkv, the style 'colwise_gather_output', and "
            "the layer after it 'rowwise_split_input'."
        )


def _differ_beyond_rounding(first: Tensor, second: Tensor) -> bool:
    return first.shape != second.shape or bool((first - second).norm() > _TOLERANCE * second.norm())


class _RowwiseInputs:
    """Records this rank's part of the input to each kind of row-wise layer.

    It stops at the first random draw between two split layers, because such a draw depends on the split.
    """

    def __init__(self, mesh: DeviceMesh, device: torch.device, joins: bool) -> None:
        self._mesh, self._generator, self._joins = mesh, generator_of(device), joins
        self._seen: dict[str, tuple[str, Tensor]] = {}
        self._opened_at: Tensor | None = None
        self._has_drawn = False

    def of(self, layers: SplitLayers, run_pass: Callable[[], None]) -> dict[str, Tensor]:
        with ExitStack() as hooks:
            for name, (layer, style) in layers.items():
                if splits_output(style):
                    hooks.enter_context(layer.register_forward_hook(partial(self._after, style)))
                elif takes_split_input(style):
                    before = partial(self._before, name, style)
                    hooks.enter_context(layer.register_forward_pre_hook(before, prepend=True))
            run_pass()
        return dict(self._seen.values())

    def _after(self, style: Any, _layer: nn.Module, _inputs: Any, output: Tensor) -> Tensor:
        if self._opened_at is None:
            self._opened_at = self._generator.get_state()
        return DTensor.from_local(output, self._mesh, style.output_layouts).full_tensor() if self._joins else output

    def _before(self, name: str, style: Any, _layer: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        own, opened_at, self._opened_at = inputs[0], self._opened_at, None
        if opened_at is None:  # The model, or a style of another kind, has cut it.
            return inputs
        if self._joins:
            own = own.chunk(self._mesh.size(), style.input_layouts[0].dim)[self._mesh.get_local_rank()].contiguous()
        self._has_drawn |= not torch.equal(opened_at, self._generator.get_state())
        if not self._has_drawn and (kind := re.sub(r"\.\d+\.", ".", name)) not in self._seen:
            self._seen[kind] = name, local(own).detach().to(torch.float32, copy=True)
        return own, *inputs[1:]


def check_gradients(unsplit: Mapping[str, Tensor], channel: Channel, peers: int) -> None:
    """Raise if ranks with the same data got different gradients for an unsplit parameter, whose copies would drift."""
    gradients = [None if parameter.grad is None else local(parameter.grad) for parameter in unsplit.values()]
    norms = channel.exchange([0 if gradient is None else gradient.float().norm().item() for gradient in gradients])
    # A gradient that is zero but for rounding may differ by any factor.
    noise = 1e-6 * max(filter(math.isfinite, (0, *map(max, norms))))
    for name, row in zip(unsplit, norms, strict=True):
        for rank, norm in enumerate(row):
            if 0.01 * norm + noise < abs(norm - row[rank - rank % peers]) < math.inf:
                raise ConfigError(
                    f"{name} is not split, but processes that take the same data got different gradients for it. If it "
                    "works on a 'colwise' layer's output, give it the style 'replicated_with_grad_allreduce' in Mesh's "
                    "plan. Otherwise, look for code that depends on the rank or on a generator of its own."
                )
