"""Gradual magnitude pruning, by masks."""

import math
import warnings
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor, nn

from stretto import Access, Algorithm, ConfigError, Event, State, TimeUnit, arguments
from stretto.state import Logger
from stretto.time import Interval, TimeLike, parse_time
from stretto.torch_private.modules import plain_name

_SPARSE, _BOUNDED = {"parameters:sparse"}, {"parameters:magnitude_bounded", "parameters:partly_magnitude_bounded"}


class MagnitudePruning(Algorithm):
    """Holds the smallest weights of each layer at zero, a share that grows to `sparsity * (1 - (1 - t) ** 3)`.

    `t` runs from 0 at `start` to 1 at `end`. A pruned weight never comes back. Weight matrices and kernels are pruned;
    biases, norms and embeddings are not. The share is logged as `sparsity`.

    Zhu and Gupta, "To prune, or not to prune: exploring the efficacy of pruning for model compression", 2017.

    Args:
        sparsity: The share of each layer's weights that is zero from `end` on.
        start: When pruning begins.
        end: When it reaches `sparsity`. The rest of the run lets the remaining weights recover.
        every: How often more weights are pruned.
        exclude: Patterns of parameter names to leave dense, such as `"head.*"`.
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
            warnings.warn(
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
        warnings.warn("MagnitudePruning found no weight matrix or kernel to prune.", stacklevel=2)
    return weights
