"""Watches the updates of float16 and bfloat16 weights, which can go wrong after the gradients have been screened."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from stretto.errors import NonFiniteError
from stretto.optim.fused import FusedStep
from stretto.parallel import Channel
from stretto.parallel.shards import local

_HALF = (torch.float16, torch.bfloat16)
_UNDOABLE_UPDATES = 3
_SAMPLE_SIZE = 1024
_PATIENCE = 500


class HalfWeights:
    """Undoes an optimizer's first updates if they overflow float16, and warns if its updates round away.

    The warning compares a sample of the weights before and after some steps. For torch's own optimizers one step is
    enough, because they round to the nearest value. Any other may use Kahan summation, stochastic rounding or master
    weights, which move a large weight only now and then, so it is watched for `_PATIENCE` steps.
    """

    def __init__(self, step: FusedStep, channel: Channel) -> None:
        self._step, self._channel = step, channel
        self._base_rates = [float(group.get("initial_lr", _rate(group))) for group in step.optimizer.param_groups]
        self._window = 1 if type(step.optimizer).__module__.startswith("torch.optim.") else _PATIENCE
        self._updates = self._steps = self._compare_at = 0
        self._samples: dict[Tensor, Tensor] = {}
        self._next_sample: int | None = 0 if channel.rank == 0 else None

    def update(self, named: Mapping[str, Tensor], own_step: Callable[[FusedStep], None]) -> None:
        """Run the optimizer's own step, which is how all float16 weights are updated."""
        if self._updates < _UNDOABLE_UPDATES:
            self._update_or_undo(named, own_step)
        else:
            own_step(self._step)
        self._updates += 1

    def sample_if_due(self) -> None:
        """Call it before each update. It copies a few weights, at growing intervals."""
        if not self._samples and self._next_sample is not None and self._steps >= self._next_sample:
            # A warm-up's first updates are meant to be negligible, so only groups near their base rate are sampled.
            groups = zip(self._step.optimizer.param_groups, self._base_rates, strict=False)
            at_rate = [group for group, base in groups if base and _rate(group) >= base / 2]
            half = [weight for group in at_rate for weight in group["params"] if _may_train_in_half(weight)]
            self._samples = {weight: _sample(weight).clone() for weight in half}
            self._compare_at = self._steps + self._window
            self._next_sample = self._steps + 1 + self._steps // (1 if half else 8)
        self._steps += 1

    def check_samples(self, named: Mapping[str, Tensor], applied: Tensor) -> None:
        """Call it after each update. It reads the device only in a step that compares a sample."""
        if self._samples and self._steps >= self._compare_at:
            samples = {weight: before for weight, before in self._samples.items() if weight.grad is not None}
            self._samples = {}
            if samples and applied:
                self._warn_if_stuck(samples, named)

    def _update_or_undo(self, named: Mapping[str, Tensor], own_step: Callable[[FusedStep], None]) -> None:
        """In float16 Adam's eps and its squared gradients are 0, so its very first update divides by zero."""
        groups = self._step.optimizer.param_groups
        narrow = [weight for group in groups for weight in group["params"] if _trains_in_float16(weight)]
        before = {weight: local(weight).to("cpu", copy=True) for weight in narrow}  # The device may have no room.
        own_step(self._step)
        if not narrow:
            return
        own = [_name(weight, named) for weight, old in before.items() if _has_overflowed(weight, old)]
        if overflowed := [name for names in self._channel.gather(own) for name in names]:
            for weight, old in before.items():
                local(weight).copy_(old)
            raise NonFiniteError(
                f"{type(self._step.optimizer).__name__}'s update made {overflowed[0]} non-finite from finite "
                "gradients, since float16 has too small a range for it. The float16 weights were put back as they were "
                'before that update. Call model.float() before making the optimizer, and pass precision="fp16" or '
                '"bf16".'
            )

    def _warn_if_stuck(self, samples: Mapping[Tensor, Tensor], named: Mapping[str, Tensor]) -> None:
        sizes, unmoved = [], {}
        for weight, before in samples.items():
            has_gradient = _sample(weight.grad) != 0
            sizes.append(before[has_gradient].abs().float())
            unmoved[weight] = (_sample(weight) == before)[has_gradient]
        size, stuck = torch.cat(sizes), torch.cat(list(unmoved.values())).float()
        if stuck.sum() <= len(stuck) / 2:
            return
        if self._window > 1 and stuck[size >= size.median()].mean() < 0.99:  # Small updates add up to move large ones.
            return
        self._next_sample = None
        worst = max(unmoved, key=lambda weight: int(unmoved[weight].sum()))
        warnings.warn(
            f"{float(stuck.mean()):.0%} of a sample of the {str(worst.dtype).removeprefix('torch.')} weights, such as "
            f"{_name(worst, named)}, did not move in {'a step' if self._window == 1 else f'{self._window} steps'}, "
            f"because {type(self._step.optimizer).__name__}'s updates to them round away. Call model.float() before "
            'making the optimizer and pass precision="bf16", or use an optimizer with Kahan summation, stochastic '
            "rounding or master weights.",
            RuntimeWarning,
            stacklevel=1,
        )


def _name(weight: Tensor, named: Mapping[str, Tensor]) -> str:
    return next((name for name, parameter in named.items() if parameter is weight), "a parameter")


def _rate(group: Mapping[str, Any]) -> float:
    return 1.0 if group.get("lr") is None else float(group["lr"])


def _may_train_in_half(parameter: Tensor) -> bool:
    return parameter.dtype in _HALF and parameter.requires_grad and not nn.parameter.is_lazy(parameter)


def _trains_in_float16(parameter: Tensor) -> bool:
    return parameter.dtype is torch.float16 and parameter.grad is not None


def _has_overflowed(weight: Tensor, before: Tensor) -> bool:
    return bool((before.isfinite() & ~local(weight).isfinite().cpu()).any())


def _sample(tensor: Any) -> Tensor:
    flat = local(tensor.to_dense() if tensor.is_sparse else tensor).detach().reshape(-1)
    return flat[:: len(flat) // _SAMPLE_SIZE | 1]
