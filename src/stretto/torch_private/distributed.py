"""What torch keeps private about process groups, their store, device meshes and DTensors."""

from typing import Any

import torch.distributed as dist
from torch import Tensor

REDISTRIBUTE_LOGGER = "torch.distributed.tensor._redistribute"
"""The name of the logger that warns about gathering a DTensor."""

PARALLEL_LAYERS = ("torch.distributed.fsdp", "torch.distributed.tensor", "torch.nn.modules._functions")
"""The modules from which FSDP, tensor parallelism and SyncBatchNorm call their collectives."""


def open_groups() -> list[Any]:
    """Every process group that has not been destroyed, oldest first."""
    return list(dist.distributed_c10d._world.pg_map)


def default_store() -> Any:
    """The key-value store through which the default process group was set up."""
    return dist.distributed_c10d._get_default_store()


def groups_of_mesh(mesh: Any) -> dict[str, Any]:
    """The table in which a DeviceMesh keeps its process groups alive. It is not a copy."""
    return getattr(mesh, "_pg_registry", {})


def local(tensor: Tensor) -> Tensor:
    """This rank's shard of a DTensor, or any other tensor itself. Unlike `to_local`, it costs no autograd call."""
    return getattr(tensor, "_local_tensor", tensor)
