"""The progress display for a Jupyter notebook."""

import contextvars
import threading
import uuid
from html import escape
from typing import Self

from IPython.display import display

from stretto.reporting.readout import Line, Readout, discarded_text, evaluation_text, joined, training_text
from stretto.time import Clock

_SECONDS_BETWEEN_FRAMES = 0.5


class NotebookBar:
    """One output of the cell, replaced in place. As plain HTML it needs no widgets, and is saved with the page."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock

    def __enter__(self) -> Self:
        self._readout = Readout(self._clock)
        self._latest: dict[str, float | None] = {}
        self._id, self._shown = uuid.uuid4().hex, ""
        self._finished = threading.Event()
        self._show(final=False)
        # The kernel knows from a context variable which cell an output belongs to.
        in_this_cell = contextvars.copy_context().run
        self._thread = threading.Thread(target=in_this_cell, args=(self._draw,), name="stretto-progress", daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._finished.set()
        self._thread.join()
        self._show(final=True)

    def note(self, text: str) -> None:
        print(text, flush=True)  # Not on stderr, which a notebook paints red.

    def update(self, line: Line) -> None:
        self._latest.update(line)

    def _draw(self) -> None:
        while not self._finished.wait(_SECONDS_BETWEEN_FRAMES):
            self._show(final=False)

    def _show(self, final: bool) -> None:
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
