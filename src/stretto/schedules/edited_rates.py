"""Finds the learning rates that a script has set since a `fit` ended, which a schedule would write over."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from torch import Tensor
from torch.optim import Optimizer

from stretto.errors import ConfigError


class _Left(NamedTuple):
    """A group as a `fit` left it. `load_state_dict` makes new groups, so what it sets counts as no edit."""

    group: dict[str, Any]
    rate: float | Tensor
    initial_rate: float | Tensor


_left: WeakKeyDictionary[Optimizer, list[_Left]] = WeakKeyDictionary()


def remember(optimizers: Iterable[Optimizer]) -> None:
    for optimizer in optimizers:
        groups = [group for group in optimizer.param_groups if "initial_lr" in group]
        _left[optimizer] = [_Left(group, copy_rate(group["lr"]), copy_rate(group["initial_lr"])) for group in groups]


def adopt(optimizer: Optimizer) -> None:
    for group in _edited(optimizer):
        group["initial_lr"] = copy_rate(group["lr"])


def forget(optimizer: Optimizer) -> None:
    _left.pop(optimizer, None)


def refuse(optimizer: Optimizer) -> None:
    """For a schedule that is under way, where the new rate may be meant before or after its multiplier."""
    for group in _edited(optimizer):
        raise ConfigError(
            f"The script has set a group's lr to {float(group['lr']):g} since the last fit, but the schedulers "
            "set that rate in every step and would write over it. Put the change in schedulers=, as with "
            "MultiStep, or build a new Trainer, whose schedule starts from the new rate."
        )


def copy_rate(rate: float | Tensor) -> float | Tensor:
    return rate.clone() if isinstance(rate, Tensor) else rate


def _edited(optimizer: Optimizer) -> Iterator[dict[str, Any]]:
    """The groups with a new rate, less those in which the script has seen to `initial_lr` too."""
    for group, rate, initial_rate in _left.get(optimizer, ()):
        is_live = any(group is live for live in optimizer.param_groups)
        if is_live and group["lr"] != rate and group.get("initial_lr") == initial_rate:
            yield group
