"""Dynamic loss scaling for fp16: its options, its state machine, a scaler for any loop, and the Trainer's own."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from numbers import Integral
from typing import Any, NoReturn

import torch
from torch import Tensor

from stretto.arguments import is_number
from stretto.core.device_queue import DeviceQueue
from stretto.errors import CheckpointError, ConfigError, StateAccessError
from stretto.torch_private.optimizers import update_loss_scale_

# Within this range a power of two and its inverse are both normal float32 numbers.
_SMALLEST, _LARGEST = 2.0**-126, 2.0**126

_COUNTERS = ("clean_steps", "skipped_steps", "backoffs", "growths")


@dataclass(frozen=True)
class LossScaleOptions:
    """The options of dynamic loss scaling in fp16.

    Every option except `growth_interval` must be a power of two, so that unscaling the gradients is exact. For a fixed
    scale, give `initial`, `minimum` and `maximum` the same value.

    Args:
        initial: The scale of the first step.
        growth: What the scale is multiplied by after `growth_interval` steps in a row without an overflow.
        backoff: What the scale is multiplied by after an overflow.
        growth_interval: How many steps in a row must pass without an overflow before the scale grows.
        minimum: The lowest scale.
        maximum: The highest scale.
    """

    initial: float = 2.0**16
    growth: float = 2.0
    backoff: float = 0.5
    growth_interval: int = 2000
    minimum: float = 1.0
    maximum: float = 2.0**30

    def __post_init__(self) -> None:
        for name in ("initial", "growth", "backoff", "minimum", "maximum"):
            value = getattr(self, name)
            if not _is_power_of_two(value):
                raise ConfigError(
                    f"LossScaleOptions: {name} must be a power of two from 2**-126 to 2**126, so that unscaling is "
                    f"exact in float32; got {value!r}."
                )
            object.__setattr__(self, name, float(value))
        if self.growth <= 1 or self.backoff >= 1:
            raise ConfigError(
                f"LossScaleOptions: growth must be over 1 and backoff under 1; got growth={self.growth:g} and "
                f"backoff={self.backoff:g}. For a fixed scale, give initial, minimum and maximum the same value."
            )
        if not _is_count(self.growth_interval) or self.growth_interval < 1:
            raise ConfigError(
                f"LossScaleOptions: growth_interval must be a whole number of steps, 1 or more; "
                f"got {self.growth_interval!r}."
            )
        object.__setattr__(self, "growth_interval", int(self.growth_interval))
        if not self.minimum <= self.initial <= self.maximum:
            raise ConfigError(
                f"LossScaleOptions: initial={self.initial:g} is not between minimum={self.minimum:g} and "
                f"maximum={self.maximum:g}. Move it inside the bounds, or widen them."
            )


class LossScaleState:
    """The loss scale and its counters, kept as Python numbers, with the rule that updates them.

    Args:
        options: How the scale changes. By default, `LossScaleOptions()`.

    Attributes:
        scale: The scale for the next step.
        clean_steps: The number of steps since the last overflow, or since the scale was last due to grow.
        last_step_skipped: Whether the last step overflowed.
        skipped_steps: How many steps have overflowed.
        backoffs: How many times the scale has fallen. An overflow at the minimum scale does not count.
        growths: How many times the scale has risen.
    """

    def __init__(self, options: LossScaleOptions | None = None) -> None:
        if options is not None and not isinstance(options, LossScaleOptions):
            raise ConfigError(f"The loss scaler's options must be a LossScaleOptions(...) or None; got {options!r}.")
        self.options = options or LossScaleOptions()
        self.scale = self.options.initial
        self.last_step_skipped = False
        self.clean_steps = self.skipped_steps = self.backoffs = self.growths = 0

    @property
    def inverse_scale(self) -> float:
        """What scaled gradients are multiplied by to unscale them."""
        return 1 / self.scale

    def observe(self, overflow: bool) -> None:
        """Updates the scale and the counters after one step. `overflow` says whether its gradients overflowed."""
        options = self.options
        self.last_step_skipped = bool(overflow)
        if self.last_step_skipped:
            self.skipped_steps += 1
            self.clean_steps = 0
            if self.scale * options.backoff >= options.minimum:
                self.scale *= options.backoff
                self.backoffs += 1
            return
        self.clean_steps += 1
        if self.clean_steps >= options.growth_interval:
            self.clean_steps = 0
            if self.scale * options.growth <= options.maximum:
                self.scale *= options.growth
                self.growths += 1

    def state_dict(self) -> dict[str, Any]:
        """Returns the scale and the counters, as values that JSON can hold. The options are not included."""
        return {name: getattr(self, name) for name in ("scale", "last_step_skipped", *_COUNTERS)}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """Restores `saved`, a result of `state_dict`. A scale outside the current bounds is clamped to them."""
        if not (
            isinstance(saved, Mapping)
            and _is_power_of_two(saved.get("scale"))
            and isinstance(saved.get("last_step_skipped"), bool)
            and all(_is_count(saved.get(name)) for name in _COUNTERS)
        ):
            raise CheckpointError(
                f"Not a loss scaler's state: {saved!r}. Pass what state_dict() returned: a power of two for 'scale', "
                f"a bool for 'last_step_skipped', and counts for {', '.join(map(repr, _COUNTERS))}."
            )
        self.scale = min(max(float(saved["scale"]), self.options.minimum), self.options.maximum)
        self.last_step_skipped = saved["last_step_skipped"]
        for name in _COUNTERS:
            setattr(self, name, int(saved[name]))
        self.clean_steps = min(self.clean_steps, self.options.growth_interval - 1)

    def __repr__(self) -> str:
        return f"LossScaleState({', '.join(f'{name}={value}' for name, value in self.state_dict().items())})"


class LossScaler:
    """A dynamic loss scaler for your own fp16 training loop, which can be captured in a CUDA graph.

    You don't need one with the Trainer, which has its own. The tensors `factor` and `gate` keep their addresses, so a
    captured graph can use them in every step. A step looks like this:

    ```python
    scaler.before_replay()
    loss_fn(model(inputs), targets).backward(factor.reshape(()))  # This line and the next
    scaler.record_screens([parameter.grad for parameter in parameters])  # may be one CUDA graph.
    inverse = scaler.inverse_scale  # Read it before after_replay changes the scale.
    scaler.after_replay()
    if not scaler.last_step_skipped:
        for parameter in parameters:
            parameter.grad.mul_(inverse)
        optimizer.step()
    optimizer.zero_grad(set_to_none=False)
    ```

    Args:
        factor: A float32 tensor with one element, on the model's device. The scaler writes the scale into it, and you
            pass it to `backward`.
        parameter_count: How many gradients you will pass to `record_screens`.
        options: How the scale changes. By default, `LossScaleOptions()`.
    """

    _driver: str | None = None

    def __init__(self, factor: Tensor, parameter_count: int, options: LossScaleOptions | None = None) -> None:
        _check_factor(factor)
        if not _is_count(parameter_count):
            raise ConfigError(
                f"LossScaler: parameter_count must be the number of gradients to screen; got {parameter_count!r}."
            )
        self._state = LossScaleState(options)
        self._factor = factor.fill_(self._state.scale)
        self._gate = torch.zeros(int(parameter_count), dtype=torch.int64, device=factor.device)
        self._gate_is_stale = False

    def before_replay(self) -> None:
        """Begins a step: writes the scale into `factor`, and sets `gate` to zero."""
        self._check_is_free("before_replay")
        self._factor.fill_(self._state.scale)
        self._gate.zero_()
        self._gate_is_stale = False

    @torch.no_grad()
    def record_screens(self, gradients: Iterable[Tensor | None]) -> int:
        """Counts the NaNs and infinities of each gradient into `gate`, without waiting for the device.

        If you call it several times in a step, `gate` keeps each parameter's highest count. So a call after clipping
        can't hide an overflow. Sparse gradients are coalesced first, which torch can't do inside a captured graph.

        Args:
            gradients: One entry for each parameter, with None for a parameter that has no gradient.

        Returns:
            The number of gradients that were checked.
        """
        self._check_is_free("record_screens")
        entries = list(gradients)
        if len(entries) != self.parameter_count:
            raise ConfigError(
                f"record_screens got {len(entries)} gradients, but the scaler was built for {self.parameter_count}. "
                "Pass one for each parameter, with None where a parameter has no gradient."
            )
        if self._gate_is_stale:
            self._gate.zero_()
            self._gate_is_stale = False
        if entries:
            zero = self._gate.new_zeros(())
            counts = [zero if entry is None else _count_non_finite(entry).to(zero.device) for entry in entries]
            torch.maximum(self._gate, torch.stack(counts), out=self._gate)
        return sum(entry is not None for entry in entries)

    def after_replay(self) -> None:
        """Ends a step: reads `gate` from the device, and updates the scale.

        `gate` keeps its counts until the next step. A step that never called `record_screens` counts as having no
        overflow. That can't be made an error, because a replayed graph checks the gradients without running Python.
        """
        self._check_is_free("after_replay")
        self._state.observe(bool(self._gate.any()))
        self._gate_is_stale = True

    @property
    def factor(self) -> Tensor:
        """The tensor that holds the scale on the device. Pass it to `backward`."""
        return self._factor

    @property
    def gate(self) -> Tensor:
        """An int64 tensor on the device, with the number of NaNs and infinities in each parameter's gradient."""
        return self._gate

    @property
    def parameter_count(self) -> int:
        """The number of entries that `record_screens` takes."""
        return self._gate.numel()

    @property
    def state(self) -> LossScaleState:
        """The scale and its counters."""
        return self._state

    @property
    def scale(self) -> float:
        """The scale of the step in progress, or between steps, of the next one."""
        return self.state.scale

    @property
    def inverse_scale(self) -> float:
        """Exactly `1 / scale`."""
        return self.state.inverse_scale

    @property
    def last_step_skipped(self) -> bool:
        """Whether the last finished step overflowed."""
        return self.state.last_step_skipped

    @property
    def skipped_steps(self) -> int:
        """How many steps have overflowed."""
        return self.state.skipped_steps

    @property
    def backoffs(self) -> int:
        """How many times the scale has fallen."""
        return self.state.backoffs

    @property
    def growths(self) -> int:
        """How many times the scale has risen."""
        return self.state.growths

    def to_string(self) -> str:
        """Returns a one-line summary of the scale and the counters."""
        state = self.state
        return (
            f"LossScaler(scale={state.scale:.17g}, skipped_steps={state.skipped_steps}, backoffs={state.backoffs}, "
            f"growths={state.growths}, parameter_count={self.parameter_count})"
        )

    def state_dict(self) -> dict[str, Any]:
        """Returns the scale and the counters, as values that JSON can hold."""
        return self.state.state_dict()

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """Restores `saved`, a result of `state_dict`. `factor` and `gate` keep their addresses."""
        self.state.load_state_dict(saved)
        self._factor.fill_(self._state.scale)

    def _check_is_free(self, method: str) -> None:
        if self._driver is not None:
            raise StateAccessError(
                f"state.scaler.{method}() cannot be called: {self._driver} drives this scaler. Read its properties, or "
                "build a LossScaler of your own for a loop of your own."
            )

    def __repr__(self) -> str:
        return self.to_string()

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        # copy, deepcopy and pickle all come through here.
        raise TypeError(
            "A LossScaler cannot be copied or pickled: a captured graph holds the addresses of its buffers. "
            "Build another, and give it this one's state_dict()."
        )


def _count_non_finite(gradient: Tensor) -> Tensor:
    if gradient.is_sparse:
        gradient = gradient.coalesce()  # Finite values at a repeated index can overflow when they are summed.
    values = gradient if gradient.layout == torch.strided else gradient.values()
    return values.isfinite().logical_not_().sum()


def _check_factor(factor: object) -> None:
    if not isinstance(factor, Tensor):
        found = f"a {type(factor).__name__}"
    elif factor.dtype != torch.float32 or factor.numel() != 1:
        found = f"a {factor.dtype} tensor of shape {tuple(factor.shape)}"
    elif factor.requires_grad:
        found = "one that requires a gradient"
    else:
        return
    raise ConfigError(
        f"LossScaler: factor must be a plain one-element float32 tensor, such as torch.ones(1, device=device); "
        f"got {found}."
    )


def _is_power_of_two(value: Any) -> bool:
    return is_number(value) and _SMALLEST <= value <= _LARGEST and math.frexp(value)[0] == 0.5


def _is_count(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= 0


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
