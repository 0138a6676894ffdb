"""`LearningRates`: sets each parameter group's rate from a run's schedulers."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from stretto.errors import CheckpointError, ConfigError
from stretto.schedules import torch_schedulers
from stretto.schedules.composable import ComposableScheduler
from stretto.time import Clock
from stretto.time.since import ClockSince
from stretto.torch_private.optimizers import last_rates, mark_stepped

_Rate = float | Tensor


def _copy(rate: _Rate) -> _Rate:
    return rate.clone() if isinstance(rate, Tensor) else rate


def _base_rate(group: dict[str, Any]) -> _Rate:
    """The group's own rate, kept where torch keeps it, so that a second run doesn't schedule a scheduled rate."""
    if "initial_lr" not in group:
        group["initial_lr"] = _copy(group["lr"])
    rate: _Rate = group["initial_lr"]
    return rate


def scheduled_hyperparameters(schedulers: Sequence[ComposableScheduler]) -> list[str]:
    """The access keys that these schedulers own."""
    adapted: list[Any] = [each.scheduler for each in schedulers if each.interval is not None]
    if any(map(torch_schedulers.cycles_momentum, adapted)):
        return ["optimizer.lr", "optimizer.momentum", "optimizer.betas"]
    return ["optimizer.lr"] if schedulers else []


class _Adapted:
    """A torch scheduler in a run, with the metric that it has yet to see if it waits for a plateau.

    Attributes:
        count: How often it has been stepped.
        cuts: What plateaus have multiplied each group's rate by. Unlike other progress, time can't tell it.
    """

    def __init__(self, wrapper: ComposableScheduler, scheduler: Any) -> None:
        self.wrapper = wrapper
        self.scheduler = scheduler
        self._step = torch_schedulers.Stepper(scheduler)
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


class _Track:
    """One optimizer's torch schedulers, and the rates that they alone would have given it.

    Many of them compute the next rate from the one in the group, so they must never see a multiplied rate.
    """

    def __init__(self, optimizer: Optimizer, adapted: Sequence[_Adapted]) -> None:
        self.optimizer = optimizer
        self.adapted = [each for each in adapted if torch_schedulers.moves(each.scheduler, optimizer)]
        self.rates: list[_Rate] = []
        self._covered = 0
        if self.adapted:
            present = [group["lr"] for group in optimizer.param_groups]
            given = [rates for each in self.adapted if (rates := last_rates(each.scheduler))]
            # If no scheduler gave the groups' rates, an earlier run has left its multipliers in them.
            untouched = not given or any(rates == present[: len(rates)] for rates in given)
            self.rates = [_copy(rate) for rate in (present if untouched else given[-1])]

    def cover_groups(self) -> None:
        groups = self.optimizer.param_groups
        if self.adapted and len(groups) != self._covered:
            bases = [_base_rate(group) for group in groups]
            self.rates += map(_copy, bases[len(self.rates) :])
            for each in self.adapted:
                torch_schedulers.cover_new_groups(each.scheduler)
            self._covered = len(groups)

    def apply(self, multiplier: float, clock: Clock) -> None:
        if self.adapted:
            self.cover_groups()
            for each in self.adapted:
                multiplier *= each.wrapper.multiplier(clock)
        for index, group in enumerate(self.optimizer.param_groups):
            rate = self.rates[index] if self.adapted else _base_rate(group)
            if type(group["lr"]) is float or not isinstance(group["lr"], Tensor):
                group["lr"] = rate * multiplier
            elif isinstance(rate, Tensor):
                # In place and with no host read: compiled steps and cached kernel arguments hold this very tensor.
                torch.mul(rate.to(group["lr"].device), multiplier, out=group["lr"])
            else:
                group["lr"].fill_(rate * multiplier)

    def step(self, epoch_ended: bool) -> None:
        due = [each for each in self.adapted if each.is_due(epoch_ended)]
        if not due:
            return
        self.cover_groups()
        mark_stepped(self.optimizer)
        self._swap()
        try:
            for each in due:
                each.step()
        finally:
            self._swap()

    def _swap(self) -> None:
        for index, group in enumerate(self.optimizer.param_groups):
            group["lr"], self.rates[index] = self.rates[index], group["lr"]


class LearningRates:
    """Owns the learning rates of a run. Call `apply` before each update and `step` after it.

    A group's rate is its own (or what torch's schedulers made of it) times every multiplier. Between two calls of
    `apply`, the groups hold the rates that were applied.
    """

    def __init__(
        self, schedulers: Sequence[ComposableScheduler], optimizers: Sequence[Optimizer], clock: Clock
    ) -> None:
        self._schedulers = tuple(schedulers)
        self._clock = self._whole_clock = clock
        self._pure = [each for each in schedulers if each.interval is None]
        self._adapted = [_Adapted(each, each.scheduler) for each in schedulers if each.interval is not None]
        tracks = (_Track(optimizer, self._adapted) for optimizer in optimizers)
        self._tracks = [track for track in tracks if self._pure or track.adapted]

    @property
    def monitors(self) -> tuple[str, ...]:
        """The evaluation metrics that schedulers wait for. Without evaluation they would never step."""
        return tuple(each.monitor for each in self._adapted if each.monitor is not None)

    def check(self, has_evaluation: bool = True) -> None:
        """Raise a ConfigError, before the first step, for a scheduler that cannot work in this run."""
        if self.monitors and not has_evaluation:
            raise ConfigError(
                f"A scheduler waits for {self.monitors[0]!r}, which never comes. Pass an eval_dataloader or evaluators."
            )
        for wrapper in self._schedulers:
            wrapper.check(self._clock)
        for each in self._adapted:
            name = type(each.scheduler).__name__
            if not any(each in track.adapted for track in self._tracks):
                raise ConfigError(
                    f"{name} is bound to an optimizer that the trainer does not use, so it would change nothing. "
                    "Build it on the one passed as optimizers=, or use a schedule from stretto.schedules."
                )
            if sum(other.scheduler is each.scheduler for other in self._adapted) > 1:
                raise ConfigError(f"One {name} is in schedulers twice, so it would run at double speed. Give it once.")
        for track in self._tracks:
            if any(group.get("lr") is None for group in track.optimizer.param_groups):
                raise ConfigError(
                    f"{type(track.optimizer).__name__} has no learning rate for a schedule to multiply. "
                    "Give it an lr, or pass no schedulers."
                )
            track.cover_groups()

    def apply(self) -> None:
        """Set every group's rate for the coming update."""
        multiplier, clock = 1.0, self._clock
        if type(clock) is ClockSince:
            clock.follow()
        for wrapper in self._pure:
            multiplier *= wrapper.multiplier(clock)
        for track in self._tracks:
            track.apply(multiplier, clock)

    def step(self, *, epoch_ended: bool, metrics: Mapping[str, float] | None) -> None:
        """Advance torch's schedulers after an update and any evaluation, whose results are `metrics`."""
        if not self._adapted:
            return
        if metrics is not None:
            for each in self._adapted:
                each.observe(metrics)
        for track in self._tracks:
            track.step(epoch_ended)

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
        for index in range(batches if self._adapted else 0):
            for track in self._tracks:
                track.step(epoch_ended=index < epochs)

    def keep_plateaus(self, state: Mapping[str, Any]) -> None:
        """After `catch_up`, give the schedulers that wait for a plateau what they had seen and done in `state`."""
        plateaus = [each for each in self._adapted if isinstance(each.scheduler, ReduceLROnPlateau)]
        entries = [entry for entry in state["schedulers"] if "num_bad_epochs" in entry["state"]]
        for each, entry in zip(plateaus, entries, strict=False):
            track = next(track for track in self._tracks if each in track.adapted)
            each.metric, each.cuts = entry["metric"], entry["cuts"]
            if entry["state"]["mode"] == each.scheduler.mode:
                vars(each.scheduler).update({key: entry["state"][key] for key in torch_schedulers.PLATEAU_PROGRESS})
            if len(track.adapted) == len(state["schedulers"]) == 1:  # With one scheduler, the saved rates are exact.
                rates = torch_schedulers.from_plain(state["rates"][0], track.rates)
            else:
                rates = [rate * cut for rate, cut in zip(track.rates, each.cuts, strict=False)]
            track.rates[: len(rates)] = rates

    def follow_functions(self) -> None:
        """After `load_state_dict`, let the script's functions give the coming rates, as they will all later ones."""
        for track in self._tracks:
            # With several schedulers, another may have moved the rates since the function gave them.
            if len(track.adapted) == 1 and (rates := torch_schedulers.rates_by_function(track.adapted[0].scheduler)):
                track.rates[:] = rates

    def state_dict(self) -> dict[str, Any]:
        """The state of torch's schedulers, as plain data. Pure schedules have none."""
        schedulers = [each.state_dict() for each in self._adapted]
        rates = [track.rates for track in self._tracks if track.adapted]
        since = {"since": self._clock.state_dict()} if type(self._clock) is ClockSince else {}
        return {"schedulers": torch_schedulers.to_plain(schedulers), "rates": torch_schedulers.to_plain(rates), **since}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore `state_dict`. Cycled momentum is in the optimizer's own state."""
        saved = [entry["kind"] for entry in state["schedulers"]]
        given = [type(each.scheduler).__name__ for each in self._adapted]
        if saved != given:
            raise CheckpointError(
                f"The run was saved with the torch schedulers {saved}, but now has {given}. "
                "Pass the same ones, or start in a new run_dir."
            )
        for track in self._tracks:
            track.cover_groups()
        for each, entry in zip(self._adapted, state["schedulers"], strict=True):
            each.load_state_dict(entry)
        for track, rates in zip((track for track in self._tracks if track.adapted), state["rates"], strict=True):
            track.rates[: len(rates)] = torch_schedulers.from_plain(rates, track.rates)
