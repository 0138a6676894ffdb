"""What torch keeps private about autograd: its modes, and the nodes of a graph."""

from typing import Any

import torch


def in_custom_forward() -> bool:
    """Whether this runs in the `forward` of an `autograd.Function`. Unlike `no_grad`, that turns forward AD off too."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def is_scalar(node: Any) -> bool:
    """Whether a node of the autograd graph is that of a single number."""
    return all(size == 1 for result in node._input_metadata for size in result.shape)


def has_no_dimensions(node: Any) -> bool:
    """Whether a node of the autograd graph is that of a 0-dim tensor, and so not of a row that happens to be short."""
    return not any(result.shape for result in node._input_metadata)
