"""Memory for tensors that were made on the meta device."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from stretto.parallel.shards import is_sharded
from stretto.torch_private.modules import replace_tensors


def allocate(model: nn.Module, device: torch.device, chosen: Callable[[Tensor], bool] = lambda _: True) -> None:
    """Give memory, but no values, to the tensors on the meta device. A sharded tensor gets this rank's shard."""
    move_empty(model, device, lambda tensor: tensor.is_meta and chosen(tensor))


def move_empty(model: nn.Module, device: torch.device, chosen: Callable[[Tensor], bool]) -> None:
    """Move the chosen tensors to `device` without their values.

    Unlike after `to_empty`, each tensor stays the same Python object, so tied weights and optimizers still refer to it.
    """

    def moved(tensor: Tensor) -> Tensor:
        if tensor.device == device or not chosen(tensor):
            return tensor
        empty = torch.empty_like(tensor, device=device)
        if is_sharded(tensor):  # torch swaps these itself, and FSDP then pads them again.
            return empty
        if isinstance(tensor, nn.Parameter):
            empty = nn.Parameter(empty, tensor.requires_grad)
            empty.__class__ = type(tensor)
        vars(empty).update(vars(tensor))
        torch.utils.swap_tensors(tensor, empty)
        return tensor

    if any(map(chosen, (*model.parameters(), *model.buffers()))):
        replace_tensors(model, moved)
