"""Catches what is printed or logged to the terminal, so that a live display can put it above itself."""

import logging
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TextIO


@contextmanager
def terminal_lines_to(show: Callable[[str], None]) -> Iterator[None]:
    """Pass whole lines bound for the terminal to `show`. A stream that goes to a file or a pipe is left alone."""
    with ExitStack() as stack:
        for name in ("stdout", "stderr"):
            stream = getattr(sys, name)
            if stream is not None and stream.isatty():
                proxy = _LineProxy(stream, show)
                _swap(name, stream, proxy)
                stack.callback(proxy.release)
                stack.callback(_swap, name, proxy, stream)
        yield


def _swap(name: str, old: object, new: object) -> None:
    if getattr(sys, name) is old:
        setattr(sys, name, new)
    # A logging handler keeps the stream that it was built with, so it would write underneath the display.
    for logger in (logging.root, *logging.root.manager.loggerDict.values()):
        for handler in getattr(logger, "handlers", ()):
            if isinstance(handler, logging.StreamHandler) and vars(handler).get("stream") is old:
                handler.setStream(new)


class _LineProxy:
    """Stands in for a stream. An unfinished line waits for its end, since the next frame would erase it."""

    def __init__(self, stream: TextIO, show: Callable[[str], None]) -> None:
        self._stream = stream
        self._show: Callable[[str], None] | None = show
        self._unfinished = ""

    def write(self, text: str) -> int:
        show = self._show
        if show is None:
            return self._stream.write(text)
        lines, newline, self._unfinished = (self._unfinished + text).rpartition("\n")
        if newline:
            show(lines)
        return len(text)

    def writelines(self, lines: Iterable[str]) -> None:
        self.write("".join(lines))

    def isatty(self) -> bool:
        # Only one display can own the cursor; this makes others, a nested fit's included, print plain lines.
        return self._show is None

    def release(self) -> None:
        """Show what is waiting. From now on, whoever kept this proxy writes straight to the stream."""
        if self._unfinished:
            self.write("\n")
        self._show = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)
