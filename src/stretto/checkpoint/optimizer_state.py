"""Stores an optimizer's state by parameter name, so that it loads under any grouping and any sharding."""

from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from enum import Enum
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from stretto.errors import CheckpointError
from stretto.parallel import shards
from stretto.torch_private.tensors import make_wrapper_subclass

_PARAMETER, _WRAPPER, _ON_DEVICE = "$parameter", "$wrapper", "$on_device"


def is_wrapper_subclass(value: object) -> bool:
    """Whether it is a tensor whose numbers are in its attributes, as 8-bit state is. A DTensor doesn't count."""
    dispatches = isinstance(value, Tensor) and type(value).__torch_dispatch__ is not Tensor.__torch_dispatch__
    return dispatches and not shards.is_sharded(value)


class Portable:
    """Turns references to parameters, tensor subclasses and device tensors into tagged tuples, and back.

    Args:
        names: The name of each trained tensor.
    """

    def __init__(self, names: Mapping[Tensor, str], device: torch.device) -> None:
        self.names, self._device = names, device
        self._by_name = {name: tensor for tensor, name in names.items()}

    def packed(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return _mapped(self.packed, value)
        if value in self.names:
            return _PARAMETER, self.names[value]
        if shards.is_sharded(value):
            return value
        if is_wrapper_subclass(value):
            form = _full_name(type(value)), list(value.shape), list(value.stride()), value.dtype, value.is_cpu
            return _WRAPPER, *form, self.packed(vars(value))
        return value if value.is_cpu else (_ON_DEVICE, value)

    def unpacked(self, value: Any) -> Any:
        match value if type(value) is tuple and value and isinstance(value[0], str) else None:
            case (tag, name) if tag == _PARAMETER:
                return self._by_name[name]
            case (tag, tensor) if tag == _ON_DEVICE:
                return tensor.to(self._device)
            case (tag, name, shape, strides, dtype, on_cpu, attributes) if tag == _WRAPPER:
                device = torch.device("cpu") if on_cpu else self._device
                wrapper = make_wrapper_subclass(_loaded_class(name), shape, strides, dtype=dtype, device=device)
                vars(wrapper).update(self.unpacked(attributes))
                return wrapper
        return _mapped(self.unpacked, value)


def _mapped(function: Callable[[Any], Any], value: Any) -> Any:
    if isinstance(value, Mapping):
        return {function(key): function(item) for key, item in value.items()}
    if isinstance(value, deque):
        return deque(map(function, value), value.maxlen)
    return type(value)(map(function, value)) if type(value) in (list, tuple, set) else value


def _full_name(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def _loaded_class(name: str) -> Any:
    """Found among the tensor classes that the script has defined or imported. None of its code is run."""

    def below(kind: type) -> Iterator[type]:
        subclasses: list[type] = kind.__subclasses__()
        for subclass in reversed(subclasses):
            yield subclass
            yield from below(subclass)

    for kind in below(Tensor):
        if _full_name(kind) == name:
            return kind
    raise CheckpointError(
        f"The optimizer's state holds a {name[:120]}, and nothing is imported because a file says so. Import that "
        "class before building the Trainer."
    )


_FROM_THE_SCRIPT = frozenset({"foreach", "fused", "capturable", "differentiable", "param_names"})
"""They choose a kernel or keep a record, and change no result."""

_PACKED = ("groups", "state", "global_state", "extra", "own")


def capture_optimizer(optimizer: Optimizer, portable: Portable) -> dict[str, Any]:
    packed, names = optimizer.state_dict(), portable.names
    if _has_torchs_shape(optimizer, packed):
        groups, state = packed["param_groups"], packed["state"]
        by_key = {
            number: names[parameter] for number, parameter in _numbered(optimizer, packed).items() if parameter in names
        }
        rest = {"extra": {key: value for key, value in packed.items() if key not in ("state", "param_groups")}}
    else:
        groups, state, by_key, rest = optimizer.param_groups, optimizer.state, dict(names), {"own": packed}
    held = [[parameter for parameter in group["params"] if parameter in names] for group in optimizer.param_groups]
    values = {
        "groups": [{key: value for key, value in group.items() if _is_saved(key, value)} for group in groups],
        "state": {by_key[key]: value for key, value in state.items() if key in by_key},
        "global_state": {key: value for key, value in state.items() if key not in by_key},
        **rest,
    }
    return {
        "class": type(optimizer).__name__,
        "members": [[names[parameter] for parameter in group] for group in held],
        "strides": {
            names[parameter]: parameter.stride() for group in held for parameter in group if not _is_in_order(parameter)
        },
        **portable.packed(values),
    }


def _has_torchs_shape(optimizer: Optimizer, packed: Any) -> bool:
    if not (isinstance(packed, Mapping) and isinstance(packed.get("state"), Mapping) and "param_groups" in packed):
        return False
    saved, held = packed["param_groups"], optimizer.param_groups
    return [len(group["params"]) for group in saved] == [len(group["params"]) for group in held]


def _is_saved(key: str, option: object) -> bool:
    """Functions, choices and devices are the script's to give."""
    return key != "params" and not callable(option) and not isinstance(option, (Enum, torch.device))


def _is_in_order(parameter: Tensor) -> bool:
    return is_lazy(parameter) or parameter.layout is not torch.strided or parameter.is_contiguous()


def add_groups(optimizer: Optimizer, saved: Mapping[str, Any], first: int, unheld: Mapping[str, Tensor]) -> None:
    """Add the saved groups from number `first` on, with those of their parameters that no optimizer holds."""
    if saved["class"] != type(optimizer).__name__:
        return
    for group, members in zip(saved["groups"][first:], saved["members"][first:], strict=True):
        if named := [(name, unheld[name]) for name in members if name in unheld]:
            options = {key: group[key] for key in group.keys() - _FROM_THE_SCRIPT}
            by_name = "param_names" in optimizer.param_groups[0]
            optimizer.add_param_group(options | {"params": named if by_name else [parameter for _, parameter in named]})


def restore_optimizer(
    optimizer: Optimizer, saved: Mapping[str, Any], portable: Portable, hyperparameters: Collection[str] | None
) -> None:
    """Load the optimizer's state and the named `hyperparameters`. With None, every hyperparameter is loaded."""
    if saved["class"] != type(optimizer).__name__:
        return
    names = portable.names
    saved = {**saved, **{key: portable.unpacked(saved[key]) for key in _PACKED if key in saved}}
    groups = [dict(group) for group in optimizer.param_groups]
    for group, stored in zip(groups, saved["groups"], strict=True) if len(groups) == len(saved["groups"]) else ():
        wanted = stored.keys() - _FROM_THE_SCRIPT
        for key in wanted if hyperparameters is None else wanted & set(hyperparameters):
            is_tensor = isinstance(group.get(key), Tensor) and isinstance(stored[key], Tensor)
            group[key] = stored[key].to(group[key].device) if is_tensor else stored[key]
    held = [parameter for group in groups for parameter in group["params"]]
    states = {
        parameter: saved["state"][names[parameter]] for parameter in held if names.get(parameter) in saved["state"]
    }
    if "own" in saved:
        optimizer.load_state_dict(saved["own"])
        for group, options in zip(optimizer.param_groups, groups, strict=True):
            group.update(options)
    else:
        packed = optimizer.state_dict()
        numbered = {
            number: states[parameter]
            for number, parameter in _numbered(optimizer, packed).items()
            if parameter in states
        }
        pairs = zip(packed["param_groups"], groups, strict=True)
        packed["param_groups"] = [own | group | {"params": own["params"]} for own, group in pairs]
        packed["state"] = packed["state"] | saved["global_state"] | _without_wrappers(numbered)
        optimizer.load_state_dict(packed | saved["extra"])
    # load_state_dict casts every tensor to its parameter's type and garbles strings, so put the exact values back.
    for parameter, state in states.items():
        layout = None if _is_in_order(parameter) else parameter.stride()
        as_saved = saved["strides"].get(names[parameter]) == layout
        loaded = optimizer.state.get(parameter)
        if isinstance(state, dict) and isinstance(loaded, dict):
            for key in [key for key in state if key in loaded or is_wrapper_subclass(state[key])]:
                loaded[key] = _exact(state[key], loaded.get(key), parameter, as_saved)


@contextmanager
def sharing_kept(family: Sequence[Any]) -> Iterator[None]:
    """A wrapper often shares its groups and state with the optimizer inside it, and loading replaces them in one."""
    before = [
        (vars(optimizer), vars(optimizer).get("param_groups"), vars(optimizer).get("state")) for optimizer in family
    ]
    yield
    for attributes, groups, state in before if len(family) > 1 else ():
        if groups is not None and attributes["param_groups"] is not groups:
            for group, loaded in zip(groups, attributes["param_groups"], strict=True):
                group.update(loaded)
            attributes["param_groups"] = groups
        if state is not None and attributes["state"] is not state:
            state.clear()
            state.update(attributes["state"])
            attributes["state"] = state


def _without_wrappers(states: Mapping[int, Any]) -> dict[int, Any]:
    """Casting one, as load_state_dict would, may expand it or fail."""
    return {
        number: {key: value for key, value in state.items() if not is_wrapper_subclass(value)}
        if isinstance(state, dict)
        else state
        for number, state in states.items()
    }


def _numbered(optimizer: Optimizer, packed: Mapping[str, Any]) -> dict[Any, Tensor]:
    pairs = zip(packed["param_groups"], optimizer.param_groups, strict=True)
    return {
        number: parameter
        for ids, group in pairs
        for number, parameter in zip(ids["params"], group["params"], strict=True)
    }


def _exact(saved: Any, loaded: Any, parameter: Tensor, as_saved: bool) -> Any:
    """`as_saved` is whether the parameter has the layout that it had. If not, state of its shape follows it."""
    if shards.is_sharded(saved) or is_wrapper_subclass(saved):
        return saved
    if isinstance(saved, Tensor) and isinstance(loaded, Tensor):
        follows = not as_saved or shards.is_sharded(parameter)
        if follows and saved.layout is torch.strided and saved.ndim and saved.shape == parameter.shape:
            return torch.empty_like(parameter, dtype=saved.dtype, requires_grad=False).copy_(saved)
        return saved.to(loaded.device)
    if isinstance(saved, dict) and isinstance(loaded, dict):
        return {key: _exact(item, loaded.get(key), parameter, as_saved) for key, item in saved.items()}
    if type(saved) in (list, tuple) and type(loaded) is type(saved) and len(saved) == len(loaded):
        return type(saved)(_exact(one, other, parameter, as_saved) for one, other in zip(saved, loaded, strict=True))
    return loaded if isinstance(loaded, Tensor) else saved
