"""What the loop asks of a way to spread a model over processes. The base class is the way for one process."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor, nn

from stretto.parallel.allocating import allocate
from stretto.parallel.channel import Channel
from stretto.parallel.pulse import Pulse

T = TypeVar("T")


@dataclass(frozen=True)
class Topology:
    """A process's place in the job. Files and messages go by `rank`; batches and random draws go by `data_rank`.

    Attributes:
        rank, size: Its number among all the processes, and how many they are.
        data_rank, data_size: Which share of each batch it takes, and how many shares there are.
    """

    rank: int = 0
    size: int = 1
    data_rank: int = 0
    data_size: int = 1

    @property
    def peers(self) -> int:
        """The tensor-parallel size: how many neighbouring ranks take the same data and split layers between them."""
        return self.size // self.data_size

    def per_share(self, per_process: Sequence[T]) -> list[T]:
        """Given a value for each rank, keep one for each data-parallel rank."""
        return list(per_process[:: self.peers])


class Strategy:
    """What the step and the loop ask of a way to spread a model over ranks. This base class is for one process.

    Attributes:
        channel: For the training thread's agreements.
        background: For those of the thread that writes checkpoints.
        pulse: For the thread that watches for stalls. One process has none.
        sharded: Whether each process holds only a piece of each parameter.
        mesh_shape: If so, the sizes of the mesh's dimensions, by name.
        lockstep: Whether a training pass holds collectives, so that all processes must run equally many.
        gradient_factor: What a loss is multiplied by, to make up for a reduction that averages.
        leader: The first process that has data in this step. Its buffers are the ones that all keep.
    """

    sharded = False
    mesh_shape: dict[str, int] | None = None
    lockstep = False
    gradient_factor = 1
    leader = 0
    pulse: Pulse | None = None

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.topology = Topology()
        self.channel, self.background = Channel(), Channel()

    def place(self, modules: Mapping[str, nn.Module]) -> dict[Tensor, Tensor]:
        """Put the modules on the device, equal everywhere. Returns the parameters that were replaced, and by what.

        Tensors on the meta device get memory, and no values.
        """
        for module in modules.values():
            allocate(module, self.device)
            module.to(self.device)
        return {}

    def check_plan(self, run_pass: Callable[[], None]) -> None:
        """Raise if tensor parallelism changes the model's results.

        `run_pass` must leave the model unchanged, and draw the same random numbers each time.
        """

    def begin_phase(self, name: str | None) -> None:
        """Called before a phase's passes, because each phase trains parameters of its own."""

    def before_microbatch(self, last: bool) -> None:
        """Called before each microbatch. DDP reduces gradients in a step's last one, and FSDP in every one."""

    def filling(self) -> AbstractContextManager[None]:
        """Inside it, a rank with no data runs a pass only to take part in the collectives."""
        return nullcontext()

    def finish_gradients(self) -> None:
        """Leave the sum over all processes in the gradients."""

    def release(self) -> None:
        """Shard the model again after a forward pass that no backward pass follows."""

    def gathered(self, modules: Iterable[nn.Module]) -> AbstractContextManager[None]:
        """Inside it the modules are whole, so that each process can call them as often as it likes."""
        return nullcontext()

    def close(self) -> None:
        """Free the hooks and buffers that training needed. The next step makes them again."""

    def total(self, tensor: Tensor) -> Tensor:
        """The sum over the shares of the data, on the device. Processes that take the same share count once."""
        return self.total_over_processes(
            torch.zeros_like(tensor) if self.topology.rank % self.topology.peers else tensor
        )

    def total_over_processes(self, tensor: Tensor) -> Tensor:
        return tensor

    def gather_shares(self, value: T) -> list[T]:
        """A `value` for each share of the data, in order. Tensors in it must be on the CPU."""
        is_first = not self.topology.rank % self.topology.peers
        return self.topology.per_share(self.channel.gather(value if is_first else None))  # type: ignore[arg-type]

    def everywhere(self, flag: Tensor) -> Tensor:
        """Whether a device boolean is true on all processes."""
        return flag

    def follow_leader(self, tensor: Tensor) -> None:
        """Overwrite `tensor` with its value on the rank `leader`."""

    def reporting_failures(self) -> AbstractContextManager[None]:
        """Inside it, one process's error becomes what the others raise when they lose touch with it."""
        return nullcontext()
