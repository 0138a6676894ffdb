"""Clipping the gradients before a step, or the weights after it."""

import math
from typing import Literal

import torch

from stretto import Access, Algorithm, ConfigError, Event, State, arguments
from stretto.functional.gradients import clip_gradient_values, clip_gradients_adaptively
from stretto.state import Logger

_READS = {"norm": set(), "value": {"optimizer.state"}, "adaptive": {"optimizer.state", "parameters"}}


class GradientClipping(Algorithm):
    """Limits the gradients. Their total norm before clipping is logged as `gradient_norm`.

    Args:
        max_norm: The limit. Infinity only logs.
        mode: What it limits.
            `"norm"`: the total norm, which the gate has already computed, by scaling all gradients together (Pascanu
            et al., 2013).
            `"value"`: the magnitude of each element.
            `"adaptive"`: the norm of each unit's gradient, as a share of the norm of its weights (Brock et al., 2021).
    """

    role = "smooth"

    def __init__(self, max_norm: float = 1.0, *, mode: Literal["norm", "value", "adaptive"] = "norm") -> None:
        if not arguments.is_number(max_norm) or not float(max_norm) > 0:
            raise ConfigError(f"GradientClipping needs a max_norm above 0, but got {max_norm!r}.")
        if mode not in tuple(_READS):
            raise ConfigError(f'GradientClipping\'s mode must be "norm", "value" or "adaptive", but got {mode!r}.')
        self.max_norm, self.mode = float(max_norm), mode
        self.traceable = mode == "norm"
        self.access = {Event.BEFORE_STEP: Access(reads=_READS[mode], writes={"gradients"})}

    def apply(self, event: Event, state: State, logger: Logger) -> None:
        norm = state.gradient_norm
        logger.log_metrics({"gradient_norm": norm})
        if self.mode == "norm":
            # The 1e-6 is clip_grad_norm_'s, so that the two agree to the bit.
            state.scale_gradients(torch.clamp(self.max_norm / (norm + 1e-6), max=1.0))
        elif self.max_norm < math.inf:
            groups = [group for optimizer in state.optimizers for group in optimizer.param_groups]
            clip = clip_gradient_values if self.mode == "value" else clip_gradients_adaptively
            clip([parameter for group in groups for parameter in group["params"]], self.max_norm)


class WeightClipping(Algorithm):
    """Clamps every parameter after each step: to `[-bound, bound]`, or to a `(low, high)` pair.

    Arjovsky, Chintala and Bottou, "Wasserstein GAN", 2017.
    """

    def __init__(self, bound: float | tuple[float, float]) -> None:
        self.bound: float | tuple[float, float]
        if isinstance(bound, tuple | list):
            self.bound = self._low, self._high = arguments.low_and_high(bound, "WeightClipping's bound")
        else:
            self.bound = arguments.positive(bound, "WeightClipping's bound")
            self._low, self._high = -self.bound, self.bound
        # A range that excludes zero moves pruned weights, and pruning moves weights out of it.
        keeps_zeros = self._low <= 0 <= self._high
        fact = {"parameters:magnitude_bounded" if keeps_zeros else "parameters:away_from_zero"}
        kept = {"parameters:sparse"} if keeps_zeros else set()
        self.access = {
            Event.AFTER_STEP: Access(writes={"parameters"}, establishes=fact, preserves=kept),
            Event.BATCH_END: Access(requires=fact),
        }

    def apply(self, event: Event, state: State, logger: Logger) -> None:
        if event is Event.AFTER_STEP:
            with torch.no_grad():
                for parameter in state.model.parameters():
                    if parameter.is_floating_point():
                        parameter.clamp_(self._low, self._high)
