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
    """Every process holds the whole model, and their gradients are added up once a step.

    Attributes:
        timeout: How long a process waits for one that has gone silent before it ends with an error.
    """


@dataclass(frozen=True, kw_only=True)
class FSDP(_Options):
    """Every process holds a share of the weights, gradients and optimizer state, and gathers one block at a time.

    Attributes:
        blocks: The modules that are gathered as a unit: a class, several, or a function `module -> bool`. By default,
            the members of the outermost `ModuleList`s and `Sequential`s.
        timeout: How long a process waits for one that has gone silent before it ends with an error.
    """

    blocks: Blocks | None = None


@dataclass(frozen=True)
class Mesh(_Options):
    """Lays the processes out as `replicate` x `shard` x `tensor`, the last over neighbours. `Mesh()` is `FSDP()`.

    Attributes:
        replicate: How many copies of the model there are.
        shard: How many processes share each copy, as under FSDP. None takes those that are left.
        tensor: How many processes take the same data, and each compute a part of the layers in the plan.
        plan: Maps module names, with `*` for one part, to torch's parallel styles, or to `"colwise"`, `"rowwise"`,
            `"colwise_gather_output"` or `"rowwise_split_input"`. By default the model's `tp_plan`.
        blocks: As for `FSDP`.
        timeout: How long a process waits for one that has gone silent before it ends with an error.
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
