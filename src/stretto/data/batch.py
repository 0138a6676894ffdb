"""The structure of a batch: any nesting of tensors, sequences, mappings and dataclasses."""

import copy
import dataclasses
from collections import UserList, deque
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from stretto import cuda
from stretto.errors import DataError

Part = Literal["inputs", "targets"]

_SEQUENCES = (tuple, list, deque, UserList)

_NAMES: dict[Part, tuple[str, ...]] = {
    "inputs": (
        "inputs",
        "input_ids",
        "pixel_values",
        "input_values",
        "input_features",
        "input",
        "images",
        "image",
        "x",
    ),
    "targets": ("labels", "targets", "label", "target", "y"),
}


def is_pair(batch: Any) -> bool:
    return isinstance(batch, (tuple, list)) and len(batch) == 2


def children(node: Any) -> dict[Any, Any] | None:
    """A container's items by key, index or field name. None for anything else."""
    if isinstance(node, _SEQUENCES):
        return dict(enumerate(node))
    if isinstance(node, Mapping):
        return dict(node.items())
    if dataclasses.is_dataclass(node) and not isinstance(node, type):
        return {field.name: getattr(node, field.name) for field in dataclasses.fields(node)}
    return None


def _parts(node: Any) -> dict[Any, Any] | None:
    """As `children`, but a PackedSequence, though a tuple, is one piece of data."""
    return None if isinstance(node, PackedSequence) else children(node)


def rebuild(node: Any, items: dict[Any, Any]) -> Any:
    """A new container like `node` that holds `items`. `node` is left as it was."""
    if isinstance(node, _SEQUENCES):
        return type(node)(*items.values()) if hasattr(node, "_fields") else type(node)(items.values())
    if isinstance(node, MutableMapping):
        # A copy keeps what else the mapping carries, such as a BatchEncoding's offsets. Other classes may share their
        # storage with a shallow copy.
        if isinstance(node, dict) or hasattr(node, "__copy__"):
            twin = copy.copy(node)
            for key, value in items.items():
                twin[key] = value
            return twin
        return items
    if isinstance(node, Mapping):
        return items
    twin = copy.copy(node)
    for name, value in items.items():
        object.__setattr__(twin, name, value)  # The dataclass may be frozen.
    return twin


def tensors_in(node: Any) -> Iterator[Tensor]:
    if isinstance(node, Tensor):
        yield node
    else:
        for child in (children(node) or {}).values():
            yield from tensors_in(child)


def map_tensors(function: Callable[[Tensor], Any], node: Any) -> Any:
    """`node` with `function` applied to each tensor in it."""
    if isinstance(node, Tensor):
        return function(node)
    items = children(node)
    return node if items is None else rebuild(node, {key: map_tensors(function, item) for key, item in items.items()})


def own_copy(node: Any) -> Any:
    """`node` with a copy of each tensor and array, for when it or the original may be written in place."""
    if isinstance(node, Tensor):
        return node.clone()
    if isinstance(node, np.ndarray):
        return node.copy(order="K")
    items = children(node)
    return node if items is None else rebuild(node, {key: own_copy(item) for key, item in items.items()})


def host_copy(node: Any) -> Any:
    """`node` with a CPU copy of each tensor. A view would keep, or be sent with, all that it is a view of."""
    return map_tensors(lambda tensor: tensor.detach().to("cpu", copy=True), node)


def is_strided(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and not tensor.is_nested


def compact(tensor: Tensor) -> Tensor:
    """`tensor`, or a copy if it has gaps or overlaps. Pinning takes in a view's whole span, and refuses an overlap."""
    if not is_strided(tensor) or tensor.is_contiguous():
        return tensor
    return tensor if torch.empty_like(tensor, device="meta").stride() == tensor.stride() else tensor.clone()


def move(node: Any, device: torch.device, copy: Callable[[Tensor], Tensor] | None = None) -> Any:
    """`node` on `device`, each tensor by `copy` if that is given. A copy to a GPU is queued, not waited for."""
    if isinstance(node, Tensor):  # Only CUDA: a queued copy to MPS may read its source after that has been freed.
        return node.to(device, non_blocking=cuda.is_gpu(device)) if copy is None else copy(node)
    items = _parts(node)  # A PackedSequence's own `to` keeps its sizes on the host.
    if items is not None:
        return rebuild(node, {key: move(item, device, copy) for key, item in items.items()})
    return node.to(device) if callable(getattr(node, "to", None)) else node  # A graph batch, say.


def key_of(batch: Any, part: Part) -> Any:
    """Where `batch` keeps its inputs or targets: an index, a key or a field name. None if it has no such part."""
    if is_pair(batch):
        return int(part == "targets")
    items = _parts(batch) or {}
    if isinstance(batch, (tuple, list)):
        names = getattr(batch, "_fields", ())
        named = next((names.index(name) for name in _NAMES[part] if name in names), None)
        return 0 if named is None and part == "inputs" and items else named
    return next((name for name in _NAMES[part] if name in items), None)


def find(batch: Any, part: Part) -> Any:
    """The inputs or the targets of `batch`, or None. A batch that is no container is its own inputs."""
    if is_pair(batch):
        return batch[1 if part == "targets" else 0]
    items = _parts(batch)
    if items is None:
        return batch if part == "inputs" else None
    return items.get(key_of(batch, part))


def replace(batch: Any, part: Part, value: Any) -> Any:
    """A new batch with `value` as its inputs or targets."""
    items, key = _parts(batch), key_of(batch, part)
    if items is None and part == "inputs":
        return value
    if items is None or key is None:
        raise missing(batch, part)
    return rebuild(batch, items | {key: value})


def missing(batch: Any, part: Part) -> DataError:
    return DataError(
        f"The {part} can't be found in the batch, which is {describe(batch)}. "
        f"Load (inputs, targets) pairs, or name the field one of: {', '.join(_NAMES[part])}."
    )


def describe(node: Any) -> str:
    """A few words on `node`, for an error message."""
    if isinstance(node, Tensor):
        return f"a tensor of shape {tuple(node.shape)}"
    if isinstance(node, (tuple, list)):
        return f"a {type(node).__name__} of {len(node)} item(s)"
    items = children(node)
    return f"a {type(node).__name__}" + ("" if items is None else f" with the fields {list(items)}")
