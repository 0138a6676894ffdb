"""`Time`, an amount of training in one unit with exact arithmetic, and how a user's argument is read as one."""

from __future__ import annotations

import math
import operator
import reprlib
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from fractions import Fraction
from numbers import Integral, Real
from typing import Any, NoReturn, TypeAlias

from stretto.arguments import is_number
from stretto.errors import ConfigError
from stretto.time.units import TimeUnit, read_timestring


def _exact(number: Any) -> Fraction:
    """The number as it was written: 0.29 is 29/100, not the binary fraction just under it."""
    if isinstance(number, Fraction):
        return number
    if not is_number(number):
        raise TypeError(f"The value of a Time is a number, not {type(number).__name__}.")
    if isinstance(number, Integral):
        return Fraction(int(number))
    if not math.isfinite(number):
        raise ValueError(f"A time must be finite, not {number}.")
    return Fraction(str(number))


def _comparison(compare: Callable[[Any, Any], bool]) -> Callable[[Time, object], bool]:
    def method(self: Time, other: object) -> Any:
        if isinstance(other, Time | str):
            return compare(self.value, self._in_same_unit(other).value)
        return compare(self.value, other) if is_number(other) else NotImplemented

    return method


def _arithmetic(combine: Callable[[Fraction, Fraction], Fraction]) -> Callable[[Time, Time | str | float], Time]:
    def method(self: Time, other: Time | str | float) -> Any:
        if isinstance(other, Time | str):
            other = self._in_same_unit(other).value
        elif not is_number(other):
            return NotImplemented
        return Time(combine(_exact(self.value), _exact(other)), self.unit)

    return method


class Time:
    """An immutable amount of training time: a whole number of some unit, or a fraction of the run.

    Times can be added, subtracted, compared and divided by each other if they have the same unit. Units are never
    converted, so using two different units together raises a `RuntimeError`, even in `==`. A time can also be
    multiplied or divided by a number, and the result is truncated to a whole number of its unit.

    Args:
        value: How many of the unit. It must be a whole number, except in `"dur"`.
        unit: A `TimeUnit`, or its short name, such as `"ep"`.

    Attributes:
        value: An int, or a float if the unit is `"dur"`.
        unit: The `TimeUnit`.

    Examples:
        >>> Time.from_timestring("100ba") * 0.29
        Time(29, TimeUnit.BATCH)
        >>> Time(1, "ep") / "4ep"
        Time(0.25, TimeUnit.DURATION)
    """

    __slots__ = ("_ratio", "unit", "value")

    value: Any  # An int, or a float in "dur".
    unit: TimeUnit
    _ratio: tuple[int, int]  # The value as written, kept so that the clock is exact without making Fractions.

    def __init__(self, value: float | Fraction, unit: TimeUnit | str) -> None:
        unit = TimeUnit(unit)
        if type(value) is int and unit is not TimeUnit.DURATION:
            ratio = value, 1
        elif unit is TimeUnit.DURATION:
            try:
                value = float(_exact(value))
            except OverflowError:
                raise ValueError("This fraction of the run is out of range for a time.") from None
            ratio = _exact(value).as_integer_ratio()
        else:
            ratio = _exact(value).as_integer_ratio()
            if ratio[1] != 1:
                raise TypeError(
                    f"A time in {unit.name.lower()}s must be a whole number. "
                    'Use a smaller unit, or a fraction of the run such as "0.5dur".'
                )
            value = ratio[0]
        object.__setattr__(self, "value", value)
        object.__setattr__(self, "unit", unit)
        object.__setattr__(self, "_ratio", ratio)

    @classmethod
    def from_iteration(cls, iteration: int) -> Time:
        """Returns a time of `iteration` iterations."""
        return cls(iteration, TimeUnit.ITERATION)

    @classmethod
    def from_epoch(cls, epoch: int) -> Time:
        """Returns a time of `epoch` passes over the training data."""
        return cls(epoch, TimeUnit.EPOCH)

    @classmethod
    def from_batch(cls, batch: int) -> Time:
        """Returns a time of `batch` optimizer steps."""
        return cls(batch, TimeUnit.BATCH)

    @classmethod
    def from_sample(cls, sample: int) -> Time:
        """Returns a time of `sample` samples."""
        return cls(sample, TimeUnit.SAMPLE)

    @classmethod
    def from_token(cls, token: int) -> Time:
        """Returns a time of `token` tokens."""
        return cls(token, TimeUnit.TOKEN)

    @classmethod
    def from_duration(cls, duration: float) -> Time:
        """Returns the time that is the fraction `duration` of the run."""
        return cls(duration, TimeUnit.DURATION)

    @classmethod
    def from_timedelta(cls, delta: timedelta | str) -> Time:
        """Returns `delta` as a time in whole seconds. It is a `timedelta`, or a string such as `"1h20m40s"`."""
        if isinstance(delta, timedelta):
            return cls(Fraction(delta // timedelta(microseconds=1), 10**6), TimeUnit.SECOND)
        time = cls.from_timestring(delta)
        if time.unit is not TimeUnit.SECOND:
            raise ValueError(f'{delta!r} is not a clock time. Write one such as "90m" or "1h20m40s".')
        return time

    @classmethod
    def from_timestring(cls, timestring: str) -> Time:
        """Parses `timestring`, such as `"5ep"`, `"3e4tok"` or `"10min"`.

        Raises:
            ValueError: If the string is not a time.
            TypeError: If it has a fraction of a unit other than `"dur"`, as `"1.5ep"` does.
        """
        if not isinstance(timestring, str):
            raise TypeError(f'Expected a string such as "5ep", not {type(timestring).__name__}.')
        return cls(*read_timestring(timestring))

    @classmethod
    def from_input(cls, x: Time | str | timedelta | int, default_int_unit: TimeUnit | str | None = None) -> Time:
        """Converts any way of writing a time to a `Time`.

        Args:
            x: A `Time`, a string, a `timedelta` or an int.
            default_int_unit: The unit to give an int. Without it, an int raises a `RuntimeError`.
        """
        if isinstance(x, Time):
            return x
        if isinstance(x, str):
            return cls.from_timestring(x)
        if isinstance(x, timedelta):
            return cls.from_timedelta(x)
        if not (is_number(x) and hasattr(x, "__index__")):
            raise RuntimeError(f'Cannot make a Time from {type(x).__name__}. Pass a string such as "5ep".')
        if default_int_unit is None:
            raise RuntimeError(f'The time {x} has no unit. Write "{x}ep" or "{x}ba", or pass default_int_unit.')
        return cls(x, default_int_unit)

    def to_timestring(self) -> str:
        """Returns the time as a string, such as `"5ep"`. `str` gives the same, and `from_timestring` reads it."""
        return f"{self.value}{self.unit}"

    __str__ = to_timestring

    def __repr__(self) -> str:
        return f"Time({self.value}, TimeUnit.{self.unit.name})"

    def __int__(self) -> int:
        return int(self.value)

    def __float__(self) -> float:
        return float(self.value)

    def __hash__(self) -> int:
        # Not hash(value): 5ep and 5ba would then meet in a dict, and comparing them raises.
        return hash(self.to_timestring())

    def __setattr__(self, name: str, value: object) -> NoReturn:
        raise AttributeError("A Time is immutable. Make a new one.")

    def __delattr__(self, name: str) -> NoReturn:
        raise AttributeError("A Time is immutable. Make a new one.")

    def __reduce__(self) -> tuple[type[Time], tuple[float, str]]:
        return type(self), (self.value, self.unit.value)

    def _in_same_unit(self, other: Time | str) -> Time:
        other = Time.from_input(other)
        if other.unit is not self.unit:
            raise RuntimeError(f"{self} and {other} are in different units, so they cannot be compared or combined.")
        return other

    def _truncated(self, value: Fraction) -> Time:
        return Time(value if self.unit is TimeUnit.DURATION else int(value), self.unit)

    __eq__ = _comparison(operator.eq)
    __ne__ = _comparison(operator.ne)
    __lt__ = _comparison(operator.lt)
    __le__ = _comparison(operator.le)
    __gt__ = _comparison(operator.gt)
    __ge__ = _comparison(operator.ge)

    __add__ = __radd__ = _arithmetic(operator.add)
    __sub__ = _arithmetic(operator.sub)
    __rsub__ = _arithmetic(lambda mine, other: other - mine)
    __mod__ = _arithmetic(operator.mod)
    __rmod__ = _arithmetic(lambda mine, other: other % mine)

    def __pos__(self) -> Time:
        return self

    def __neg__(self) -> Time:
        return Time(-self.value, self.unit)

    def __mul__(self, other: Time | str | float) -> Time:
        if isinstance(other, Time | str):
            other = Time.from_input(other)
            if other.unit is TimeUnit.DURATION:
                other = other.value
            elif self.unit is TimeUnit.DURATION:
                return other * self
            else:
                raise RuntimeError(f'Cannot multiply {self} by {other}: one side must be a number or in "dur".')
        elif not is_number(other):
            return NotImplemented
        return self._truncated(_exact(self.value) * _exact(other))

    __rmul__ = __mul__

    def __truediv__(self, other: Time | str | float) -> Time:
        if isinstance(other, Time | str):
            return Time(_exact(self.value) / _exact(self._in_same_unit(other).value), TimeUnit.DURATION)
        if not is_number(other):
            return NotImplemented
        return self._truncated(_exact(self.value) / _exact(other))

    def __rtruediv__(self, other: str | float) -> Time:
        if isinstance(other, str):
            return self._in_same_unit(other) / self
        if not is_number(other):
            return NotImplemented
        return Time(_exact(other) / _exact(self.value), TimeUnit.DURATION)


TimeLike: TypeAlias = Time | str | timedelta
"""The type of an argument that takes a time: a `Time`, a string such as `"10ep"`, or a `timedelta`."""

# Far beyond any run, and far enough inside a float's range that the clock's arithmetic cannot overflow.
_LIMIT = 1e50


def parse_time(value: object, argument: str, *, allow_zero: bool = False) -> Time:
    """Converts a user's argument to a positive `Time`, or raises a `ConfigError` that says how to fix it.

    Args:
        value: A `Time`, a string such as `"10ep"`, or a `timedelta`.
        argument: The name of the argument, for the error message.
        allow_zero: Whether a time of zero is accepted.
    """
    example = f'{argument}="10ep" or "10ba"'
    if (number := _bare_number(value)) is not None:
        shown = reprlib.repr(value) if isinstance(value, str) else value
        raise ConfigError(f"{argument}={shown} has no unit. Write {_with_units(number, argument) or example}.")
    if not isinstance(value, Time | str | timedelta):
        raise ConfigError(f"{argument} must be a time, not {type(value).__name__}. Write, for example, {example}.")
    try:
        time = Time.from_input(value)
    except (TypeError, ValueError) as error:
        raise ConfigError(f"{argument}={reprlib.repr(value)} cannot be read. {error} For example: {example}.") from None
    if time.value < 0 or (time.value == 0 and not allow_zero):
        bound = "zero or more" if allow_zero else "more than zero"
        raise ConfigError(f'{argument}="{time}" must be {bound}. Write, for example, {example}.')
    if time.value and not 1 / _LIMIT <= time.value <= _LIMIT:
        raise ConfigError(f"{argument} is out of range: keep it between {1 / _LIMIT:g} and {_LIMIT:g}.")
    return time


def parse_span(start: object, until: object, owner: str) -> tuple[Time, Time]:
    """Read the arguments `start` and `until` of `owner`. Where their units agree, they must be in that order."""
    first, last = parse_time(start, "start", allow_zero=True), parse_time(until, "until")
    if first.unit is last.unit and first >= last:
        raise ConfigError(f'{owner}\'s start="{first}" is not before until="{last}". Move one of them.')
    return first, last


def _bare_number(value: object) -> Real | float | None:
    """`value` if it is a number, or one written as text, as on a command line."""
    if isinstance(value, str):
        with suppress(ValueError):
            return float(value)
    return value if isinstance(value, Real) and not isinstance(value, bool) else None


def _with_units(number: Real | float, argument: str) -> str | None:
    if number <= 0 or not number < _LIMIT:
        return None
    if number < 1:
        return f'{argument}="{float(number)}dur" for that fraction of the run'
    whole = round(number)
    return f'{argument}="{whole}ep" or "{whole}ba", for epochs or optimizer steps'
