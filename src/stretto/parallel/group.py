"""Joining the other processes, and what both ways of working with them share."""

import atexit
import os
import time
import traceback
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from stretto.errors import ConfigError, StrettoError
from stretto.parallel.channel import Channel
from stretto.parallel.rendezvous import make_default_group
from stretto.parallel.shards import is_sharded
from stretto.parallel.strategy import Strategy, Topology

# torch raises these in the same class as a broken connection, though no process has been lost.
_NCCL_OWN_FAULTS = ("ncclInvalidUsage", "ncclInvalidArgument", "ncclUnhandledCudaError")
_SHARED_GPU = ("Duplicate GPU", "using the same GPU")


def process_count() -> int:
    """The size of the process group that exists, or of the one that the launcher has asked for."""
    if dist.is_available() and dist.is_initialized():
        return int(dist.get_world_size())
    return int(os.environ.get("WORLD_SIZE", "1"))


class Grouped(Strategy):
    """Several processes. The run has groups of its own, so it can't get in the way of the user's collectives."""

    _channel_type = Channel

    def __init__(self, device: torch.device, timeout: timedelta) -> None:
        super().__init__(device)
        if device.type == "mps":
            raise ConfigError('Several processes can\'t share work on MPS. Run one process, or pass device="cpu".')
        if device.type == "cuda":
            torch.cuda.set_device(device)
        if not dist.is_initialized():
            make_default_group(device, timeout)
        self._timeout = timeout
        self.group = _device_group(device, timeout)
        own = [dist.new_group(timeout=timeout, backend="gloo") for _ in range(2)]
        self.channel, self.background = self._channel_type(own[0]), Channel(own[1])
        rank, size = self.channel.rank, self.channel.size
        self.topology = Topology(rank, size, data_rank=rank, data_size=size)
        weakref.finalize(self, _close_groups, own, os.getpid()).atexit = False
        atexit.unregister(_let_gloo_finish)
        atexit.register(_let_gloo_finish)
        self._notice = f"stretto/failure/{own[0].group_name}"
        self._posted = False

    def total(self, tensor: Tensor) -> Tensor:
        tensor = tensor.to(self.device, copy=True)  # NCCL takes nothing from the host.
        dist.all_reduce(tensor, group=self.group)
        return tensor

    def everywhere(self, flag: Tensor) -> Tensor:
        return self.total((~flag).int()) == 0

    def follow_leader(self, tensor: Tensor) -> None:
        if tensor.numel():  # As bytes, because the backends lack some types.
            sent = tensor.to(self.device)  # A model may keep a buffer on the host, which NCCL can't send.
            dist.broadcast(sent.view(-1).view(torch.uint8), self.leader, group=self.group)
            if sent is not tensor:
                tensor.copy_(sent)

    @contextmanager
    def reporting_failures(self) -> Iterator[None]:
        if self._posted:  # The script has caught that error and carried on, so it explains no later one.
            self._posted = False
            _store().delete_key(self._notice)
        try:
            yield
        except Exception as error:
            if not _is_lost_contact(error):
                if isinstance(error, dist.DistError) and any(words in str(error) for words in _SHARED_GPU):
                    error.add_note('Each process needs a GPU of its own. Start one for each, and pass device="auto".')
                with suppress(RuntimeError):  # The store may be gone too.
                    text = f"Process {self.channel.rank} failed:\n{''.join(traceback.format_exception(error))}"
                    self._posted |= _store().compare_set(self._notice, "", text) == text.encode()
                raise
            with suppress(RuntimeError):
                if _store().check([self._notice]):
                    raise StrettoError(_store().get(self._notice).decode().rstrip()) from None
            raise StrettoError(
                f"Process {self.channel.rank} has lost touch with another, which was killed, failed or was silent for "
                f"{self._timeout.total_seconds():.0f} seconds. Read that one's output. With a run_dir, starting the "
                "job again resumes it."
            ) from error

    def _equalise(self, modules: Mapping[str, nn.Module]) -> None:
        """Give all the first process's weights, one tensor at a time, wherever they lie."""
        tensors: dict[str, Tensor] = {}
        for prefix, module in modules.items():
            tensors.update((*module.named_parameters(prefix), *module.named_buffers(prefix)))
        for name, tensor in tensors.items():
            if is_lazy(tensor) or tensor.is_meta:
                raise ConfigError(
                    f"{name} has no values yet, so the processes can't be given the same ones. Initialise the "
                    "model, or run one batch through its lazy modules, before building the Trainer."
                )
        shapes = self.channel.gather({name: tensor.shape for name, tensor in tensors.items()})
        for name, tensor in tensors.items():
            alike = all(each.get(name) == tensor.shape for each in shapes)  # A cache may have grown apart.
            if alike and tensor.layout is torch.strided and not is_sharded(tensor):
                received = tensor.detach().to(self.device, memory_format=torch.contiguous_format, copy=True)
                self.follow_leader(received)
                if self.channel.rank and not torch.equal(received.to(tensor.device), tensor):
                    tensor.detach().copy_(received)


def _device_group(device: torch.device, timeout: timedelta) -> Any:
    """One serves all of a script's Trainers. NCCL's holds device memory, and a sharded model outlives its Trainer."""
    purpose = f"stretto:{device.type}:{timeout.total_seconds():.0f}"
    known = (group for group in _open_groups() if group.group_desc == purpose)
    backend = "gloo" if device.type == "cpu" else None
    return next(known, None) or dist.new_group(timeout=timeout, backend=backend, group_desc=purpose)


def _close_groups(groups: list[Any], owner: int) -> None:
    """Each holds threads and sockets, of which a sweep over many Trainers would run out."""
    for group in groups:
        if os.getpid() == owner and group in _open_groups():  # A loader's forked worker collects garbage too.
            dist.destroy_process_group(group)


def _let_gloo_finish() -> None:
    """A gloo thread lets go of its tensors just after it has answered, and takes the GIL to do so.

    If Python has begun to shut down by then, the process aborts, and torchrun takes a finished job for a failed one.
    Only a group's destructor joins those threads, and a sharded model keeps its group alive, so this can only yield.
    """
    time.sleep(0.25)


def _open_groups() -> list[Any]:
    return list(dist.distributed_c10d._world.pg_map)


def _store() -> Any:
    return dist.distributed_c10d._get_default_store()


def _is_lost_contact(error: BaseException | None) -> bool:
    if error is None or any(kind in str(error) for kind in _NCCL_OWN_FAULTS):
        return False
    from_transport = type(error) is RuntimeError and "gloo" in str(error).lower()
    return isinstance(error, dist.DistError) or from_transport or _is_lost_contact(error.__cause__)
