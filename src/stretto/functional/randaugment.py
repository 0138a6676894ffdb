"""RandAugment on a whole batch, and its operations.

Each operation takes a `level` from -1 to 1, whose sign is a direction. The images are grouped by the operation that
they drew, so each operation runs once, on only its own images.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from stretto import ConfigError, DataError, arguments
from stretto.functional import draws
from stretto.functional.images import check_images, move_along


def _grey(images: Tensor) -> Tensor:
    if images.shape[1] != 3:
        return images.mean(1, keepdim=True)
    return 0.299 * images[:, :1] + 0.587 * images[:, 1:2] + 0.114 * images[:, 2:]  # ITU-R 601 luma.


def _blurred(images: Tensor) -> Tensor:
    """A 3x3 mean that counts its centre five times. The edges stay."""
    rows = images[..., :-2, :] + images[..., 1:-1, :] + images[..., 2:, :]
    blurred = images.clone()
    blurred[..., 1:-1, 1:-1] = (rows[..., :-2] + rows[..., 1:-1] + rows[..., 2:] + 4 * images[..., 1:-1, 1:-1]) / 13
    return blurred


def _away_from(plain: Tensor | float, images: Tensor, level: Tensor) -> Tensor:
    return (images + 0.9 * level * (images - plain)).clamp(0, 1)


def _bytes(images: Tensor) -> Tensor:
    return (images * 255).round().long().clamp(0, 255)  # Clamped last, so that even a NaN gives a valid index.


def _auto_contrast(images: Tensor, level: Tensor) -> Tensor:
    low, high = images.amin((2, 3), keepdim=True), images.amax((2, 3), keepdim=True)
    return torch.where(high > low, (images - low) / (high - low), images)


def _equalize(images: Tensor, level: Tensor) -> Tensor:
    """Each value becomes the share of its channel's pixels, the darkest apart, that are no brighter than it."""
    values = _bytes(images).flatten(2)
    counts = values.new_zeros((*values.shape[:2], 256)).scatter_add_(2, values, torch.ones_like(values))
    darkest = counts.gather(2, values.amin(2, keepdim=True))
    others = values.shape[2] - darkest
    equalized = ((counts.cumsum(2) - darkest).to(images.dtype) / others).gather(2, values)
    return torch.where(others[..., None] > 0, equalized.view(images.shape), images)


def _posterize(images: Tensor, level: Tensor) -> Tensor:
    step = 2 ** (4 * level.abs()).round()
    return (_bytes(images) / step).floor() * step / 255


COLOURS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "identity": lambda images, level: images,
    "auto_contrast": _auto_contrast,
    "equalize": _equalize,
    "solarize": lambda images, level: torch.where(images > 1 - level.abs(), 1 - images, images),
    "posterize": _posterize,
    "color": lambda images, level: _away_from(_grey(images), images, level),
    "contrast": lambda images, level: _away_from(_grey(images).mean((2, 3), keepdim=True), images, level),
    "brightness": lambda images, level: _away_from(0.0, images, level),
    "sharpness": lambda images, level: _away_from(_blurred(images), images, level),
}
"""Functions of images in [0, 1], and of their levels, (N, 1, 1, 1)."""


def _rotation(level: float, aspect: float) -> list[float]:
    cos, sin = math.cos(math.radians(30 * level)), math.sin(math.radians(30 * level))
    return [cos, -sin / aspect, 0, sin * aspect, cos, 0]


WARPS: dict[str, Callable[[float, float], list[float]]] = {
    "rotate": _rotation,
    "shear_x": lambda level, aspect: [1, 0.3 * level / aspect, 0, 0, 1, 0],
    "shear_y": lambda level, aspect: [1, 0, 0, 0.3 * level * aspect, 1, 0],
    "translate_x": lambda level, aspect: [1, 0, 2 * 0.45 * level, 0, 1, 0],
    "translate_y": lambda level, aspect: [1, 0, 0, 0, 1, 2 * 0.45 * level],
}
"""From a level and width / height, the 2x3 matrix that gives each pixel's source. Both axes run from -1 to 1."""


ByChannel = float | Sequence[float] | None

_OPERATIONS = (*COLOURS, *WARPS)  # The warps come last, so that sorting by operation puts them in one group.
_STRONGEST = 30


def rand_augment(
    images: Tensor,
    targets: Any = None,
    *,
    depth: int = 2,
    magnitude: float = 9,
    operations: Sequence[str] | None = None,
    mean: ByChannel = None,
    std: ByChannel = None,
    generator: torch.Generator | None = None,
) -> tuple[Tensor, Any]:
    """Applies a few random colour and geometric operations to each image (Cubuk et al., 2020).

    Args:
        images: A floating-point tensor of shape (N, C, H, W).
        targets: A tensor, or any nesting of tensors. Those of shape (N, ..., H, W), such as segmentation masks, are
            changed to match the images. Values for whole images, such as class labels, are left as they are.
        depth: How many operations each image gets. This is the paper's N.
        magnitude: The strength of the operations, from 0 to 30. This is the paper's M. The direction of each, such as
            clockwise or anticlockwise, is random.
        operations: The names of the operations to choose from. By default they are all fourteen: `"identity"`,
            `"auto_contrast"`, `"equalize"`, `"solarize"`, `"posterize"`, `"color"`, `"contrast"`, `"brightness"`,
            `"sharpness"`, `"rotate"`, `"shear_x"`, `"shear_y"`, `"translate_x"` and `"translate_y"`.
        mean: The mean that the images were normalised with: one number, or one for each channel. Without it, a batch
            with values outside [0, 1] is assumed to run from black to white in each channel.
        std: The standard deviation that they were normalised with. Give both `mean` and `std`, or neither.
        generator: The CPU generator to draw random numbers from. By default it is torch's global one.

    Returns:
        The augmented images, and the targets.
    """
    check_policy("rand_augment", depth, magnitude, operations, mean, std)
    check_images(images, "RandAugment", floats=True)
    names = [name for name in _OPERATIONS if operations is None or name in operations]
    pixels = images.to(torch.promote_types(images.dtype, torch.float32))
    black, span = _observed_range(pixels) if mean is None or std is None else _given_range(pixels, mean, std)
    pixels = (pixels - black) / span
    for _ in range(depth):
        layer = _Layer(names, magnitude / _STRONGEST, pixels, generator)
        pixels = layer.augment(pixels)
        targets = move_along(targets, images, layer.move, "RandAugment") if names[-1] in WARPS else targets
    return torch.addcmul(black, pixels, span).to(images.dtype), targets


class _Layer:
    """One round of RandAugment, which draws an operation and a direction for each image."""

    def __init__(self, names: list[str], level: float, images: Tensor, generator: torch.Generator | None) -> None:
        count, _, height, width = images.shape
        choices, order = draws.integers(len(names), count, generator=generator).sort(stable=True)
        chosen = [names[index] for index in choices.tolist()]
        levels = (2 * draws.integers(2, count, generator=generator) - 1).to(images.dtype) * level
        self._order, self._back = draws.sent(torch.stack([order, order.argsort()]), images)
        self._groups = {name: size for name in COLOURS if (size := chosen.count(name))}
        self._levels = draws.sent(levels, images).view(-1, 1, 1, 1)
        self._unmoved = sum(self._groups.values())
        warps = zip(chosen[self._unmoved :], levels[self._unmoved :].tolist(), strict=True)
        matrices = [WARPS[name](amount, width / height) for name, amount in warps]
        self._grid = _grid(draws.sent(levels.new_tensor(matrices), images), height, width) if matrices else None

    def augment(self, images: Tensor) -> Tensor:
        sizes = [*self._groups.values(), len(images) - self._unmoved]
        *groups, moving = images.index_select(0, self._order).split(sizes)
        work = zip(self._groups, groups, self._levels.split(sizes), strict=False)
        done = [COLOURS[name](group, levels) for name, group, levels in work]
        return torch.cat([*done, self._warp(moving)]).index_select(0, self._back)

    def move(self, pixels: Tensor) -> Tensor:
        """Apply only the geometric operations, as per-pixel targets need."""
        ordered = pixels.index_select(0, self._order)
        ordered[self._unmoved :] = self._warp(ordered[self._unmoved :])
        return ordered.index_select(0, self._back)

    def _warp(self, pixels: Tensor) -> Tensor:
        if self._grid is None:
            return pixels
        # The edges are drawn out, since no one fill would be a valid value for every kind of image and target.
        mode = "bilinear" if pixels.is_floating_point() else "nearest"
        warped = F.grid_sample(pixels.to(self._grid.dtype), self._grid, mode, "border", align_corners=False)
        return warped.to(pixels.dtype)


def _grid(matrices: Tensor, height: int, width: int) -> Tensor:
    """As `affine_grid`, whose matrix product would lose digits to autocast and to TF32."""
    y, x = ((torch.arange(size, device=matrices.device) * 2 + 1 - size).to(matrices) / size for size in (height, width))
    by_x, by_y, shift = matrices.view(-1, 1, 1, 2, 3).unbind(-1)
    return by_x * x[:, None] + (by_y * y[:, None, None] + shift)


def _observed_range(images: Tensor) -> tuple[Tensor, Tensor]:
    """Each channel's value for black, and the distance from there to white."""
    low, high = images.amin((0, 2, 3), keepdim=True), images.amax((0, 2, 3), keepdim=True)
    # The margin is for rounding in earlier steps, such as resizing.
    plain = ((low >= -1e-2) & (high <= 1 + 1e-2)).all()
    return torch.where(plain, 0, low), torch.where(plain | (high == low), 1, high - low)


def _given_range(images: Tensor, mean: float | Sequence[float], std: float | Sequence[float]) -> tuple[Tensor, Tensor]:
    means, stds = (torch.tensor(value, dtype=images.dtype, device="cpu").view(-1, 1, 1) for value in (mean, std))
    if not {len(means), len(stds)} <= {1, images.shape[1]}:
        raise DataError(
            f"RandAugment has mean={mean} and std={std}, but the images have {images.shape[1]} channel(s). "
            "Give one number, or one for each channel."
        )
    return draws.sent(-means / stds, images), draws.sent(1 / stds, images)


def check_policy(
    owner: str, depth: int, magnitude: float, operations: Sequence[str] | None, mean: ByChannel, std: ByChannel
) -> None:
    arguments.count(depth, f"The depth of {owner}")
    if not arguments.is_number(magnitude) or not 0 <= magnitude <= _STRONGEST:
        raise ConfigError(f"The magnitude of {owner} must be a number from 0 to {_STRONGEST}, but got {magnitude!r}.")
    is_listed = isinstance(operations, list | tuple) and operations and all(name in _OPERATIONS for name in operations)
    if operations is not None and not is_listed:
        raise ConfigError(f"The operations of {owner} must be a list from {_OPERATIONS}, but got {operations!r}.")
    if (mean is None) != (std is None):
        raise ConfigError(f"{owner} has only one of mean and std. Give both, or neither.")
    for name, given, check in (
        () if mean is None else (("mean", mean, arguments.finite), ("std", std, arguments.positive))
    ):
        for value in given if isinstance(given, list | tuple) else [given]:
            check(value, f"The {name} of {owner}")
