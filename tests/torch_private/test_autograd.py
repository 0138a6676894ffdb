"""What torch keeps private about autograd."""

import torch
from torch.utils.checkpoint import checkpoint

from stretto.torch_private.autograd import in_custom_forward


def test_a_custom_forward_is_told_from_other_code_without_gradients():
    seen = []
    checkpoint(lambda x: seen.append(in_custom_forward()) or 2 * x, torch.ones(1).requires_grad_(), use_reentrant=True)
    for mode in (torch.enable_grad, torch.no_grad, torch.inference_mode):
        with mode():
            seen.append(in_custom_forward())
    assert seen == [True, False, False, False]
