"""Discards the steps whose loss or gradient norm stands far out from those before them."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from stretto import arguments
from stretto.access import Access
from stretto.errors import ConfigError
from stretto.events import Event
from stretto.state import Algorithm, Logger, State

_ROUNDING = 1e-4
"""The least spread, as a share of the mean. Without it any wobble of a constant would be a spike."""


class SkipSpikes(Algorithm):
    """Discards a step whose loss, or gradient norm before clipping, is `sigmas` deviations above the window's mean.

    Each phase has its own window, of steps that were kept, and judges once that is half full. When half of the last
    `window` steps have been spikes, the new level is taken to last, and the window starts afresh.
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
