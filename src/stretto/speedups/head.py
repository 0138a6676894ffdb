"""Runs a language model's head, and the loss that follows it, on only the needed rows and a chunk at a time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.utils.checkpoint import checkpoint

from stretto.errors import ConfigError
from stretto.objective.layers import on_own_rows, unsliced
from stretto.parallel.shards import is_sharded
from stretto.torch_private.dispatch import is_in_transform

_CHUNK_SIZE = {"cpu": 2**23}
_CHUNK_SIZE_ON_ACCELERATOR = 2**27
"""The most logits in one chunk."""
_FEWEST_ROWS = 128
"""A product with fewer rows spends its time on reading the weights."""

RowFunction = Callable[..., Tensor]


@dataclass(frozen=True, eq=False)
class Head:
    """The layer that gives the logits, and how its work is divided.

    Attributes:
        forward: What the layer computes.
        on_whole: Is told the operation for which the whole logits had to be computed.
        chunks: How many parts a microbatch's rows are cut into. By default, as many as their size calls for.
        most_needed: Given which rows are needed, it returns a number that they don't exceed, or None if it can't
            tell without waiting for the device.
    """

    module: nn.Module
    forward: Callable[[Tensor], Tensor]
    on_whole: Callable[[str], None]
    chunks: int | None = None
    most_needed: Callable[[Tensor], int | None] = lambda is_needed: None

    def project(self, rows: Tensor, dtype: torch.dtype | None) -> Tensor:
        if any(is_sharded(parameter) for parameter in self.module.parameters()):
            raise ConfigError(
                "ChunkedLoss needs the head's weights when the loss is taken, but FSDP has sharded them again by then. "
                "Pass parallel=FSDP(blocks=...) with blocks that leave the head out, and leave it out of a Mesh's plan."
            )
        # With a cached cast of the weights, the chunks' gradients would be added up in half precision. The rows are
        # a share already, which the whole-batch method must not cut again.
        with unsliced(), torch.autocast(rows.device.type, dtype, enabled=dtype is not None, cache_enabled=False):
            return self.forward(rows)

    def by_chunks(self, function: RowFunction, rows: Tensor, classes: int) -> Tensor:
        """`function` of each chunk of the rows, with no gradient."""

        def joined(parts: int, rows: Tensor) -> Tensor:
            return torch.cat([function(chunk) for chunk in rows.chunk(self._count(rows, classes, parts))])

        with torch.no_grad():
            return on_own_rows(joined, rows)

    def scores(self, score: "Scoring", rows: Tensor, targets: Tensor) -> Tensor:
        """Each row's score, which is 0 where its target is ignored."""

        def own_scores(parts: int, rows: Tensor, targets: Tensor) -> Tensor:
            is_needed, size = targets != score.ignored, len(rows)
            most = self.most_needed(is_needed)
            if most is None or most >= size:
                return self._scored(score, rows, targets, parts)
            # One row keeps the head in the graph even if none is needed.
            needed = (~is_needed).to(torch.uint8).argsort(stable=True)[: max(most, 1)]
            scores = self._scored(score, rows.index_select(0, needed), targets[needed], parts)
            return scores.new_zeros(size, *scores.shape[1:]).index_copy(0, needed, scores)

        return on_own_rows(own_scores, rows, targets)

    def _count(self, rows: Tensor, classes: int, parts: int) -> int:
        if self.chunks is not None:
            return parts * self.chunks
        size = _CHUNK_SIZE.get(rows.device.type, _CHUNK_SIZE_ON_ACCELERATOR)
        return max(1, -(-len(rows) // max(size // classes, _FEWEST_ROWS)))

    def _scored(self, score: "Scoring", rows: Tensor, targets: Tensor, parts: int) -> Tensor:
        count = self._count(rows, score.classes, parts)
        chunks = zip(rows.chunk(count), targets.chunk(count), strict=True)
        if count == 1 or not torch.is_grad_enabled():
            return torch.cat([score.function(*chunk) for chunk in chunks])
        trained = [parameter for parameter in self.module.parameters() if parameter.requires_grad]
        is_traced = torch.compiler.is_compiling() or is_in_transform()
        if score.may_differentiate_early and (score.is_summed or not trained) and not is_traced:
            return _EarlyGradient.apply(score.function, count, targets, rows, *trained)  # type: ignore[no-any-return,no-untyped-call]
        may_draw = type(self.module) is not nn.Linear  # An adapter has dropout.
        return torch.cat(
            [checkpoint(score.function, *chunk, use_reentrant=False, preserve_rng_state=may_draw) for chunk in chunks]
        )


@dataclass(frozen=True)
class Scoring:
    """A loss for each row of hidden states.

    Attributes:
        function: Takes rows and their targets. If it gives several numbers for each, only the first has a gradient.
        is_summed: Whether the caller only adds the scores up, so that all get the same gradient.
        may_differentiate_early: False if the function has trained tensors besides the head's, or needs a loss scale.
    """

    function: RowFunction
    classes: int
    ignored: int
    is_summed: bool
    may_differentiate_early: bool


class _EarlyGradient(torch.autograd.Function):
    """Takes each chunk's gradient while its logits are at hand, so that they are neither kept nor computed again.

    The backward pass only scales those gradients. That is right for the rows, as each score depends on one row. For
    the head's own weights it is right only if all the scores get the same gradient.
    """

    @staticmethod
    def forward(
        context: Any, function: RowFunction, count: int, targets: Tensor, rows: Tensor, *trained: Tensor
    ) -> Tensor:
        scores, of_rows = [], []
        of_weights: Sequence[Tensor | None] = [None] * len(trained)
        for chunk, own_targets in zip(rows.detach().chunk(count), targets.chunk(count), strict=True):
            with torch.enable_grad():
                own = function(chunk.requires_grad_(), own_targets)
                total = (own if own.ndim == 1 else own[:, 0]).sum()
            with torch.autocast(rows.device.type, enabled=False):
                of_chunk, *added = torch.autograd.grad(total, [chunk, *trained], allow_unused=True)
            of_weights = [new if old is None else old.add_(new) for old, new in zip(of_weights, added, strict=True)]
            scores.append(own.detach())
            of_rows.append(of_chunk)
        context.save_for_backward(torch.cat(of_rows), *of_weights)
        return torch.cat(scores)

    @staticmethod
    @once_differentiable
    def backward(context: Any, gradient: Tensor) -> Any:
        of_rows, *of_weights = context.saved_tensors
        gradient = gradient if gradient.ndim == 1 else gradient[:, 0]
        scaled = [None if weight is None else weight * gradient[0] for weight in of_weights]
        return None, None, None, (of_rows * gradient[:, None]).to(of_rows.dtype), *scaled
