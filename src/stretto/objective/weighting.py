"""Weights each microbatch by its share of the loss terms, so that any split gives the whole batch's gradient."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import _engine_run_backward
from torch.overrides import has_torch_function_unary

from stretto.data import batch as batches
from stretto.data.spec import Count
from stretto.errors import ConfigError
from stretto.optim.device_scale import DeviceScaler

LOSS = "train/loss"


def is_known_empty(weight: Count) -> bool:
    """Whether the host can tell, without reading the device, that there are no loss terms."""
    return not isinstance(weight, Tensor) and not weight


def divisor(total: Count) -> Count:
    """`total`, or 1 in place of 0, so that with no terms anywhere every weight is 0."""
    return torch.where(total == 0, 1, total) if isinstance(total, Tensor) else total or 1


def zero_weight(device: torch.device) -> Tensor:
    """As a tensor, the weight doesn't let the backward pass be skipped or cut short."""
    return torch.zeros((), dtype=torch.float32, device=device)


def backward(loss: Tensor, outputs: Any, weight: Count, scaler: DeviceScaler) -> None:
    """Add a microbatch's weighted, scaled gradient to the parameters'."""
    if is_known_empty(weight):
        # Round the loss, which is 0/0 here: even with a weight of 0 its gradient could be NaN.
        if entries := differentiable(outputs):
            torch.autograd.backward(entries, [torch.zeros_like(entry) for entry in entries])
        return
    if not loss.requires_grad:
        raise ConfigError(
            "The loss does not depend on any trainable parameter, so nothing would be learnt. Check that the model "
            "is not frozen, and that the loss is not detached, turned into a number or taken under torch.no_grad()."
        )
    if scaler.scaling:
        loss = loss * (scaler.factor[0] * weight)
    elif isinstance(weight, Tensor) or weight != 1:
        loss = loss * weight
    if has_torch_function_unary(loss) or loss.is_complex():
        loss.backward()
    else:  # The same, less the checks of its arguments, which a small model's step would feel.
        seed = torch.ones_like(loss)
        _engine_run_backward((loss,), (seed,), False, False, (), allow_unreachable=True, accumulate_grad=True)


def add_losses(sums: dict[str, Tensor], name: str, loss: Any, weight: Count) -> Tensor:
    """Add a weighted loss to `sums` under `name`, and its parts under `name/part`. Returns the loss as one tensor."""
    total, parts = total_and_parts(loss)
    _add(sums, name, total, weight)
    for key, part in parts.items() if parts else ():
        _add(sums, f"{name}/{key}", part, weight)
    return total


def _add(sums: dict[str, Tensor], name: str, loss: Tensor, weight: Count) -> None:
    share = loss.detach()
    if isinstance(weight, Tensor):
        share = torch.where(weight == 0, 0, share.float() * weight)
    elif weight != 1:
        share = share.float() * weight if weight else torch.zeros_like(share)
    sums[name] = sums[name] + share if name in sums else share


def differentiable(outputs: Any) -> list[Tensor]:
    """The model's outputs that a gradient can enter by, less scalars, which may be the loss itself."""
    return [output for output in batches.tensors_in(outputs) if output.requires_grad and output.ndim]


def total_and_parts(loss: Any) -> tuple[Tensor, dict[str, Tensor] | None]:
    """The sum of a loss, and its parts by name if it has any."""
    if type(loss) is Tensor and not loss.ndim:
        return loss, None
    items = None if isinstance(loss, Tensor) else batches.children(loss)
    if not items:
        return _scalar(loss, "The loss"), None
    parts = {str(key): _scalar(part, f"The loss's part {key!r}") for key, part in items.items()}
    first, *rest = parts.values()
    return sum(rest, first), parts


def _scalar(loss: Any, what: str) -> Tensor:
    if isinstance(loss, float | int):
        return torch.tensor(float(loss))
    if not isinstance(loss, Tensor) or loss.numel() != 1:
        raise ConfigError(
            f"{what} is {batches.describe(loss)}, not a scalar. "
            "Return a mean, such as losses.mean(), or a tuple or dict of means."
        )
    return loss.reshape(())
