"""Counting and splitting batches, and `BatchSpec`, which replaces the defaults."""

import ctypes
import sys
from collections.abc import Callable, Mapping, Sequence, Sized
from dataclasses import dataclass, fields
from itertools import pairwise
from typing import Any, Literal, TypeGuard

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pack_sequence, unpack_sequence

from stretto import cuda
from stretto.data.batch import children, describe, find, is_pair, move, rebuild
from stretto.errors import ConfigError, DataError

Count = float | Tensor
"""A number where the data is on the host, and a tensor where reading it would make the host wait for the device."""

_INTEGERS = frozenset({torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.uint16, torch.uint32})


@dataclass(frozen=True, kw_only=True)
class BatchSpec:
    """How to count and split batches that the defaults misjudge. Each function that is left out keeps its default.

    Attributes:
        count_terms: `batch -> number` of terms that the loss is a mean of, or a dict of them by part. Tensors will do.
        count_tokens: `batch -> int`, called on the batch as loaded.
        count_samples: `batch -> int`, called on the batch as loaded.
        split: `(batch, parts) -> microbatches`, at most `parts` of them, for `grad_accum`. `"samples"` shares out the
            samples instead, and collates each microbatch by itself.
        targets: `batch -> targets`, for the loss and the metrics.
    """

    count_terms: Callable[[Any], Count | Mapping[str, Count]] | None = None
    count_tokens: Callable[[Any], int | Tensor] | None = None
    count_samples: Callable[[Any], int | Tensor] | None = None
    split: Callable[[Any, int], Sequence[Any]] | Literal["samples"] | None = None
    targets: Callable[[Any], Any] | None = None

    def __post_init__(self) -> None:
        for field in fields(self):
            given = getattr(self, field.name)
            if given is not None and not callable(given) and (field.name, given) != ("split", "samples"):
                other = ' or "samples"' * (field.name == "split")
                raise ConfigError(
                    f"BatchSpec({field.name}=...) takes a function of the batch{other}, but got {given!r}."
                )


def targets_of(batch: Any, spec: BatchSpec) -> Any:
    """None for a batch that has none."""
    return find(batch, "targets") if spec.targets is None else spec.targets(batch)


def is_integer(value: Any) -> TypeGuard[Tensor]:
    return isinstance(value, Tensor) and value.dtype in _INTEGERS


def on_host(tensor: Tensor) -> np.ndarray[Any, Any] | None:
    """A view of `tensor` if it lies in host memory, where looking costs nothing. It never copies or waits."""
    return np.from_dlpack(tensor) if type(tensor) is Tensor and tensor.is_cpu else None


def count_samples(batch: Any) -> int:
    """The length of the batch dimension: that of the inputs, or of the first tensor."""
    inputs = find(batch, "inputs")
    if type(inputs) is Tensor and inputs.ndim:
        return inputs.shape[0]
    if _is_plain_list(batch):
        return len(batch)
    if _pairs_records(batch):
        return len(inputs)
    targets = find(batch, "targets")
    if type(inputs) in (tuple, list) and isinstance(targets, (tuple, list, Tensor)):
        # Samples of different sizes, collated as a list, rather than several batched inputs.
        size = len(targets) if not isinstance(targets, Tensor) or targets.ndim else None
        if size == len(inputs) and len({_leading(item) for item in (*inputs, targets)}) > 1:
            return len(inputs)
    for node in (inputs, batch):
        if (size := _leading(node)) is not None:
            return size
    if isinstance(inputs, Sized) and not isinstance(inputs, (Tensor, np.ndarray)) and children(inputs) is None:
        return len(inputs)  # A class of the user's own, such as a batch of graphs.
    raise DataError(
        f"The samples can't be counted in the batch, which is {describe(batch)} with no batched tensor. "
        "Pass batch_spec=BatchSpec(count_samples=lambda batch: ...)."
    )


def _pairs_records(batch: Any) -> bool:
    """Whether `batch` is a list of samples with a list of one dict for each, as detection models take."""
    if not is_pair(batch) or not all(type(part) in (list, tuple) for part in batch):
        return False
    return len(batch[0]) == len(batch[1]) and all(isinstance(target, Mapping) for target in batch[1])


def _is_plain_list(node: Any) -> bool:
    return type(node) in (list, tuple) and bool(node) and all(isinstance(item, (str, int, float)) for item in node)


def _leading(node: Any) -> int | None:
    if isinstance(node, PackedSequence):
        return int(node.batch_sizes[0])
    if isinstance(node, (Tensor, np.ndarray)):
        return node.shape[0] if node.ndim else None
    if _is_plain_list(node):
        return len(node)
    return next((size for item in (children(node) or {}).values() if (size := _leading(item)) is not None), None)


def count_tokens(batch: Any) -> int | None:
    """The tokens that `attention_mask` leaves, else the elements of `input_ids` or of integer inputs, else None."""
    inputs = find(batch, "inputs")
    if type(inputs) is Tensor and is_pair(batch):
        return inputs.numel() if inputs.dtype in _INTEGERS else None
    for holder in (batch, inputs):
        items = children(holder) or {}
        mask = items.get("attention_mask")
        if isinstance(mask, Tensor) and mask.ndim <= 2:
            view = on_host(mask) if mask.dtype is not torch.bfloat16 else None
            return int(mask.count_nonzero() if view is None else np.count_nonzero(view))
        if isinstance(ids := items.get("input_ids"), Tensor):
            return _tokens_under(mask, ids) if isinstance(mask, Tensor) else ids.numel()
    if isinstance(inputs, PackedSequence):
        inputs = inputs.data
    return inputs.numel() if is_integer(inputs) else None


def _tokens_under(mask: Tensor, ids: Tensor) -> int:
    """The tokens that a mask of queries by keys lets attend to themselves. Padding is hidden as one or the other."""
    length = ids.shape[-1] if ids.ndim == 2 else 0
    if not length or mask.shape[-2] not in (1, length) or mask.shape[-1] < length or len(mask) not in (1, len(ids)):
        return ids.numel()
    pairs = mask.detach()[..., -length:].expand(len(ids), *mask.shape[1:-2], length, length)  # Less a cached prefix.
    own = pairs.diagonal(dim1=-2, dim2=-1).reshape(len(ids), -1, length)[:, 0].float().cpu()
    values = np.from_dlpack(own)
    is_additive = values.min(initial=0) < 0 or (mask.is_floating_point() and not values.any())
    # Where none does, the mask hides every token from itself, and says nothing of padding.
    return int(np.count_nonzero(values > -1e3 if is_additive else values)) or ids.numel()


def count_targets(targets: Tensor, ignore_index: int, class_weights: Tensor | None = None) -> Count:
    """How many integer `targets` are not ignored; with `class_weights`, the sum of their weights."""
    if class_weights is None and _surely_lacks(targets, ignore_index):
        return targets.numel()
    if class_weights is not None:
        class_weights = class_weights.detach().float()
        if not class_weights.is_cpu:  # They may change, and reading them would make the host wait.
            targets = move(targets, class_weights.device)
    view = on_host(targets)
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


def _surely_lacks(targets: Tensor, value: int) -> bool:
    """A search of a few targets' bytes on the host, which takes a tenth of the time that setting NumPy to work does."""
    if type(targets) is not Tensor or not targets.is_cpu or targets.dtype is not torch.int64:
        return False
    if (
        targets.layout is not torch.strided
        or targets.is_nested
        or not targets.is_contiguous()
        or targets.nbytes > 2**13
    ):
        return False
    return int(value).to_bytes(8, sys.byteorder, signed=True) not in ctypes.string_at(
        targets.data_ptr(), targets.nbytes
    )


def even_slices(samples: int, parts: int) -> list[slice]:
    size, larger = divmod(samples, parts := min(parts, samples))
    edges = [index * size + min(index, larger) for index in range(parts + 1)]
    return [slice(start, stop) for start, stop in pairwise(edges)]


def split_batch(batch: Any, parts: int, samples: int) -> list[Any]:
    """At most `parts` microbatches of nearly equal size, none empty, the larger ones first."""
    if min(parts, samples) <= 1:
        return [batch]
    slices = even_slices(samples, parts)
    if _is_plain_list(batch):
        return [batch[rows] for rows in slices]
    if _pairs_records(batch):
        return [rebuild(batch, {0: batch[0][rows], 1: batch[1][rows]}) for rows in slices]
    return [_rows(batch, rows, samples, top=True) for rows in slices]


def _rows(node: Any, rows: slice, samples: int, top: bool = False) -> Any:
    if isinstance(node, PackedSequence):
        return pack_sequence(unpack_sequence(node)[rows], enforce_sorted=False)
    if isinstance(node, (Tensor, np.ndarray)):
        if node.ndim and node.shape[0] == samples:
            return node[rows] if isinstance(node, np.ndarray) else _tensor_rows(node, rows)
        if not node.ndim or node.shape[0] == 1:
            return node  # It is broadcast over the batch.
        raise _cannot_split(f"it has {samples} samples but holds a tensor of shape {tuple(node.shape)}")
    items = children(node)
    if items is None:
        if top or callable(getattr(node, "to", None)):
            raise _cannot_split(f"it holds {describe(node)}")
        return node
    if not top and lists_samples(node, samples):
        return node[rows]
    return rebuild(node, {key: _rows(item, rows, samples) for key, item in items.items()})


def _tensor_rows(tensor: Tensor, rows: slice) -> Tensor:
    if tensor.layout is torch.strided:
        return tensor[rows]
    if tensor.layout is torch.jagged:
        return torch.nested.as_nested_tensor(list(tensor.unbind()[rows]), layout=torch.jagged)
    if tensor.layout in (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc):
        part = tensor.to_sparse().narrow_copy(0, rows.start, rows.stop - rows.start)
        return part.to_sparse(layout=tensor.layout)
    raise _cannot_split(f"it holds a {tensor.layout} tensor")


def lists_samples(node: Any, samples: int) -> bool:
    """Whether `node` has an item for each sample, such as a list of file names, and not batched fields."""
    return type(node) in (list, tuple) and len(node) == samples and any(_leading(item) != samples for item in node)


def _cannot_split(reason: str) -> DataError:
    return DataError(
        f"The batch can't be split for grad_accum, because {reason}. "
        'Pass batch_spec=BatchSpec(split="samples"), or BatchSpec(split=lambda batch, parts: [...]).'
    )
