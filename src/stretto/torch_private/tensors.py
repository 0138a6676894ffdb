"""What torch keeps private about tensors: operations on lists of them, version counters, storages and pytrees."""

from collections.abc import Callable
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree

# Each of these handles a whole list of tensors in one call. All but `foreach_norm` change their first list in place.
foreach_clamp_max_ = torch._foreach_clamp_max_
foreach_clamp_min_ = torch._foreach_clamp_min_
foreach_copy_ = torch._foreach_copy_
foreach_lerp_ = torch._foreach_lerp_
foreach_mul_ = torch._foreach_mul_
foreach_norm = torch._foreach_norm
foreach_zero_ = torch._foreach_zero_

version: Callable[[Tensor], int] = attrgetter("_version")
"""A counter that rises when a tensor is changed in place. Writes through `.data`, NumPy or a fused kernel escape it."""

tree_leaves = _pytree.tree_leaves
tree_map_only = _pytree.tree_map_only
register_pytree_node = _pytree.register_pytree_node

sparse_indices = Tensor._indices
sparse_values = Tensor._values
"""Unlike `indices()` and `values()`, these two also take a sparse tensor that is not coalesced."""

make_wrapper_subclass = Tensor._make_wrapper_subclass
"""Makes a tensor of a subclass that has a shape but no memory of its own, as quantised weights do."""

assert_on_device = torch._assert_async
"""Raises if a one-element tensor is false. On a GPU the check is queued, so the host doesn't wait for it."""


def base_of(tensor: Tensor) -> Tensor:
    """The tensor that this one is a view of, or else itself."""
    return tensor if tensor._base is None else tensor._base


def hooks_after_gradient(tensor: Tensor) -> dict[int, Any]:
    """The table that `register_post_accumulate_grad_hook` adds to. It is not a copy, unless it is empty."""
    return tensor._post_accumulate_grad_hooks or {}


def is_viewed(tensor: Tensor) -> bool:
    """Whether another tensor shares this one's memory."""
    # The memory always has two holders: the tensor, and the Python object of its storage.
    return bool(torch._C._storage_Use_Count(tensor.untyped_storage()._cdata) > 2)


def unowned_storage(tensor: Tensor) -> torch.UntypedStorage:
    """A storage over the tensor's memory that doesn't keep that memory allocated."""
    owned = tensor.untyped_storage()
    storage: Any = torch._C._construct_storage_from_data_pointer(owned.data_ptr(), owned.device, owned.nbytes())
    return storage  # type: ignore[no-any-return]


def onednn_linear(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`rows @ weight.T + bias` on oneDNN's CPU kernel. It has no gradient."""
    result: Tensor = torch.ops.mkldnn._linear_pointwise(rows, weight, bias, "none", [], "")
    return result


def mps_generator() -> torch.Generator:
    """The global random generator of Apple's GPU."""
    return torch.mps._get_default_mps_generator()
