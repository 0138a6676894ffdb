"""Pruning: holding the smallest weights at zero, or removing whole channels from the model."""

import copy
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from stretto import Access, Algorithm, ConfigError, Event, State, TimeUnit, arguments
from stretto.core.modules import BATCH_NORMS, CONVOLUTIONS
from stretto.errors import warn
from stretto.functional import replace_modules
from stretto.state import Logger
from stretto.time import Interval, TimeLike, parse_time
from stretto.torch_private.modules import own_children, plain_name

_SPARSE, _BOUNDED = {"parameters:sparse"}, {"parameters:magnitude_bounded", "parameters:partly_magnitude_bounded"}


class MagnitudePruning(Algorithm):
    """Gradually sets the smallest weights of each layer to zero, and keeps them there.

    The pruned fraction is `sparsity * (1 - (1 - t) ** 3)`, where `t` runs from 0 at `start` to 1 at `end`. It is logged
    as `sparsity`. Weight matrices and convolution kernels are pruned. Biases, normalisation layers and embeddings are
    not.

    From Zhu and Gupta, "To prune, or not to prune: exploring the efficacy of pruning for model compression", 2017.

    Args:
        sparsity: The fraction of each layer's weights that is zero from `end` on.
        start: When pruning begins.
        end: When it reaches `sparsity`. The remaining weights use the rest of the run to recover.
        every: How often more weights are pruned.
        exclude: Patterns for the names of parameters that are not to be pruned, such as `["head.*"]`.
    """

    access = {
        Event.INIT: Access(),
        Event.FIT_START: Access(reads={"parameters"}),
        Event.AFTER_STEP: Access(writes={"parameters"}, establishes=_SPARSE, preserves=_BOUNDED),
        # Masks grow here, where the clock has counted the step, so that even end="1dur" is reached.
        Event.BATCH_END: Access(writes={"parameters"}, requires=_SPARSE, establishes=_SPARSE, preserves=_BOUNDED),
    }
    needs_whole_parameters = True  # A layer's weights are ranked together.

    def __init__(
        self,
        sparsity: float,
        *,
        start: TimeLike = "0dur",
        end: TimeLike = "0.7dur",
        every: TimeLike = "0.01dur",
        exclude: Sequence[str] = (),
    ) -> None:
        self.sparsity = arguments.share(sparsity, "MagnitudePruning's sparsity")
        self.start = parse_time(start, "start", allow_zero=True)
        self.end = parse_time(end, "end")
        self.every = parse_time(every, "every")
        if self.end.unit is TimeUnit.DURATION and self.end.value > 1:
            raise ConfigError(f'MagnitudePruning\'s end="{self.end}" is after the run. Use "1dur" or less.')
        if self.start.unit is self.end.unit and self.start > self.end:
            raise ConfigError(f'MagnitudePruning\'s start="{self.start}" is after its end="{self.end}". Swap them.')
        if not isinstance(exclude, list | tuple) or not all(isinstance(pattern, str) for pattern in exclude):
            raise ConfigError(f'exclude must be a list of patterns, such as ["head.*"], but got {exclude!r}.')
        self.exclude = tuple(exclude)
        self._reset()

    def _reset(self) -> None:
        self._level = 0.0
        self._pruned: dict[str, Tensor] = {}
        self._weights: dict[str, Tensor] = {}

    def apply(self, event: Event, state: State, logger: Logger) -> None:
        if event is Event.AFTER_STEP:
            self._zero_pruned()
        elif event is Event.BATCH_END:
            self._prune_if_due(state, logger)
        elif event is Event.FIT_START:
            self._prepare(state)
        else:
            self._reset()

    def state_dict(self) -> dict[str, Any]:
        return {"level": self._level, "pruned": dict(self._pruned)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._level, self._pruned = state["level"], dict(state["pruned"])

    def _prepare(self, state: State) -> None:
        state.clock.check_span(self.start, self.end, "MagnitudePruning's end")
        state.clock.check(self.every, "MagnitudePruning's every", continuous=False)
        self._interval = Interval(self.every, state.clock)
        self._weights = _prunable(state.model, self.exclude)
        self._pruned = {
            name: self._pruned[name].to(weight.device) for name, weight in self._weights.items() if name in self._pruned
        }

    def _prune_if_due(self, state: State, logger: Logger) -> None:
        t = state.clock.fraction(self.start, self.end)
        level = self.sparsity * (1 - (1 - t) ** 3)
        if (self._interval.due() or t == 1) and level > self._level:
            self._level = level
            self._pruned = {name: _smallest(w, level, self._pruned.get(name)) for name, w in self._weights.items()}
            self._zero_pruned()
            logger.log_metrics({"sparsity": level})
        if self._level < self.sparsity and state.clock.finished:
            warn(
                f'The run ended before MagnitudePruning\'s end="{self.end}", at a sparsity of {self._level:.3f} rather '
                f'than {self.sparsity}. Give an earlier end, such as "0.7dur".',
                stacklevel=2,
            )

    @torch.no_grad()
    def _zero_pruned(self) -> None:
        for name, pruned in self._pruned.items():
            self._weights[name].masked_fill_(pruned, 0)


def _smallest(weight: Tensor, share: float, pruned: Tensor | None) -> Tensor:
    """A mask of `share` of `weight`: those already `pruned`, and then the smallest in magnitude."""
    scores = weight.detach().abs()
    if pruned is not None:
        scores = scores.masked_fill(pruned, -1)
    # A rank and not a threshold, which would take all or none of the weights that clipping has made equal.
    chosen = scores.flatten().argsort(stable=True)[: math.ceil(round(share * weight.numel(), 6))]
    mask = torch.zeros(weight.numel(), dtype=torch.bool, device=weight.device)
    return mask.index_fill_(0, chosen, True).view(weight.shape)


def _prunable(model: nn.Module, exclude: Sequence[str]) -> dict[str, Tensor]:
    named = list(model.named_parameters(remove_duplicate=False))
    dense = (nn.Embedding, nn.EmbeddingBag, nn.LayerNorm, nn.RMSNorm)
    spared = {parameter for module in model.modules() if isinstance(module, dense) for parameter in module.parameters()}
    for pattern in exclude:
        matches = [parameter for name, parameter in named if fnmatchcase(plain_name(name), pattern)]
        if not matches:
            raise ConfigError(
                f"MagnitudePruning's exclude pattern {pattern!r} matches no parameter. "
                f"It must match whole names, such as {plain_name(named[-1][0])!r}; * stands for anything."
            )
        spared.update(matches)
    weights: dict[str, Tensor] = {
        plain_name(name): parameter
        for name, parameter in model.named_parameters()
        if parameter.ndim > 1 and "weight" in name.rpartition(".")[2] and parameter not in spared
    }
    if not weights:
        warn("MagnitudePruning found no weight matrix or kernel to prune.", stacklevel=2)
    return weights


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
    """Makes the model smaller before training, by removing the hidden units whose weights have the least L1 norm.

    It works inside `nn.Sequential` containers, on units that connect one linear or convolution layer to the next. Only
    activations, dropout, pooling, BatchNorm and `Flatten` may lie between the two layers. Each container keeps its
    input and output sizes.

    From Li et al., "Pruning Filters for Efficient ConvNets", 2017.

    Args:
        fraction: The fraction of each layer's hidden units to remove.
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
            warn(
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
                plain = not any(own_children(member) for member in layers)  # A gate, say, would mix the channels.
                if plain and all(uses[parameter] == 1 for member in layers for parameter in member.parameters()):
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
