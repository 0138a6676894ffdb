"""What the loop asks of a way to spread a model over processes. The base class is the way for one process."""

from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from stretto.parallel.allocating import allocate
from stretto.parallel.channel import Channel
from stretto.parallel.pulse import Pulse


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


class Strategy:
    """
    Attributes:
        channel: For the training thread's agreements.
        background: For those of the thread that writes checkpoints.
        pulse: For the thread that watches for stalls. One process has none.
        sharded: Whether each process holds only some rows of each parameter.
        lockstep: Whether a training pass holds collectives, so that all processes must run equally many.
        gradient_factor: What a loss is multiplied by, to make up for a reduction that averages.
        leader: The first process that has data in this step. Its buffers are the ones that all keep.
    """

    sharded = False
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

    def begin_phase(self, name: str | None) -> None:
        """Each phase trains parameters of its own."""

    def before_microbatch(self, last: bool) -> None:
        """Gradients are reduced in the last microbatch of a step, and in no other."""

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
        """The sum over all processes, on the device."""
        return tensor

    def everywhere(self, flag: Tensor) -> Tensor:
        """Whether a device boolean is true on all processes."""
        return flag

    def follow_leader(self, tensor: Tensor) -> None:
        """Overwrite `tensor` with the leader's."""

    def reporting_failures(self) -> AbstractContextManager[None]:
        """Inside it, one process's error becomes what the others raise when they lose touch with it."""
        return nullcontext()
