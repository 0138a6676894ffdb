"""Takes the user's own loss on mixed or smoothed labels, which come as `WeightedTargets`.

If each sample has one class, the loss is first offered class probabilities. Some losses can't take those, and the
layout of a sequence's outputs can't be told from outside. The loss is then called once for each set of class indices,
and label smoothing is added to each cross-entropy that it calls.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from stretto.core.trees import children
from stretto.data.spec import Count, is_integer
from stretto.data.targets import WeightedTargets
from stretto.errors import ConfigError
from stretto.mean import Mean
from stretto.objective.forms import nonzero
from stretto.objective.parts import parts_of
from stretto.objective.weighting import is_known_empty

Loss = Callable[[Tensor], Any]

# Smoothing class by class keeps a graph for each, so its memory grows with the square of their number.
_MOST_CLASSES_IN_TURN = 128


class SoftLoss:
    """Takes one loss on `WeightedTargets`, and remembers whether that loss accepts class probabilities."""

    def __init__(self, ignore_index: int) -> None:
        self._ignore_index = ignore_index
        self._takes_probabilities: bool | None = None

    def __call__(self, loss: Loss, outputs: Any, targets: WeightedTargets, terms: Sequence[Count]) -> Any:
        """`loss(targets)` as a mean of weighted terms. `terms` holds the weighted count of each share."""
        total = nonzero(sum(terms[1:], terms[0]))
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
        safe = targets.map(lambda indices: self._unless_ignored(indices, indices.long().clamp(0, classes - 1)))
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
        spread = [loss(self._unless_ignored(indices, index)) for index in range(classes)]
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
    parts = [children(loss) or {} for loss in losses]
    if parts[0]:
        return {key: _weighted_sum([fields[key] for fields in parts], weights, shares) for key in parts[0]}
    if isinstance(first := losses[0], Mean):
        if first.count is None:
            return Mean(_weighted_sum([loss.value for loss in losses], shares, shares), None, first.weight)
        counts = [loss.count * share for loss, share in zip(losses, shares, strict=True)]
        total = sum(counts)
        weights = [count / nonzero(total) for count in counts]
        return Mean(_weighted_sum([loss.value for loss in losses], weights, shares), total, first.weight)
    if all(map(is_known_empty, weights)):
        weights = [torch.zeros(()) for _ in weights]  # Left out, they would give a plain 0, which has no gradient.
    return sum(
        torch.where(weight == 0, 0, loss) * weight if isinstance(weight, Tensor) else loss * weight
        for loss, weight in zip(losses, weights, strict=True)
        if not is_known_empty(weight)
    )


class Vetting(TorchFunctionMode):
    """Raises a TypeError where a loss would take `probabilities` without complaint, but not as it takes indices."""

    def __init__(self, probabilities: Tensor) -> None:
        super().__init__()
        self._probabilities = probabilities

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        options = kwargs or {}
        # On probabilities, these options treat ignored samples, and the mean's divisor, differently.
        if func is F.cross_entropy and (options.get("weight") is not None or options.get("label_smoothing")):
            raise TypeError("The cross-entropy has options that need indices.")
        if func is F.cross_entropy and options.get("ignore_index", -100) != -100:
            raise TypeError("The cross-entropy ignores an index of its own.")
        if args and args[0] is self._probabilities and _looks_for_index(func, *args[1:]):
            raise TypeError("The loss leaves out an index of its own.")
        result = func(*args, **options)
        is_cast = func in (Tensor.long, Tensor.int, Tensor.to, Tensor.type)
        if (
            is_cast
            and is_integer(result)
            and args[0].is_floating_point()
            and result.numel() == self._probabilities.numel()
        ):
            raise TypeError("The probabilities are rounded to indices.")
        return result


def _looks_for_index(func: Any, other: Any = None, *_: Any) -> bool:
    """Whether this is a comparison such as `targets != -100` or `targets >= 0`, which tells no probabilities apart."""
    name = getattr(func, "__name__", "").strip("_")
    if name not in ("eq", "ne", "lt", "le", "gt", "ge") or not isinstance(other, int):
        return False
    return other < 0 or other > 1 or (other == 0 and name in ("lt", "ge"))


class Smoothing(TorchFunctionMode):
    """Adds label smoothing to each `cross_entropy` and `nll_loss` on class indices.

    Attributes:
        used: Whether there has been one.
    """

    def __init__(self, smoothing: float) -> None:
        super().__init__()
        self._smoothing, self.used = smoothing, False

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        # Both functions hand on the scores and the targets by position, and all their options by name.
        options = dict(kwargs or {})
        if (func is not F.cross_entropy and func is not F.nll_loss) or not is_integer(args[1]):
            return func(*args, **options)
        self.used = True
        (scores, targets), own = args, options.pop("label_smoothing", 0.0)
        smoothing = own + (1 - own) * self._smoothing
        # With class weights, torch's own smoothing waits for the device.
        if func is F.cross_entropy and options["weight"] is None:
            return func(scores, targets, **options, label_smoothing=smoothing)
        scores = scores.to(torch.promote_types(scores.dtype, torch.float32))
        options["weight"] = None if options["weight"] is None else options["weight"].to(scores.dtype)
        scores = scores.log_softmax(min(1, scores.ndim - 1)) if func is F.cross_entropy else scores
        return torch.lerp(F.nll_loss(scores, targets, **options), _uniform_nll(scores, targets, **options), smoothing)


def _uniform_nll(scores: Tensor, targets: Tensor, weight: Tensor | None = None, **options: Any) -> Tensor:
    """`nll_loss` against all classes alike. The scores need not be normalised, and in a focal loss they aren't."""
    dim = min(1, scores.ndim - 1)
    if weight is None:
        return F.nll_loss(scores.mean(dim, keepdim=True).expand_as(scores), targets, **options)
    spread = (scores.movedim(dim, -1) * weight).mean(-1)
    ignored = options["ignore_index"]
    losses = torch.where(targets == ignored, 0, -spread)
    if options["reduction"] != "mean":
        return losses if options["reduction"] == "none" else losses.sum()
    divisor = F.nll_loss(-torch.ones_like(scores), targets, weight, ignore_index=ignored, reduction="sum")
    return losses.sum() / divisor


@contextmanager
def smoothed(smoothing: float) -> Iterator[None]:
    """Add label smoothing to each cross-entropy that is taken inside. There must be one."""
    if not smoothing:
        yield
        return
    with Smoothing(smoothing) as mode:
        yield
    if not mode.used:
        raise nothing_to_smooth()


def nothing_to_smooth() -> ConfigError:
    return ConfigError(
        "The targets are smoothed, but the loss neither takes class probabilities nor calls cross_entropy or "
        "nll_loss, so there is nothing to smooth. Build it on one of those, or remove the label smoothing."
    )
