"""What torch keeps private about FSDP2: the state and hooks of a unit, and the type in which it gathers weights."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import _common_utils

MANAGED_MARK = "_is_fsdp_managed_module"
"""The attribute that FSDP sets to True on every module that it shards."""


def sees_into_dataclasses() -> bool:
    """Whether FSDP hooks the tensors in a dataclass. That of torch 2.11 passes over them without a word."""
    return hasattr(_common_utils, "collect_grad_tensors")


def is_own_hook(unit: Any, hook: object) -> bool:
    """Whether `hook` is one of the forward hooks with which FSDP gathers and frees `unit`."""
    return getattr(hook, "__self__", None) is unit._get_fsdp_state()


def parameter_groups(unit: Any) -> list[Any]:
    state = unit._get_fsdp_state()
    if hasattr(state, "_fsdp_param_groups"):
        return list(state._fsdp_param_groups)
    return [state._fsdp_param_group] if state._fsdp_param_group else []  # torch 2.11


def is_in_backward(unit: Any) -> bool:
    """Whether the backward pass has reached `unit`, and has yet to reduce its gradients."""
    return any(group._training_state.name == "PRE_BACKWARD" for group in parameter_groups(unit))


def end_forward(unit: Any) -> None:
    """After an error in a forward pass, FSDP takes it to be still running, and won't shard a root again."""
    state = unit._get_fsdp_state()
    if (stage := state._training_state).name == "FORWARD":
        state._state_ctx.iter_forward_root = None
        for holder in (state, *parameter_groups(unit)):
            holder._training_state = type(stage).IDLE


_CAST = {kind.forward for kind in (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)}
_HALF = (torch.bfloat16, torch.float16)
_ATTRIBUTE = "_gather_precision"
_awaiting_backward: "WeakSet[GatherPrecision]" = WeakSet()


class GatherPrecision:
    """Has FSDP gather in autocast's type the weights that autocast would cast anyway.

    FSDP's own policy casts every parameter, which breaks BatchNorm and rounds norms and embeddings. It is also fixed in
    the first pass, while a run may later change its precision and which parameters it trains. This class follows the
    autocast under which `root` is called. It stays with the model, as the sharding does.
    """

    def __init__(self, root: nn.Module, units: Sequence[Any], device: torch.device) -> None:
        self._units, self._device_type = units, device.type
        self._dtype: torch.dtype | None = None
        self._narrow: list[Any] = []
        for group in (group for unit in units for group in parameter_groups(unit)):
            narrow = list(filter(_is_cast_by_autocast, group.fsdp_params))
            self._narrow += narrow
            group._init_mp_dtypes = partial(self._choose_types, group, narrow)
        for parameter in self._narrow:
            parameter._get_grad_inner_tensor = partial(_in_fp32, parameter)  # A block's gradients travel in one type.
            parameter._module_info.module.forward = partial(self._forward, parameter._module_info.module)
        root.register_forward_pre_hook(torch.compiler.disable(self._before_forward), prepend=True)
        setattr(root, _ATTRIBUTE, self)

    def _choose_types(self, group: Any, narrow: list[Any]) -> None:
        type(group)._init_mp_dtypes(group)
        for parameter in narrow:
            parameter.param_dtype = self._dtype
        dtypes = {parameter.orig_dtype for parameter in group.fsdp_params}
        if len(dtypes) == 1 and (dtype := dtypes.pop()) in _HALF:
            group._orig_dtype, group._reduce_dtype = dtype, torch.float32

    def _before_forward(self, *_: object) -> None:
        if self not in _awaiting_backward:
            is_on = torch.is_autocast_enabled(self._device_type)
            self.use(torch.get_autocast_dtype(self._device_type) if is_on else None)
        if torch.is_grad_enabled():
            _awaiting_backward.add(self)

    def use(self, dtype: torch.dtype | None) -> None:
        if dtype == self._dtype:
            return
        self._dtype = dtype
        for unit in self._units:
            unit.reshard()
        for parameter in self._narrow:
            parameter.param_dtype, parameter.all_gather_outputs = dtype, []
            vars(parameter).pop("_unsharded_param", None)

    def _forward(self, layer: Any, *args: Any, **kwargs: Any) -> Any:
        """A model may turn autocast off round a layer, which then needs a weight of its own type."""
        if self._dtype is None or torch.is_autocast_enabled(self._device_type):
            return type(layer).forward(layer, *args, **kwargs)
        weight = layer.weight
        layer._parameters["weight"] = weight.float()
        try:
            return type(layer).forward(layer, *args, **kwargs)
        finally:
            layer._parameters["weight"] = weight


def passes_ended(modules: Iterable[nn.Module]) -> None:
    """No backward pass is to come for these, so the next forward pass may gather in another type."""
    _awaiting_backward.difference_update(
        vars(module).get(_ATTRIBUTE) for module in modules if _ATTRIBUTE in vars(module)
    )


def use_own_types(module: nn.Module) -> None:
    """For a root that is about to be gathered without being called."""
    if (precision := vars(module).get(_ATTRIBUTE)) is not None and precision not in _awaiting_backward:
        precision.use(None)


def _is_cast_by_autocast(parameter: Any) -> bool:
    place = parameter._module_info
    is_plain = type(place.module).forward in _CAST and "forward" not in vars(place.module) and not place.shared_modules
    return is_plain and place.param_name == "weight" and parameter.sharded_param.dtype is torch.float32


def _in_fp32(parameter: Any, gradient: Tensor) -> Any:
    return type(parameter)._get_grad_inner_tensor(parameter, gradient).float()
