"""A copy of a model that holds other weights, for a library to save or merge while the model stays as it is."""

from collections import defaultdict
from collections.abc import Mapping
from copy import deepcopy
from functools import partial
from typing import Any

from torch import Tensor, nn

from stretto.errors import CheckpointError
from stretto.torch_private.modules import (
    own_buffers,
    own_children,
    own_parameters,
    uncompiled,
    unsaved_buffers,
    unwrapped,
)

_CONFIGURATIONS = ("config", "generation_config", "peft_config", "_internal_dict")
"""Saving writes to these attributes, so the twin gets copies of them."""
_NOT_COPIED = ("forward", "hf_device_map", "_hf_hook", "_weight_conversions")
"""A wrapped `forward` is bound to the original. The others say how the original was loaded, and from what names."""


def twin_of(model: nn.Module, weights: Mapping[str, Tensor]) -> Any:
    """`model` in eval mode, with `weights` themselves for its tensors.

    It has none of the hooks, since those of FSDP would wait for the other processes. What was tied is tied, and what is
    done to the twin or its configuration leaves `model` as it is.
    """
    made: dict[int, Any] = {}
    twin = _twin(model, weights, "", made)
    for module in twin.modules():
        for value in vars(module).values():
            if type(value) is list:  # A list is the way to refer to a module without making it a child.
                value[:] = [made.get(id(item), item) if isinstance(item, nn.Module) else item for item in value]
    _keep_other_entries(twin, weights)
    return twin


def own_class(module: nn.Module) -> Any:
    """The module's class, under the wrapper of torch.compile and the subclass that FSDP gives it."""
    return next(kind for kind in type(uncompiled(module)).__mro__ if "FSDP" not in kind.__name__)


def _twin(module: nn.Module, weights: Mapping[str, Tensor], prefix: str, made: dict[int, Any]) -> Any:
    module = unwrapped(module)
    if id(module) in made:
        return made[id(module)]
    twin = made[id(module)] = object.__new__(own_class(module))
    nn.Module.__init__(twin)
    for name in vars(module).keys() - {*vars(twin), *_NOT_COPIED}:
        value = deepcopy(vars(module)[name], made) if name in _CONFIGURATIONS else vars(module)[name]
        vars(twin)[name] = value.copy() if type(value) in (list, dict, set) else value
    twin.training = False
    unsaved_buffers(twin).update(unsaved_buffers(module))
    for name, parameter in own_parameters(module).items():
        if parameter is not None and id(parameter) not in made:
            if prefix + name not in weights:
                raise CheckpointError(f"The model's state_dict has no {prefix + name}. Export to a .safetensors file.")
            made[id(parameter)] = nn.Parameter(weights[prefix + name], requires_grad=False)
        own_parameters(twin)[name] = None if parameter is None else made[id(parameter)]
    for name, buffer in own_buffers(module).items():
        on_host = buffer if buffer is None or buffer.is_meta else buffer.cpu()
        own_buffers(twin)[name] = weights.get(prefix + name, on_host)
    for name, child in own_children(module).items():
        own_children(twin)[name] = None if child is None else _twin(child, weights, f"{prefix}{name}.", made)
    return twin


def _keep_other_entries(twin: nn.Module, weights: Mapping[str, Tensor]) -> None:
    """A `state_dict` may hold more than parameters and buffers, as a quantized layer's holds its scales."""
    modules = dict(twin.named_modules(remove_duplicate=False))
    entries: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for name in weights.keys() - twin.state_dict().keys():
        owner = name
        while (owner := owner.rpartition(".")[0]) not in modules:
            continue
        entries[owner][name.removeprefix(owner).lstrip(".")] = weights[name]
    for owner, own in entries.items():
        modules[owner].register_state_dict_post_hook(partial(_add_entries, own))


def _add_entries(entries: Mapping[str, Tensor], _: nn.Module, state: dict[str, Any], prefix: str, *__: object) -> None:
    state.update({prefix + name: tensor for name, tensor in entries.items()})
