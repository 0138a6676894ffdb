"""Structured pruning: whole units leave the model."""

import copy
import warnings
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from stretto import Access, Algorithm, Event, State, arguments
from stretto.functional import replace_modules
from stretto.modules import BATCH_NORMS, CONVOLUTIONS
from stretto.state import Logger
from stretto.torch_private.modules import own_children

# Types are matched exactly, since a subclass may mix channels in its forward pass.
_ELEMENTWISE = (
    *(nn.Identity, nn.Dropout, nn.AlphaDropout, nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.ELU, nn.SELU, nn.CELU, nn.GELU),
    *(nn.SiLU, nn.Mish, nn.Tanh, nn.Sigmoid, nn.Softplus, nn.Softsign, nn.Hardtanh, nn.Hardswish, nn.Hardsigmoid),
)
_CHANNELWISE = {
    nn.Conv1d: (nn.Dropout1d, nn.MaxPool1d, nn.AvgPool1d, nn.AdaptiveMaxPool1d, nn.AdaptiveAvgPool1d, nn.Upsample),
    nn.Conv2d: (nn.Dropout2d, nn.MaxPool2d, nn.AvgPool2d, nn.AdaptiveMaxPool2d, nn.AdaptiveAvgPool2d, nn.Upsample),
    nn.Conv3d: (nn.Dropout3d, nn.MaxPool3d, nn.AvgPool3d, nn.AdaptiveMaxPool3d, nn.AdaptiveAvgPool3d, nn.Upsample),
}


class ChannelPruning(Algorithm):
    """Removes `fraction` of the hidden units of each `nn.Sequential`, those whose weights have the least L1 norm.

    A unit is hidden if it goes from a Linear or Conv layer to the next through nothing but activations, dropout,
    pooling, BatchNorm and Flatten. So every stack keeps its input and output sizes, and the model really shrinks.

    Li et al., "Pruning Filters for Efficient ConvNets", 2017.
    """

    access = {Event.INIT: Access(writes={"architecture"})}
    role = "select"

    def __init__(self, fraction: float = 0.5) -> None:
        self.fraction = arguments.share(fraction, "ChannelPruning's fraction")

    def apply(self, event: Event, state: State, logger: Logger) -> None:
        cuts: dict[nn.Module, _Cut] = {}
        for link in _links(state.model):
            weight = link.producer.weight.detach()
            units = len(weight)
            ranked = weight.float().abs().flatten(1).sum(1).argsort(stable=True)
            kept = ranked[min(round(self.fraction * units), units - 1) :].sort().values
            for module in (link.producer, *link.norms):
                cuts.setdefault(module, _Cut()).outputs = kept
            # After a Flatten, each channel is a run of adjacent features.
            features = torch.arange(link.consumer.weight.shape[1], device=kept.device).view(units, -1)
            cuts.setdefault(link.consumer, _Cut()).inputs = features[kept].flatten()
        if not cuts:
            warnings.warn(
                "ChannelPruning found nothing to remove. It needs two Linear or Conv layers in an nn.Sequential, with "
                "only activations, dropout, pooling, BatchNorm or Flatten between them.",
                stacklevel=2,
            )
        by_parameter: dict[Tensor, _Cut] = {p: cut for module, cut in cuts.items() for p in module.parameters()}
        replace_modules(
            state.model,
            {module: cut.of_module(module) for module, cut in cuts.items()},
            state.optimizers,
            resize_state=lambda parameter, tensor: by_parameter[parameter].of_tensor(tensor),
        )


class _Cut:
    """The indices of the outputs and the inputs that one layer keeps. None keeps all."""

    outputs: Tensor | None = None
    inputs: Tensor | None = None

    def of_tensor(self, tensor: Tensor) -> Tensor:
        for dimension, kept in enumerate((self.outputs, self.inputs)[: tensor.ndim]):
            if kept is not None:
                tensor = tensor.index_select(dimension, kept.to(tensor.device))
        return tensor

    def of_module(self, module: nn.Module) -> nn.Module:
        # A copy keeps every option, and unlike a constructor it draws no random numbers.
        smaller = copy.deepcopy(module)
        for name, parameter in list(smaller.named_parameters()):
            setattr(smaller, name, nn.Parameter(self.of_tensor(parameter.detach()), parameter.requires_grad))
        for name, buffer in list(smaller.named_buffers()):
            setattr(smaller, name, self.of_tensor(buffer))
        sizes = dict.fromkeys(("out_features", "out_channels", "num_features"), self.outputs)
        sizes |= dict.fromkeys(("in_features", "in_channels"), self.inputs)
        for name, kept in sizes.items():
            if kept is not None and hasattr(smaller, name):
                setattr(smaller, name, len(kept))
        return smaller


class _Link(NamedTuple):
    """A layer whose outputs reach only `consumer`, one channel at a time."""

    producer: Any
    norms: list[nn.Module]
    consumer: Any


def _links(model: nn.Module) -> Iterator[_Link]:
    uses = Counter(parameter for _, parameter in model.named_parameters(remove_duplicate=False))
    for stack in _stacks(model):
        for index, layer in enumerate(stack):
            if _is_dense(layer) and (link := _follow(layer, stack[index + 1 :])):
                layers = (link.producer, *link.norms, link.consumer)
                plain = not any(own_children(each) for each in layers)  # A gate, say, would mix the channels.
                if plain and all(uses[parameter] == 1 for each in layers for parameter in each.parameters()):
                    yield link


def _follow(producer: Any, layers: list[Any]) -> _Link | None:
    kind, units = type(producer), len(producer.weight)
    norms: list[nn.Module] = []
    for layer in layers:
        if _is_dense(layer):
            return _Link(producer, norms, layer) if type(layer) is kind else None
        if type(layer) in BATCH_NORMS and layer.num_features == units:
            norms.append(layer)
        elif type(layer) is nn.Flatten and kind is not nn.Linear and (layer.start_dim, layer.end_dim) == (1, -1):
            kind = nn.Linear
        elif type(layer) not in (*_ELEMENTWISE, *_CHANNELWISE.get(kind, ())):
            break
    return None


def _is_dense(layer: nn.Module) -> bool:
    """Whether every output depends on every input, through a plain weight: no groups, no weight norm."""
    return (
        type(layer) in (nn.Linear, *CONVOLUTIONS)
        and getattr(layer, "groups", 1) == 1
        and isinstance(layer.weight, nn.Parameter)
    )


def _stacks(module: nn.Module) -> Iterator[list[nn.Module]]:
    """The layers of each outermost Sequential, in the order in which they run."""
    inner = list(module.children())
    if _is_sequential(module):
        inner = list(_unrolled(module))
        yield inner
    for child in inner:
        yield from _stacks(child)


def _unrolled(module: Any) -> Iterator[nn.Module]:
    for layer in module:
        yield from _unrolled(layer) if _is_sequential(layer) else (layer,)


def _is_sequential(module: nn.Module) -> bool:
    return isinstance(module, nn.Sequential) and type(module).forward is nn.Sequential.forward
