"""Soft targets: label smoothing, and the mixing of samples.

Class indices come back as `WeightedTargets`, whose `probabilities(classes)` is what `cross_entropy` takes.
"""

import math
from typing import Any

import torch
from torch import Tensor

from stretto import DataError, arguments
from stretto.data import WeightedTargets
from stretto.data.batch import describe
from stretto.data.spec import is_integer
from stretto.functional import draws
from stretto.functional.images import check_images, is_per_pixel

Targets = Tensor | WeightedTargets


def smooth_labels(targets: Targets, smoothing: float = 0.1) -> WeightedTargets:
    """Spreads a part of each label's probability evenly over all the classes (Szegedy et al., 2016).

    Args:
        targets: A tensor of class indices, or `WeightedTargets`.
        smoothing: The fraction of the probability to spread.

    Returns:
        Soft targets. Pass their `probabilities(classes)` to `cross_entropy`.
    """
    smoothing = arguments.share(smoothing, "The smoothing of smooth_labels")
    if not isinstance(targets, WeightedTargets) and not is_integer(targets):
        found = targets.dtype if isinstance(targets, Tensor) else describe(targets)
        raise DataError(f"smooth_labels takes class indices, but got {found}. Pass an integer tensor.")
    return WeightedTargets.of(targets).smoothed(smoothing)


def mixup(
    inputs: Tensor, targets: Targets, alpha: float = 0.2, *, generator: torch.Generator | None = None
) -> tuple[Tensor, Targets]:
    """Blends each sample and its target with a random other, as `w * own + (1 - w) * other` (Zhang et al., 2018).

    Args:
        inputs: A floating-point tensor, with the samples along its first dimension.
        targets: Class indices, `WeightedTargets`, or floating-point targets, which are blended as the inputs are.
        alpha: One `w` for the whole batch is drawn from Beta(alpha, alpha).
        generator: The CPU generator to draw random numbers from. By default it is torch's global one.

    Returns:
        The blended inputs and targets. Class indices become `WeightedTargets`.
    """
    alpha = arguments.positive(alpha, "The alpha of mixup")
    if not isinstance(inputs, Tensor) or not inputs.is_floating_point():
        found = inputs.dtype if isinstance(inputs, Tensor) else describe(inputs)
        raise DataError(f"mixup blends the inputs, but got {found}. Pass a floating-point tensor.")
    _checked(targets, inputs, "MixUp")
    weight, order = draws.beta(alpha, generator), _partners(inputs, generator)
    return _blend(inputs, order, weight), _mixed(targets, order, weight)


def cutmix(
    images: Tensor, targets: Targets, alpha: float = 1.0, *, generator: torch.Generator | None = None
) -> tuple[Tensor, Targets]:
    """Pastes a rectangle from a random other image into each image, and weights the targets by area (Yun et al., 2019).

    Args:
        images: A tensor of shape (N, C, H, W).
        targets: Class indices, `WeightedTargets` or floating-point targets. Per-pixel targets, of shape (N, ..., H, W),
            are pasted in the same way as the images.
        alpha: The rectangle's fraction of the area is drawn from Beta(alpha, alpha). The edge of the image may cut off
            a part of it.
        generator: The CPU generator to draw random numbers from. By default it is torch's global one.

    Returns:
        The mixed images and targets. Class indices for whole images become `WeightedTargets`.
    """
    alpha = arguments.positive(alpha, "The alpha of cutmix")
    check_images(images, "CutMix")
    per_pixel = is_per_pixel(_checked(targets, images, "CutMix"), images, "CutMix")
    side = math.sqrt(1 - draws.beta(alpha, generator))
    rows, columns = (_random_span(size, side, generator) for size in images.shape[2:])
    order = _partners(images, generator)

    def paste(pixels: Tensor) -> Tensor:
        pasted = pixels.clone()
        pasted[..., rows, columns] = pixels[..., rows, columns][order]
        return pasted

    if per_pixel:
        return paste(images), paste(targets) if isinstance(targets, Tensor) else targets.map(paste)
    area = (rows.stop - rows.start) * (columns.stop - columns.start)
    return paste(images), _mixed(targets, order, 1 - area / math.prod(images.shape[2:]))


def _checked(targets: Any, inputs: Tensor, method: str) -> Tensor:
    """Check that there is a target for each sample, and return a tensor that has the targets' shape."""
    plain = targets.shares[0].indices if isinstance(targets, WeightedTargets) else targets
    if not isinstance(plain, Tensor) or plain.shape[:1] != inputs.shape[:1]:
        raise DataError(
            f"{method} mixes the targets of {len(inputs)} samples, but they are {describe(plain)}. "
            "Load them as one tensor, with the samples along its first dimension."
        )
    return plain


def _partners(inputs: Tensor, generator: torch.Generator | None) -> Tensor:
    return draws.sent(torch.randperm(len(inputs), generator=generator, device="cpu"), inputs)


def _random_span(size: int, share: float, generator: torch.Generator | None) -> slice:
    length = round(size * share)
    start = int(draws.integers(size, generator=generator)) - length // 2
    return slice(max(start, 0), min(start + length, size))


def _mixed(targets: Targets, order: Tensor, weight: float) -> Targets:
    if isinstance(targets, WeightedTargets) or is_integer(targets):
        return WeightedTargets.of(targets).mixed(order, weight)
    return _blend(targets.float() if targets.dtype is torch.bool else targets, order, weight)


def _blend(values: Tensor, order: Tensor, weight: float) -> Tensor:
    return torch.lerp(values, values[order], 1 - weight)
