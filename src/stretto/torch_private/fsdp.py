"""What torch keeps private about FSDP2: the state and hooks of a unit, and the type in which it gathers weights."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from weakref import WeakSet

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import _common_utils

from stretto.errors import ConfigError

MANAGED_MARK = "_is_fsdp_managed_module"
"""The attribute that FSDP sets to True on every module that it shards."""


def sees_into_dataclasses() -> bool:
    """Whether FSDP hooks the tensors in a dataclass. That of torch 2.11 passes over them without a word."""
    return hasattr(_common_utils, "collect_grad_tensors")


def is_own_hook(unit: Any, hook: object) -> bool:
    """Whether `hook` is one of the forward hooks with which FSDP gathers and frees `unit`."""
    chooses_types = _ATTRIBUTE in vars(unit) and hook is vars(unit)[_ATTRIBUTE].hook
    return chooses_types or getattr(hook, "__self__", None) is unit._get_fsdp_state()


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


@dataclass
class _Seen:
    """Which layers have run under the root's autocast, and which without it, in one of the model's modes."""

    cast: set[int] = field(default_factory=set)
    exact: set[int] = field(default_factory=set)
    passes: int = 0
    narrow: frozenset[int] = frozenset()


class GatherPrecision:
    """Has FSDP gather in autocast's type the weights that autocast would cast anyway.

    FSDP's own policy casts every parameter, which breaks BatchNorm and rounds norms and embeddings. It is also fixed in
    the first pass, while a run may later change its precision and which parameters it trains. This class follows the
    autocast under which `root` is called. It stays with the model, as the sharding does.

    A model may turn autocast off round a layer, such as a router, or use its weight without calling it. So a weight
    travels in fp32 until its layer has been seen to run under autocast, and never without it.
    """

    def __init__(self, root: nn.Module, units: Sequence[Any], mesh: Any) -> None:
        self._units, self._device_type, self._group = units, mesh.device_type, mesh.get_group(mesh.ndim - 1)
        self._dtype: torch.dtype | None = None
        self._narrow: frozenset[int] = frozenset()
        self._by_mode = {True: _Seen(), False: _Seen()}
        self._seen: _Seen | None = None
        self._weights: list[Any] = []
        for group in (group for unit in units for group in parameter_groups(unit)):
            self._weights += filter(_is_cast_by_autocast, group.fsdp_params)
            group._init_mp_dtypes = partial(self._choose_types, group)
        names = {module: name for name, module in root.named_modules()}
        for index, parameter in enumerate(self._weights):
            parameter._get_grad_inner_tensor = partial(_in_fp32, parameter)  # A block's gradients travel in one type.
            layer = parameter._module_info.module
            layer.forward = partial(self._forward, layer, index, names[layer])
        self.hook = torch.compiler.disable(self._before_forward)
        root.register_forward_pre_hook(self.hook, prepend=True)
        setattr(root, _ATTRIBUTE, self)

    def _choose_types(self, group: Any) -> None:
        type(group)._init_mp_dtypes(group)
        for index in self._narrow:
            self._weights[index].param_dtype = self._dtype
        dtypes = {parameter.orig_dtype for parameter in group.fsdp_params}
        if len(dtypes) == 1 and (dtype := dtypes.pop()) in _HALF:
            group._orig_dtype, group._reduce_dtype = dtype, torch.float32

    def _before_forward(self, root: nn.Module, *_: object) -> None:
        dtype = self._autocast_type()
        self._seen = seen = None if dtype is None else self._by_mode[root.training]
        if self not in _awaiting_backward:
            if seen is not None:
                if seen.passes.bit_count() == 1:  # At growing intervals, since an expert may run late.
                    seen.narrow = self._agree(seen)
                seen.passes += 1
            self._use(dtype, frozenset() if seen is None else seen.narrow)
        if torch.is_grad_enabled():
            _awaiting_backward.add(self)

    def _agree(self, seen: _Seen) -> frozenset[int]:
        """The processes may have run other layers, but must gather the same types."""
        uses = [2 if index in seen.exact else int(index in seen.cast) for index in range(len(self._weights))]
        highest = torch.tensor([*uses, 0], device=self._device_type)
        dist.all_reduce(highest, dist.ReduceOp.MAX, self._group)
        return frozenset(index for index, use in enumerate(highest.tolist()) if use == 1)

    def _autocast_type(self) -> torch.dtype | None:
        return torch.get_autocast_dtype(self._device_type) if torch.is_autocast_enabled(self._device_type) else None

    def _use(self, dtype: torch.dtype | None, narrow: frozenset[int] = frozenset()) -> None:
        changed = narrow ^ self._narrow if dtype == self._dtype else narrow | self._narrow
        self._dtype, self._narrow = dtype, narrow
        for unit in self._units if changed else ():
            unit.reshard()
        for index in changed:
            parameter = self._weights[index]
            parameter.param_dtype, parameter.all_gather_outputs = dtype if index in narrow else None, []
            vars(parameter).pop("_unsharded_param", None)

    def stand_down(self) -> None:
        """Calls that bypass the root's hook teach nothing, and get fp32 unless a backward pass is still to come."""
        self._seen = None
        if self not in _awaiting_backward:
            self._use(None)

    def _forward(self, layer: Any, index: int, name: str, *args: Any, **kwargs: Any) -> Any:
        forward, weight = partial(type(layer).forward, layer, *args, **kwargs), layer.weight
        if self._dtype is None:
            return forward()
        is_cast = self._autocast_type() == self._dtype
        if not torch.compiler.is_compiling() and self._seen is not None:
            (self._seen.cast if is_cast else self._seen.exact).add(index)
        if weight.dtype is not self._dtype:
            if not is_cast or torch.is_grad_enabled():
                return forward()
            with torch.autocast(self._device_type, self._dtype, cache_enabled=False):  # It would keep every weight.
                return forward()
        if is_cast:
            return forward()
        if self._seen is not None:
            raise ConfigError(
                f"{name} now runs with autocast off, but FSDP has gathered its weight in {self._dtype}, because it ran "
                'under autocast before. Run it the same way in every pass, or use parallel="ddp".'
            )
        layer._parameters["weight"] = weight.float()  # An extra call of the whole model in the middle of a step.
        try:
            return forward()
        finally:
            layer._parameters["weight"] = weight


def passes_ended(modules: Iterable[nn.Module]) -> None:
    """No backward pass is to come for these, so the next forward pass may gather in another type."""
    _awaiting_backward.difference_update(
        vars(module).get(_ATTRIBUTE) for module in modules if _ATTRIBUTE in vars(module)
    )


def use_own_types(module: nn.Module) -> None:
    """For a root that is about to be gathered without being called."""
    if (precision := vars(module).get(_ATTRIBUTE)) is not None:
        precision.stand_down()


def _is_cast_by_autocast(parameter: Any) -> bool:
    place = parameter._module_info
    is_plain = type(place.module).forward in _CAST and "forward" not in vars(place.module) and not place.shared_modules
    return is_plain and place.param_name == "weight" and parameter.sharded_param.dtype is torch.float32


def _in_fp32(parameter: Any, gradient: Tensor) -> Any:
    return type(parameter)._get_grad_inner_tensor(parameter, gradient).float()
