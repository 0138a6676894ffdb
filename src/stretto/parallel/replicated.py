"""Data parallelism: every process holds the whole model.

The model is not wrapped in DistributedDataParallel, which fixes the trainable parameters when it is built, needs a
backward pass from every process, and sees only the parameters that `forward` uses. A run may freeze layers as it goes,
leave a process without data, and use parameters in its loss. The traffic is the same: buckets of gradients, reduced
while the backward pass goes on.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from stretto.errors import ConfigError
from stretto.parallel.shards import is_sharded
from stretto.parallel.strategy import Grouped
from stretto.torch_private.tensors import foreach_copy_

BUCKET_BYTES = 25 * 2**20


class _Bucket:
    """Gradients that are reduced in one collective. After them come counts of the ranks that had each gradient."""

    def __init__(self, parameters: list[Tensor]) -> None:
        self.parameters = parameters
        sizes = [parameter.numel() for parameter in parameters]
        padded = [-(-size // 16) * 16 for size in sizes]  # Fused kernels are faster on aligned memory.
        self._flat = parameters[0].new_zeros(sum(padded) + len(parameters))
        *parts, self._users = self._flat.split([*padded, len(parameters)])
        self._views = [
            part.as_strided(parameter.shape, torch.empty_like(parameter, device="meta").stride())
            for part, parameter in zip(parts, parameters, strict=True)
        ]
        self.ready: set[Tensor] = set()
        self._absent: list[int] = []
        self._work: Any = None

    def send(self, group: Any) -> None:
        self._absent, views, gradients = [], [], []
        self._users.fill_(1)
        for index, (parameter, view) in enumerate(zip(self.parameters, self._views, strict=True)):
            gradient = parameter.grad
            if gradient is None:
                self._absent.append(index)
                view.zero_()
                self._users[index].zero_()
            else:
                views.append(view)
                gradients.append(gradient.to_dense() if gradient.is_sparse else gradient)
                parameter.grad = None  # Until it is back: another thread is about to write to the view.
        if views:
            foreach_copy_(views, gradients)
        self._work = dist.all_reduce(self._flat, group=group, async_op=True)

    def receive(self) -> None:
        self._work.wait()
        self.ready.clear()
        for parameter, view in zip(self.parameters, self._views, strict=True):
            parameter.grad = view
        if self._absent:
            # The one case that reads the device. What no process used keeps no gradient, so that it isn't decayed.
            users = self._users.tolist()
            for index in self._absent:
                if not users[index]:
                    self.parameters[index].grad = None


@dataclass
class _BucketPlan:
    """The buckets of one phase, for as long as the same parameters are `trainable`."""

    trainable: list[bool] = field(default_factory=list)
    buckets: list[_Bucket] = field(default_factory=list)
    hooks: list[Any] = field(default_factory=list)

    def clear(self) -> None:
        for hook in self.hooks:
            hook.remove()
        self.trainable, self.buckets, self.hooks = [], [], []


class Replicated(Grouped):
    """The strategy for `DDP`: every rank holds the whole model, and the gradients are summed in buckets."""

    def __init__(self, device: torch.device, timeout: timedelta) -> None:
        super().__init__(device, timeout)
        self._parameters: list[Tensor] = []
        self._sparse: list[Tensor] = []
        self._plans: defaultdict[str | None, _BucketPlan] = defaultdict(_BucketPlan)
        self._plan = self._plans[None]
        self._sent = 0
        self._armed = False

    def place(self, modules: Mapping[str, nn.Module]) -> dict[Tensor, Tensor]:
        members = [member for module in modules.values() for member in module.modules()]
        self._parameters = list(dict.fromkeys(weight for root in modules.values() for weight in root.parameters()))
        if any(map(is_sharded, self._parameters)):
            raise ConfigError('The model is already sharded, so it can\'t be replicated. Pass parallel="fsdp".')
        self._broadcast_weights(modules)
        super().place(modules)
        embeddings = [member for member in members if isinstance(member, (nn.Embedding, nn.EmbeddingBag))]
        self._sparse = [table.weight for table in embeddings if table.sparse]
        self.lockstep = any(isinstance(member, nn.SyncBatchNorm) for member in members)
        return {}

    def begin_phase(self, name: str | None) -> None:
        self._plan = self._plans[name]

    def before_microbatch(self, last: bool) -> None:
        if last:
            self._fill_buckets()
        self._armed = last

    @torch.no_grad()
    def finish_gradients(self) -> None:
        self._fill_buckets()
        for bucket in self._plan.buckets[self._sent :]:
            bucket.send(self.group)
        for bucket in self._plan.buckets:
            bucket.receive()
        self._sent, self._armed = 0, False
        for parameter in self._sparse:
            if parameter.grad is not None:
                parameter.grad = parameter.grad.to_sparse(1)

    def close(self) -> None:
        for plan in self._plans.values():
            plan.clear()
        self._sent, self._armed = 0, False

    def _fill_buckets(self) -> None:
        """Fill buckets in about the order of the backward pass. It is done again when the trainable set changes."""
        plan, trainable = self._plan, [parameter.requires_grad for parameter in self._parameters]
        if trainable == plan.trainable:
            return
        plan.clear()
        plan.trainable = trainable
        filling: dict[torch.dtype, tuple[list[Tensor], int]] = {}
        for parameter in reversed(self._parameters):
            if parameter.requires_grad:
                members, size = filling.pop(parameter.dtype, ([], 0))
                members.append(parameter)
                if (size := size + parameter.nbytes) >= BUCKET_BYTES:
                    plan.buckets.append(_Bucket(members))
                else:
                    filling[parameter.dtype] = members, size
        plan.buckets += [_Bucket(members) for members, _ in filling.values()]
        # The last bucket has nothing to overlap with, and a model with collectives of its own must not be interleaved.
        for index, bucket in enumerate([] if self.lockstep else plan.buckets[:-1]):
            hook = partial(self._on_gradient, plan, index)
            plan.hooks += [parameter.register_post_accumulate_grad_hook(hook) for parameter in bucket.parameters]

    def _on_gradient(self, plan: _BucketPlan, index: int, parameter: Tensor) -> None:
        if not self._armed or plan is not self._plan:
            return
        if index < self._sent:
            raise ConfigError(
                "A parameter got a second gradient after its first was sent to the other processes, as happens when "
                "reentrant activation checkpointing meets a shared layer. Pass use_reentrant=False."
            )
        plan.buckets[index].ready.add(parameter)
        # Always in bucket order, which is the same everywhere whatever each process's graph is like.
        while len((bucket := plan.buckets[self._sent]).ready) == len(bucket.parameters):
            bucket.send(self.group)
            self._sent += 1
