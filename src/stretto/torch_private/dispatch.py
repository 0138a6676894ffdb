"""What torch keeps private about its dispatcher and autograd: watching operations, and the nodes of a graph."""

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


def is_scalar(node: Any) -> bool:
    """Whether a node of the autograd graph is that of a single number."""
    return all(size == 1 for result in node._input_metadata for size in result.shape)


def has_no_dimensions(node: Any) -> bool:
    """Whether a node of the autograd graph is that of a 0-dim tensor, and so not of a row that happens to be short."""
    return not any(result.shape for result in node._input_metadata)


def named_arguments(operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of a call to an aten operator by name, in the order of its schema. Defaults are not filled in."""
    return dict(zip((argument.name for argument in operator._schema.arguments), args, strict=False)) | dict(kwargs)


def is_in_transform() -> bool:
    """Whether this code runs inside one of `torch.func`'s transforms, such as `vmap` or `grad`."""
    return torch._C._are_functorch_transforms_active()
