"""A parameter group's `lr_scale`, which is where timm and MAE keep layer-wise decay. It is applied exactly once."""

import math
from collections.abc import Sequence
from typing import Any

from torch.optim import Optimizer

from stretto.schedules.edited_rates import copy_rate


def scale_of(group: dict[str, Any]) -> float:
    return float(group.get("lr_scale", 1.0))


def are_scaled(rates: Sequence[float], scales: Sequence[float]) -> bool:
    """Whether the rates have their scales in them: the most scaled one is in that proportion to another."""
    pairs = [(scale, rate / scale) for rate, scale in zip(rates, scales, strict=False) if scale]
    scale, unscaled = min((pair for pair in pairs if pair[0] != 1), default=(1.0, math.nan))
    return any(other != scale and math.isclose(rate, unscaled, rel_tol=1e-6) for other, rate in pairs)


def scales_to_apply(optimizer: Optimizer) -> list[float]:
    """Each group's scale. They are all 1 if the script has multiplied the groups' rates, as mmdetection does."""
    groups = optimizer.param_groups
    scales = [scale_of(group) for group in groups]
    if all(scale == 1 for scale in scales):
        return scales
    rates = [group.get("initial_lr", group.get("lr")) for group in groups]
    rates.append(getattr(optimizer, "defaults", {}).get("lr"))
    return [1.0] * len(groups) if are_scaled([float(rate or 0) for rate in rates], [*scales, 1.0]) else scales


def scale_new_groups(optimizer: Optimizer) -> None:
    """For an optimizer with no scheduler. Each rate is scaled once, so the script and algorithms may still set it."""
    for group in optimizer.param_groups:
        if "lr_scale" in group and "initial_lr" not in group and (rate := group.get("lr")) is not None:
            scale = scales_to_apply(optimizer)[[*map(id, optimizer.param_groups)].index(id(group))]
            # A new tensor, because groups that take the optimizer's default rate share one.
            group["initial_lr"], group["lr"] = copy_rate(rate), rate * scale
