"""The user's own loss, taken on `WeightedTargets`.

With one class for each sample it is offered probabilities. A loss that can't take them, or whose layout can't be told
from outside, as with sequences, is called on each set of indices instead, and smoothed where it takes a cross-entropy.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from stretto.core.trees import children
from stretto.data.spec import Count
from stretto.data.targets import WeightedTargets
from stretto.mean import Mean
from stretto.objective.parts import parts_of
from stretto.objective.smoothing import Smoothing, Vetting, nothing_to_smooth
from stretto.objective.weighting import divisor, is_known_empty

Loss = Callable[[Tensor], Any]

# Smoothing class by class keeps a graph for each, so its memory grows with the square of their number.
_MOST_CLASSES_IN_TURN = 128


class SoftLoss:
    def __init__(self, ignore_index: int) -> None:
        self._ignore_index = ignore_index
        self._takes_probabilities: bool | None = None

    def __call__(self, loss: Loss, outputs: Any, targets: WeightedTargets, terms: Sequence[Count]) -> Any:
        """`loss(targets)` as a mean of weighted terms. `terms` holds the weighted count of each share."""
        total = divisor(sum(terms[1:], terms[0]))
        classes = _classes_by_sample(outputs, targets)
        if classes and self._takes_probabilities is not False:
            # A loss on probabilities divides by the samples, ignored ones too. The factor makes that the terms.
            found = self._on_probabilities(loss, targets, classes, factor=len(outputs) / total)
            if self._takes_probabilities:
                return found
        losses = [
            self._smoothed(loss, self._never_empty(share.indices, count), targets.smoothing, classes)
            for share, count in zip(targets.shares, terms, strict=True)
        ]
        shares = [share.weight * (count > 0) for share, count in zip(targets.shares, terms, strict=True)]
        return _weighted_sum(losses, [count / total for count in terms], shares)

    def _on_probabilities(self, loss: Loss, targets: WeightedTargets, classes: int, factor: Count) -> Any:
        """The first call is a trial, which settles whether the loss takes them."""
        if self._takes_probabilities:
            return loss(targets.probabilities(classes, self._ignore_index) * factor)
        # A GPU can't recover from an index out of range, and the loss may yet turn out to ignore that index.
        safe = targets.map(lambda each: self._unless_ignored(each, each.long().clamp(0, classes - 1)))
        found = _trial(loss, safe.probabilities(classes, self._ignore_index) * factor)
        self._takes_probabilities = found is not None
        if self._takes_probabilities:
            targets.probabilities(classes, self._ignore_index)  # Now such an index is an error.
        return found

    def _smoothed(self, loss: Loss, indices: Tensor, smoothing: float, classes: int | None) -> Any:
        if not smoothing:
            return loss(indices)
        with Smoothing(smoothing) as mode:
            found = loss(indices)
        if mode.used:
            return found
        if classes is None or classes > _MOST_CLASSES_IN_TURN:
            raise nothing_to_smooth()
        spread = [loss(self._unless_ignored(indices, each)) for each in range(classes)]
        weights = [1 - smoothing] + [smoothing / classes] * classes
        return _weighted_sum([found, *spread], weights, weights)

    def _unless_ignored(self, indices: Tensor, replacement: Tensor | int) -> Tensor:
        return torch.where(indices.long() == self._ignore_index, indices, replacement)

    def _never_empty(self, indices: Tensor, count: Count) -> Tensor:
        """A share with no terms gets a stand-in class. Its weight is 0, but a mean of 0/0 has a gradient of NaN."""
        stand_in = int(self._ignore_index == 0)
        if isinstance(count, Tensor):
            return torch.where(count == 0, stand_in, indices)
        return indices if count else torch.full_like(indices, stand_in)


def _classes_by_sample(outputs: Any, targets: WeightedTargets) -> int | None:
    """The number of classes, if each sample has one target and one row of scores. One score alone is no class."""
    is_table = isinstance(outputs, Tensor) and outputs.ndim == 2 and outputs.shape[1] > 1
    return outputs.shape[1] if is_table and outputs.shape[:1] == targets.shares[0].indices.shape else None


def _trial(loss: Loss, probabilities: Tensor) -> Any:
    """The loss, or None if it needs indices. Any other fault comes up again when it is given those."""
    try:
        with Vetting(probabilities):
            found = loss(probabilities)
        # A Mean's count, and its mask, are meant for indices.
        return None if any(isinstance(part, Mean) for part in parts_of(found).values()) else found
    except torch.OutOfMemoryError:
        raise
    except Exception:
        return None


def _weighted_sum(losses: Sequence[Any], weights: Sequence[Count], shares: Sequence[Count]) -> Any:
    """Losses with parts are summed part by part. A weight of 0 hides a NaN, which class weights of 0 can give.

    A `Mean` with a count of its own is weighted by that, times its targets' share.
    """
    parts = [children(each) or {} for each in losses]
    if parts[0]:
        return {key: _weighted_sum([each[key] for each in parts], weights, shares) for key in parts[0]}
    if isinstance(first := losses[0], Mean):
        if first.count is None:
            return Mean(_weighted_sum([each.value for each in losses], shares, shares), None, first.weight)
        counts = [each.count * share for each, share in zip(losses, shares, strict=True)]
        total = sum(counts)
        weights = [count / divisor(total) for count in counts]
        return Mean(_weighted_sum([each.value for each in losses], weights, shares), total, first.weight)
    if all(map(is_known_empty, weights)):
        weights = [torch.zeros(()) for _ in weights]  # Left out, they would give a plain 0, which has no gradient.
    return sum(
        torch.where(weight == 0, 0, loss) * weight if isinstance(weight, Tensor) else loss * weight
        for loss, weight in zip(losses, weights, strict=True)
        if not is_known_empty(weight)
    )
