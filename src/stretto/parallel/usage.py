"""Lets the processes of an FSDP run use different parameters of a block.

FSDP packs whatever gradients a process has into one message, and trusts that all have packed the same ones. So every
parameter is given a gradient, and those that no process used are dropped again afterwards. A gradient that goes round
FSDP, and so would not be added up, is refused.
"""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from stretto.core.trees import tensors_in
from stretto.errors import ConfigError
from stretto.parallel.shards import is_sharded
from stretto.torch_private.fsdp import sees_into_dataclasses
from stretto.torch_private.modules import own_parameters
from stretto.torch_private.tensors import tree_leaves


class ParameterUsage:
    """Tracks which parameters get a gradient in a step, and gives zeros to the others so that FSDP sends them.

    Attributes:
        filling: Whether this pass runs only for its collectives. Its gradients are then zeroed, even non-finite ones.
    """

    def __init__(self, parameters: Mapping[str, Tensor], units: list[nn.Module]) -> None:
        self._names, self._shards = list(parameters), list(parameters.values())
        self._whole = {number: parameter for number, parameter in enumerate(self._shards) if not is_sharded(parameter)}
        numbers = {shard: number for number, shard in enumerate(self._shards)}
        self._slots = {
            unit: [(module, name, numbers[shard]) for module, name, shard in _parameters_of_unit(unit)]
            for unit in units
        }
        self._used: set[int] = set()
        self._watched: dict[int, tuple[Tensor, Any]] = {}
        self._guards: dict[int, Any] = {}
        self._travels_with: dict[int, list[Tensor]] = {}
        self._hooks: list[Any] = []
        self._in_passes = self.filling = False

    def watch(self) -> None:
        if not self._hooks:  # Ahead of FSDP's own hook, which puts the shards back.
            hook = torch.compiler.disable(self._after_forward)
            self._hooks = [unit.register_forward_hook(hook, prepend=True) for unit in self._slots]
        self._watch_gradients(_trained(self._whole))
        if not self._in_passes:
            for number, shard in enumerate(self._shards):
                if shard.requires_grad and number not in self._guards and number not in self._whole:
                    self._guards[number] = shard.register_hook(partial(self._on_gradient_of_shard, number))
        self._in_passes = True

    def check_all_were_sent(self) -> None:
        for number, (parameter, _) in self._watched.items():
            if parameter.grad is not None and number not in self._whole:
                raise ConfigError(
                    f"FSDP never saw the gradient of {self._names[number]}, because the loss uses no tensor that it "
                    "found among the model's outputs. Have forward return what the loss needs as tensors, alone or in "
                    'a tuple or a dict, and not in an attribute or an object such as a distribution. Or use "ddp".'
                )

    def drop_unused(self, total: Callable[[Tensor], Tensor], device: torch.device) -> None:
        """Drop the gradients of parameters that no rank used. As in one process, they then get no weight decay."""
        absent = [n for n, shard in enumerate(self._shards) if n not in self._used and shard.requires_grad]
        users = torch.ones(len(self._shards), dtype=torch.int32, device=device)
        for number in absent:
            users[number].zero_()
        users = total(users)
        counts = users.tolist() if absent else []  # The one case that reads the device.
        for number in absent:
            if not counts[number]:
                self._shards[number].grad = None
        self._used, self._travels_with, self._in_passes = set(), {}, False

    def close(self) -> None:
        for hook in (*self._hooks, *self._guards.values(), *(hook for _, hook in self._watched.values())):
            hook.remove()
        for number, (parameter, _) in self._watched.items():
            if number not in self._whole:
                parameter.grad = None  # What a failed step has left would be sent with the next one's.
        self._hooks, self._guards, self._watched = [], {}, {}
        self._used, self._travels_with, self._in_passes = set(), {}, False

    def _after_forward(self, unit: nn.Module, _inputs: Any, outputs: Any) -> None:
        entries = [output for output in tensors_in(outputs) if output.requires_grad]
        if not sees_into_dataclasses() and not set(map(id, entries)) <= set(map(id, tree_leaves(outputs))):
            raise ConfigError(
                f"{type(unit).__name__} returns its tensors in a dataclass, where this torch's FSDP doesn't find them, "
                "so the gradients would be wrong. Return a tuple or a dict, or upgrade to torch 2.13."
            )
        trained = _trained({number: own_parameters(module)[name] for module, name, number in self._slots[unit]})
        self._watch_gradients(trained)
        # The loss may reach them by another way than the entries: a distribution, an attribute, or a root's layer.
        self._travels_with.update(dict.fromkeys(trained, list(trained.values())))  # noqa: RUF024 (one list)
        for entry in entries:  # No sooner than the block's backward pass, or the whole model's would be held at once.
            entry.register_hook(partial(_start_from_zero, list(trained.values())))

    def _watch_gradients(self, trained: Mapping[int, Tensor]) -> None:
        for number, parameter in trained.items():  # A gathered parameter is made anew when its precision changes.
            if number not in self._watched or self._watched[number][0] is not parameter:
                self._watched[number] = parameter, parameter.register_hook(partial(self._on_gradient, number))

    def _on_gradient(self, number: int, gradient: Tensor | None) -> Tensor | None:
        if gradient is not None and (others := self._travels_with.get(number)):
            _start_from_zero(others, gradient)
            others.clear()
        if gradient is not None and self.filling:
            return torch.zeros_like(gradient)
        if gradient is not None:
            self._used.add(number)
        return None

    def _on_gradient_of_shard(self, number: int, _gradient: Tensor | None) -> None:
        if self._in_passes:
            raise ConfigError(
                f"The loss uses {self._names[number]} outside its block's forward, where each process holds only some "
                "rows of it, so the processes would not add up that gradient. Compute the term in the block's forward "
                'and return it, use the optimizer\'s weight_decay, or pass parallel="ddp".'
            )


def _trained(parameters: Mapping[int, Tensor | None]) -> dict[int, Tensor]:
    return {number: weight for number, weight in parameters.items() if weight is not None and weight.requires_grad}


def _start_from_zero(parameters: list[Tensor], _gradient: Tensor) -> None:
    if torch.is_grad_enabled():
        raise ConfigError(
            "The loss takes a gradient with create_graph=True, as a gradient penalty does, and FSDP would silently "
            'lose a part of that gradient\'s gradient. Pass parallel="ddp".'
        )
    for parameter in parameters:
        if parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)


def _parameters_of_unit(module: nn.Module) -> Iterator[tuple[nn.Module, str, Tensor]]:
    """The sharded parameters that are gathered with `module`, and not with a block inside it."""
    for name, parameter in module.named_parameters(recurse=False):
        if is_sharded(parameter):
            yield module, name, parameter
    for child in module.children():
        if not isinstance(child, FSDPModule):
            yield from _parameters_of_unit(child)
