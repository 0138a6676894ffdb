"""Clipping the gradients before a step, or the weights after it."""

import math
from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

from stretto import Access, Algorithm, ConfigError, Event, State, arguments
from stretto.algorithms.parts import check_part, restrict
from stretto.functional.gradients import clip_gradient_values, clip_gradients_adaptively, tensor_norms
from stretto.modules import submodule
from stretto.parallel.shards import local
from stretto.state import Logger
from stretto.torch_private.tensors import foreach_mul_

PARTLY_BOUNDED = {"parameters:partly_magnitude_bounded", "parameters:partly_away_from_zero"}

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
        module: The name of the one submodule to clip. Its own norm is then logged, as `gradient_norm/<module>`.
    """

    role = "smooth"
    traceable = True

    def __init__(
        self, max_norm: float = 1.0, *, mode: Literal["norm", "value", "adaptive"] = "norm", module: str | None = None
    ) -> None:
        if not arguments.is_number(max_norm) or not float(max_norm) > 0:
            raise ConfigError(f"GradientClipping needs a max_norm above 0, but got {max_norm!r}.")
        if mode not in tuple(_READS):
            raise ConfigError(f'GradientClipping\'s mode must be "norm", "value" or "adaptive", but got {mode!r}.')
        self.max_norm, self.mode, self.module = float(max_norm), mode, restrict(self, module)
        self.access = {Event.BEFORE_STEP: Access(reads=_READS[mode], writes={"gradients"})}
        if module is not None:
            self.access = {Event.FIT_START: Access(reads={"parameters"}), **self.access}

    def apply(self, event: Event, state: State, logger: Logger) -> None:
        if event is Event.FIT_START:
            check_part(self, GradientClipping, state)
        elif self.module is not None:
            self._clip_part(self.module, state, logger)
        else:
            logger.log_metrics({"gradient_norm" + (f"/{state.phase}" if state.phase else ""): state.gradient_norm})
            if self.mode == "norm":
                state.scale_gradients(self._factor(state.gradient_norm))
            else:
                groups = [group for optimizer in state.optimizers for group in optimizer.param_groups]
                self._clip_each([parameter for group in groups for parameter in group["params"]])

    def _clip_part(self, module: str, state: State, logger: Logger) -> None:
        parameters = list(submodule(state.model, module).parameters())
        if not (gradients := [each.grad for each in parameters if each.grad is not None]):  # Another phase's turn.
            return
        norm = torch.linalg.vector_norm(tensor_norms(gradients))
        logger.log_metrics({f"gradient_norm/{module}": norm})
        if self.mode != "norm":
            self._clip_each(parameters)
            return
        factor = self._factor(norm)
        for gradient in (each for each in gradients if each.is_sparse):
            gradient.mul_(factor)
        if dense := [local(each) for each in gradients if not each.is_sparse]:
            foreach_mul_(dense, factor)

    def _factor(self, norm: Tensor) -> Tensor:
        # The 1e-6 is clip_grad_norm_'s, so that the two agree to the bit.
        return torch.clamp(self.max_norm / (norm + 1e-6), max=1.0)

    def _clip_each(self, parameters: Sequence[Tensor]) -> None:
        if self.max_norm < math.inf:
            (clip_gradient_values if self.mode == "value" else clip_gradients_adaptively)(parameters, self.max_norm)


class WeightClipping(Algorithm):
    """Clamps every parameter, or those of `module`, after each update: to `[-bound, bound]` or a `(low, high)` pair.

    Arjovsky, Chintala and Bottou, "Wasserstein GAN", 2017.
    """

    def __init__(self, bound: float | tuple[float, float], *, module: str | None = None) -> None:
        self.module = restrict(self, module)
        self.bound: float | tuple[float, float]
        if isinstance(bound, tuple | list):
            self.bound = self._low, self._high = arguments.low_and_high(bound, "WeightClipping's bound")
        else:
            self.bound = arguments.positive(bound, "WeightClipping's bound")
            self._low, self._high = -self.bound, self.bound
        # A range that excludes zero moves pruned weights, and pruning moves weights out of it.
        keeps_zeros = self._low <= 0 <= self._high
        word = "magnitude_bounded" if keeps_zeros else "away_from_zero"
        fact = {f"parameters:{word}" if module is None else f"parameters:partly_{word}"}
        kept = {"parameters:sparse"} if keeps_zeros else set()
        if module is not None:  # The bounds of other parts, which FIT_START finds to be apart from this one.
            kept |= PARTLY_BOUNDED - fact
        self.access = {
            Event.AFTER_STEP: Access(writes={"parameters"}, establishes=fact, preserves=kept),
            Event.BATCH_END: Access(requires=fact),
        }
        if module is not None:
            self.access = {Event.FIT_START: Access(reads={"parameters"}), **self.access}

    def apply(self, event: Event, state: State, logger: Logger) -> None:
        if event is Event.FIT_START:
            check_part(self, WeightClipping, state)
        elif event is Event.AFTER_STEP:
            with torch.no_grad():
                for parameter in submodule(state.model, self.module).parameters():
                    if parameter.is_floating_point():
                        parameter.clamp_(self._low, self._high)
