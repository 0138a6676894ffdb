"""What torch keeps private about its dispatcher, through which operations can be watched."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.utils import _python_dispatch

TorchDispatchMode = _python_dispatch.TorchDispatchMode
"""A context that sees every ATen operation that runs inside it."""

no_torch_function: Any = torch._C._disabled_torch_function_impl
"""As a tensor subclass's `__torch_function__`, it makes operations return plain tensors, at no cost."""

TO_COPY = torch.ops.aten._to_copy.default
"""The operation that a dispatch mode sees for `Tensor.to`."""

INDEX_PUT = torch.ops.aten._index_put_impl_.default
"""The operation that a dispatch mode may see for an indexed write, such as in the backward pass of indexing."""

COLLECTIVE_NAMESPACES = ("c10d", "_c10d_functional", "_dtensor")
"""The namespaces of the operations that communicate between processes."""


def named_arguments(operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of a call to an aten operator by name, in the order of its schema. Defaults are not filled in."""
    return dict(zip((argument.name for argument in operator._schema.arguments), args, strict=False)) | dict(kwargs)


def is_in_transform() -> bool:
    """Whether this code runs inside one of `torch.func`'s transforms, such as `vmap` or `grad`."""
    return torch._C._are_functorch_transforms_active()
