"""The update of an optimizer that runs the model again by itself, as L-BFGS does."""

import copy
import inspect
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from typing import Any

import torch
from torch.optim import Optimizer

from stretto.torch_private.tensors import foreach_copy_


class _NonFiniteError(Exception):
    """Leaves the optimizer's `step`."""


def needs_closure(optimizer: Optimizer) -> bool:
    """Whether the optimizer's `step` can't be called without a closure."""
    closure = inspect.signature(getattr(type(optimizer), "step", optimizer.step)).parameters.get("closure")
    return closure is not None and closure.default is inspect.Parameter.empty


def step_with_closure(optimizer: Optimizer, loss: Callable[[bool], Any], is_finite: Callable[[], bool]) -> bool:
    """Make the update, or leave the weights and the optimizer as they were. Returns whether it was made.

    Args:
        loss: Returns the loss and fills in the gradients. Its argument says whether the present ones are still valid.
        is_finite: Returns whether those gradients are finite.
    """
    held = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    weights = [parameter.detach().clone() for parameter in held]
    state = {key: copy.deepcopy(value) for key, value in optimizer.state.items()}
    calls, made = count(), False

    def closure() -> Any:
        is_first = not next(calls) and all(map(torch.equal, held, weights))
        value = loss(is_first)
        if not is_finite():
            raise _NonFiniteError
        return value

    try:
        with suppress(_NonFiniteError):
            optimizer.step(closure)
            made = all(
                bool((parameter.isfinite() | ~old.isfinite()).all())
                for parameter, old in zip(held, weights, strict=True)
            )
    finally:
        if not made:
            with torch.no_grad():
                foreach_copy_(held, weights)
            optimizer.state.clear()
            optimizer.state.update(state)
    return made
