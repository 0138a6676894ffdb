"""What torch keeps private about modules: their tables of tensors and hooks, torch.compile's wrapper, base classes."""

from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.modules.dropout import _DropoutNd
from torch.nn.modules.loss import _Loss
from torch.nn.utils.parametrizations import _SpectralNorm

BatchNormBase = _BatchNorm
DropoutBase = _DropoutNd
LossBase = _Loss

PARAMETERS, BUFFERS, CHILDREN = TABLES = ("_parameters", "_buffers", "_modules")
"""The attributes in which a module keeps its own parameters, buffers and submodules."""

FORWARD_HOOKS = ("_forward_pre_hooks", "_forward_hooks")
"""The attributes in which a module keeps the hooks that run before and after `forward`, by their handles' ids."""

RESET_METHODS = ("reset_parameters", "_reset_parameters")
"""The methods that initialise torch's layers. MultiheadAttention and Transformer have only the private one."""

EXTRA_STATE = "_extra_state"
"""The key under which a `state_dict` holds what `get_extra_state` returned."""

_COMPILED_MODULE = "_orig_mod"

NOT_STATE = frozenset({*vars(nn.Module()), "forward", "_compiled_call_impl", "_flat_weights", "_flat_weight_refs"})
"""The attributes in which torch keeps a module's mode, tables and hooks, and what stands for its code or weights."""


def own_parameters(module: nn.Module) -> dict[str, nn.Parameter | None]:
    """The module's own table of parameters. It is not a copy, so writing to it changes the module."""
    return module._parameters


def own_buffers(module: nn.Module) -> dict[str, Tensor | None]:
    """The module's own table of buffers. It is not a copy. A TorchScript module's is a view with fixed keys."""
    return module._buffers


def own_children(module: nn.Module) -> dict[str, nn.Module | None]:
    """The module's own table of submodules. Unlike `children()`, it lists a submodule under each of its names."""
    return module._modules


def unsaved_buffers(module: nn.Module) -> set[str]:
    """The names of the module's own buffers that were registered with `persistent=False`. It is not a copy."""
    return module._non_persistent_buffers_set


def recomputed_weights(module: nn.Module) -> set[str]:
    """The attributes that the hooks of weight norm, spectral norm and pruning compute afresh before each pass."""
    hooks = (hook for hook in forward_pre_hooks(module) if type(hook).__module__.startswith("torch.nn.utils."))
    return {getattr(hook, "_tensor_name", None) or getattr(hook, "name", "") for hook in hooks}


def forward_pre_hooks(module: nn.Module) -> list[Any]:
    return list(module._forward_pre_hooks.values())


def hook_tables(module: nn.Module) -> list[dict[int, Any]]:
    """The module's own tables of hooks, with the forward pre-hooks first. They are not copies."""
    return [vars(module).get(name, {}) for name in (*FORWARD_HOOKS, "_backward_hooks", "_backward_pre_hooks")]


def global_hook_tables() -> list[dict[int, Any]]:
    """The tables of the hooks that run for every module."""
    every = nn.modules.module
    forward = [every._global_forward_pre_hooks, every._global_forward_hooks]
    return [*forward, every._global_backward_hooks, every._global_backward_pre_hooks]


def replace_tensors(model: nn.Module, replace: Callable[[Tensor], Tensor]) -> None:
    """Pass every parameter and buffer through `replace`, as `Module.to` does, so that FSDP learns of the change."""
    model._apply(replace)


def plain_name(name: str) -> str:
    """The name that a tensor or a submodule has whether or not a module above it is compiled."""
    return ".".join(part for part in name.split(".") if part != _COMPILED_MODULE)


def uncompiled(model: nn.Module) -> nn.Module:
    """The module that was passed to `torch.compile`, or `model` itself if it is not such a wrapper."""
    return getattr(model, _COMPILED_MODULE, model)


def is_compiled(module: nn.Module) -> bool:
    return hasattr(module, _COMPILED_MODULE) or getattr(module, "_compiled_call_impl", None) is not None


@contextmanager
def called_through(calls: Mapping[nn.Module, Callable[..., Any]]) -> Iterator[None]:
    """Inside it, calling one of these modules calls the function that it maps to, as after `Module.compile`."""
    for module, call in calls.items():
        module._compiled_call_impl = call
    try:
        yield
    finally:
        for module in calls:
            module._compiled_call_impl = None


def call_uncompiled(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """Run the module's hooks and `forward`, even inside `called_through`."""
    return module._call_impl(*args, **kwargs)


def unwrapped(module: nn.Module) -> nn.Module:
    """The module inside the wrappers of torch.compile and activation checkpointing, which a `state_dict` leaves out."""
    inner = dict(uncompiled(module)._modules.items()).get("_checkpoint_wrapped_module")
    return uncompiled(module if inner is None else inner)


def drop_hooks(module: nn.Module) -> None:
    """Make a call run nothing but `forward`. The tables are replaced, so a shallow copy's original keeps its hooks."""
    vars(module).update({name: {} for name in (*FORWARD_HOOKS, "_backward_hooks", "_backward_pre_hooks")})
    module._compiled_call_impl = None


def copy_versions(source: Mapping[str, Any], target: OrderedDict[str, Any]) -> None:
    """A `state_dict` carries its modules' version numbers, without which they would load it as an old one."""
    vars(target)["_metadata"] = getattr(source, "_metadata", None)


def spectral_norm_parts(parametrization: nn.Module) -> tuple[Callable[[Tensor], Tensor], Tensor, Tensor] | None:
    """For `parametrizations.spectral_norm`: how it makes a matrix of a weight, and its left and right vectors."""
    if not isinstance(parametrization, _SpectralNorm):
        return None
    left, right = parametrization.get_buffer("_u"), parametrization.get_buffer("_v")
    return parametrization._reshape_weight_to_matrix, left, right
