"""Encodes state as strict JSON with its tensors taken out, and checks that it would decode to the same state.

Only the types listed here can be stored. Nothing is ever pickled or imported.
"""

import base64
import json
import math
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from datetime import timedelta
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from stretto.checkpoint.tensor_file import check_storable, place_of
from stretto.errors import CheckpointError
from stretto.parallel import shards
from stretto.time import Time, Timestamp
from stretto.torch_private.tensors import sparse_indices, sparse_values

KeyPath = tuple[str, ...]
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


def encode(value: Any, put: Callable[[KeyPath, Tensor], str], path: KeyPath = (), strides: bool = True) -> Any:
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


def decode(tree: Any, get: Callable[[KeyPath, str], Tensor], path: KeyPath = ()) -> Any:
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


def filed_under(path: KeyPath, parameters: Mapping[str, Tensor]) -> Tensor | None:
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


def round_trip(state: Any, parameters: Mapping[str, Tensor]) -> Any:
    """`state` as a resume would read it. A tensor that would lose its class or its sharding is an empty stand-in.

    A file holds a tensor's bits as they are, so tensors are neither copied nor read.
    """
    tensors: list[Tensor] = []

    def put(path: KeyPath, tensor: Tensor) -> str:
        check_storable(shards.local(tensor), "/".join(path))
        if shards.is_sharded(tensor):
            place_of(tensor, "/".join(path))
        tensors.append(tensor)
        return str(len(tensors) - 1)

    def get(path: KeyPath, key: str) -> Tensor:
        tensor, like = tensors[int(key)], filed_under(path, parameters)
        is_plain = type(shards.local(tensor)) in (Tensor, nn.Parameter) or nn.parameter.is_lazy(tensor)
        if is_plain and (not shards.is_sharded(tensor) or _sharding(tensor) == _sharding(like)):
            return tensor
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")

    return decode(json.loads(json.dumps(encode(state, put), allow_nan=False)), get)


def check_returns(state: Any, parameters: Mapping[str, Tensor], may_be_gathered: bool = False) -> None:
    """Raise, naming its path, if a value would come back from a checkpoint as something else."""
    for path, value in _changed(state, round_trip(state, parameters)):
        if not shards.is_sharded(value) or type(shards.local(value)) not in (Tensor, nn.Parameter):
            kind = type(shards.local(value)).__name__
            problem = f"a {kind}, which would not come back as one. Have state_dict() return plain values and tensors"
        elif may_be_gathered:
            continue
        else:
            problem = (
                "sharded, but would come back whole, since it is not kept under a parameter that is sharded in the "
                "same way. Use DDP, or an optimizer that keeps such tensors in its state for each parameter"
            )
        raise CheckpointError(
            f"The state at {'/'.join(path)} is {problem}. Without a run_dir nothing is saved, and it can stay."
        )


def _sharding(tensor: Any) -> object:
    return (tensor.shape, tensor.placements) if shards.is_sharded(tensor) else None


def _changed(before: Any, after: Any, path: KeyPath = ()) -> Iterator[tuple[KeyPath, Any]]:
    if isinstance(before, Tensor):
        if after.is_meta:
            yield path, before
    elif isinstance(before, Mapping):
        for (key, item), other in zip(before.items(), after.values(), strict=True):
            yield from _changed(item, other, (*path, str(key)))
    elif isinstance(before, (list, tuple, deque)):
        for index, pair in enumerate(zip(before, after, strict=True)):
            yield from _changed(*pair, (*path, str(index)))
    elif type(before).__module__.startswith("numpy") and type(after) is not type(before):  # A masked array, say.
        yield path, before
