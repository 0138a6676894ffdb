"""Joining the other processes, and what both ways of working with them share."""

import os
import socket
from collections.abc import Mapping
from contextlib import AbstractContextManager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from stretto import cuda
from stretto.errors import ConfigError
from stretto.parallel.channel import Channel
from stretto.parallel.failures import FailureReporter
from stretto.parallel.leaving import close_at_exit, close_with
from stretto.parallel.rendezvous import make_default_group, make_group
from stretto.parallel.shards import is_sharded
from stretto.parallel.strategy import Strategy, Topology
from stretto.torch_private.distributed import open_groups


def process_count() -> int:
    """The size of the process group that exists, or of the one that the launcher has asked for."""
    if dist.is_available() and dist.is_initialized():
        return int(dist.get_world_size())
    return int(os.environ.get("WORLD_SIZE", "1"))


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
            alike = all(
                rank_shapes.get(name) == tensor.shape for rank_shapes in shapes
            )  # A cache may have grown apart.
            if alike and tensor.layout is torch.strided and not is_sharded(tensor) and not tensor.is_meta:
                received = tensor.detach().to(self.device, memory_format=torch.contiguous_format, copy=True)
                self.follow_leader(received)
                if self.channel.rank and not torch.equal(received.to(tensor.device), tensor):
                    tensor.detach().copy_(received)


def device_group(device: torch.device, timeout: timedelta, teams: list[list[int]] | None = None) -> Any:
    """The process group of all ranks or, if they are divided into `teams`, of this rank's team.

    All ranks must call it. A script's Trainers share these groups, because an NCCL group holds GPU memory and a sharded
    model outlives its Trainer.
    """
    teams = teams if teams and teams[1:] else None
    purpose = f"stretto:{device.type}:{timeout.total_seconds():.0f}" + (f":{teams[0]}" if teams else "")
    group = next((known for known in open_groups() if known.group_desc == purpose), None)
    if group is None:
        for ranks in teams or [list(range(dist.get_world_size()))]:
            made = make_group(device, timeout, "gloo" if device.type == "cpu" else None, purpose, ranks)
            group = made if dist.get_rank() in ranks else group
        close_at_exit(group)
    return group
