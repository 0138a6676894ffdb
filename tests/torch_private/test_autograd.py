"""What torch keeps private about autograd."""

import torch
from torch.utils.checkpoint import checkpoint

from stretto.torch_private.autograd import has_no_dimensions, in_custom_forward, is_scalar


def test_a_custom_forward_is_told_from_other_code_without_gradients():
    seen = []
    checkpoint(lambda x: seen.append(in_custom_forward()) or 2 * x, torch.ones(1).requires_grad_(), use_reentrant=True)
    for mode in (torch.enable_grad, torch.no_grad, torch.inference_mode):
        with mode():
            seen.append(in_custom_forward())
    assert seen == [True, False, False, False]


def test_a_node_knows_the_shape_of_its_result():
    doubled = 2 * torch.ones(2, requires_grad=True)
    nodes = [doubled.sum().grad_fn, doubled[:1].grad_fn, doubled.grad_fn]
    assert list(map(is_scalar, nodes)) == [True, True, False]
    assert list(map(has_no_dimensions, nodes)) == [True, False, False]
