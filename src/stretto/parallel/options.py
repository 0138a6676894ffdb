"""The options of `Trainer(parallel=...)`. With one process, none changes anything."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from torch import nn

from stretto import arguments
from stretto.errors import ConfigError
from stretto.time import TimeLike, TimeUnit, parse_time

Blocks = type[nn.Module] | Collection[type[nn.Module]] | Callable[[nn.Module], bool]


@dataclass(frozen=True, kw_only=True)
class _Options:
    timeout: TimeLike = "30min"

    def __post_init__(self) -> None:
        if parse_time(self.timeout, "timeout").unit is not TimeUnit.SECOND:
            raise ConfigError(f'timeout="{self.timeout}" is no clock time. Write, for example, timeout="30min".')

    @property
    def patience(self) -> timedelta:
        return timedelta(seconds=int(parse_time(self.timeout, "timeout")))


@dataclass(frozen=True, kw_only=True)
class DDP(_Options):
    """Data parallelism: every process holds the whole model, and the gradients are combined in each step.

    Args:
        timeout: How long a process waits for another that does not answer, before it raises an error.
    """


@dataclass(frozen=True, kw_only=True)
class FSDP(_Options):
    """Fully sharded data parallelism: every process holds a shard of the weights, gradients and optimizer state.

    The whole weights of one block at a time are gathered for the forward and backward passes.

    Args:
        blocks: Which modules are gathered as a unit: a class, a collection of classes, or a function that takes a
            module and returns a bool. By default they are the members of the outermost `ModuleList` and `Sequential`
            containers.
        timeout: How long a process waits for another that does not answer, before it raises an error.
    """

    blocks: Blocks | None = None


@dataclass(frozen=True)
class Mesh(_Options):
    """Combines replication, sharding and tensor parallelism.

    The number of processes must be `replicate * shard * tensor`. `Mesh()` is the same as `FSDP()`.

    Args:
        replicate: How many copies of the model there are.
        shard: How many processes each copy is sharded over, as under FSDP. By default it is as many as `replicate` and
            `tensor` leave.
        tensor: The size of each tensor-parallel group. Its processes have consecutive ranks and get the same data. Each
            computes a part of the layers in `plan`.
        plan: Which layers are split for tensor parallelism, and how. It is a dict whose keys are module names, in which
            `*` stands for one component, as in `"blocks.*.up"`. Each value is one of torch's parallel styles, or
            `"colwise"`, `"rowwise"`, `"colwise_gather_output"` or `"rowwise_split_input"`. By default it is the model's
            `tp_plan`, which Hugging Face models have.
        blocks: Which modules are gathered as a unit, as for `FSDP`.
        timeout: How long a process waits for another that does not answer, before it raises an error.
    """

    replicate: int = 1
    shard: int | None = None
    tensor: int = 1
    plan: Mapping[str, Any] | None = None
    blocks: Blocks | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("replicate", "tensor") if self.shard is None else ("replicate", "shard", "tensor"):
            object.__setattr__(self, name, arguments.count(getattr(self, name), f"Mesh's {name}"))
        plan = self.plan
        if plan is not None and not (isinstance(plan, Mapping) and all(isinstance(name, str) for name in plan)):
            raise ConfigError(f"Mesh's plan is {plan!r}. Map module names to styles: {{'blocks.*.up': 'colwise'}}.")


def mesh_shape(mesh: Mesh, processes: int) -> dict[str, int]:
    shard = mesh.shard or max(processes // (mesh.replicate * mesh.tensor), 1)
    if (needed := mesh.replicate * shard * mesh.tensor) != processes:
        raise ConfigError(
            f"Mesh(replicate={mesh.replicate}, shard={mesh.shard}, tensor={mesh.tensor}) needs "
            f"{needed if mesh.shard else f'a multiple of {mesh.replicate * mesh.tensor}'} processes, but there are "
            f"{processes}. Change the mesh, or the launch."
        )
    return {"replicate": mesh.replicate, "shard": shard, "tensor": mesh.tensor}


def as_options(parallel: Any) -> DDP | FSDP | Mesh:
    if isinstance(parallel, (DDP, FSDP, Mesh)):
        return parallel
    if parallel not in ("auto", "ddp", "fsdp"):
        raise ConfigError(f'parallel={parallel!r} is unknown. Use "auto", "ddp", "fsdp", or a DDP, FSDP or Mesh.')
    return FSDP() if parallel == "fsdp" else DDP()
