"""Applies a run's schedulers: `ComposableScheduler` wraps each one, and `LearningRates` sets the groups' rates."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, Literal

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from stretto.direction import Mode, check_mode, known_mode, required_mode
from stretto.errors import CheckpointError, ConfigError
from stretto.schedules import edited_rates, lr_scale, torch_schedulers
from stretto.schedules.edited_rates import copy_rate
from stretto.schedules.multipliers import Schedule
from stretto.schedules.torch_schedulers import is_stepped
from stretto.time import Clock, TimeLike, parse_time
from stretto.time.clock import ClockSince
from stretto.torch_private.optimizers import last_rates, mark_stepped


class ComposableScheduler:
    """Wraps a torch learning-rate scheduler for the Trainer, and says how often to step it.

    The scheduler is stepped from the start of the run, after discarded steps too. It changes only its own optimizer.

    Args:
        scheduler: A torch scheduler, or any object with an `optimizer` and a `step` method. If `step` takes the number
            of steps, as in timm, it is given that. A `Schedule` can be wrapped too, and applies to every optimizer.
        interval: `"batch"` to step the scheduler after each batch, or `"epoch"` after each epoch. It is required,
            except for a `Schedule`, which takes none.
        warmup: How long the learning rate takes to rise linearly from 0. This multiplies the scheduler's rate, and the
            scheduler never sees the product.
        monitor: The evaluation result that is passed to `ReduceLROnPlateau`. That scheduler is stepped only after
            intervals in which there was an evaluation.
        mode: `"min"` if a lower value of `monitor` is better, and `"max"` if a higher one is. It must agree with the
            scheduler's own mode. You can leave it out for a loss, for a metric that has a `higher_is_better` attribute,
            and for a scheduler that was built with a mode other than its default.
    """

    def __init__(
        self,
        scheduler: LRScheduler | Schedule | Any,
        interval: Literal["batch", "epoch"] | None = None,
        warmup: TimeLike | None = None,
        *,
        monitor: str = "eval/loss",
        mode: Mode | None = None,
    ) -> None:
        if isinstance(scheduler, Schedule):
            if interval is not None:
                raise ConfigError(f"{scheduler!r} is a function of time and takes no interval. Leave it out.")
        elif not is_stepped(scheduler):
            name = scheduler.__name__ if isinstance(scheduler, type) else None
            found = f"the class {name}: call it, as in {name}(...)" if name else type(scheduler).__name__
            raise ConfigError(
                "A scheduler is a schedule from stretto.schedules, such as Cosine(), or a torch scheduler in a "
                f"ComposableScheduler, but got {found}."
            )
        elif interval not in ("batch", "epoch"):
            given = "" if interval is None else f", and {interval!r} is not an interval"
            raise ConfigError(
                f"{type(scheduler).__name__} does not say whether it counts batches or epochs{given}. "
                "A guess would be silently wrong. Write one of:\n"
                '  schedulers=ComposableScheduler(scheduler, interval="batch")\n'
                '  schedulers=ComposableScheduler(scheduler, interval="epoch")'
            )
        elif interval == "epoch" and getattr(scheduler, "t_in_epochs", True) is False:
            raise ConfigError(f'{type(scheduler).__name__} has t_in_epochs=False, so it needs interval="batch".')
        if not isinstance(monitor, str):
            raise ConfigError(f'monitor must name an evaluation metric, such as "eval/loss", but got {monitor!r}.')
        check_mode(mode, "ComposableScheduler")
        self.scheduler = scheduler
        self.interval = interval
        self.warmup = None if warmup is None else parse_time(warmup, "warmup", allow_zero=True)
        self.monitor, self.mode = monitor, mode

    def multiplier(self, clock: Clock) -> float:
        """The part that is a function of time: the warm-up, and the schedule if it is a pure one."""
        value = 1.0 if self.warmup is None else clock.fraction(None, self.warmup)
        # Only pure schedules have no interval, and this test is cheaper than isinstance on an abstract class.
        return value * self.scheduler(clock) if self.interval is None else value  # type: ignore[operator]

    def check(self, clock: Clock) -> None:
        """Raise a ConfigError, before the first step, if `clock` cannot tell a time that is needed."""
        if self.warmup is not None:
            clock.check_span(None, self.warmup, "warmup")
        if isinstance(self.scheduler, Schedule):
            self.scheduler.check(clock)

    def __repr__(self) -> str:
        warmup = None if self.warmup is None else str(self.warmup)
        if isinstance(self.scheduler, Schedule):
            return f"ComposableScheduler({self.scheduler!r}, warmup={warmup!r})"
        return (
            f"ComposableScheduler({type(self.scheduler).__name__}, interval={self.interval!r}, "
            f"warmup={warmup!r}, monitor={self.monitor!r})"
        )


def as_schedulers(
    value: Schedule | ComposableScheduler | Sequence[Schedule | ComposableScheduler] | None,
) -> tuple[ComposableScheduler, ...]:
    """Read the Trainer's `schedulers` argument: none, one or a sequence."""
    if value is None:
        return ()
    items = value if isinstance(value, Sequence) and not isinstance(value, str) else [value]
    return tuple(item if isinstance(item, ComposableScheduler) else ComposableScheduler(item) for item in items)


_Rate = float | Tensor


def _base_rate(group: dict[str, Any]) -> _Rate:
    """The group's own rate, kept where torch keeps it, so that a second run doesn't schedule a scheduled rate."""
    if "initial_lr" not in group:
        group["initial_lr"] = copy_rate(group["lr"])
    rate: _Rate = group["initial_lr"]
    return rate


def scheduled_hyperparameters(schedulers: Sequence[ComposableScheduler]) -> list[str]:
    """The access keys that these schedulers own."""
    stepped: list[Any] = [wrapper.scheduler for wrapper in schedulers if wrapper.interval is not None]
    if any(map(torch_schedulers.cycles_momentum, stepped)):
        return ["optimizer.lr", "optimizer.momentum", "optimizer.betas"]
    return ["optimizer.lr"] if schedulers else []


def adopt_edited_rates(schedulers: Sequence[ComposableScheduler], optimizers: Sequence[Optimizer]) -> None:
    """Have a new run's schedules multiply the rates that the script set last. torch's schedulers set their own."""
    stepped = [wrapper.scheduler for wrapper in schedulers if wrapper.interval is not None]
    for optimizer in optimizers:
        if len(stepped) < len(schedulers) and not any(torch_schedulers.moves(member, optimizer) for member in stepped):
            edited_rates.adopt(optimizer)
        edited_rates.forget(optimizer)


class _TorchScheduler:
    """A torch scheduler in a run, with the metric that it has yet to see if it waits for a plateau.

    Attributes:
        count: How often it has been stepped.
        cuts: The factor by which plateaus have lowered each group's rate. It can't be worked out from the time.
    """

    def __init__(self, wrapper: ComposableScheduler) -> None:
        self.wrapper = wrapper
        self.scheduler: Any = wrapper.scheduler
        self._step = torch_schedulers.Stepper(self.scheduler)
        self.monitor = wrapper.monitor if self._step.watches else None
        self.count = 0
        self.cuts: list[float] = []
        self.metric: float | None = None

    def observe(self, metrics: Mapping[str, float]) -> None:
        if self.monitor is None:
            return
        if self.monitor not in metrics:
            raise ConfigError(
                f"{type(self.scheduler).__name__} watches {self.monitor!r}, but evaluation gave {sorted(metrics)}. "
                "Name one of those: ComposableScheduler(..., monitor=...)."
            )
        self.metric = float(metrics[self.monitor])

    def check_mode(self, declared: Mapping[str, Mode]) -> None:
        if self.monitor is None or (plateau := torch_schedulers.plateau_in(self.scheduler)) is None:
            return
        mode = self.wrapper.mode or known_mode(self.monitor, declared)
        if mode is None and plateau.mode != torch_schedulers.default_mode(self.scheduler):
            return  # The script chose it.
        if required_mode(mode, self.monitor, "ComposableScheduler") != plateau.mode:
            raise ConfigError(
                f'{type(self.scheduler).__name__} has mode="{plateau.mode}", but it watches {self.monitor!r}, which is '
                f"better when it is {'lower' if mode == 'min' else 'higher'}. It would cut the learning rate while the "
                f'run improves. Build it with mode="{mode}", or name another result with '
                "ComposableScheduler(..., monitor=...)."
            )

    def is_due(self, epoch_ended: bool) -> bool:
        if self.wrapper.interval == "epoch" and not epoch_ended:
            return False
        if self._step.needs_metric:
            return self.metric is not None
        return not torch_schedulers.is_exhausted(self.scheduler)

    def step(self) -> None:
        groups = self.scheduler.optimizer.param_groups if self.monitor else []
        before = [float(group["lr"]) for group in groups]
        self.count += 1
        self._step(self.count, self.metric)
        self.metric = None
        if self._step.needs_metric:
            cuts = self.cuts + [1.0] * (len(groups) - len(self.cuts))
            steps = zip(cuts, before, groups, strict=True)
            self.cuts = [cut * (float(group["lr"]) / old if old else 1) for cut, old, group in steps]

    def state_dict(self) -> dict[str, Any]:
        own = {"metric": self.metric, "count": self.count, "cuts": self.cuts}
        return {"kind": type(self.scheduler).__name__, "state": torch_schedulers.state_of(self.scheduler), **own}

    def load_state_dict(self, entry: Mapping[str, Any]) -> None:
        if live := torch_schedulers.state_of(self.scheduler):
            self.scheduler.load_state_dict(torch_schedulers.from_plain(entry["state"], live))
        self.metric, self.count, self.cuts = entry["metric"], entry["count"], entry["cuts"]


class _OptimizerRates:
    """One optimizer's torch schedulers, and the rates that they alone would have given it.

    Many of them compute the next rate from the one in the group, so they must never see a multiplied rate.
    """

    def __init__(self, optimizer: Optimizer, stepped: Sequence[_TorchScheduler]) -> None:
        self.optimizer = optimizer
        self.stepped = [member for member in stepped if torch_schedulers.moves(member.scheduler, optimizer)]
        self.rates: list[_Rate] = []
        self._covered = 0
        self._scales: list[float] = []
        self._has_scales = False
        if self.stepped:
            present = [group["lr"] for group in optimizer.param_groups]
            given = [rates for member in self.stepped if (rates := last_rates(member.scheduler))]
            # If no scheduler gave the groups' rates, an earlier run has left its multipliers in them.
            untouched = not given or any(rates == present[: len(rates)] for rates in given)
            self.rates = [copy_rate(rate) for rate in (present if untouched else given[-1])]

    def cover_groups(self) -> None:
        groups = self.optimizer.param_groups
        if self.stepped and len(groups) != self._covered:
            bases = [_base_rate(group) for group in groups]
            self.rates += map(copy_rate, bases[len(self.rates) :])
            for member in self.stepped:
                torch_schedulers.cover_new_groups(member.scheduler)
            self._covered = len(groups)

    def _missing_scales(self) -> list[float] | None:
        """Each group's `lr_scale`, unless there is none or the rates already have it in them."""
        if len(self._scales) != len(self.optimizer.param_groups):
            self._scales = lr_scale.scales_to_apply(self.optimizer)
            is_applied = any(torch_schedulers.applies_lr_scale(member.scheduler) for member in self.stepped)
            self._has_scales = not is_applied and any(scale != 1 for scale in self._scales)
        if not self._has_scales:
            return None
        # A scheduler of the script's own may apply it too. A tensor can't be read without waiting for the device.
        numbers = [rate for rate in self.rates if not isinstance(rate, Tensor)]
        is_applied = len(numbers) == len(self.rates) and lr_scale.are_scaled(numbers, self._scales)
        return None if is_applied else self._scales

    def apply(self, multiplier: float, clock: Clock) -> None:
        if self.stepped:
            self.cover_groups()
            for member in self.stepped:
                multiplier *= member.wrapper.multiplier(clock)
        scales = self._missing_scales()
        for index, group in enumerate(self.optimizer.param_groups):
            rate = self.rates[index] if self.stepped else _base_rate(group)
            factor = multiplier if scales is None else multiplier * scales[index]
            if type(group["lr"]) is float or not isinstance(group["lr"], Tensor):
                group["lr"] = rate * factor
            elif isinstance(rate, Tensor):
                # In place and with no host read: compiled steps and cached kernel arguments hold this very tensor.
                torch.mul(rate.to(group["lr"].device), factor, out=group["lr"])
            else:
                group["lr"].fill_(rate * factor)

    def step(self, epoch_ended: bool) -> None:
        due = [member for member in self.stepped if member.is_due(epoch_ended)]
        if not due:
            return
        self.cover_groups()
        mark_stepped(self.optimizer)
        self._swap()
        try:
            for member in due:
                member.step()
        finally:
            self._swap()

    def _swap(self) -> None:
        for index, group in enumerate(self.optimizer.param_groups):
            group["lr"], self.rates[index] = self.rates[index], group["lr"]


class LearningRates:
    """Owns the learning rates of a run. Call `apply` before each update and `step` after it.

    A group's rate is its own (or what torch's schedulers made of it) times its `lr_scale` and every multiplier.
    Between two calls of `apply`, the groups hold the rates that were applied.
    """

    def __init__(
        self, schedulers: Sequence[ComposableScheduler], optimizers: Sequence[Optimizer], clock: Clock
    ) -> None:
        self._schedulers = tuple(schedulers)
        self._clock = self._whole_clock = clock
        self._pure = [wrapper for wrapper in schedulers if wrapper.interval is None]
        self._stepped = [_TorchScheduler(wrapper) for wrapper in schedulers if wrapper.interval is not None]
        targets = [_OptimizerRates(optimizer, self._stepped) for optimizer in optimizers]
        self._targets = [target for target in targets if self._pure or target.stepped]
        self._unscheduled = [target.optimizer for target in targets if target not in self._targets]
        for optimizer in self._unscheduled:
            lr_scale.scale_new_groups(optimizer)

    @property
    def monitors(self) -> tuple[str, ...]:
        """The evaluation metrics that schedulers wait for. Without evaluation they would never step."""
        return tuple(member.monitor for member in self._stepped if member.monitor is not None)

    def check(self, has_evaluation: bool = True) -> None:
        """Raise a ConfigError, before the first step, for a scheduler that cannot work in this run."""
        if self.monitors and not has_evaluation:
            raise ConfigError(
                f"A scheduler waits for {self.monitors[0]!r}, which never comes. Pass an eval_dataloader or evaluators."
            )
        for wrapper in self._schedulers:
            wrapper.check(self._clock)
        for member in self._stepped:
            name = type(member.scheduler).__name__
            if not any(member in target.stepped for target in self._targets):
                raise ConfigError(
                    f"{name} is bound to an optimizer that the trainer does not use, so it would change nothing. "
                    "Build it on the one passed as optimizers=, or use a schedule from stretto.schedules."
                )
            if sum(other.scheduler is member.scheduler for other in self._stepped) > 1:
                raise ConfigError(f"One {name} is in schedulers twice, so it would run at double speed. Give it once.")
        for target in self._targets:
            if any(group.get("lr") is None for group in target.optimizer.param_groups):
                raise ConfigError(
                    f"{type(target.optimizer).__name__} has no learning rate for a schedule to multiply. "
                    "Give it an lr, or pass no schedulers."
                )
            target.cover_groups()

    def check_modes(self, declared: Mapping[str, Mode]) -> None:
        """Raise a ConfigError for a plateau scheduler that may take an improvement for a plateau."""
        for member in self._stepped:
            member.check_mode(declared)

    @contextmanager
    def owned(self) -> Iterator[None]:
        """Surrounds a `fit`, so that a rate which the script sets between two of them is never passed over."""
        for target in self._targets:
            edited_rates.refuse(target.optimizer)
        try:
            yield
        finally:
            edited_rates.remember([*(target.optimizer for target in self._targets), *self._unscheduled])

    def apply(self) -> None:
        """Set every group's rate for the coming update."""
        multiplier, clock = 1.0, self._clock
        if type(clock) is ClockSince:
            clock.follow()
        for wrapper in self._pure:
            multiplier *= wrapper.multiplier(clock)
        for target in self._targets:
            target.apply(multiplier, clock)
        for optimizer in self._unscheduled:
            lr_scale.scale_new_groups(optimizer)

    def step(self, *, epoch_ended: bool, metrics: Mapping[str, float] | None) -> None:
        """Advance torch's schedulers after an update and any evaluation, whose results are `metrics`."""
        if not self._stepped:
            return
        if metrics is not None:
            for member in self._stepped:
                member.observe(metrics)
        for target in self._targets:
            target.step(epoch_ended)

    def count_from(self, origin: Mapping[str, Any] | None) -> None:
        """Have the schedules begin at `origin`, a timer's `state_dict`, or with None at the start of the run."""
        self._clock = self._whole_clock if origin is None else ClockSince(self._whole_clock, origin)
        for wrapper in self._schedulers if origin is not None else ():
            wrapper.check(self._clock)

    def load_origin(self, state: Mapping[str, Any]) -> None:
        """Restore the part of `state_dict` that says where the schedules began, which holds for any schedulers."""
        self.count_from(state["since"]["origin"] if "since" in state else None)
        if "since" in state:
            self._clock.load_state_dict(state["since"])

    def catch_up(self, batches: int, epochs: int) -> None:
        """Bring torch schedulers that are new to a resumed run to where they would be had they been there all along."""
        if type(self._clock) is ClockSince:
            batches, epochs = batches - self._clock.origin.counts.batch, epochs - self._clock.origin.counts.epoch
        for index in range(batches if self._stepped else 0):
            for target in self._targets:
                target.step(epoch_ended=index < epochs)

    def keep_plateaus(self, state: Mapping[str, Any]) -> None:
        """After `catch_up`, restore each ReduceLROnPlateau's best metric and its lowered rates from `state`."""
        plateaus = [member for member in self._stepped if isinstance(member.scheduler, ReduceLROnPlateau)]
        entries = [entry for entry in state["schedulers"] if "num_bad_epochs" in entry["state"]]
        for member, entry in zip(plateaus, entries, strict=False):
            target = next(target for target in self._targets if member in target.stepped)
            member.metric, member.cuts = entry["metric"], entry["cuts"]
            if entry["state"]["mode"] == member.scheduler.mode:
                vars(member.scheduler).update({key: entry["state"][key] for key in torch_schedulers.PLATEAU_PROGRESS})
            if len(target.stepped) == len(state["schedulers"]) == 1:  # With one scheduler, the saved rates are exact.
                rates = torch_schedulers.from_plain(state["rates"][0], target.rates)
            else:
                rates = [rate * cut for rate, cut in zip(target.rates, member.cuts, strict=False)]
            target.rates[: len(rates)] = rates

    def follow_functions(self) -> None:
        """After `load_state_dict`, take a LambdaLR's next rates from the script's functions, which may have changed."""
        for target in self._targets:
            # With several schedulers, another may have moved the rates since the function gave them.
            if len(target.stepped) == 1 and (rates := torch_schedulers.rates_by_function(target.stepped[0].scheduler)):
                target.rates[:] = rates

    def state_dict(self) -> dict[str, Any]:
        """The state of torch's schedulers, as plain data. Pure schedules have none."""
        schedulers = [member.state_dict() for member in self._stepped]
        rates = [target.rates for target in self._targets if target.stepped]
        since = {"since": self._clock.state_dict()} if type(self._clock) is ClockSince else {}
        return {"schedulers": torch_schedulers.to_plain(schedulers), "rates": torch_schedulers.to_plain(rates), **since}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore `state_dict`. Cycled momentum is in the optimizer's own state."""
        saved = [entry["kind"] for entry in state["schedulers"]]
        given = [type(member.scheduler).__name__ for member in self._stepped]
        if saved != given:
            raise CheckpointError(
                f"The run was saved with the torch schedulers {saved}, but now has {given}. "
                "Pass the same ones, or start in a new run_dir."
            )
        for target in self._targets:
            target.cover_groups()
        for member, entry in zip(self._stepped, state["schedulers"], strict=True):
            member.load_state_dict(entry)
        for target, rates in zip((target for target in self._targets if target.stepped), state["rates"], strict=True):
            target.rates[: len(rates)] = torch_schedulers.from_plain(rates, target.rates)
