"""Smooths the labels of the cross-entropies that a loss takes, and finds out whether it takes probabilities."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from stretto.data.spec import is_integer
from stretto.errors import ConfigError


class Vetting(TorchFunctionMode):
    """Raises a TypeError where a loss would take `probabilities` without complaint, but not as it takes indices."""

    def __init__(self, probabilities: Tensor) -> None:
        super().__init__()
        self._size = probabilities.numel()

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        options = kwargs or {}
        # On probabilities, these options treat ignored samples, and the mean's divisor, differently.
        if func is F.cross_entropy and (options.get("weight") is not None or options.get("label_smoothing")):
            raise TypeError("The cross-entropy has options that need indices.")
        if func is F.cross_entropy and options.get("ignore_index", -100) != -100:
            raise TypeError("The cross-entropy ignores an index of its own.")
        result = func(*args, **options)
        is_cast = func in (Tensor.long, Tensor.int, Tensor.to, Tensor.type)
        if is_cast and is_integer(result) and args[0].is_floating_point() and result.numel() == self._size:
            raise TypeError("The probabilities are rounded to indices.")
        return result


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
