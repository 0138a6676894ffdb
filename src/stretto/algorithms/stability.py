"""Keeps training stable, by clipping gradients or weights, and by discarding steps whose loss or gradient spikes."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from stretto import Access, Algorithm, ConfigError, Event, State, arguments
from stretto.algorithms.parts import check_part, restrict
from stretto.core.modules import submodule
from stretto.functional.gradients import clip_gradient_values, clip_gradients_adaptively, tensor_norms
from stretto.optim.gate import held_by
from stretto.parallel.shards import local
from stretto.state import Logger
from stretto.torch_private.tensors import foreach_mul_

PARTLY_BOUNDED = {"parameters:partly_magnitude_bounded", "parameters:partly_away_from_zero"}

_READS = {"norm": set(), "value": {"optimizer.state"}, "adaptive": {"optimizer.state", "parameters"}}


class GradientClipping(Algorithm):
    """Clips the gradients before each optimizer step. Their total norm before clipping is logged as `gradient_norm`.

    Args:
        max_norm: The limit. With `math.inf`, the norm is logged and nothing is clipped.
        mode: What the limit applies to. `"norm"` scales all the gradients together to limit their total norm, as
            `clip_grad_norm_` does (Pascanu et al., 2013). `"value"` limits the absolute value of each element.
            `"adaptive"` limits the ratio of each unit's gradient norm to its weight norm (Brock et al., 2021).
        module: The name of one submodule to clip. Its own norm is then logged, as `gradient_norm/<module>`. By default
            all the optimizers' parameters are clipped.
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
                self._clip_separately(held_by(*state.optimizers))

    def _clip_part(self, module: str, state: State, logger: Logger) -> None:
        parameters = list(submodule(state.model, module).parameters())
        gradients = [parameter.grad for parameter in parameters if parameter.grad is not None]
        if not gradients:  # Another phase trains this module.
            return
        norm = torch.linalg.vector_norm(tensor_norms(gradients))
        logger.log_metrics({f"gradient_norm/{module}": norm})
        if self.mode != "norm":
            self._clip_separately(parameters)
            return
        factor = self._factor(norm)
        for sparse in (gradient for gradient in gradients if gradient.is_sparse):
            sparse.mul_(factor)
        if dense := [local(gradient) for gradient in gradients if not gradient.is_sparse]:
            foreach_mul_(dense, factor)

    def _factor(self, norm: Tensor) -> Tensor:
        # The 1e-6 is clip_grad_norm_'s, so that the two agree to the bit.
        return torch.clamp(self.max_norm / (norm + 1e-6), max=1.0)

    def _clip_separately(self, parameters: Sequence[Tensor]) -> None:
        if self.max_norm < math.inf:
            (clip_gradient_values if self.mode == "value" else clip_gradients_adaptively)(parameters, self.max_norm)


class WeightClipping(Algorithm):
    """Clamps the parameters to a range after each optimizer step.

    From Arjovsky, Chintala and Bottou, "Wasserstein GAN", 2017.

    Args:
        bound: A number, for the range `[-bound, bound]`, or a pair `(low, high)`.
        module: The name of one submodule to clamp, such as `"critic"`. By default it is the whole model.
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


_ROUNDING = 1e-4
"""The smallest standard deviation, as a share of the mean. Without it, rounding in a constant would be a spike."""


class SkipSpikes(Algorithm):
    """Discards the update of a step whose loss or gradient norm is far above that of recent steps.

    The gradient norm is taken before clipping. In a run with phases, each phase has its own statistics.

    Args:
        window: How many recent steps the mean and the standard deviation are taken over. Discarded steps are left out.
            Nothing is discarded until the window is half full. If half of the last `window` steps were spikes, the
            higher level is accepted as normal and the window is emptied.
        sigmas: How many standard deviations above the mean count as a spike.
    """

    access = {Event.INIT: Access(), Event.BEFORE_STEP: Access(reads={"loss", "gradients"}, writes={"step"})}
    traceable = True

    def __init__(self, window: int = 128, sigmas: float = 6) -> None:
        self.window = arguments.count(window, "SkipSpikes' window")
        self.sigmas = arguments.positive(sigmas, "SkipSpikes' sigmas")
        if self.window < 4:
            raise ConfigError(f"SkipSpikes' window={window} is too short to have a spread. Use at least 4.")
        self._rows: dict[str, Tensor] = {}  # By phase: losses, norms, and which steps were spikes. NaN is no entry.

    def apply(self, event: Event, state: State, logger: Logger) -> None:
        if event is Event.INIT:
            self._rows = {}
            return
        rows = self._rows_of(state.phase or "", state.device)
        kept, flags = rows[:2], rows[2]
        now = torch.stack([state.loss.to(rows), state.raw_gradient_norm.to(rows)])
        mean = kept.nanmean(1)
        spread = (kept - mean[:, None]).square().nanmean(1).sqrt().maximum(mean.abs() * _ROUNDING)
        spikes = (now > mean + self.sigmas * spread) & (kept[0].isfinite().sum() >= self.window // 2)
        state.discard_step(spikes[0], "loss spike")
        state.discard_step(spikes[1], "gradient spike")

        is_sound = now.isfinite().all() & state.step_applied
        is_spike = spikes.any() & is_sound
        kept.copy_(torch.cat([kept[:, 1:], now[:, None]], dim=1).where(is_sound & ~is_spike, kept))
        flags.copy_(torch.cat([flags[1:], is_spike[None]]))
        rows.masked_fill_(flags.nansum() >= self.window // 2, torch.nan)

    def state_dict(self) -> dict[str, Any]:
        return {"windows": dict(self._rows)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._rows = {phase: rows.clone() for phase, rows in state["windows"].items()}

    def _rows_of(self, phase: str, device: torch.device) -> Tensor:
        rows = self._rows.get(phase)
        if rows is None or rows.device != device or rows.shape[1] != self.window:
            earlier, rows = rows, torch.full((3, self.window), torch.nan, dtype=torch.float32, device=device)
            if earlier is not None:  # From a checkpoint, perhaps with another window.
                rows[:, -earlier.shape[1] :] = earlier[:, -self.window :]
            self._rows[phase] = rows
        return rows
