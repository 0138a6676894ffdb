"""State as strict JSON, with its tensors taken out. Only the types listed here exist: nothing is ever imported."""

import base64
import math
from collections import deque
from collections.abc import Callable, Mapping
from datetime import timedelta
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stretto.errors import CheckpointError
from stretto.parallel import shards
from stretto.time import Time, Timestamp
from stretto.torch_private.tensors import sparse_indices, sparse_values

Path = tuple[str, ...]
"""The keys and indices that lead to a value."""

_COLLECTIONS: dict[str, type] = {"tuple": tuple, "set": set, "frozenset": frozenset}
_CONSTANTS = {
    str(constant): constant
    for constant in vars(torch).values()
    if type(constant) in (torch.dtype, torch.layout, torch.memory_format)
}
_STORABLE = (
    "numbers, strings, bytes, None, tensors, dtypes, NumPy arrays, Time, Timestamp, timedelta, and lists, tuples, "
    "sets, deques and dicts of these"
)


def encode(value: Any, put: Callable[[Path, Tensor], str], path: Path = (), strides: bool = True) -> Any:
    """`value` as JSON can hold it. `put` takes each dense tensor, and returns the key that it is stored under."""

    def encode_all(items: Any) -> list[Any]:
        return [encode(item, put, (*path, str(index)), strides) for index, item in enumerate(items)]

    if isinstance(value, (np.ndarray, np.generic)) and value.dtype.kind in "biufc":
        data = torch.from_numpy(np.frombuffer(value.tobytes(), np.uint8).copy())
        shape = list(value.shape) if isinstance(value, np.ndarray) else None
        return {"$": "numpy", "dtype": value.dtype.str, "shape": shape, "key": put(path, data)}
    if value is None or isinstance(value, (bool, int, str)):
        return value
    if isinstance(value, float):
        return value if math.isfinite(value) else {"$": "float", "value": repr(value)}
    if isinstance(value, Tensor) and value.layout is torch.strided and not value.is_quantized:
        if value.is_complex():
            return {"$": "complex", "key": put(path, torch.view_as_real(value.detach().resolve_conj()))}
        layout = {"strides": list(value.stride())} if strides and _has_own_layout(value) else {}
        return {"$": "tensor", "key": put(path, value), **layout}
    if isinstance(value, Tensor) and value.is_sparse:
        parts = encode_all([sparse_indices(value), sparse_values(value)])
        return {"$": "sparse", "parts": parts, "shape": list(value.shape), "coalesced": value.is_coalesced()}
    if isinstance(value, Mapping):
        items = [(key, encode(item, put, (*path, str(key)), strides)) for key, item in value.items()]
        if all(isinstance(key, str) and key != "$" for key in value):
            return dict(items)
        return {"$": "dict", "keys": encode_all(value), "values": [item for _, item in items]}
    if isinstance(value, list):
        return encode_all(value)
    if isinstance(value, deque):
        return {"$": "deque", "items": encode_all(value), "maxlen": value.maxlen}
    for tag, kind in _COLLECTIONS.items():
        if type(value) is kind or (kind is tuple and isinstance(value, torch.Size)):
            return {"$": tag, "items": encode_all(value)}
    if isinstance(value, bytes):
        return {"$": "bytes", "value": base64.b64encode(value).decode()}
    if isinstance(value, Time):
        return {"$": "time", "value": value.value, "unit": value.unit.value}
    if isinstance(value, Timestamp):
        return {"$": "timestamp", "value": value.state_dict()}
    if isinstance(value, timedelta):
        return {"$": "timedelta", "value": [value.days, value.seconds, value.microseconds]}
    if isinstance(value, (torch.dtype, torch.layout, torch.memory_format)):
        return {"$": "torch", "value": str(value)}
    if isinstance(value, torch.device):
        return {"$": "device", "value": str(value)}
    if isinstance(value, Tensor):
        raise CheckpointError(
            f"The state at {'/'.join(path)} is a {value.layout} tensor of {value.dtype}, which can't be stored. Keep "
            "it dense or as sparse COO or, if it never changes, in a buffer with persistent=False."
        )
    raise CheckpointError(
        f"The state at {'/'.join(path)} is a {type(value).__name__}, which can't be stored: nothing is ever pickled. "
        f"Have its state_dict() return {_STORABLE}."
    )


def decode(tree: Any, get: Callable[[Path, str], Tensor], path: Path = ()) -> Any:
    """The inverse of `encode`. `get` fetches a tensor by its key."""

    def decode_all(items: Any) -> list[Any]:
        return [decode(item, get, (*path, str(index))) for index, item in enumerate(items)]

    if isinstance(tree, list):
        return decode_all(tree)
    if not isinstance(tree, dict):
        return tree
    match tree.get("$"):
        case None:
            return {key: decode(item, get, (*path, key)) for key, item in tree.items()}
        case "dict":
            pairs = zip(decode_all(tree["keys"]), tree["values"], strict=True)
            return {key: decode(item, get, (*path, str(key))) for key, item in pairs}
        case "tensor":
            return _laid_out(get(path, tree["key"]), tree.get("strides"))
        case "torch" if tree["value"] in _CONSTANTS:
            return _CONSTANTS[tree["value"]]
        case "device":
            return torch.device(tree["value"])
        case "complex":
            return torch.view_as_complex(get(path, tree["key"]))
        case "sparse":
            indices, values = decode_all(tree["parts"])
            shape, coalesced = tree["shape"], tree["coalesced"]
            return torch.sparse_coo_tensor(indices, values, shape, is_coalesced=coalesced, check_invariants=True)
        case "numpy" if np.dtype(tree["dtype"]).kind in "biufc":
            flat = np.frombuffer(np.from_dlpack(get(path, tree["key"])).tobytes(), tree["dtype"])
            return flat[0] if tree["shape"] is None else flat.reshape(tree["shape"]).copy()
        case "float":
            return float(tree["value"])
        case "deque":
            return deque(decode_all(tree["items"]), tree["maxlen"])
        case "tuple" | "set" | "frozenset" as tag:
            return _COLLECTIONS[tag](decode_all(tree["items"]))
        case "bytes":
            return base64.b64decode(tree["value"])
        case "time":
            return Time(tree["value"], tree["unit"])
        case "timestamp":
            return Timestamp.from_state_dict(tree["value"])
        case "timedelta":
            return timedelta(*tree["value"])
    raise CheckpointError(
        f"The checkpoint holds a value of the unknown type {str(tree['$'])[:80]!r} at {'/'.join(path)}, and nothing is "
        "imported because a file says so. Use a checkpoint that Stretto wrote."
    )


def filed_under(path: Path, parameters: Mapping[str, Tensor]) -> Tensor | None:
    """The parameter whose name is in a value's path. A tensor of the same shape is read back with its sharding."""
    if path[:1] == ("other_modules",):  # A companion's tensors may have the same names as the model's.
        return parameters.get("".join(path[1:3]))
    return next((parameters[step] for step in reversed(path) if step in parameters), None)


def _has_own_layout(tensor: Tensor) -> bool:
    """Whether its strides are worth keeping: they decide the order of sums, and so the bits of what follows."""
    if type(tensor) not in (Tensor, torch.nn.Parameter) or tensor.is_contiguous():
        return False
    reach = 1
    for stride, size in sorted(zip(tensor.stride(), tensor.shape, strict=True)):
        if size > 1 and stride < reach:  # Its elements share memory, so it couldn't be filled.
            return False
        reach += stride * (size - 1)
    return True


def _laid_out(tensor: Tensor, strides: list[int] | None) -> Tensor:
    if strides is None or shards.is_sharded(tensor) or tensor.stride() == tuple(strides):
        return tensor
    return tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)
