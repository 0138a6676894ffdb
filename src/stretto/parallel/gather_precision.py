"""Has FSDP gather in autocast's type the weights that autocast would cast anyway.

FSDP's own policy casts every parameter, which breaks BatchNorm and rounds norms and embeddings. It is also fixed in the
first pass, from the parameters that are trainable then, while a run may change both them and its precision.
"""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor, nn

from stretto.parallel.fsdp_state import parameter_groups

_CAST = {each.forward for each in (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)}
_HALF = (torch.bfloat16, torch.float16)
_ATTRIBUTE = "_gather_precision"
_awaiting_backward: "WeakSet[GatherPrecision]" = WeakSet()


class GatherPrecision:
    """Follows the autocast under which `root` is called. It stays with the model, as the sharding does."""

    def __init__(self, root: nn.Module, units: Sequence[Any], device: torch.device) -> None:
        self._units, self._device_type = units, device.type
        self._dtype: torch.dtype | None = None
        self._narrow: list[Any] = []
        for group in (group for unit in units for group in parameter_groups(unit)):
            narrow = list(filter(_is_cast_by_autocast, group.fsdp_params))
            self._narrow += narrow
            group._init_mp_dtypes = partial(self._choose_types, group, narrow)
        for each in self._narrow:
            each._get_grad_inner_tensor = partial(_in_fp32, each)  # A block's gradients travel in one type.
            each._module_info.module.forward = partial(self._forward, each._module_info.module)
        root.register_forward_pre_hook(torch.compiler.disable(self._before_forward), prepend=True)
        setattr(root, _ATTRIBUTE, self)

    def _choose_types(self, group: Any, narrow: list[Any]) -> None:
        type(group)._init_mp_dtypes(group)
        for each in narrow:
            each.param_dtype = self._dtype
        dtypes = {each.orig_dtype for each in group.fsdp_params}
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
        for each in self._narrow:
            each.param_dtype, each.all_gather_outputs = dtype, []
            vars(each).pop("_unsharded_param", None)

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
