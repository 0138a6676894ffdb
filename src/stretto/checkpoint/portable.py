"""What optimizers keep beyond the codec's types: references to parameters, tensor subclasses, and devices."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from stretto.errors import CheckpointError
from stretto.parallel import shards
from stretto.torch_private.tensors import make_wrapper_subclass

_PARAMETER, _WRAPPER, _ON_DEVICE = "$parameter", "$wrapper", "$on_device"


def is_wrapper(value: object) -> bool:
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
        if is_wrapper(value):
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
