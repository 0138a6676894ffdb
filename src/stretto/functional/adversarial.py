"""Adversarial examples."""

from collections.abc import Callable

import torch
from torch import Tensor

from stretto import DataError, arguments, cuda


def adversarial_inputs(
    loss: Callable[[Tensor], Tensor],
    inputs: Tensor,
    epsilon: float,
    *,
    steps: int = 1,
    step_size: float | None = None,
    input_range: tuple[float, float] | None = None,
    generator: torch.Generator | None = None,
) -> Tensor:
    """Inputs that raise `loss`, with no element further than `epsilon` from that of `inputs`.

    Each step adds `step_size * sign(gradient)` and projects back. One step is FGSM (Goodfellow et al., 2015), and
    several are PGD (Madry et al., 2018). No `.grad` is touched.

    Args:
        loss: Gives the scalar loss of some inputs.
        inputs: A floating-point tensor. It is left as it was.
        epsilon: The largest change to any element.
        steps: The number of gradient steps.
        step_size: By default `epsilon * min(1, 2.5 / steps)`, enough to cross the whole ball.
        input_range: The `(low, high)` of valid inputs, such as `(0, 1)` for pixels.
        generator: If given, the search starts from a uniformly random point of the ball, drawn from it.
    """
    epsilon, steps, step_size, input_range = checked_attack(
        "adversarial_inputs", epsilon, steps, step_size, input_range
    )
    if not isinstance(inputs, Tensor) or not inputs.is_floating_point():
        found = f"of type {inputs.dtype}" if isinstance(inputs, Tensor) else f"a {type(inputs).__name__}"
        raise DataError(
            f"An attack follows the inputs' gradient, so they must be a floating-point tensor, not {found}."
        )
    step_size = step_size or epsilon * min(1, 2.5 / steps)
    point = inputs.detach()
    lowest, highest = point - epsilon, point + epsilon

    def project(candidate: Tensor) -> Tensor:
        return (candidate if input_range is None else candidate.clamp(*input_range)).clamp(lowest, highest)

    if generator is not None:
        noise = torch.rand(point.shape, generator=generator, device=generator.device)
        point = project(point + (2 * noise - 1).to(point, non_blocking=cuda.is_gpu(point.device)) * epsilon)
    for _ in range(steps):
        with torch.enable_grad():
            leaf = point.detach().requires_grad_()
            # The copy lets a model work on its inputs in place.
            (gradient,) = torch.autograd.grad(loss(leaf.clone()), leaf)
        # Where the gradient overflowed to NaN there is no direction, and the element stays.
        point = project(point + step_size * gradient.nan_to_num().sign())
    return point


def checked_attack(
    owner: str, epsilon: float, steps: int, step_size: float | None, input_range: tuple[float, float] | None
) -> tuple[float, int, float | None, tuple[float, float] | None]:
    return (
        arguments.positive(epsilon, f"The epsilon of {owner}"),
        arguments.count(steps, f"The steps of {owner}"),
        None if step_size is None else arguments.positive(step_size, f"The step_size of {owner}"),
        None if input_range is None else arguments.low_and_high(input_range, f"The input_range of {owner}"),
    )
