"""The entries of a `state_dict` that are neither parameters nor buffers, such as a quantized layer's scales.

A module may save one and not take it back in `load_state_dict`. If the entry is a tensor that the module holds, it is
restored in place. If the module makes it anew for each `state_dict`, it can't be restored, and so must not change.
"""

from collections import OrderedDict
from collections.abc import Mapping
from copy import deepcopy
from typing import Any

from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from stretto.errors import CheckpointError, listed
from stretto.parallel import shards
from stretto.torch_private.modules import EXTRA_STATE, copy_versions, plain_name


def load_entries(model: nn.Module, values: Mapping[str, Any]) -> None:
    """A strict `load_state_dict`, from plain names, which also restores the tensors that the model doesn't take."""
    present = model.state_dict(keep_vars=True)
    state = {name: values[plain_name(name)] for name in present}
    left_over, missing = _offer(model, present, state)
    if unknown := [*missing, *(name for name in left_over if name not in present)]:
        raise CheckpointError(
            f"The model's state_dict() and load_state_dict() disagree about {listed(unknown)}, so its weights can't "
            "be restored. Make model.load_state_dict(model.state_dict()) work."
        )
    for name in left_over:
        if isinstance(present[name], Tensor):
            present[name].detach().copy_(state[name])


def fixed_entries(model: nn.Module) -> list[str]:
    """The names of the entries that nothing can restore. They are found by giving the model its own state."""
    present = model.state_dict(keep_vars=True)
    extras = _extras(model, present)
    if not extras or any(map(is_lazy, present.values())):
        return []
    copies = {
        name: value.detach().clone() if isinstance(value, Tensor) else deepcopy(value) for name, value in extras.items()
    }
    state = {name: value for name, value in present.items() if not _is_extra_state(model, name)} | copies
    left_over, _ = _offer(model, present, state)
    held = _held(model)
    return [name for name in left_over if name in extras and name not in held]


def check_restorable(model: nn.Module) -> None:
    """Refuse an entry that can't be restored and that training may change. One that describes frozen weights passes."""
    for name in fixed_entries(model):
        if all(parameter.requires_grad for parameter in _owner(model, name).parameters(recurse=False)):
            raise CheckpointError(
                f"The model's state_dict() has {plain_name(name)}, which its load_state_dict() doesn't take back, so "
                "the run could not resume. Keep that value in a buffer, or give its module get_extra_state() and "
                "set_extra_state(). Without a run_dir nothing is saved, and it can stay."
            )


def _offer(model: nn.Module, present: Mapping[str, Any], state: Mapping[str, Any]) -> tuple[list[str], list[str]]:
    """Load `state`. Returns the names that the model didn't take, and those that it missed."""

    def load(withheld: set[str]) -> tuple[list[str], list[str]]:
        offered = OrderedDict((name, value) for name, value in state.items() if name not in withheld)
        copy_versions(present, offered)
        missing, unexpected = model.load_state_dict(offered, strict=False) or ((), ())
        return [*unexpected, *withheld], [name for name in missing if name not in withheld]

    try:
        return load(set())
    except RuntimeError:
        # A module may reject its own entry outright, as an 8-bit layer does once a forward pass has moved its scales.
        if not (held := _held(model)):
            raise
        return load(held)


def _extras(model: nn.Module, state: Mapping[str, Any]) -> dict[str, Any]:
    registered = set(map(id, (*model.parameters(), *model.buffers())))
    return {
        name: value for name, value in state.items() if id(value) not in registered and not _is_extra_state(model, name)
    }


def _held(model: nn.Module) -> set[str]:
    """The extra entries that are the model's own memory, which two calls of `state_dict` both refer to."""
    first, second = _extras(model, model.state_dict(keep_vars=True)), model.state_dict(keep_vars=True)
    return {
        name
        for name, value in first.items()
        if isinstance(value, Tensor) and shards.identity(value) == shards.identity(second[name])
    }


def _is_extra_state(model: nn.Module, name: str) -> bool:
    """Whether torch itself gives this entry back to its module."""
    if name.rpartition(".")[2] != EXTRA_STATE:
        return False
    return type(_owner(model, name)).set_extra_state is not nn.Module.set_extra_state


def _owner(module: nn.Module, name: str) -> nn.Module:
    """The innermost module on the way to an entry."""
    for step in name.split(".")[:-1]:
        if not isinstance(child := getattr(module, step, None), nn.Module):
            break
        module = child
    return module
