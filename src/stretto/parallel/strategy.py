"""`Strategy`, the interface to every way of spreading a model over ranks, and the part that those ways share."""

import socket
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from datetime import timedelta
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from stretto import cuda
from stretto.errors import ConfigError
from stretto.parallel.channel import Channel
from stretto.parallel.devices import allocate
from stretto.parallel.failures import FailureReporter, Pulse
from stretto.parallel.groups import close_with, device_group, make_default_group, make_group
from stretto.parallel.shards import is_sharded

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

    def recomputing(self) -> AbstractContextManager[None]:
        """Inside it, a forward pass through many blocks is run again during the backward pass."""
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

    def total_over_shares(self, tensor: Tensor) -> Tensor:
        """As `total`, but tensor-parallel peers may hold different values, and each gets the sum of its own kind."""
        return self.total_over_processes(tensor)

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


class Grouped(Strategy):
    """The base of the strategies for several ranks.

    The run has process groups of its own, so that its collectives can't get mixed up with the user's.
    """

    _channel_type = Channel

    def __init__(self, device: torch.device, timeout: timedelta) -> None:
        super().__init__(device)
        if device.type == "mps":
            raise ConfigError('Several processes can\'t share work on MPS. Run one process, or pass device="cpu".')
        if cuda.is_gpu(device):
            cuda.runtime.set_device(device)
        if not dist.is_initialized():
            make_default_group(device, timeout)
        self.group = device_group(device, timeout)
        own = [make_group(device, timeout, "gloo") for _ in range(2)]
        self.channel, self.background = self._channel_type(own[0]), Channel(own[1])
        rank, size = self.channel.rank, self.channel.size
        self.topology = Topology(rank, size, data_rank=rank, data_size=size)
        close_with(self, own)
        on_gloo = [*own, self.group] if device.type == "cpu" else own
        self._failures = FailureReporter(on_gloo, self.background.gather(socket.gethostname()), timeout)
        self.pulse = self._failures.pulse

    def total_over_processes(self, tensor: Tensor) -> Tensor:
        tensor = tensor.to(self.device, copy=True)  # NCCL takes nothing from the host.
        dist.all_reduce(tensor, group=self.group)
        return tensor

    def everywhere(self, flag: Tensor) -> Tensor:
        return self.total_over_processes((~flag).int()) == 0

    def follow_leader(self, tensor: Tensor) -> None:
        if tensor.numel():  # As bytes, because the backends lack some types.
            sent = tensor.to(self.device)  # A model may keep a buffer on the host, which NCCL can't send.
            dist.broadcast(sent.view(-1).view(torch.uint8), self.leader, group=self.group)
            if sent is not tensor:
                tensor.copy_(sent)

    def reporting_failures(self) -> AbstractContextManager[None]:
        return self._failures.reported()

    def _broadcast_weights(self, modules: Mapping[str, nn.Module]) -> None:
        """Give every rank the parameters and buffers of rank 0, one tensor at a time, on whatever device they are."""
        tensors: dict[str, Tensor] = {}
        for prefix, module in modules.items():
            tensors.update((*module.named_parameters(prefix), *module.named_buffers(prefix)))
        for name, tensor in tensors.items():
            if is_lazy(tensor):
                raise ConfigError(
                    f"{name} has no values yet, so the processes can't be given the same ones. Initialise the "
                    "model, or run one batch through its lazy modules, before building the Trainer."
                )
        shapes = self.channel.gather({name: tensor.shape for name, tensor in tensors.items()})
        for name, tensor in tensors.items():
            alike = all(theirs.get(name) == tensor.shape for theirs in shapes)  # A cache may have grown apart.
            if alike and tensor.layout is torch.strided and not is_sharded(tensor) and not tensor.is_meta:
                received = tensor.detach().to(self.device, memory_format=torch.contiguous_format, copy=True)
                self.follow_leader(received)
                if self.channel.rank and not torch.equal(received.to(tensor.device), tensor):
                    tensor.detach().copy_(received)
