"""Works with DTensors, of which each rank holds a shard. A plain tensor counts as its own only shard."""

import logging
import math
import sys
from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate, product
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from stretto.torch_private.distributed import REDISTRIBUTE_LOGGER
from stretto.torch_private.distributed import local as local

_READS = {"item", "tolist", "__float__", "__int__", "__bool__"}


class Box(NamedTuple):
    """A block of a whole tensor, which begins at `offsets` there and at `local_offsets` in a process's own tensor."""

    offsets: Sequence[int]
    sizes: Sequence[int]
    local_offsets: Sequence[int]


def is_sharded(tensor: object) -> bool:
    module = sys.modules.get("torch.distributed.tensor")  # It is slow to import, and without it there are no shards.
    return module is not None and isinstance(tensor, module.DTensor)


def boxes(tensor: Any) -> list[Box]:
    """Where this rank's shard lies in the whole tensor. Raises ValueError if it is no slice, as a partial sum isn't."""
    mesh, cuts = tensor.device_mesh, [list[tuple[int, int, int]]() for _ in tensor.shape]
    for placement, count, index in zip(tensor.placements, mesh.shape, mesh.get_coordinate(), strict=True):
        if hasattr(placement, "dim"):
            cuts[placement.dim].append((int(getattr(placement, "split_factor", 1)), count, index))
        elif not placement.is_replicate():
            raise ValueError(f"its placement is {placement!r}")
    runs = [_runs(size, tuple(dim_cuts)) for size, dim_cuts in zip(tensor.shape, cuts, strict=True)]
    found = [Box(*([run[field] for run in corner] for field in range(3))) for corner in product(*runs)]
    if sum(math.prod(box.sizes) for box in found) != local(tensor).numel():
        raise ValueError(f"its local shape {tuple(local(tensor).shape)} doesn't follow from {tensor.placements}")
    return found


@lru_cache(maxsize=1024)
def _runs(size: int, cuts: tuple[tuple[int, int, int], ...]) -> list[tuple[int, int, int]]:
    """The start, length and local start of each run of indices that one dimension is left with.

    A strided shard takes its share of each of `factor` chunks. A plain one is the case of one chunk.
    """

    def chunk(indices: Any, count: int, index: int) -> Any:  # As torch.chunk cuts.
        length = -(-len(indices) // count)
        return indices[index * length : (index + 1) * length]

    held: Any = np.arange(size)
    for factor, count, index in cuts:
        held = np.concatenate([chunk(chunk(held, factor, part), count, index) for part in range(factor)])
    runs = [run for run in np.split(held, np.flatnonzero(np.diff(held) != 1) + 1) if len(run)]
    return [(int(run[0]), len(run), at) for run, at in zip(runs, accumulate(map(len, runs), initial=0), strict=False)]


def is_first_replica(tensor: Any) -> bool:
    """True on exactly one of the processes that hold the same boxes.

    A layer that no plan splits lies on a slice of the mesh. The other slices hold copies of the first process's.
    """
    places = zip(tensor.placements, tensor.device_mesh.get_coordinate(), strict=True)
    is_first = not any(index for placement, index in places if placement.is_replicate())
    return is_first and 0 in tensor.device_mesh.mesh.flatten().tolist()


def groups_cutting(tensor: Any, first_dim: int = 0) -> list[Any]:
    """The process groups over which the tensor is sharded, in its dimensions from `first_dim` on."""
    placements = enumerate(tensor.placements if is_sharded(tensor) else ())
    return [
        tensor.device_mesh.get_group(axis)
        for axis, placement in placements
        if getattr(placement, "dim", -1) >= first_dim
    ]


def block(tensor: Tensor, offsets: Sequence[int], sizes: Sequence[int]) -> Tensor:
    return tensor[tuple(slice(start, start + size) for start, size in zip(offsets, sizes, strict=True))]


def from_local(own: Tensor, like: Any) -> Tensor:
    """A tensor that is sharded as `like` is, of which this process holds `own`."""
    from torch.distributed.tensor import DTensor

    own = own.to(like.device)
    return DTensor.from_local(own, like.device_mesh, like.placements, shape=like.shape, stride=like.stride())


def shard_like(like: Tensor, tensor: Tensor) -> Tensor:
    """This rank's shard of a whole `tensor`, as a DTensor that is sharded as `like` is."""
    own = tensor.new_empty(local(like).shape)
    for box in boxes(like):
        block(own, box.local_offsets, box.sizes).copy_(block(tensor, box.offsets, box.sizes))
    return from_local(own, like)


def whole(tensor: Any) -> Tensor:
    """The whole tensor, gathered from all ranks. Every rank must call it."""
    if not is_sharded(tensor):
        return tensor.detach()  # type: ignore[no-any-return]
    log = logging.getLogger(REDISTRIBUTE_LOGGER)
    log.addFilter(_is_no_advice)
    try:
        return tensor.detach().full_tensor()  # type: ignore[no-any-return]
    finally:
        log.removeFilter(_is_no_advice)


def _is_no_advice(record: logging.LogRecord) -> bool:
    """torch warns that a tensor which is cut twice takes two gathers, and may be inconsistent. Only sums can be."""
    return not str(record.msg).startswith("While redistributing")


class WholeNumbers(TorchFunctionMode):
    """Inside it, `weight.norm().item()` gives the whole tensor's norm. torch would give that of this rank's shard."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_read = getattr(func, "__name__", "") in _READS and is_sharded(args[0])
        if is_read and any(placement.is_partial() for placement in args[0].placements):
            args = whole(args[0]), *args[1:]
        return func(*args, **(kwargs or {}))


def identity(tensor: Tensor) -> object:
    """Equal for two live tensors only if they are the same numbers in the same memory, as tied weights are."""
    if type(tensor) not in (Tensor, torch.nn.Parameter) or tensor.layout is not torch.strided or not tensor.numel():
        return id(tensor)
    return tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
