"""Shorter sequences."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from stretto import DataError, arguments
from stretto.core.trees import map_tensors
from stretto.data import batch as batches


def truncate_sequences(batch: Any, length: int, *, cut_targets: bool = True) -> Any:
    """Returns a copy of a batch with only the first `length` tokens of each sequence.

    If the inputs have shape (N, L), every tensor of shape (N, L, ...) or (1, L, ...) is truncated in the same way. If
    there is an `attention_mask`, padding on the left is removed before any token is. A mask of shape (N, ..., L, L) is
    truncated in both of its last dimensions.

    Args:
        batch: A pair, a dict or a dataclass.
        length: The largest number of tokens to keep.
        cut_targets: Whether to truncate the targets too. Pass False for targets that don't line up with the input
            tokens, because they may happen to have the same length.
    """
    length = arguments.count(length, "The length of truncate_sequences")
    inputs, fields = batches.find(batch, "inputs"), batch if isinstance(batch, Mapping) else {}
    _check(inputs, fields)
    count, full = inputs.shape[:2]
    if length >= full:
        return batch
    mask = fields.get("attention_mask")
    square = mask if isinstance(mask, Tensor) and mask.ndim > 2 else None
    window = _window(mask, length) if isinstance(mask, Tensor) and mask.shape == (count, full) else None

    def cut(tensor: Tensor) -> Tensor:
        if tensor is square:
            return tensor[..., :length, :length].contiguous()
        if tensor.shape[:2] not in ((count, full), (1, full)):
            return tensor
        if window is None:
            return tensor[:, :length].contiguous()  # Losses often flatten with `view`.
        return tensor.expand(count, *tensor.shape[1:])[torch.arange(count, device=tensor.device)[:, None], window]

    shorter, targets = map_tensors(cut, batch), batches.find(batch, "targets")
    return shorter if cut_targets or targets is None else batches.replace(shorter, "targets", targets)


def _window(mask: Tensor, length: int) -> Tensor:
    """The positions to keep in each row: from its first token, or from earlier if the row would run out."""
    starts = (mask != 0).byte().argmax(1, keepdim=True).clamp(max=mask.shape[1] - length)
    return starts + torch.arange(length, device=mask.device)


def _check(inputs: Any, fields: Mapping[Any, Any]) -> None:
    if not isinstance(inputs, Tensor) or inputs.ndim < 2:
        raise DataError(
            f"Sequences can't be shortened, because the inputs are {batches.describe(inputs)}. "
            "Load a tensor of shape (N, length)."
        )
    for name in (name for name in fields if str(name).startswith("cu_seq")):
        raise DataError(
            f"Sequences can't be shortened, because the batch is packed into one row, with offsets in {name!r}. "
            "Load padded rows."
        )
