"""Methods that need an extra pass of the model: choosing hard samples, adversarial inputs, and SAM's ascent step."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from stretto import DataError, arguments, cuda
from stretto.data.batch import describe
from stretto.data.rows import RowsError, split_rows
from stretto.functional import draws
from stretto.functional.gradients import tensor_norms
from stretto.parallel.shards import local


def select_by_loss(batch: Any, losses: Tensor, keep: float = 0.5, *, generator: torch.Generator | None = None) -> Any:
    """Chooses a part of a batch at random, with a preference for samples that have a high loss (Jiang et al., 2019).

    A sample is kept with a probability of about `percentile ** (1 / keep - 1)`, where `percentile` is the rank of its
    loss in the batch, from 0 to 1.

    Args:
        batch: Any nesting of tensors. A list with an item for each sample is cut down too, which waits for the device.
        losses: A tensor with each sample's loss.
        keep: The fraction of the samples to keep. At least two are kept.
        generator: The CPU generator to draw random numbers from. By default it is torch's global one.

    Returns:
        A batch of the chosen samples, in their original order.
    """
    keep = arguments.portion(keep, "The keep of select_by_loss")
    if not isinstance(losses, Tensor) or losses.ndim != 1:
        raise DataError(f'select_by_loss takes a loss for each sample, not {describe(losses)}. Use reduction="none".')
    count = len(losses)
    kept = max(round(count * keep), 2)  # BatchNorm needs two.
    if kept >= count:
        return batch
    # Evenly spaced points through the inverse of the cumulative probability: exactly `kept` ranks, and none twice.
    points = (torch.arange(kept, device="cpu") + draws.uniform(1, generator=generator)) / kept
    ranks = (count * points ** (kept / count)).long().clamp(max=count - 1)
    rows = losses.argsort(stable=True)[draws.sent(ranks, losses)].sort().values
    try:
        return split_rows(batch, [rows], count)[0]
    except RowsError as error:
        raise DataError(
            f"Samples can't be chosen from a batch of {count} that holds {describe(error.value)}. "
            "Load tensors that have the samples along their first dimension."
        ) from None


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
    """Returns a copy of `inputs` that is changed by at most `epsilon` in each element, so as to raise the loss.

    Each step adds `step_size * sign(gradient)`, and clamps the result to the allowed range. One step is FGSM
    (Goodfellow et al., 2015), and several are PGD (Madry et al., 2018). No `.grad` is changed.

    Args:
        loss: A function that takes inputs and returns their scalar loss.
        inputs: A floating-point tensor.
        epsilon: The largest change to any element.
        steps: The number of gradient steps.
        step_size: How far each step moves an element. By default it is `epsilon * min(1, 2.5 / steps)`.
        input_range: The lowest and the highest valid input, such as `(0, 1)` for pixels.
        generator: If you give one, the search starts from a random point within `epsilon` of the inputs, drawn from
            this generator.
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


@contextmanager
def ascended_weights(parameters: Iterable[Tensor], rho: float, *, norm: Tensor | None = None) -> Iterator[None]:
    """A context manager that moves the weights `w` to `w + rho * g / |g|`, where `g` is their gradient.

    This is the ascent step of SAM. Compute the gradients again inside the context, and call the optimizer after it. The
    weights are restored exactly on exit. If the gradient is not finite, they don't move.

    From Foret, Kleiner, Mobahi and Neyshabur, "Sharpness-Aware Minimization for Efficiently Improving Generalization",
    2021.

    Args:
        parameters: The weights to move. Those without a gradient stay where they are.
        rho: The distance to move.
        norm: The total norm `|g|`, if you have already computed it.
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
