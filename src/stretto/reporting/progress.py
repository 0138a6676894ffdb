"""What the user sees during a fit: a live bar on a terminal or in a notebook, else plain lines. It reads no tensor."""

import math
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol, Self

from stretto.errors import safe_message
from stretto.reporting.readout import Line, Readout, discarded_text, evaluation_text, joined, training_text
from stretto.time import Clock

_SECONDS_BETWEEN_LINES = 5.0


class Progress(Protocol):
    """A display, entered for the length of one fit."""

    def __enter__(self) -> Self: ...

    def __exit__(self, *exception: object) -> None: ...

    def note(self, text: str) -> None:
        """Show a line to the user, above the bar if there is one."""

    def update(self, line: Line) -> None:
        """Take a log flush's metrics line."""


class Display:
    """The run's progress, which is shown while a `fit` is inside `shown`."""

    def __init__(self, enabled: bool, clock: Clock) -> None:
        self._enabled, self._clock = enabled, clock
        self._progress: Progress = _Silence()

    @contextmanager
    def shown(self) -> Iterator[None]:
        with open_progress(self._enabled, self._clock) as self._progress:
            yield

    def note(self, text: str) -> None:
        self._progress.note(safe_message(text))

    def update(self, line: Line) -> None:
        self._progress.update(line)


def open_progress(enabled: bool, clock: Clock) -> Progress:
    """The display that suits stderr as it is now."""
    if not enabled or sys.stderr is None:
        return _Silence()
    if _in_notebook():
        from stretto.reporting.notebook_bar import NotebookBar

        return NotebookBar(clock)
    if not sys.stderr.isatty() or os.environ.get("TERM", "").lower() in ("dumb", "unknown"):
        return _PlainLines(clock)
    from stretto.reporting.live_bar import LiveBar  # Only a terminal pays for importing rich.

    return LiveBar(clock)


def _in_notebook() -> bool:
    """Whether stderr is a Jupyter kernel's. A script that a cell starts is in no notebook."""
    streams = sys.modules.get("ipykernel.iostream")
    return streams is not None and isinstance(sys.stderr, streams.OutStream)


class _Silence:
    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        pass

    def note(self, text: str) -> None:
        pass

    def update(self, line: Line) -> None:
        pass


class _PlainLines:
    """For logs: the first flush, each evaluation and the final state, and otherwise a line every few seconds."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock

    def __enter__(self) -> Self:
        self._readout = Readout(self._clock)
        self._latest: dict[str, float | None] = {}
        self._next_line_at = -math.inf
        self._shown_batch = self._clock.timer.counts.batch
        return self

    def __exit__(self, *exception: object) -> None:
        if self._clock.timer.counts.batch != self._shown_batch:
            self._show("", final=True)

    def note(self, text: str) -> None:
        print(text, file=sys.stderr, flush=True)

    def update(self, line: Line) -> None:
        self._latest.update(line)
        evaluation = evaluation_text(line)
        if evaluation or time.monotonic() >= self._next_line_at:
            self._show(evaluation, final=self._readout.fraction() >= 1)

    def _show(self, evaluation: str, final: bool) -> None:
        readout, latest = self._readout, self._latest
        where = joined(readout.percent().rjust(4), readout.position(), readout.timing(final))
        self.note(joined(where, training_text(latest), discarded_text(latest), readout.throughput(final), evaluation))
        self._next_line_at = time.monotonic() + _SECONDS_BETWEEN_LINES
        self._shown_batch = self._clock.timer.counts.batch
