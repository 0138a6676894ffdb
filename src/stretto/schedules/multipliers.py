"""Schedules as pure functions of time. Each gives a multiplier of the optimizer's own learning rate."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable
from numbers import Real

from stretto.errors import ConfigError
from stretto.time import Clock, Time, TimeLike, parse_time


def _number(value: object, argument: str, *, least: float = 0.0, strictly: bool = False) -> float:
    if isinstance(value, Real) and not isinstance(value, bool):
        number = float(value)
        if math.isfinite(number) and (number > least if strictly else number >= least):
            return number
    bound = f"more than {least:g}" if strictly else f"{least:g} or more"
    hint = " Times go by name, as in warmup=..." if isinstance(value, str | Time) else ""
    raise ConfigError(f"{argument} must be a finite number, {bound}, but got {value!r}.{hint}")


def _show(value: object) -> str:
    if isinstance(value, tuple):
        return f"[{', '.join(map(_show, value))}]"
    return repr(str(value) if isinstance(value, Time) else value)


class Schedule(ABC):
    """The base class of learning-rate schedules.

    A schedule gives a multiplier of the optimizer's own learning rate. It depends only on how much time the run has
    completed, so it has no state to save.

    To write your own, define `curve`, and keep each constructor argument in an attribute of the same name. Extend
    `check` for each time that `curve` asks the clock about.

    Args:
        warmup: How long the multiplier takes to rise linearly from 0. This rise multiplies the curve.
    """

    warmup: Time | None = None

    def __init__(self, *, warmup: TimeLike | None = None) -> None:
        self.warmup = None if warmup is None else parse_time(warmup, "warmup", allow_zero=True)

    def __call__(self, clock: Clock) -> float:
        """Returns the multiplier for the next update, including the warm-up, at the time that `clock` shows."""
        if self.warmup is None:
            return self.curve(clock)
        return clock.fraction(None, self.warmup) * self.curve(clock)

    @abstractmethod
    def curve(self, clock: Clock) -> float:
        """Returns the multiplier without the warm-up, at the time that `clock` shows."""

    def check(self, clock: Clock) -> None:
        """Raises a `ConfigError` if `clock` can't measure a time that this schedule needs.

        The Trainer calls it before the first step.
        """
        if self.warmup is not None:
            clock.check_span(None, self.warmup, "warmup")

    def __repr__(self) -> str:
        arguments = {name: value for name, value in vars(self).items() if name != "warmup" and name[0] != "_"}
        arguments["warmup"] = self.warmup
        return f"{type(self).__name__}({', '.join(f'{name}={_show(value)}' for name, value in arguments.items())})"


class Constant(Schedule):
    """Keeps the learning rate constant, after an optional warm-up.

    Args:
        warmup: How long the multiplier takes to rise linearly from 0 to 1.
    """

    def curve(self, clock: Clock) -> float:
        return 1.0


class _Decay(Schedule):
    """A curve of `t`, which runs from 0 at the end of warm-up to 1 at `until` and stays there."""

    def __init__(self, final: float = 0, *, warmup: TimeLike | None = None, until: TimeLike = "1dur") -> None:
        super().__init__(warmup=warmup)
        self.final = _number(final, "final")
        self.until = parse_time(until, "until")

    def check(self, clock: Clock) -> None:
        super().check(clock)
        clock.check_span(self.warmup, self.until, f"{type(self).__name__}'s until")


class Linear(_Decay):
    """Changes the learning rate linearly.

    The multiplier is `initial + (final - initial) * t`, where `t` runs from 0 at the end of the warm-up to 1 at
    `until`.

    Args:
        initial: The multiplier at the end of the warm-up.
        final: The multiplier at `until`, and from then on.
        warmup: How long the multiplier takes to rise linearly from 0.
        until: When `final` is reached, counted from the start of the run.
    """

    def __init__(
        self, initial: float = 1, final: float = 0, *, warmup: TimeLike | None = None, until: TimeLike = "1dur"
    ) -> None:
        self.initial = _number(initial, "initial")
        super().__init__(final, warmup=warmup, until=until)

    def curve(self, clock: Clock) -> float:
        t = clock.fraction(self.warmup, self.until)
        return self.initial * (1 - t) + self.final * t


class Cosine(_Decay):
    """Lowers the learning rate along half a period of a cosine.

    The multiplier is `final + (1 - final) * (1 + cos(pi * t)) / 2`, where `t` runs from 0 at the end of the warm-up to
    1 at `until`.

    Args:
        final: The multiplier at `until`, and from then on.
        warmup: How long the multiplier takes to rise linearly from 0 to 1.
        until: When `final` is reached, counted from the start of the run.
    """

    def curve(self, clock: Clock) -> float:
        return _half_cosine(clock.fraction(self.warmup, self.until), self.final)


class Polynomial(_Decay):
    """Lowers the learning rate along a polynomial curve.

    The multiplier is `final + (1 - final) * (1 - t) ** power`, where `t` runs from 0 at the end of the warm-up to 1 at
    `until`.

    Args:
        power: The exponent. 1 gives a linear decay.
        final: The multiplier at `until`, and from then on.
        warmup: How long the multiplier takes to rise linearly from 0 to 1.
        until: When `final` is reached, counted from the start of the run.
    """

    def __init__(
        self, power: float, final: float = 0, *, warmup: TimeLike | None = None, until: TimeLike = "1dur"
    ) -> None:
        self.power = _number(power, "power", strictly=True)
        super().__init__(final, warmup=warmup, until=until)

    def curve(self, clock: Clock) -> float:
        return self.final + (1 - self.final) * math.pow(1 - clock.fraction(self.warmup, self.until), self.power)


class Step(Schedule):
    """Multiplies the learning rate by `gamma` at regular intervals.

    Args:
        every: The interval, counted from the start of the run.
        gamma: The factor.
        warmup: How long the multiplier takes to rise linearly from 0.
    """

    def __init__(self, every: TimeLike, gamma: float = 0.1, *, warmup: TimeLike | None = None) -> None:
        super().__init__(warmup=warmup)
        self.every = parse_time(every, "every")
        self.gamma = _number(gamma, "gamma")

    def curve(self, clock: Clock) -> float:
        return self.gamma ** int(clock.periods(self.every))

    def check(self, clock: Clock) -> None:
        super().check(clock)
        clock.check(self.every, "Step's every", continuous=False)


class MultiStep(Schedule):
    """Multiplies the learning rate by `gamma` at each of some given times.

    Args:
        milestones: The times, such as `["30ep", "60ep"]`. They may be in different units.
        gamma: The factor.
        warmup: How long the multiplier takes to rise linearly from 0.
    """

    def __init__(self, milestones: Iterable[TimeLike], gamma: float = 0.1, *, warmup: TimeLike | None = None) -> None:
        super().__init__(warmup=warmup)
        if isinstance(milestones, str) or not isinstance(milestones, Iterable):
            raise ConfigError(f'milestones must be a list of times, such as ["30ep", "60ep"], but got {milestones!r}.')
        self.milestones = tuple(
            parse_time(milestone, f"milestones[{index}]", allow_zero=True) for index, milestone in enumerate(milestones)
        )
        self.gamma = _number(gamma, "gamma")

    def curve(self, clock: Clock) -> float:
        return self.gamma ** sum(map(clock.reached, self.milestones))

    def check(self, clock: Clock) -> None:
        super().check(clock)
        for index, milestone in enumerate(self.milestones):
            clock.check(milestone, f"MultiStep's milestones[{index}]", continuous=False)


class Exponential(Schedule):
    """Lowers the learning rate smoothly, with the multiplier `gamma ** (time / period)`.

    For a rate that falls in steps, use `Step`.

    Args:
        gamma: The factor by which the rate changes in one period.
        period: The length of a period. Time counts from the start of the run.
        warmup: How long the multiplier takes to rise linearly from 0.
    """

    def __init__(self, gamma: float, period: TimeLike = "1ep", *, warmup: TimeLike | None = None) -> None:
        super().__init__(warmup=warmup)
        self.gamma = _number(gamma, "gamma", strictly=True)
        self.period = parse_time(period, "period")

    def curve(self, clock: Clock) -> float:
        return math.pow(self.gamma, clock.periods(self.period))

    def check(self, clock: Clock) -> None:
        super().check(clock)
        clock.check(self.period, "Exponential's period", continuous=True)


class CosineRestarts(Schedule):
    """Lowers the learning rate along a cosine, and restarts from the full rate at the end of each cycle.

    From Loshchilov and Hutter, "SGDR: Stochastic Gradient Descent with Warm Restarts", 2017.

    Args:
        period: The length of the first cycle, counted from the start of the run.
        growth: How many times longer each cycle is than the one before.
        final: The multiplier at the end of each cycle.
        warmup: How long the multiplier takes to rise linearly from 0.
    """

    def __init__(
        self, period: TimeLike, growth: float = 1, final: float = 0, *, warmup: TimeLike | None = None
    ) -> None:
        super().__init__(warmup=warmup)
        self.period = parse_time(period, "period")
        self.growth = _number(growth, "growth", least=1)
        self.final = _number(final, "final")

    def curve(self, clock: Clock) -> float:
        periods, growth = clock.periods(self.period), self.growth
        if growth == 1:
            return _half_cosine(periods % 1, self.final)
        # Cycle n starts after (growth**n - 1) / (growth - 1) periods. The nudge keeps a restart on its step when the
        # logarithm rounds to just under n.
        cycle = int(math.log1p(periods * (growth - 1)) / math.log(growth) + 1e-12)
        length = growth**cycle
        return _half_cosine((periods - (length - 1) / (growth - 1)) / length, self.final)

    def check(self, clock: Clock) -> None:
        super().check(clock)
        clock.check(self.period, "CosineRestarts' period", continuous=True)


class WarmupStableDecay(Schedule):
    """Keeps the learning rate constant for most of the run, and lowers it linearly at the end.

    Args:
        decay: How long the final decay lasts, such as `"0.1dur"`.
        final: The multiplier at the end of the run.
        warmup: How long the multiplier takes to rise linearly from 0 to 1.
    """

    def __init__(self, decay: TimeLike, final: float = 0, *, warmup: TimeLike | None = None) -> None:
        super().__init__(warmup=warmup)
        self.decay = parse_time(decay, "decay", allow_zero=True)
        self.final = _number(final, "final")

    def curve(self, clock: Clock) -> float:
        left = clock.remaining(self.decay) if self.decay.value else 1.0
        return 1.0 if left >= 1 else self.final + (1 - self.final) * left

    def check(self, clock: Clock) -> None:
        super().check(clock)
        if self.decay.value:
            clock.check_remaining(self.decay, "WarmupStableDecay's decay")


def _half_cosine(t: float, final: float) -> float:
    return final + (1 - final) * (1 + math.cos(math.pi * t)) / 2
