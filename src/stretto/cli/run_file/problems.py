"""What is wrong with a run file, and where."""

import difflib
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Self

from stretto.errors import ConfigError
from stretto.redaction import redact_text
from stretto.terminal import printable

_MOST_SHOWN = 50


@dataclass(frozen=True)
class Where:
    """A file and a line, or an override and no line; and the dotted key."""

    source: str
    line: int | None = None
    key: str = ""

    def __truediv__(self, step: object) -> Self:
        return replace(self, key=f"{self.key}.{step}" if self.key else str(step))

    def __str__(self) -> str:
        place = self.source if self.line is None else f"{self.source}:{self.line}"
        return f"{place}: {shorten(self.key, 200)}" if self.key else place


class RunFileError(ConfigError):
    """Everything that was found wrong, a line for each."""


class Problems:
    def __init__(self) -> None:
        self._found: list[tuple[Where, str]] = []

    def __bool__(self) -> bool:
        return bool(self._found)

    def add(self, where: Where, message: str) -> None:
        self._found.append((where, message))

    def error(self) -> RunFileError:
        ordered = sorted(self._found, key=lambda each: (each[0].line is None, each[0].line))
        lines = list(dict.fromkeys(f"{where}: {message}" for where, message in ordered))
        if len(lines) == 1:
            return RunFileError(lines[0])
        more = [f"and {len(lines) - _MOST_SHOWN} more"] if lines[_MOST_SHOWN:] else []
        return RunFileError("\n  ".join([f"{len(lines)} problems:", *lines[:_MOST_SHOWN], *more]))

    def raise_any(self) -> None:
        if self:
            raise self.error()


def closest(word: object, known: Iterable[str]) -> str | None:
    by_lower_case = {name.lower(): name for name in known}
    matches = difflib.get_close_matches(str(word)[:100].lower(), by_lower_case, n=1, cutoff=0.7)
    return by_lower_case[matches[0]] if matches else None


def shorten(text: str, most: int = 60) -> str:
    """Fit for a line of a message, with no secret and with invisible characters spelt out."""
    text = redact_text(text)  # Before the cut, which could leave half a password that nothing would recognise.
    return printable(text[:most]) + "..." * (len(text) > most)
