"""Hiding, dropping and resizing the pixels of a batch of images, (N, C, H, W).

Where pixels move, `targets` may be any nesting of tensors. Those of shape (N, ..., H, W) move with them.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from stretto import DataError, arguments
from stretto.core.trees import map_tensors
from stretto.data.batch import describe
from stretto.functional import draws


def cutout(
    images: Tensor, size: float = 0.5, *, holes: int = 1, fill: float = 0.0, generator: torch.Generator | None = None
) -> Tensor:
    """Returns a copy of the images in which random rectangles are filled with one value (DeVries and Taylor, 2017).

    Each rectangle is centred on a random pixel, so it may be cut off by the edge of the image.

    Args:
        images: A tensor of shape (N, C, H, W).
        size: The height and width of a rectangle, as a fraction of the image's.
        holes: How many rectangles each image gets.
        fill: The value to fill them with.
        generator: The CPU generator to draw random numbers from. By default it is torch's global one.
    """
    size, holes = arguments.portion(size, "The size of cutout"), arguments.count(holes, "The holes of cutout")
    fill = arguments.finite(fill, "The fill of cutout")
    check_images(images, "CutOut")

    def covered(extent: int) -> Tensor:
        length = max(round(extent * size), 1)
        starts = draws.integers(extent, len(images), holes, 1, generator=generator) - length // 2
        offsets = torch.arange(extent, device="cpu") - starts
        return draws.sent((offsets >= 0) & (offsets < length), images)

    rows, columns = map(covered, images.shape[2:])
    return images.masked_fill((rows[..., :, None] & columns[..., None, :]).any(1, keepdim=True), fill)


def colout(
    images: Tensor,
    targets: Any = None,
    *,
    rows: float = 0.15,
    columns: float = 0.15,
    generator: torch.Generator | None = None,
) -> tuple[Tensor, Any]:
    """Removes random rows and columns of pixels, which are chosen separately for each image.

    Args:
        images: A tensor of shape (N, C, H, W).
        targets: A tensor, or any nesting of tensors. Those of shape (N, ..., H, W), such as segmentation masks, are
            changed to match the images. Values for whole images, such as class labels, are left as they are.
        rows: The fraction of the rows to remove.
        columns: The fraction of the columns to remove.
        generator: The CPU generator to draw random numbers from. By default it is torch's global one.

    Returns:
        The smaller images, and the targets.
    """
    rows, columns = arguments.share(rows, "The rows of colout"), arguments.share(columns, "The columns of colout")
    check_images(images, "ColOut")
    count, _, height, width = images.shape

    def kept(extent: int, dropped: float) -> Tensor:
        shuffled = draws.uniform(count, extent, generator=generator).argsort(1)
        return draws.sent(shuffled[:, : max(extent - round(extent * dropped), 1)].sort(1).values, images)

    places = kept(height, rows)[:, None, :, None] * width + kept(width, columns)[:, None, None, :]

    def drop(pixels: Tensor) -> Tensor:
        flat = pixels.flatten(2).gather(2, places.flatten(2).expand(-1, pixels.shape[1], -1))
        return flat.view(count, -1, *places.shape[2:])

    return drop(images), move_along(targets, images, drop, "ColOut")


def resize_images(images: Tensor, targets: Any = None, *, scale: float, multiple: int = 1) -> tuple[Tensor, Any]:
    """Shrinks images with an antialiased bilinear filter.

    Args:
        images: A floating-point tensor of shape (N, C, H, W).
        targets: A tensor, or any nesting of tensors. Those of shape (N, ..., H, W), such as segmentation masks, are
            changed to match the images. Values for whole images, such as class labels, are left as they are. Integer
            and boolean masks take the value of the nearest pixel.
        scale: The new height and width, as a fraction of the old ones. It is at most 1.
        multiple: The new height and width are rounded to a multiple of this.

    Returns:
        The smaller images, and the targets.
    """
    scale = arguments.portion(scale, "The scale of resize_images")
    multiple = arguments.count(multiple, "The multiple of resize_images")
    check_images(images, "Resizing", floats=True)
    size = [min(max(round(extent * scale / multiple), 1) * multiple, extent) for extent in images.shape[2:]]
    if scale == 1 or size == list(images.shape[2:]):
        return images, targets

    def resize(pixels: Tensor) -> Tensor:
        if pixels.is_floating_point():
            wide = pixels.to(torch.promote_types(pixels.dtype, torch.float32))  # The CPU filters no half types.
            return F.interpolate(wide, size, mode="bilinear", antialias=True).to(pixels.dtype)
        for dim, extent in enumerate(size, 2):
            centres = torch.arange(1, 2 * extent, 2, device=pixels.device) * pixels.shape[dim] // (2 * extent)
            pixels = pixels.index_select(dim, centres)
        return pixels

    return resize(images), move_along(targets, images, resize, "Resizing")


def check_images(images: Any, method: str, *, floats: bool = False) -> None:
    if not isinstance(images, Tensor) or images.ndim != 4:
        raise DataError(f"{method} takes a tensor of shape (N, C, H, W), but got {describe(images)}. Batch the images.")
    if floats and not images.is_floating_point():
        raise DataError(f"{method} takes floating-point images, but got {images.dtype}. Divide them by 255.")


def is_per_pixel(target: Tensor, images: Tensor, method: str) -> bool:
    """Whether `target` has values for each pixel, and not just for each image. Raises if it has neither."""
    if target.ndim >= 3 and len(target) == len(images) and target.shape[-2:] == images.shape[-2:]:
        return True
    if target.ndim >= 3 or (target.ndim and len(target) not in (1, len(images))):
        raise DataError(
            f"{method} moves the pixels of images of shape {tuple(images.shape)}, but can't tell how the "
            f"{describe(target).removeprefix('a ')} that comes with them should follow. It takes values for each "
            "image, (N,) or (N, K), or for each pixel, (N, ..., H, W). For boxes and the like, augment in the "
            "Loader's transform."
        )
    return False


def move_along(targets: Any, images: Tensor, move: Callable[[Tensor], Tensor], method: str) -> Any:
    """`targets`, any nesting of tensors, with `move` applied to the per-pixel ones, each seen as (N, C, H, W)."""

    def follow(target: Tensor) -> Tensor:
        if not is_per_pixel(target, images, method):
            return target
        moved = move(target.reshape(len(target), -1, *target.shape[-2:]))
        return moved.reshape(*target.shape[:-2], *moved.shape[-2:])

    return map_tensors(follow, targets)
