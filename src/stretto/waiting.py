"""Lets each thread say what it is waiting for, so that a report of a stall can name the cause."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from typing import Any, TypeVar, cast

F = TypeVar("F", bound=Callable[..., Any])

Wait = tuple[str, object]
"""A format string and the object that fills it. They are put together only for a report."""


class _Thread(threading.local):
    def __init__(self) -> None:
        self.waits: list[Wait] = []


_thread = _Thread()


def own_waits() -> list[Wait]:
    """What the calling thread waits for, outermost first. The list stays up to date, and other threads may read it."""
    return _thread.waits


@contextmanager
def waiting_for(template: str, subject: object) -> Iterator[None]:
    """Inside the block, the thread waits for `template.format(subject)`."""
    (waits := _thread.waits).append((template, subject))
    try:
        yield
    finally:
        waits.pop()


def waits_for(template: str) -> Callable[[F], F]:
    """Decorate a method that may block. During a call, the thread waits for `template.format(self)`."""

    def decorate(method: F) -> F:
        @wraps(method)
        def call(self: object, *args: Any, **kwargs: Any) -> Any:
            (waits := _thread.waits).append((template, self))  # Not `waiting_for`, which costs several times more.
            try:
                return method(self, *args, **kwargs)
            finally:
                waits.pop()

        return cast(F, call)

    return decorate
