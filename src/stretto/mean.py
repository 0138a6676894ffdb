"""`Mean`: a loss or a metric that says how many terms it is a mean of."""

import math
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor

from stretto.arguments import is_number
from stretto.core.varying import Varying
from stretto.errors import ConfigError
from stretto.time import Clock
from stretto.torch_private.dispatch import no_torch_function


class Mean(Tensor):
    """A scalar tensor that is a mean, and that records how many values it is the mean of.

    With that count, the Trainer can combine the means of microbatches, processes or evaluation batches exactly. A loss
    may return a `Mean`, alone or in a dict or tuple. A metric may return one, and `logger.log_metrics` takes one.

    Arithmetic on a `Mean` gives an ordinary tensor, without the count. So return the parts of a loss separately, and
    scale each with its `weight`.

    Args:
        value: The mean. If `count` is 0 it is ignored, and may be NaN.
        count: How many values were averaged, as a number or a tensor. By default it is the number of samples in the
            batch.
        weight: What this part of a loss is multiplied by: a number or a schedule. The part is logged without its
            weight, and the total, including `eval/loss`, with it. A part whose weight is the number 0 is not trained
            on, and is logged as `train/<key>` and `eval/<key>`.

    Examples:
        >>> mean = Mean.over(torch.tensor([1.0, 2.0, 9.0]), mask=torch.tensor([True, True, False]))
        >>> mean.item(), mean.count.item()
        (1.5, 2)
    """

    __torch_function__ = no_torch_function

    value: Tensor
    count: float | Tensor | None
    weight: float | Callable[[Clock], float]
    _safe_when_empty = False

    def __new__(
        cls, value: Tensor | float, count: float | Tensor | None = None, weight: float | Callable[[Clock], float] = 1
    ) -> Self:
        value = torch.tensor(float(value)) if is_number(value) else value
        if not isinstance(value, Tensor) or value.numel() != 1:
            raise ConfigError(f"Mean takes one number, but got {_described(value)}. Use Mean.over(values, mask).")
        if not callable(weight) and not (is_number(weight) and math.isfinite(weight)):
            raise ConfigError(
                f"A Mean's weight is a finite number or a schedule, but got {_described(weight)}. "
                "Multiply the value by a weight that is learnt."
            )
        value = value.reshape(()) if value.ndim or isinstance(value, Mean) else value
        mean: Self = value.as_subclass(cls)
        mean.value, mean.weight = value, weight
        if isinstance(count, Tensor) and count.numel() == 1:  # Not read, even on the CPU: a step reads nothing.
            mean.count = count.detach().reshape(())
        else:
            mean.count = None if count is None else checked_count(count, "A Mean's count is")
        return mean

    def __init__(
        self, value: Tensor | float, count: float | Tensor | None = None, weight: float | Callable[[Clock], float] = 1
    ) -> None:
        pass

    @classmethod
    def over(cls, values: Tensor, mask: Tensor | None = None, weight: float | Callable[[Clock], float] = 1) -> Self:
        """Takes the mean of `values` where `mask` is true, without waiting for the device.

        Args:
            values: The values to average.
            mask: Which values count. It is broadcast to their shape. A floating-point mask gives each value a weight.
                If no value counts, the mean is 0. By default all count.
            weight: What this part of a loss is multiplied by, as for `Mean`.
        """
        values = values.to(torch.promote_types(values.dtype, torch.float32))
        if mask is None:
            mean = cls(values.mean() if values.numel() else values.sum(), values.numel(), weight)
        else:
            pairs = zip(reversed(mask.shape), reversed(values.shape), strict=False)
            if mask.ndim > values.ndim or any(size not in (1, wanted) for size, wanted in pairs):
                raise ConfigError(
                    f"Mean.over got values of shape {tuple(values.shape)}, and a mask of shape {tuple(mask.shape)} "
                    "that can't be broadcast to them. Give both one shape."
                )
            mask = mask.detach().expand_as(values)
            kept = mask.bool()
            terms = torch.where(kept, values, 0)
            terms, count = (
                (terms * mask, mask.sum(dtype=values.dtype)) if mask.is_floating_point() else (terms, kept.sum())
            )
            mean = cls(terms.sum() / torch.where(count == 0, 1, count), count, weight)
        mean._safe_when_empty = True
        return mean

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Mean({self.value!r}, count={self.count!r}, weight={self.weight!r})"

    def __deepcopy__(self, memo: dict[int, Any]) -> "Mean":
        return Mean(self.value.detach().clone(), self.count, self.weight)


def checked_count(count: Any, origin: str) -> float | Tensor:
    """A count as a number, or as a 0-dim tensor where reading it would make the host wait."""
    if isinstance(count, Varying):
        return count  # type: ignore[return-value]
    if isinstance(count, Tensor) and count.numel() == 1:
        count = count.detach().reshape(())
        if not count.is_cpu or type(count) is not Tensor:
            return count  # type: ignore[no-any-return]
    elif getattr(count, "ndim", 0) or not hasattr(count, "__float__"):
        raise ConfigError(f"{origin} {_described(count)}. It must be one number.")
    if not 0 <= float(count) < math.inf:
        raise ConfigError(f"{origin} {count}. It must be a finite number that is not negative.")
    return float(count)


def _described(value: Any) -> str:
    return f"a tensor of shape {tuple(value.shape)}" if isinstance(value, Tensor) else f"a {type(value).__name__}"
