"""The Trainer's loss scaler, which moves the scale on the device and never waits for it."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from stretto.device_queue import DeviceQueue
from stretto.errors import ConfigError
from stretto.optim.scaler import LossScaleOptions, LossScaler, LossScaleState
from stretto.torch_private.optimizers import update_loss_scale_

_UNSCALED = LossScaleOptions(initial=1, minimum=1, maximum=1)
_INT32_MAX = 2**31 - 1


class DeviceScaler(LossScaler):
    """A LossScaler that is advanced by a device flag. Until `switch` turns scaling on, it only counts discarded steps.

    The device holds just what the next step needs: `factor`, and the length of the clean run. The host's state machine
    follows behind, from the flags that reach `observe` whenever the queue of results is read.
    """

    _driver = "the Trainer"

    def __init__(
        self, device: torch.device, parameter_count: int, options: LossScaleOptions, results: DeviceQueue
    ) -> None:
        super().__init__(torch.ones(1, dtype=torch.float32, device=device), parameter_count, _UNSCALED)
        self.scaling = False
        self._options, self._results = options, results
        self._clean_steps = torch.zeros(1, dtype=torch.int32, device=device)

    def switch(self, scaling: bool, parameters: Mapping[Tensor, str]) -> None:
        """Turn loss scaling on or off. The count of discarded steps carries over."""
        if scaling == self.scaling:
            return
        half = [name for weight, name in parameters.items() if weight.requires_grad and weight.dtype is torch.float16]
        if scaling and half:
            raise ConfigError(
                f'precision="fp16" needs fp32 weights to unscale gradients into, but {half[0]} is float16. '
                "Call model.float(); the forward pass still runs in fp16."
            )
        skipped = self.skipped_steps
        self.scaling, self._state = scaling, LossScaleState(self._options if scaling else _UNSCALED)
        self.load_state_dict(self.state_dict() | {"skipped_steps": skipped})

    def advance(self, found_inf: Tensor, unless: Tensor | None = None) -> None:
        """Move the scale on the device, by GradScaler's kernel. `found_inf` is a float32, exactly 0 or 1.

        A step for which the device boolean `unless` is true doesn't count either way.
        """
        if self.scaling:
            options, factor, moved = self._state.options, self._factor, self._factor.clone()
            interval = min(options.growth_interval, _INT32_MAX)
            clean = self._clean_steps if unless is None else self._clean_steps.clone()
            update_loss_scale_(moved, clean, found_inf, options.growth, options.backoff, interval)
            allowed = moved == moved.clamp(options.minimum, options.maximum)
            if unless is not None:
                allowed &= ~unless
                torch.where(unless, self._clean_steps, clean, out=self._clean_steps)
            torch.where(allowed, moved, factor, out=factor)

    def observe(self, overflow: bool) -> None:
        """Take a step's flag as it comes out of the queue."""
        self._state.observe(overflow)

    @property
    def state(self) -> LossScaleState:
        """The state machine, brought up to date: one host read if a step has ended since the last, else none."""
        self._results.read()
        return self._state

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """Carry on from `saved`, on the device too. The buffers stay where they are."""
        super().load_state_dict(saved)
        self._clean_steps.fill_(min(self._state.clean_steps, _INT32_MAX - 1))
