"""Measuring and clipping gradients, which may be sparse, in half precision or sharded. No value is read on the host."""

from collections.abc import Iterable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from stretto import arguments
from stretto.parallel.shards import groups_cutting, local
from stretto.torch_private.tensors import foreach_clamp_max_, foreach_clamp_min_

_LEAST_WEIGHT_NORM = 1e-3  # The paper's. Without it a parameter that starts at zero could never leave.


@torch.no_grad()
def clip_gradient_values(parameters: Iterable[Tensor], limit: float) -> None:
    """Clamps every element of the gradients in place. They may be sparse or sharded.

    Args:
        parameters: The parameters whose gradients are clamped.
        limit: The largest absolute value.
    """
    limit = arguments.positive(limit, "clip_gradient_values's limit")
    values = []
    for parameter in parameters:
        if parameter.grad is not None and parameter.grad.is_sparse:
            parameter.grad = parameter.grad.coalesce()  # Repeated indices add up.
            values.append(parameter.grad.values())
        elif parameter.grad is not None:
            values.append(local(parameter.grad))
    if values:
        foreach_clamp_min_(values, -limit)
        foreach_clamp_max_(values, limit)


@torch.no_grad()
def clip_gradients_adaptively(parameters: Iterable[Tensor], ratio: float) -> None:
    """Scales each unit's gradient `g` in place, so that `|g| <= ratio * max(|w|, 0.001)` for its weights `w`.

    A unit is a row of a matrix, one filter of a convolution kernel, or a whole one-dimensional parameter.

    From Brock, De, Smith and Simonyan, "High-Performance Large-Scale Image Recognition Without Normalization", 2021.

    Args:
        parameters: The parameters whose gradients are clipped.
        ratio: The largest ratio of a unit's gradient norm to its weight norm.
    """
    ratio = arguments.positive(ratio, "clip_gradients_adaptively's ratio")
    pairs = [(parameter, parameter.grad) for parameter in parameters if parameter.grad is not None]
    for weight, gradient in pairs:
        if weight.ndim > 1:
            local(gradient).mul_(_factors(_row_norms(weight), _row_norms(gradient), ratio))
    if vectors := [pair for pair in pairs if pair[0].ndim <= 1]:
        norms = tensor_norms([tensor for pair in vectors for tensor in pair])
        for (_, gradient), factor in zip(vectors, _factors(norms[0::2], norms[1::2], ratio), strict=True):
            local(gradient).mul_(factor)


def _row_norms(tensor: Tensor) -> Tensor:
    rows = widened(local(tensor).to_dense())
    norms: Tensor = torch.linalg.vector_norm(rows, dim=tuple(range(1, tensor.ndim)), keepdim=True)
    for group in groups_cutting(tensor, first_dim=1):
        dist.all_reduce(norms.square_(), group=group)
        norms.sqrt_()
    return norms


def _factors(weight_norms: Tensor, gradient_norms: Tensor, ratio: float) -> Tensor:
    limits = ratio * weight_norms.clamp(min=_LEAST_WEIGHT_NORM)
    return torch.where(gradient_norms > limits, limits / gradient_norms, 1)


def widened(tensor: Tensor) -> Tensor:
    """`tensor` in at least float32, in which its squares can be summed."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


@torch.no_grad()
def tensor_norms(tensors: Sequence[Tensor]) -> Tensor:
    """The Euclidean norms of the tensors, as one vector. If they are sharded, every process must call it."""
    values = (tensor.coalesce().values() if tensor.is_sparse else local(tensor) for tensor in tensors)
    norms = torch.stack([torch.linalg.vector_norm(widened(tensor)) for tensor in values])
    cuts = [groups_cutting(tensor) for tensor in tensors]
    for group in dict.fromkeys(group for groups in cuts for group in groups):  # One all-reduce for each group.
        totals = norms.square()
        dist.all_reduce(totals, group=group)
        totals.sqrt_()
        norms = torch.stack([(totals if group in groups else norms)[index] for index, groups in enumerate(cuts)])
    return norms
