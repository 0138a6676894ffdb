"""What torch keeps private about autograd."""

import torch


def in_custom_forward() -> bool:
    """Whether this runs in the `forward` of an `autograd.Function`. Unlike `no_grad`, that turns forward AD off too."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()
