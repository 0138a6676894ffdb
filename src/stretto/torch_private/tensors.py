"""What torch keeps private about tensors: operations on lists of them, version counters, storages and pytrees."""

from collections.abc import Callable
from operator import attrgetter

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
