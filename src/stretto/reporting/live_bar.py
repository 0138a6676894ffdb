"""The progress bar for a terminal. Whatever is printed or logged during a fit appears above it."""

import logging
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Self, TextIO

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.segment import Segment, Segments
from rich.table import Table
from rich.text import Text

from stretto.reporting.readout import Progress, Readout, discarded_text, evaluation_text, repeating, training_text
from stretto.time import Clock

_SECONDS_BETWEEN_FRAMES = 0.25
_NARROWEST_BAR, _WIDEST_BAR = 6, 60
_ROWS = 3


class LiveBar(Progress):
    """Three rows (position, training, last evaluation), drawn by a thread that reads the clock.

    The height never changes during a fit, so that even a forked worker knows how much to erase before it prints.
    """

    def __init__(self, clock: Clock) -> None:
        super().__init__(clock)
        self._console = Console(file=sys.stderr, force_terminal=True, force_jupyter=False)
        self._pid = os.getpid()
        self._drawing = False

    def __enter__(self) -> Self:
        self._readout = Readout(self._clock)
        # Rich's own thread cannot be joined, and its own redirection reads a flushed print as markup.
        live = Live(
            self._frame(), console=self._console, auto_refresh=False, redirect_stdout=False, redirect_stderr=False
        )
        with ExitStack() as stack:
            stack.enter_context(live)
            stack.callback(lambda: live.update(self._frame(final=True)))
            stack.enter_context(_terminal_lines_to(self.note))
            stack.enter_context(repeating(lambda: live.update(self._frame(), refresh=True), _SECONDS_BETWEEN_FRAMES))
            self._stack = stack.pop_all()
        self._drawing = True
        return self

    def __exit__(self, *exception: object) -> None:
        self._drawing = False
        self._stack.close()

    def note(self, text: str) -> None:
        if os.getpid() == self._pid:
            self._console.print(Segments([Segment(text + "\n")]), crop=False)  # As it is: no markup, no wrapping.
            return
        # A fork may have copied rich's locks while they were held. Leave empty rows for the parent's next frame.
        if self._drawing:
            text = f"\r\x1b[{_ROWS - 1}A\x1b[J{text}" + "\n" * (_ROWS - 1)
        os.write(self._console.file.fileno(), f"{text}\n".encode(self._console.encoding, "backslashreplace"))

    def _frame(self, final: bool = False) -> Group:
        readout, latest = self._readout, self._latest.copy()  # The copy is atomic; iterating would race with update.
        width = self._console.width
        where = [Text(readout.percent().rjust(4), "bold"), *_items(readout.position())]
        where += _items(readout.timing(final), "cyan")
        training = [*_metrics(training_text(latest)), *_items(discarded_text(latest), "yellow")]
        training += _items(readout.throughput(final), "cyan")
        evaluation = _metrics(evaluation_text(latest), "green")

        top, *below = _rows(where, width)
        # Room is kept for the text to grow, so that the bar's end stays still.
        room = min(_WIDEST_BAR, width - max(38, top.cell_len + 1))
        grid = Table.grid(padding=(0, 1))
        grid.add_row(ProgressBar(1, readout.fraction(), room, complete_style="cyan"), top)
        first = grid if room >= _NARROWEST_BAR else top
        if final:  # The last frame stays on the screen, so it may take the rows it needs to show everything.
            return Group(first, *below, *_rows(training, width), *_rows(evaluation, width))
        return Group(first, _one_row(training, width), _one_row(evaluation, width))


def _items(text: str, style: str = "") -> list[Text]:
    """A readout sets its items two spaces apart."""
    return [Text(item, style) for item in text.split("  ") if item]


def _metrics(text: str, style: str = "") -> list[Text]:
    items = _items(text, style)
    for item in items:
        item.highlight_regex(r"\S+$", "bold")
    return items


def _rows(items: list[Text], width: int) -> list[Text]:
    """Breaks fall between items, because half a number, or one without its name, would mislead."""
    rows: list[Text] = []
    for item in items:
        if rows and rows[-1].cell_len + 2 + item.cell_len <= width:
            rows[-1].append("  ").append(item)
        else:
            rows.append(Text(no_wrap=True, overflow="ellipsis").append(item))
    return rows


def _one_row(items: list[Text], width: int) -> Text:
    rows = _rows(items, width) or [Text()]
    return rows[0] if len(rows) == 1 else _rows(items, width - 2)[0].append(" …", "dim")


@contextmanager
def _terminal_lines_to(show: Callable[[str], None]) -> Iterator[None]:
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
