"""The units of training time, and how an amount of one is spelt."""

import re
from enum import StrEnum
from fractions import Fraction
from typing import Self

COUNTERS = ("batch", "epoch", "sample", "token", "seconds")
"""The keys of a metrics line that say when it was written."""


class TimeUnit(StrEnum):
    """The unit of a `Time`. Its value is the suffix that is written after the number, as in `"10ep"`.

    Attributes:
        ITERATION: `"iter"`: groups of epochs or tokens, whose length is the Trainer's `iteration_length`.
        EPOCH: `"ep"`: passes over the training data.
        BATCH: `"ba"`: optimizer steps, whatever `grad_accum` is. Discarded steps count too.
        SAMPLE: `"sp"`: samples, over all processes.
        TOKEN: `"tok"`: tokens, over all processes.
        SECOND: `"sec"`: wall-clock time. It can also be written as in `"10min"` or `"1h20m40s"`.
        DURATION: `"dur"`: a fraction of `max_duration`.
    """

    ITERATION = "iter"
    EPOCH = "ep"
    BATCH = "ba"
    SAMPLE = "sp"
    TOKEN = "tok"
    SECOND = "sec"
    DURATION = "dur"

    @classmethod
    def _missing_(cls, value: object) -> Self:
        for unit in cls:
            if isinstance(value, str) and value.strip().lower() in (unit.value, unit.name.lower()):
                return unit
        raise ValueError(f"{value!r} is not a unit of time. Use one of: {', '.join(cls)}.")


# Exact arithmetic takes time in proportion to the digits, so both ways of writing many of them are bounded.
_LONGEST = 128
_LARGEST_EXPONENT = 400

_DIGITS = r"[0-9]+(?:_[0-9]+)*"
_NUMBER = rf"(?:{_DIGITS}(?:\.(?:{_DIGITS})?)?|\.{_DIGITS})(?:e[+-]?[0-9]+)?"
_COUNT = rf"([+-]?)\s*({_NUMBER})\s*({'|'.join(TimeUnit)})"
_CLOCK = rf"([+-]?)\s*(?:({_NUMBER})\s*h\s*)?(?:({_NUMBER})\s*m(?:in)?\s*)?(?:({_NUMBER})\s*s(?:ec)?)?"


def read_timestring(text: str) -> tuple[Fraction, TimeUnit]:
    """The exact value and the unit of a string such as "3e4tok" or "1h20m". ValueError if it is malformed."""
    if len(text) > _LONGEST:
        raise ValueError(f"{text[:20]!r}... is not a time: it is longer than {_LONGEST} characters.")
    spelling = text.strip().lower()
    if match := re.fullmatch(_COUNT, spelling):
        value, unit = _read_number(match[2]), TimeUnit(match[3])
    elif (match := re.fullmatch(_CLOCK, spelling)) and any(match.groups()[1:]):
        hours, minutes, seconds = (_read_number(part or "0") for part in match.groups()[1:])
        value, unit = 3600 * hours + 60 * minutes + seconds, TimeUnit.SECOND
    else:
        raise ValueError(
            f"{text!r} is not a time. Write a number and a unit ({', '.join(TimeUnit)}), "
            'such as "10ep" or "3e4tok", or a clock time such as "1h30m".'
        )
    return -value if match[1] == "-" else value, unit


def _read_number(text: str) -> Fraction:
    if abs(int(text.partition("e")[2] or 0)) > _LARGEST_EXPONENT:
        raise ValueError(f"The exponent of {text!r} is out of range for a time.")
    return Fraction(text)
