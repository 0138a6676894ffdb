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
    """Where a process stands. Files and messages go by its `rank`; batches and random draws go by its `data_rank`.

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
        """How many processes take each share. They are neighbours, and split layers between them."""
        return self.size // self.data_size

    def per_share(self, per_process: Sequence[T]) -> list[T]:
        """Of one value from each process, one for each share of the data."""
        return list(per_process[:: self.peers])


class Strategy:
    """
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
        """Raise if split layers change the model. `run_pass` must leave no trace, and draw alike each time."""

    def begin_phase(self, name: str | None) -> None:
        """Each phase trains parameters of its own."""

    def before_microbatch(self, last: bool) -> None:
        """Whole gradients are reduced in the last microbatch of a step, and sharded ones in each."""

    def filling(self) -> AbstractContextManager[None]:
        """Inside it, a pass is run only for its collectives."""
        return nullcontext()

    def finish_gradients(self) -> None:
        """Leave the sum over all processes in the gradients."""

    def release(self) -> None:
        """Return the model to its resting state, after a forward pass with no backward pass."""

    def gathered(self, modules: Iterable[nn.Module]) -> AbstractContextManager[None]:
        """Inside it the modules are whole, so that each process can call them as often as it likes."""
        return nullcontext()

    def close(self) -> None:
        """Let go of what training needed. The next step takes it up again."""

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
        """Overwrite `tensor` with the leader's."""

    def reporting_failures(self) -> AbstractContextManager[None]:
        """Inside it, one process's error becomes what the others raise when they lose touch with it."""
        return nullcontext()
