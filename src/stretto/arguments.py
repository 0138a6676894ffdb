"""Checks of the arguments that users pass, and of the optional packages that those arguments need."""

import math
import operator
from contextlib import suppress
from importlib.util import find_spec
from numbers import Real
from typing import Any

from stretto.errors import ConfigError


def is_number(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool)


def positive(value: Any, argument: str) -> float:
    if not is_number(value) or not 0 < value < math.inf:
        raise ConfigError(f"{argument} must be a finite number above 0, but got {value!r}.")
    return float(value)


def not_negative(value: Any, argument: str) -> float:
    if not is_number(value) or not 0 <= value < math.inf:
        raise ConfigError(f"{argument} must be a finite number that is not negative, but got {value!r}.")
    return float(value)


def share(value: Any, argument: str) -> float:
    if not is_number(value) or not 0 <= value < 1:
        raise ConfigError(f"{argument} must be at least 0 and below 1, such as 0.9 for 90%, but got {value!r}.")
    return float(value)


def portion(value: Any, argument: str) -> float:
    if not is_number(value) or not 0 < value <= 1:
        raise ConfigError(f"{argument} must be above 0 and at most 1, such as 0.5 for half, but got {value!r}.")
    return float(value)


def finite(value: Any, argument: str) -> float:
    if not is_number(value) or not math.isfinite(value):
        raise ConfigError(f"{argument} must be a finite number, but got {value!r}.")
    return float(value)


def count(value: Any, argument: str, *, least: int = 1) -> int:
    with suppress(TypeError):
        if not isinstance(value, bool) and (number := operator.index(value)) >= least:
            return number
    raise ConfigError(f"{argument} must be a whole number of at least {least}, but got {value!r}.")


def low_and_high(value: Any, argument: str) -> tuple[float, float]:
    is_pair = isinstance(value, tuple | list) and len(value) == 2 and all(map(is_number, value))
    if not is_pair or not value[0] < value[1]:
        raise ConfigError(f"{argument} must be a pair of numbers (low, high) with low < high, but got {value!r}.")
    return float(value[0]), float(value[1])


def flag(value: Any, argument: str) -> bool:
    if not isinstance(value, bool):
        raise ConfigError(f"{argument} must be True or False, but got {value!r}.")
    return value


def require(package: str, extra: str, user: str) -> None:
    """Refuse now, without importing it, if `package` is missing. `user` is what needs it."""
    if find_spec(package) is None:
        raise ConfigError(f'{user} needs {package}, which is not installed. Run: pip install "stretto[{extra}]"')
