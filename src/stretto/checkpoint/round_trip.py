"""Takes state through the checkpoint's encoding and back, to refuse what would not return the same.

A file holds a tensor's bits as they are, so tensors are neither copied nor read, and the cost is that of their number.
"""

import json
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from stretto.checkpoint.codec import Path, decode, encode, filed_under
from stretto.checkpoint.pieces import place_of
from stretto.checkpoint.tensor_file import check_storable
from stretto.errors import CheckpointError
from stretto.parallel import shards


def round_trip(state: Any, parameters: Mapping[str, Tensor]) -> Any:
    """`state` as a resume would read it. A tensor that would lose its class or its sharding is an empty stand-in.

    A file holds a tensor's bits as they are, so tensors are neither copied nor read.
    """
    tensors: list[Tensor] = []

    def put(path: Path, tensor: Tensor) -> str:
        check_storable(shards.local(tensor), "/".join(path))
        if shards.is_sharded(tensor):
            place_of(tensor, "/".join(path))
        tensors.append(tensor)
        return str(len(tensors) - 1)

    def get(path: Path, key: str) -> Tensor:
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


def _changed(before: Any, after: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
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
