"""Watches a few updates of float16 and bfloat16 weights, which can go wrong after the gradients have been screened."""

import inspect
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from stretto.errors import NonFiniteError
from stretto.optim.fused import FusedStep
from stretto.parallel import Channel
from stretto.parallel.shards import local
from stretto.seeding import GlobalGenerators

_HALF = (torch.float16, torch.bfloat16)
_UNDOABLE_UPDATES = 3
_SAMPLE = 1024
_PROBE_STEPS = 64

_Group = dict[str, Any]


class HalfWeights:
    """Watches one optimizer. It also makes that one's own steps, which is how all float16 weights are updated."""

    def __init__(self, step: FusedStep, channel: Channel) -> None:
        self._step, self._channel = step, channel
        self._base_rates = [float(group.get("initial_lr", _rate(group))) for group in step.optimizer.param_groups]
        self._updates = self._steps = 0
        self._sampled: list[tuple[_Group, Tensor, Tensor]] = []
        self._next_sample: int | None = 0 if channel.rank == 0 else None

    def update(self, named: Mapping[str, Tensor], own_step: Callable[[FusedStep], None]) -> None:
        if self._updates < _UNDOABLE_UPDATES:
            self._update_or_undo(named, own_step)
        else:
            own_step(self._step)
        self._updates += 1

    def sample_if_due(self) -> None:
        self._sampled = self._samples_if_due()
        self._steps += 1

    def check_samples(self, named: Mapping[str, Tensor], applied: Tensor) -> None:
        """After the update. It reads the device, but only in a step that was sampled."""
        if self._sampled:
            sampled, self._sampled = [each for each in self._sampled if each[1].grad is not None], []
            if sampled and applied:
                with torch.no_grad():
                    self._warn_if_lost(sampled, named)

    def _update_or_undo(self, named: Mapping[str, Tensor], own_step: Callable[[FusedStep], None]) -> None:
        """In float16 Adam's eps and its squared gradients are 0, so its very first update divides by zero."""
        groups = self._step.optimizer.param_groups
        narrow = [each for group in groups for each in group["params"] if _trains_in_float16(each)]
        before = [local(each).to("cpu", copy=True) for each in narrow]  # The device may have no room for them.
        own_step(self._step)
        if not narrow:
            return
        pairs = list(zip(narrow, before, strict=True))
        own = [_name(each, named) for each, old in pairs if (old.isfinite() & ~local(each).isfinite().cpu()).any()]
        if spoilt := [name for names in self._channel.gather(own) for name in names]:
            for each, old in pairs:
                local(each).copy_(old)
            raise NonFiniteError(
                f"{type(self._step.optimizer).__name__}'s update made {spoilt[0]} non-finite from finite gradients, "
                "since float16 has too small a range for it. The float16 weights were put back as they were before "
                'that update. Call model.float() before making the optimizer, and pass precision="fp16" or "bf16".'
            )

    def _samples_if_due(self) -> list[tuple[_Group, Tensor, Tensor]]:
        """At growing intervals. Only near the base rate, since a warm-up's first updates are meant to be negligible."""
        if self._next_sample is None or self._steps < self._next_sample:
            return []
        groups = list(zip(self._step.optimizer.param_groups, self._base_rates, strict=False))
        at_rate = [group for group, base in groups if base and _rate(group) >= base / 2]
        half = [(group, each) for group in at_rate for each in group["params"] if _may_train_in_half(each)]
        self._next_sample = self._steps + 1 + self._steps // (1 if half else 8)
        return [(group, each, _sample(each).clone()) for group, each in half]

    def _warn_if_lost(self, sampled: list[tuple[_Group, Tensor, Tensor]], named: Mapping[str, Tensor]) -> None:
        counts = []
        for _, each, before in sampled:
            pushed = _sample(each.grad) != 0
            counts.append(torch.stack([(pushed & (_sample(each) == before)).sum(), pushed.sum()]))
        lost, pushed_counts = zip(*torch.stack(counts).tolist(), strict=True)
        if sum(lost) <= sum(pushed_counts) / 2:
            return
        self._next_sample, optimizer = None, self._step.optimizer
        group, worst, _ = sampled[lost.index(max(lost))]
        if drops_small_updates(optimizer, group, worst):
            warnings.warn(
                f"{sum(lost) / sum(pushed_counts):.0%} of a sample of the {str(worst.dtype).removeprefix('torch.')} "
                f"weights, such as {_name(worst, named)}, did not move in a step, because "
                f"{type(optimizer).__name__}'s updates to them round away. Call model.float() before making the "
                'optimizer and pass precision="bf16", or use an optimizer with Kahan summation, stochastic rounding '
                "or master weights.",
                RuntimeWarning,
                stacklevel=1,
            )


def drops_small_updates(optimizer: Optimizer, group: _Group, like: Tensor) -> bool:
    """Whether updates below the spacing of `like`'s type never add up. False too, if that can't be found out.

    In one step, an optimizer that carries the remainder over leaves just as many weights unmoved. So new ones of its
    kind push weights of many sizes steadily, in that type and in float32.
    """
    start = (1.5 * 2.0 ** torch.arange(-16, 12, device=like.device))[:, None].expand(-1, 32)
    with GlobalGenerators(like.device).seeded(0), warnings.catch_warnings(action="ignore"):
        try:
            exact, rounded = (_path(optimizer, group, start.to(dtype)) for dtype in (torch.float32, like.dtype))
        except Exception:  # It is the user's code, given arguments that it may not be made for.
            return False
    spacing = start / 1.5 * torch.finfo(like.dtype).eps
    telling = (exact.diff(dim=0).abs().amax(0) < spacing / 4) & ((exact[-1] - start).abs() > spacing)
    return bool(telling.any() and (rounded == rounded[0])[:, telling].all())


def _path(optimizer: Optimizer, group: _Group, start: Tensor) -> Tensor:
    """The weights after each step of a constant gradient."""
    weight = nn.Parameter(start.clone(memory_format=torch.contiguous_format))
    step, path = FusedStep(_another(optimizer, group, weight), weight.device), [weight.detach().clone()]
    for _ in range(_PROBE_STEPS):
        weight.grad = torch.ones_like(weight)
        step.own_step()
        path.append(weight.detach().clone())
    return torch.stack(path)


def _another(optimizer: Optimizer, group: _Group, weight: Tensor) -> Optimizer:
    """An optimizer of the same class and plain options. It shares nothing with `optimizer`."""
    options = _plain({name: group.get(name) for name in optimizer.defaults})
    options |= {name: value for name, value in (("lr", 1e-3), ("weight_decay", 0.0)) if name in group}
    known, (_, *names) = _plain(vars(optimizer)) | options, inspect.signature(type(optimizer)).parameters
    made: Any = type(optimizer)([weight], **{name: known[name] for name in names if name in known})
    made.param_groups[0].update(options)
    return made  # type: ignore[no-any-return]


def _plain(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: each for name, each in values.items() if isinstance(each, (int, float, str, tuple, torch.dtype))}


def _name(parameter: Tensor, named: Mapping[str, Tensor]) -> str:
    return next((name for name, each in named.items() if each is parameter), "a parameter")


def _rate(group: _Group) -> float:
    return 1.0 if group.get("lr") is None else float(group["lr"])


def _may_train_in_half(parameter: Tensor) -> bool:
    return parameter.dtype in _HALF and parameter.requires_grad and not nn.parameter.is_lazy(parameter)


def _trains_in_float16(parameter: Tensor) -> bool:
    return parameter.dtype is torch.float16 and parameter.grad is not None


def _sample(tensor: Any) -> Tensor:
    flat = local(tensor.to_dense() if tensor.is_sparse else tensor).detach().reshape(-1)
    return flat[:: len(flat) // _SAMPLE | 1]
