"""The ascent step of sharpness-aware minimization."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from stretto import arguments
from stretto.functional.gradients import tensor_norms
from stretto.parallel.shards import local


@contextmanager
def ascended_weights(parameters: Iterable[Tensor], rho: float, *, norm: Tensor | None = None) -> Iterator[None]:
    """A context in which the weights `w` are `w + rho * g / |g|`, for their gradient `g`. They are put back exactly.

    Compute the gradients again inside, and step outside. A gradient that is not finite moves nothing.

    Foret, Kleiner, Mobahi and Neyshabur, "Sharpness-Aware Minimization for Efficiently Improving Generalization", 2021.

    Args:
        parameters: Those with no gradient stay where they are.
        rho: How far to go.
        norm: `|g|`, if it is known already.
    """
    rho = arguments.positive(rho, "ascended_weights's rho")
    pairs = [(parameter, parameter.grad) for parameter in parameters if parameter.grad is not None]
    # Subtracting the move again would not give the same bits.
    originals = [(parameter, local(parameter).detach().clone()) for parameter, _ in pairs]
    try:
        if pairs:
            _ascend(pairs, rho, norm)
        del pairs  # Lets the second pass have the first gradients' memory.
        yield
    finally:
        with torch.no_grad():
            for parameter, original in originals:
                local(parameter).copy_(original)


@torch.no_grad()
def _ascend(pairs: list[tuple[Tensor, Tensor]], rho: float, norm: Tensor | None) -> None:
    total = torch.linalg.vector_norm(tensor_norms([gradient for _, gradient in pairs])) if norm is None else norm
    scale = rho / total
    # A choice and not a scale of 0, since 0 * inf is NaN, and some losses raise an error when they meet one.
    moves = total.isfinite() & scale.isfinite()
    for parameter, gradient in pairs:
        weight = local(parameter)
        torch.where(moves, torch.addcmul(weight, local(gradient).to_dense(), scale), weight, out=weight)
