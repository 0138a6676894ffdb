"""Shows a fit's progress: as a live bar on a terminal or in a notebook, or else as plain lines. It reads no tensor."""

import math
import os
import sys
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from html import escape
from typing import Self

from stretto.errors import safe_message
from stretto.reporting.readout import (
    Line,
    Progress,
    Readout,
    discarded_text,
    evaluation_text,
    joined,
    repeating,
    training_text,
)
from stretto.time import Clock

_SECONDS_BETWEEN_LINES = 5.0
_SECONDS_BETWEEN_FRAMES = 0.5


class Display:
    """The run's progress, which is shown while a `fit` is inside `shown`."""

    def __init__(self, enabled: bool, clock: Clock) -> None:
        self._enabled, self._clock = enabled, clock
        self._progress = Progress(clock)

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
        return Progress(clock)
    if _in_notebook():
        return _NotebookBar(clock)
    if not sys.stderr.isatty() or os.environ.get("TERM", "").lower() in ("dumb", "unknown"):
        return _PlainLines(clock)
    from stretto.reporting.live_bar import LiveBar  # Only a terminal pays for importing rich.

    return LiveBar(clock)


def _in_notebook() -> bool:
    """Whether stderr is a Jupyter kernel's. A script that a cell starts is in no notebook."""
    streams = sys.modules.get("ipykernel.iostream")
    return streams is not None and isinstance(sys.stderr, streams.OutStream)


class _PlainLines(Progress):
    """For log files. Prints the first metrics line, each evaluation, the final state and a line every few seconds."""

    def __enter__(self) -> Self:
        self._readout = Readout(self._clock)
        self._next_line_at = -math.inf
        self._shown_batch = self._clock.timer.counts.batch
        return self

    def __exit__(self, *exception: object) -> None:
        if self._clock.timer.counts.batch != self._shown_batch:
            self._show("", final=True)

    def note(self, text: str) -> None:
        print(text, file=sys.stderr, flush=True)

    def update(self, line: Line) -> None:
        super().update(line)
        evaluation = evaluation_text(line)
        if evaluation or time.monotonic() >= self._next_line_at:
            self._show(evaluation, final=self._readout.fraction() >= 1)

    def _show(self, evaluation: str, final: bool) -> None:
        readout, latest = self._readout, self._latest
        where = joined(readout.percent().rjust(4), readout.position(), readout.timing(final))
        self.note(joined(where, training_text(latest), discarded_text(latest), readout.throughput(final), evaluation))
        self._next_line_at = time.monotonic() + _SECONDS_BETWEEN_LINES
        self._shown_batch = self._clock.timer.counts.batch


class _NotebookBar(Progress):
    """One output of the cell, replaced in place. As plain HTML it needs no widgets, and is saved with the page."""

    def __enter__(self) -> Self:
        self._readout = Readout(self._clock)
        self._id, self._shown = uuid.uuid4().hex, ""
        self._show(final=False)
        self._stack.enter_context(repeating(lambda: self._show(final=False), _SECONDS_BETWEEN_FRAMES))
        return self

    def __exit__(self, *exception: object) -> None:
        self._stack.close()
        self._show(final=True)

    def note(self, text: str) -> None:
        print(text, flush=True)  # Not on stderr, which a notebook paints red.

    def _show(self, final: bool) -> None:
        from IPython.display import display

        readout, latest = self._readout, self._latest.copy()  # The copy is atomic; iterating would race with update.
        where = joined(readout.percent(), readout.position(), readout.timing(final))
        training = joined(training_text(latest), discarded_text(latest), readout.throughput(final))
        text = "\n".join(filter(None, (where, training, evaluation_text(latest))))
        if text == self._shown:
            return
        bar = (
            f'<progress value="{readout.fraction():.4f}" style="width:min(24em,40%);vertical-align:middle"></progress>'
        )
        html = f'<pre style="margin:0;background:none;white-space:pre-wrap">{bar} {escape(text)}</pre>'
        display({"text/html": html, "text/plain": text}, raw=True, display_id=self._id, update=bool(self._shown))
        self._shown = text
