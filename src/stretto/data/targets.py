"""`WeightedTargets`: soft targets that need no class count, and how to find them in a batch."""

from bisect import bisect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Any, Self

import torch
from torch import Tensor

from stretto.data import batch as batches


@dataclass(frozen=True)
class Share:
    """Class indices, shaped as they were loaded, and the weight of each of them: a number or a 0-dim tensor."""

    indices: Tensor
    weight: float | Tensor


@dataclass(frozen=True)
class WeightedTargets:
    """Soft class targets, stored as a weighted mix of hard labels, so that the number of classes is not needed.

    `MixUp`, `CutMix` and `LabelSmoothing` put them in `state.targets`, and your own algorithm may too. The Trainer
    splits and counts them, leaves out ignored labels, and converts them to a form that your loss accepts. Make them
    with `WeightedTargets.of`.

    Attributes:
        shares: The labels that are mixed. Each item has `indices`, a tensor of class indices in the shape in which they
            were loaded, and a `weight`. The weights add up to 1.
        smoothing: The fraction of the probability that is spread evenly over all the classes.
    """

    shares: tuple[Share, ...]
    smoothing: float = 0.0

    @classmethod
    def of(cls, targets: "Tensor | Self") -> Self:
        """Wraps `targets`, a tensor of class indices, with a weight of 1. `WeightedTargets` are returned unchanged."""
        return cls((Share(targets, 1.0),)) if isinstance(targets, Tensor) else targets

    def map(self, function: Callable[[Tensor], Tensor]) -> Self:
        """Returns a copy with `function`, such as a crop or a choice of rows, applied to each tensor of indices."""
        return replace(self, shares=tuple(Share(function(share.indices), share.weight) for share in self.shares))

    def mixed(self, order: Tensor, weight: float) -> Self:
        """Returns a copy in which each sample's target is mixed with another sample's.

        Args:
            order: A tensor of row numbers. Sample `i` is mixed with sample `order[i]`.
            weight: The weight that each sample's own target keeps. The other sample's gets the rest.
        """
        own = [Share(share.indices, share.weight * weight) for share in self.shares]
        others = [Share(share.indices[order], share.weight * (1 - weight)) for share in self.shares]
        return replace(self, shares=tuple(share for share in (*own, *others) if share.weight))

    def smoothed(self, smoothing: float) -> Self:
        """Returns a copy in which a further fraction `smoothing` of the probability is spread over all the classes."""
        return replace(self, smoothing=self.smoothing + (1 - self.smoothing) * smoothing)

    def probabilities(self, classes: int, ignore_index: int = -100) -> Tensor:
        """Returns the targets as class probabilities along a new dimension 1, as `cross_entropy` takes them.

        Args:
            classes: The number of classes.
            ignore_index: The label that adds no probability to any class.
        """
        indices = torch.stack([share.indices for share in self.shares], dim=1).long()
        kept = indices != ignore_index
        weights = torch.stack([kept[:, k] * share.weight for k, share in enumerate(self.shares)], dim=1).float()
        dense = weights.new_zeros((len(indices), classes, *indices.shape[2:]))
        # One share at a time: on a GPU, several additions to one element would come in no fixed order.
        for index, weight in zip((indices * kept).split(1, dim=1), weights.split(1, dim=1), strict=True):
            dense.scatter_(1, index, dense.gather(1, index) + weight)
        if self.smoothing:
            dense = dense * (1 - self.smoothing) + weights.sum(1, keepdim=True) * (self.smoothing / classes)
        return dense


def weighted_targets(batch: Any) -> WeightedTargets | None:
    """The batch's targets if an algorithm has made them weighted, and otherwise None."""
    targets = batches.find(batch, "targets")
    return targets if type(targets) is WeightedTargets else None


def with_plain_targets(batch: Any) -> Any:
    """`batch` with class indices for targets. Of weighted targets it keeps the first share, each sample's own."""
    targets = weighted_targets(batch)
    return batch if targets is None else batches.replace(batch, "targets", targets.shares[0].indices)


def mixed_alike(all_targets: Sequence[Any]) -> list[Any]:
    """The same targets, written with the same weights in each, so that their rows can be joined.

    Each process mixes by a weight of its own. Weights of (0.2, 0.8) and (0.7, 0.3) both become (0.2, 0.5, 0.3), where
    the first gives its second set of indices twice, and the other its first.
    """
    if not any(isinstance(targets, WeightedTargets) for targets in all_targets):
        return list(all_targets)
    weighted = [WeightedTargets.of(targets) for targets in all_targets]
    ends = [list(accumulate(float(share.weight) for share in targets.shares[:-1])) for targets in weighted]
    if all(own == ends[0] for own in ends):
        return weighted
    spans = list(pairwise(sorted({0.0, 1.0}.union(*ends))))
    return [
        replace(
            targets, shares=tuple(Share(targets.shares[bisect(own, low)].indices, high - low) for low, high in spans)
        )
        for targets, own in zip(weighted, ends, strict=True)
    ]
