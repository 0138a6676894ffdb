"""The errors that Stretto raises on purpose. Each message names the cause and the fix."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from stretto.redaction import redact_text
from stretto.terminal import printable_lines
from stretto.waiting import waiting_for


def safe_message(text: str) -> str:
    """`text` without secrets, and without characters that would act on a terminal."""
    return printable_lines(redact_text(text))


def warn(message: str, category: type[Warning] = UserWarning, stacklevel: int = 1) -> None:
    """`warnings.warn` of the `safe_message`, since a warning may quote a user's names and URLs."""
    warnings.warn(safe_message(message), category, stacklevel=stacklevel + 1)


class StrettoError(Exception):
    """The base class of every error that Stretto raises on purpose."""

    def __init__(self, *args: object) -> None:
        super().__init__(*(safe_message(part) if isinstance(part, str) else part for part in args))


class ConfigError(StrettoError, ValueError):
    """An argument is wrong, or can't be used together with the others."""


class ConflictError(StrettoError):
    """Some plug-ins can't be used together, or their order matters and has not been given."""


class StateAccessError(StrettoError):
    """A plug-in used a part of the `State` that it did not declare, or a thread used one at the wrong time."""


class DataError(StrettoError):
    """The data is empty, has run out, or does not have the form that the run needs."""


class NonFiniteError(StrettoError):
    """Training has diverged: the weights hold NaN or infinity, or too many steps in a row were discarded."""


class CheckpointError(StrettoError):
    """A run can't be saved, or can't be resumed as asked."""


def is_pruning(error: BaseException | None) -> bool:
    """Whether it is the exception with which Optuna ends a trial on purpose. The run has then stopped, not failed."""
    return any((kind.__module__, kind.__name__) == ("optuna.exceptions", "TrialPruned") for kind in type(error).__mro__)


@contextmanager
def noting(note: str) -> Iterator[None]:
    """Say where an exception came from. The exception itself is never wrapped or replaced."""
    try:
        yield
    except Exception as error:
        error.add_note(safe_message(note))
        raise


@contextmanager
def raised_by(plugin: str, method: str) -> Iterator[None]:
    """Name a plug-in's method in any exception that it raises, and in the report if it hangs."""
    with noting(f"Raised by {plugin} in {method}."), waiting_for("the plug-in {}", f"{plugin}, in {method}"):
        yield


def listed(items: Sequence[object], most: int = 6) -> str:
    """The first few, for a message."""
    return ", ".join(map(str, items[:most])) + (f" and {len(items) - most} more" if items[most:] else "")


def listed_lines(lines: Sequence[str], most: int = 12) -> str:
    """The first few, each indented on a new line, to follow a colon in a message."""
    more = [f"and {len(lines) - most} more"] if lines[most:] else []
    return "".join(f"\n  {line}" for line in (*lines[:most], *more))
