"""Counts a batch's tokens and targets, and defines `BatchSpec`, which replaces the default counting and splitting."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, Literal, TypeGuard

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from stretto import cuda
from stretto.core.trees import CombinedBatch, children
from stretto.data.batch import IGNORE_INDEX, find, move
from stretto.errors import ConfigError

Count = float | Tensor
"""A number where the data is on the host, and a tensor where reading it would make the host wait for the device."""

_INTEGERS = frozenset({torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.uint16, torch.uint32})


@dataclass(frozen=True, kw_only=True)
class BatchSpec:
    """Tells the Trainer how to count and split batches, and where their targets are.

    Give only the arguments whose defaults are wrong for your batches.

    Args:
        count_terms: A function of a batch that returns how many values the loss is the mean of, such as the number of
            labelled tokens. It may return a number or a tensor. For a loss with several parts, it may return a dict
            with a count for each.
        count_tokens: A function of a batch, as loaded, that returns its number of tokens. The default counts the
            `attention_mask`, or else the elements of `input_ids` or of integer inputs.
        count_samples: A function of a batch, as loaded, that returns its number of samples. The default is the first
            dimension of the inputs.
        split: How `grad_accum` splits a batch. The default slices each tensor along its first dimension. A function
            `split(batch, parts)` returns a list of at most `parts` microbatches. `"samples"` divides the samples among
            the microbatches and collates each separately. Use that where a row is not a sample, as in a batch of
            graphs.
        targets: Where the targets for the loss and the metrics are: a key, an index, or a function of the batch. The
            default is the second item of a pair, or the field called `labels`, `targets`, `label`, `target` or `y`.
    """

    count_terms: Callable[[Any], Count | Mapping[str, Count]] | None = None
    count_tokens: Callable[[Any], int | Tensor] | None = None
    count_samples: Callable[[Any], int | Tensor] | None = None
    split: Callable[[Any, int], Sequence[Any]] | Literal["samples"] | None = None
    targets: Callable[[Any], Any] | str | int | None = None

    def __post_init__(self) -> None:
        for field in fields(self):
            given = getattr(self, field.name)
            is_key = field.name == "targets" and type(given) in (str, int)
            if not (given is None or callable(given) or is_key or (field.name, given) == ("split", "samples")):
                other = {"split": ' or "samples"', "targets": ", a key or an index"}.get(field.name, "")
                raise ConfigError(
                    f"BatchSpec({field.name}=...) takes a function of the batch{other}, but got {given!r}."
                )


def targets_of(batch: Any, spec: BatchSpec) -> Any:
    """The batch's targets as `spec` finds them, or None if it has none."""
    if spec.targets is None:
        return find(batch, "targets")
    if callable(spec.targets):
        return spec.targets(batch)
    if isinstance(spec.targets, int):
        return batch[spec.targets] if isinstance(batch, tuple | list) and spec.targets < len(batch) else None
    return batch.get(spec.targets) if isinstance(batch, Mapping) else getattr(batch, spec.targets, None)


def is_integer(value: Any) -> TypeGuard[Tensor]:
    return isinstance(value, Tensor) and value.dtype in _INTEGERS


def numpy_view(tensor: Tensor) -> np.ndarray[Any, Any] | None:
    """A NumPy view of `tensor` if it is in host memory, and otherwise None. It never copies or waits for a device."""
    return np.from_dlpack(tensor) if type(tensor) is Tensor and tensor.is_cpu else None


def count_tokens(batch: Any) -> int | None:
    """The number of tokens that are not padding, or None if the batch has no tokens.

    It counts by `attention_mask` if there is one, and otherwise the elements of `input_ids` or of integer inputs.
    The padding that ends a row of `Packed` is left out too.
    """
    inputs = find(batch, "inputs")
    if type(inputs) is Tensor and type(batch) in (tuple, list):
        return inputs.numel() if inputs.dtype in _INTEGERS else None
    if type(batch) is CombinedBatch:
        counts = [tokens for tokens in map(count_tokens, batch.values()) if tokens is not None]
        return sum(counts) if counts else None
    for holder in (batch, inputs):
        items = holder if type(holder) is dict else children(holder) or {}
        mask = items.get("attention_mask")
        if isinstance(mask, Tensor) and mask.ndim <= 2:
            view = numpy_view(mask) if mask.dtype is not torch.bfloat16 else None
            if view is not None and (padding := _packing_padding(items)) is not None and padding.shape == view.shape:
                view = view * ~padding
            return int(mask.count_nonzero() if view is None else np.count_nonzero(view))
        if isinstance(ids := items.get("input_ids"), Tensor):
            if isinstance(mask, Tensor):
                return _tokens_under(mask, ids)
            return ids.numel() - (0 if (padding := _packing_padding(items)) is None else int(padding.sum()))
    if isinstance(inputs, PackedSequence):
        inputs = inputs.data
    return inputs.numel() if is_integer(inputs) else None


def _packing_padding(fields: Mapping[Any, Any]) -> np.ndarray[Any, Any] | None:
    """Where packed rows are padded: a last document whose ids are all 0 and whose labels are all ignored."""
    if "position_ids" not in fields:
        return None
    columns = (fields.get(name) for name in ("input_ids", "position_ids", "labels"))
    ids, positions, labels = (numpy_view(column) if is_integer(column) else None for column in columns)
    if ids is None or positions is None or labels is None:
        return None
    if ids.ndim != 2 or not ids.shape == positions.shape == labels.shape:
        return None
    is_last = positions == positions[:, -1:] - np.arange(ids.shape[1])[::-1]
    padding: np.ndarray[Any, Any] = is_last & ~(is_last & ((ids != 0) | (labels != IGNORE_INDEX))).any(1, keepdims=True)
    return padding


def _tokens_under(mask: Tensor, ids: Tensor) -> int:
    """Count the tokens that a queries-by-keys mask lets attend to themselves, which padding never does."""
    length = ids.shape[-1] if ids.ndim == 2 else 0
    if not length or mask.shape[-2] not in (1, length) or mask.shape[-1] < length or len(mask) not in (1, len(ids)):
        return ids.numel()
    pairs = mask.detach()[..., -length:].expand(len(ids), *mask.shape[1:-2], length, length)  # Less a cached prefix.
    own = pairs.diagonal(dim1=-2, dim2=-1).reshape(len(ids), -1, length)[:, 0].float().cpu()
    values = np.from_dlpack(own)
    is_additive = values.min(initial=0) < 0 or (mask.is_floating_point() and not values.any())
    # A mask that hides every token from itself says nothing about padding.
    return int(np.count_nonzero(values > -1e3 if is_additive else values)) or ids.numel()


def count_targets(targets: Tensor, ignore_index: int, class_weights: Tensor | None = None) -> Count:
    """The number of integer `targets` that are not ignored or, with `class_weights`, the sum of their weights."""
    if class_weights is not None:
        class_weights = class_weights.detach().float()
        if not class_weights.is_cpu:  # They may change, and reading them would make the host wait.
            targets = move(targets, class_weights.device)
    view = numpy_view(targets)
    if view is not None:
        kept = view != ignore_index
        if class_weights is None:
            return int(np.count_nonzero(kept))
        # Clipped, so that a class out of range is reported by the loss, in its own words.
        return float(np.from_dlpack(class_weights).take(view[kept], mode="clip").sum(dtype=np.float64))
    targets = targets.long()  # As bytes, the ignore index would wrap round, and indexing would take them for a mask.
    mask = targets != ignore_index
    if class_weights is None:
        return mask.sum()
    return (class_weights.to(targets.device, non_blocking=cuda.is_gpu(targets.device))[targets * mask] * mask).sum()
