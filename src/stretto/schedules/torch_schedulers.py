"""Steps, saves and describes torch's schedulers, and those of other libraries that are made like them."""

import inspect
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator, Mapping
from functools import partial
from numbers import Integral, Real
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import (
    ChainedScheduler,
    CyclicLR,
    LambdaLR,
    LRScheduler,
    OneCycleLR,
    ReduceLROnPlateau,
    SequentialLR,
)

from stretto.errors import ConfigError
from stretto.torch_private.optimizers import inner_schedulers, switching_steps


def is_stepped(value: object) -> bool:
    """Whether `value` behaves like a torch scheduler, whatever it derives from."""
    return not isinstance(value, type) and hasattr(value, "optimizer") and callable(getattr(value, "step", None))


def moves(scheduler: Any, optimizer: Optimizer) -> bool:
    """Whether `scheduler` sets this optimizer's rates. A wrapper shares the groups of the optimizer inside it."""
    return scheduler.optimizer is optimizer or scheduler.optimizer.param_groups[0] is optimizer.param_groups[0]


def plateau_in(scheduler: Any) -> ReduceLROnPlateau | None:
    """The scheduler if it is a ReduceLROnPlateau, or else the one that it holds, as timm's does."""
    return next(
        (value for value in (scheduler, *vars(scheduler).values()) if isinstance(value, ReduceLROnPlateau)), None
    )


def default_mode(scheduler: Any) -> Any:
    """The mode that a plateau scheduler of this class has when the script gives it none."""
    slot = inspect.signature(type(scheduler)).parameters.get("mode")
    return "min" if slot is None else slot.default


class Stepper:
    """Calls a scheduler's `step` with what its signature asks for.

    Attributes:
        needs_metric: It can't be stepped without a new evaluation.
        watches: It takes the evaluation's metric, when there is one.
    """

    def __init__(self, scheduler: Any) -> None:
        by_updates = getattr(scheduler, "t_in_epochs", True) is False
        self._scheduler, self._method = scheduler, "step_update" if by_updates else "step"
        parameters = inspect.signature(getattr(scheduler, self._method)).parameters.values()
        required = [slot.name for slot in parameters if slot.default is slot.empty and slot.kind < slot.VAR_POSITIONAL]
        self._keyword = next((slot.name for slot in parameters if slot.name in ("metric", "metrics")), None)
        self.needs_metric = isinstance(scheduler, ReduceLROnPlateau) or required[:1] in (["metric"], ["metrics"])
        self._is_told = bool(required)
        self.watches = self.needs_metric or (plateau_in(scheduler) is not None and self._keyword is not None)

    def __call__(self, count: int, metric: float | None) -> None:
        step = getattr(self._scheduler, self._method)
        if self.needs_metric:
            step(metric)
        else:
            step(*[count] * self._is_told, **({self._keyword: metric} if self._keyword and self.watches else {}))


def state_of(scheduler: Any) -> dict[str, Any]:
    return dict(scheduler.state_dict()) if hasattr(scheduler, "load_state_dict") else {}


def rates_by_function(scheduler: Any) -> list[Any] | None:
    """The present rates of a LambdaLR, whose functions come from the script and may have changed since a save."""
    if type(scheduler) is SequentialLR:
        active = bisect_right(switching_steps(scheduler), scheduler.last_epoch)
        return rates_by_function(inner_schedulers(scheduler)[active])
    if type(scheduler) is not LambdaLR or len(scheduler.lr_lambdas) != len(scheduler.optimizer.param_groups):
        return None
    if len(scheduler.base_lrs) != len(scheduler.lr_lambdas):  # The saved run had a group that is yet to be added.
        return None
    if not all(inspect.isfunction(function) or isinstance(function, partial) for function in scheduler.lr_lambdas):
        return None
    first, again = ([function(scheduler.last_epoch) for function in scheduler.lr_lambdas] for _ in range(2))
    if first != again:  # A function that draws or counts has no one rate for a step.
        return None
    return [base * factor for base, factor in zip(scheduler.base_lrs, first, strict=True)]


def _members(scheduler: LRScheduler) -> Iterator[LRScheduler]:
    """The scheduler and, for SequentialLR and ChainedScheduler, all those inside it."""
    yield scheduler
    for child in inner_schedulers(scheduler):
        yield from _members(child)


def applies_lr_scale(scheduler: Any) -> bool:
    """Whether it is one of timm's, which multiply each rate by the group's `lr_scale` in this method."""
    return hasattr(scheduler, "update_groups")


def cycles_momentum(scheduler: LRScheduler) -> bool:
    return any(getattr(member, "cycle_momentum", False) for member in _members(scheduler))


def is_exhausted(scheduler: LRScheduler) -> bool:
    """Whether a OneCycleLR has given its last rate. One more step can give a negative rate, and the next raises."""
    if isinstance(scheduler, OneCycleLR):
        return scheduler.last_epoch >= scheduler.total_steps - 1
    if isinstance(scheduler, SequentialLR):
        on_last = scheduler.last_epoch >= max(switching_steps(scheduler), default=0)
        return on_last and is_exhausted(inner_schedulers(scheduler)[-1])
    return isinstance(scheduler, ChainedScheduler) and any(map(is_exhausted, inner_schedulers(scheduler)))


def cover_new_groups(scheduler: LRScheduler) -> None:
    """Extend the scheduler's per-group lists to parameter groups that were added after it was built."""
    groups = scheduler.optimizer.param_groups
    for member in _members(scheduler):
        known = len(getattr(member, "lr_lambdas", getattr(member, "base_lrs", groups)))
        if known >= len(groups):
            continue
        functions = getattr(member, "lr_lambdas", [])
        if isinstance(member, OneCycleLR | CyclicLR) or any(function is not functions[0] for function in functions):
            raise ConfigError(
                f"{type(member).__name__} has settings for {known} parameter group(s), but its optimizer now has "
                f"{len(groups)}. Build it after the last group is added, or use a schedule from stretto.schedules."
            )
        member.base_lrs.extend(group["initial_lr"] for group in groups[len(member.base_lrs) :])
        functions.extend(functions[:1] * (len(groups) - known))


def _is_data(value: object) -> bool:
    return value is None or isinstance(value, str | Real | Tensor | Mapping | list | tuple)


def to_plain(value: Any) -> Any:
    """A copy of a scheduler's state in plain containers. Functions and other objects become None."""
    if isinstance(value, Tensor):
        return value.detach().clone()
    if isinstance(value, Mapping):
        if isinstance(value, Counter) or not all(isinstance(key, str) for key in value):
            return {"__items__": [[to_plain(key), to_plain(item)] for key, item in value.items()]}
        return {key: to_plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_plain(item) for item in value]
    if isinstance(value, Real) and not isinstance(value, bool):
        return int(value) if isinstance(value, Integral) else float(value)
    return value if _is_data(value) else None


def from_plain(saved: Any, live: Any) -> Any:
    """Undo `to_plain`, taking the kinds of containers, the devices and the functions from the `live` state."""
    if not _is_data(live):
        return live
    if isinstance(saved, Tensor):
        return saved.to(live.device if isinstance(live, Tensor) else saved.device, copy=True)
    if isinstance(saved, Mapping):
        known = live if isinstance(live, Mapping) else {}
        items = {key: from_plain(item, known.get(key)) for key, item in saved.get("__items__", saved.items())}
        return Counter(items) if isinstance(live, Counter) else items
    if isinstance(saved, list | tuple):
        others = dict(enumerate(live)) if isinstance(live, list | tuple) else {}
        values = [from_plain(item, others.get(index)) for index, item in enumerate(saved)]
        return tuple(values) if isinstance(live, tuple) else values
    return saved


_PROGRESS = {"last_epoch", "best", "num_bad_epochs", "cooldown_counter", "T_cur", "T_i", "verbose", "lr_lambdas"}
_OTHERS_PROGRESS = {"metric", "restore_lr", "step_t", "last_lr"}
PLATEAU_PROGRESS = ("last_epoch", "best", "num_bad_epochs", "cooldown_counter")


def arguments_of(scheduler: object) -> dict[str, Any]:
    """What a torch scheduler was built with, as opposed to how far it has come. Nothing, for any other object."""
    if not is_stepped(scheduler):
        return {}
    moving = () if isinstance(scheduler, LRScheduler) else _OTHERS_PROGRESS
    state = [(key, value) for key, value in vars(scheduler).items() if key not in moving]
    own = {key: to_plain(value) for key, value in state if key not in _PROGRESS and key[0] != "_" and _is_data(value)}
    own |= {key: arguments_of(value) for key, value in state if type(value).__module__ == LRScheduler.__module__}
    own["milestones"] = own.get("milestones", switching_steps(scheduler))
    return own | {"members": [arguments_of(member) for member in inner_schedulers(scheduler)]}
