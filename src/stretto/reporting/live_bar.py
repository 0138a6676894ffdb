"""The progress display for a terminal."""

import os
import sys
import threading
from contextlib import ExitStack
from typing import Self

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.segment import Segment, Segments
from rich.table import Table
from rich.text import Text

from stretto.reporting.readout import Line, Readout, discarded_text, evaluation_text, training_text
from stretto.reporting.redirect import terminal_lines_to
from stretto.time import Clock

_SECONDS_BETWEEN_FRAMES = 0.25
_NARROWEST_BAR, _WIDEST_BAR = 6, 60
_ROWS = 3


class LiveBar:
    """Three rows (position, training, last evaluation), drawn by a thread that reads the clock.

    The height never changes during a fit, so that even a forked worker knows how much to erase before it prints.
    """

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._console = Console(file=sys.stderr, force_terminal=True, force_jupyter=False)
        self._pid = os.getpid()
        self._drawing = False

    def __enter__(self) -> Self:
        self._readout = Readout(self._clock)
        self._latest: dict[str, float | None] = {}
        # Rich's own thread cannot be joined, and its own redirection reads a flushed print as markup.
        live = Live(
            self._frame(), console=self._console, auto_refresh=False, redirect_stdout=False, redirect_stderr=False
        )
        finished = threading.Event()
        thread = threading.Thread(target=self._draw, args=(live, finished), name="stretto-progress", daemon=True)
        with ExitStack() as stack:
            stack.enter_context(live)
            stack.callback(lambda: live.update(self._frame(final=True)))
            stack.enter_context(terminal_lines_to(self.note))
            thread.start()
            stack.callback(thread.join)
            stack.callback(finished.set)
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

    def update(self, line: Line) -> None:
        self._latest.update(line)

    def _draw(self, live: Live, finished: threading.Event) -> None:
        while not finished.wait(_SECONDS_BETWEEN_FRAMES):
            live.update(self._frame(), refresh=True)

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
