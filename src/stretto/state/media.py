"""What `log_images` and `log_table` take, checked and put in one form. Tensors stay on their device."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from stretto.core.json_values import as_json
from stretto.errors import ConfigError

MOST_IMAGES = 256
_CHANNELS = (1, 3, 4)


class Media(NamedTuple):
    """`items` are images, as bytes of shape (height, width, channels), or a table's rows."""

    name: str
    kind: Literal["images", "table"]
    step: int
    items: list[Any]

    def on_host(self) -> "Media":
        read = _row_on_host if self.kind == "table" else lambda image: image.cpu().numpy()
        return self._replace(items=[read(item) for item in self.items])


def as_images(name: str, images: Any) -> list[Tensor]:
    """One more than a grid holds at most, so that it can tell that some were left out."""
    if not isinstance(images, Sequence) and getattr(images, "ndim", None) != 4:
        images = [images]
    found = [_as_image(name, image) for image in images[: MOST_IMAGES + 1]]
    # One range for all, so that they can be compared. It is 0 to 1 unless some value lies outside that.
    finite = [image.nan_to_num(0, 0, 0) for image in found if image.dtype != torch.uint8]
    if not finite:
        return [image.clone() for image in found]
    low = torch.stack([image.min().to(finite[0].device) for image in finite]).min().clamp(max=0)
    high = torch.stack([image.max().to(finite[0].device) for image in finite]).max().clamp(min=1)
    return [image.clone() if image.dtype == torch.uint8 else _as_bytes(image, low, high) for image in found]


def as_rows(name: str, rows: Any) -> list[dict[str, Any]]:
    is_list = isinstance(rows, Iterable) and not isinstance(rows, Mapping | str)
    listed: list[Any] = list(rows) if is_list else [None]
    if not all(isinstance(row, Mapping) for row in listed):
        raise ConfigError(f'The table {name!r} must be a list of dicts, such as [{{"prompt": "2+2", "answer": 4}}].')
    return [{str(column): _copied(cell, name, column) for column, cell in row.items()} for row in listed]


def _as_image(name: str, image: Any) -> Tensor:
    if hasattr(image, "getbands"):  # Pillow's.
        mode = image.mode if image.mode in ("L", "F", "I", "I;16") else "RGBA" if "A" in image.getbands() else "RGB"
        return _as_numbers(torch.from_numpy(np.array(image.convert(mode)).reshape(image.height, image.width, -1)))
    if isinstance(image, np.ndarray) and image.dtype.kind in "biuf":
        image = torch.from_numpy(image.copy())
    if not isinstance(image, Tensor) or image.is_complex():
        raise ConfigError(
            f"The images {name!r} include a {type(image).__name__}. Log real tensors, NumPy arrays or Pillow images."
        )
    pixels = _as_numbers(image.detach()[None] if image.ndim == 2 else image.detach())
    if pixels.ndim == 3 and pixels.numel() and pixels.shape[0] in _CHANNELS:
        return pixels.permute(1, 2, 0)
    if pixels.ndim == 3 and pixels.numel() and pixels.shape[2] in _CHANNELS:
        return pixels
    raise ConfigError(
        f"The images {name!r} include one of shape {tuple(image.shape)}. An image is (channels, height, width) with 1, "
        "3 or 4 channels. For a batch of grey ones, log images[:, None]."
    )


def _as_numbers(image: Tensor) -> Tensor:
    return image if image.dtype == torch.uint8 else image.float()


def _as_bytes(image: Tensor, low: Tensor, high: Tensor) -> Tensor:
    low, high = low.to(image.device), high.to(image.device)
    return ((image - low) / (high - low)).nan_to_num(0).clamp(0, 1).mul(255).round().to(torch.uint8)


def _copied(cell: Any, name: str, column: Any) -> Any:
    """Its owner may write to it before the table is written. Tensors stay on their device until the log reads them."""

    def copy(value: Any, path: str) -> Any:
        if isinstance(value, np.ndarray | np.generic):
            value = value.tolist()
        if value is None or isinstance(value, str | int | float | Mapping | list | tuple):
            return value
        if isinstance(value, Tensor) and not value.is_complex():
            return value.detach().clone()
        raise ConfigError(
            f"The table {name!r} has a {type(value).__name__} under {column!r}. Log text, numbers, lists or dicts."
        )

    return as_json(cell, copy)


def _row_on_host(row: Any) -> Any:
    return as_json(row, lambda value, path: value.tolist() if isinstance(value, Tensor) else value)
