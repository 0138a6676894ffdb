"""Finds a batch's inputs and targets, copies a batch, and moves it to a device."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from stretto import cuda
from stretto.core.trees import PART_NAMES, Part, children, flatten, map_leaves, map_tensors, part_key, rebuild
from stretto.errors import DataError


def is_pair(batch: Any) -> bool:
    return isinstance(batch, (tuple, list)) and len(batch) == 2


def is_packed(node: Any) -> bool:
    """Whether `node` is a PackedSequence, which is one piece of data although it is a tuple."""
    return isinstance(node, PackedSequence)


def _fields(batch: Any) -> dict[Any, Any] | None:
    return None if is_packed(batch) else children(batch)


def key_of(batch: Any, part: Part) -> Any:
    """Where `batch` keeps its inputs or targets: an index, a key or a field name. None if it has no such part."""
    return part_key(type(batch), _fields(batch) or (), part)


def find(batch: Any, part: Part) -> Any:
    """The inputs or the targets of `batch`, or None. A batch that is not a container is its own inputs."""
    # This runs several times in every step, so the two usual kinds of batch are answered with no further call.
    if isinstance(batch, (tuple, list)) and len(batch) == 2:
        return batch[1 if part == "targets" else 0]
    fields = batch if type(batch) is dict else _fields(batch)
    if fields is None:
        return batch if part == "inputs" else None
    if isinstance(batch, (tuple, list)):
        return fields.get(part_key(type(batch), fields, part))
    for name in PART_NAMES[part]:
        if name in fields:
            return fields[name]
    return None


def replace(batch: Any, part: Part, value: Any) -> Any:
    """A new batch with `value` as its inputs or targets."""
    fields = _fields(batch)
    if fields is None and part == "inputs":
        return value
    if fields is None or (key := part_key(type(batch), fields, part)) is None:
        raise missing(batch, part)
    return rebuild(batch, fields | {key: value})


def missing(batch: Any, part: Part) -> DataError:
    return DataError(
        f"The {part} can't be found in the batch, which is {describe(batch)}. "
        f"Load (inputs, targets) pairs, or name the field one of: {', '.join(PART_NAMES[part])}."
    )


def describe(node: Any) -> str:
    """A few words on `node`, for an error message."""
    if isinstance(node, Tensor):
        return f"a tensor of shape {tuple(node.shape)}"
    if isinstance(node, (tuple, list)):
        return f"a {type(node).__name__} of {len(node)} item(s)"
    items = children(node)
    return f"a {type(node).__name__}" + ("" if items is None else f" with the fields {list(items)}")


def own_copy(tree: Any) -> Any:
    """`tree` with a copy of each tensor and array, for when the copy or the original may be written in place."""
    return map_leaves(_copy_leaf, tree)


def _copy_leaf(leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        return leaf.clone()
    return leaf.copy(order="K") if isinstance(leaf, np.ndarray) else leaf


def host_copy(tree: Any) -> Any:
    """`tree` with a CPU copy of each tensor. A view would keep its whole base alive, and be sent with it."""
    return map_tensors(lambda tensor: tensor.detach().to("cpu", copy=True), tree)


def is_strided(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and not tensor.is_nested


def compact(tensor: Tensor) -> Tensor:
    """`tensor`, or a copy if it has gaps or overlaps. Pinning takes in a view's whole span, and refuses an overlap."""
    if not is_strided(tensor) or tensor.is_contiguous():
        return tensor
    return tensor if torch.empty_like(tensor, device="meta").stride() == tensor.stride() else tensor.clone()


def move(tree: Any, device: torch.device, copy: Callable[[Tensor], Tensor] | None = None) -> Any:
    """`tree` on `device`. If `copy` is given, it moves each tensor. A copy to a GPU is queued, and not waited for."""
    queued = cuda.is_gpu(device)  # Only CUDA: a queued copy to MPS may read its source after that has been freed.
    leaves, layout = flatten(tree, is_packed)  # A PackedSequence's own `to` keeps its sizes on the host.
    for position, leaf in enumerate(leaves):
        if isinstance(leaf, Tensor):
            leaves[position] = leaf.to(device, non_blocking=queued) if copy is None else copy(leaf)
        elif callable(getattr(leaf, "to", None)):  # Such as a batch of graphs.
            leaves[position] = leaf.to(device)
    return layout.unflatten(leaves)
