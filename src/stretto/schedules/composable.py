"""`ComposableScheduler`: the one form in which a run holds its schedules, pure or from torch."""

from collections.abc import Sequence
from typing import Any, Literal

from torch.optim.lr_scheduler import LRScheduler

from stretto.errors import ConfigError
from stretto.schedules.multipliers import Schedule
from stretto.schedules.torch_schedulers import is_stepped
from stretto.time import Clock, TimeLike, parse_time


class ComposableScheduler:
    """Adapts a torch scheduler, which is stepped after each `"batch"` or `"epoch"` and moves only its own optimizer.

    It advances from the start of the run, on discarded steps too. `warmup` multiplies the rate that it gives, and the
    scheduler never sees the product. `ReduceLROnPlateau` is stepped with the evaluation metric `monitor`, at those of
    its intervals that have a new one.

    Any object with an `optimizer` and a `step` will do. One whose `step` needs the count, as timm's does, is told it.

    A pure `Schedule` can be wrapped as well. It takes no interval and applies to every optimizer.
    """

    def __init__(
        self,
        scheduler: LRScheduler | Schedule | Any,
        interval: Literal["batch", "epoch"] | None = None,
        warmup: TimeLike | None = None,
        *,
        monitor: str = "eval/loss",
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
        self.scheduler = scheduler
        self.interval = interval
        self.warmup = None if warmup is None else parse_time(warmup, "warmup", allow_zero=True)
        self.monitor = monitor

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
