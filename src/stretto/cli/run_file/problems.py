"""Collects the mistakes in a run file with their places, and tells them from errors in the user's own code."""

import difflib
import sys
import traceback
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Self

from stretto.errors import ConfigError, listed_lines
from stretto.redaction import redact_text
from stretto.terminal import printable

_MOST_SHOWN = 50
_LIBRARIES = frozenset({"stretto", "torch", "typer", "click", *sys.stdlib_module_names})


@dataclass(frozen=True)
class Where:
    """The place of a value: its file and line, or its override, which has no line. `key` is its dotted path."""

    source: str
    line: int | None = None
    key: str = ""

    def __truediv__(self, step: object) -> Self:
        return replace(self, key=f"{self.key}.{step}" if self.key else str(step))

    def __str__(self) -> str:
        place = self.source if self.line is None else f"{self.source}:{self.line}"
        return f"{place}: {shorten(self.key, 200)}" if self.key else place


class RunFileError(ConfigError):
    """Lists every mistake that was found, one to a line."""


class Problems:
    def __init__(self) -> None:
        self._found: list[tuple[Where, str]] = []

    def __bool__(self) -> bool:
        return bool(self._found)

    def add(self, where: Where, message: str) -> None:
        self._found.append((where, message))

    def error(self) -> RunFileError:
        ordered = sorted(self._found, key=lambda problem: (problem[0].line is None, problem[0].line))
        lines = list(dict.fromkeys(f"{where}: {message}" for where, message in ordered))
        if len(lines) == 1:
            return RunFileError(lines[0])
        return RunFileError(f"{len(lines)} problems:{listed_lines(lines, _MOST_SHOWN)}")

    def raise_any(self) -> None:
        if self:
            raise self.error()


def closest(word: object, known: Iterable[str]) -> str | None:
    by_lower_case = {name.lower(): name for name in known}
    matches = difflib.get_close_matches(str(word)[:100].lower(), by_lower_case, n=1, cutoff=0.7)
    return by_lower_case[matches[0]] if matches else None


def shorten(text: str, most: int = 60) -> str:
    """Cuts `text` to fit in a message, takes out secrets, and spells out invisible characters."""
    text = redact_text(text)  # Before the cut, which could leave half a password that nothing would recognise.
    return printable(text[:most]) + "..." * (len(text) > most)


def arose_in_users_code(error: BaseException) -> bool:
    """Whether the error passed through code other than Stretto's, torch's or Python's. It then keeps its traceback."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__))
    return any(module.partition(".")[0] not in _LIBRARIES for module in modules)
