"""The interface that each tracker implements, `Destination`, and the rows that are sent to it."""

import math
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Self

from stretto.reporting.history import MEDIA_KEY, media_of
from stretto.storage import Place

Outcome = Literal["finished", "stopped", "failed"]


class Attachment(NamedTuple):
    """A grid of images as PNG, or a table as JSON. `source` is the file, or in a run with no folder its bytes."""

    name: str
    kind: str
    step: int
    source: Place | bytes


class Row(NamedTuple):
    """The numbers and the media of a metrics line, and the wall-clock time at which it was taken."""

    batch: int
    values: dict[str, float]
    time: float
    media: tuple[Attachment, ...] = ()

    @classmethod
    def of(cls, line: Mapping[str, Any], run_dir: Place | None) -> Self:
        values = {
            name: math.nan if value is None else value
            for name, value in line.items()
            if name != "batch" and isinstance(value, int | float | None)
        }
        media = tuple(
            Attachment(
                # A tracker has one set of names for both.
                ("media/" * (entry["name"] in line) + entry["name"]).encode(errors="replace").decode(),
                entry["kind"],
                entry["step"],
                entry["data"] if run_dir is None else run_dir / entry["file"],
            )
            for entry in (line.get(MEDIA_KEY, ()) if run_dir is None else media_of(line))
        )
        return cls(line["batch"], values, time.time(), media)

    def attachments(self) -> Iterator[tuple[Attachment, bytes]]:
        """Yields each image or table with its bytes. A file that has been deleted is skipped."""
        for media in self.media:
            with suppress(FileNotFoundError):
                yield media, media.source if isinstance(media.source, bytes) else media.source.read()

    def without(self, earlier: Self | None) -> Self:
        """What is logged at `FIT_END` makes a second line for the last batch. A tracker needs only the new names."""
        if earlier is None or earlier.batch != self.batch:
            return self
        return self._replace(values={name: value for name, value in self.values.items() if name not in earlier.values})


@dataclass(frozen=True)
class Start:
    """Where a fit begins.

    Attributes:
        identity: Made up when the run first starts, and the same after every resume.
        name: The name of the run's folder, if it has one.
        settings: As `run.json` has them.
        logged: The batch of the last line that still counts. Later ones are about to be trained again.
        delivered: The batch of the last line known to have been sent, if any fit has saved it.
        mark: The `Destination.mark` that was saved with `delivered`.
    """

    identity: str
    name: str | None
    settings: dict[str, Any]
    logged: int
    delivered: int | None
    mark: str | None


class Destination:
    """One fit's connection to a tracker. It may block or fail: a failed `open` or `send` is tried again.

    Attributes:
        mark: What a later fit can recognise this run's data by, at a place that others may write to as well.
        notice: What the user should be told once, as the end of a sentence, although nothing has failed.
    """

    mark: str | None = None
    notice: str | None = None

    def open(self, start: Start) -> int:
        """Begin or continue the run. Returns the last batch that the tracker holds; only later ones will be sent."""
        raise NotImplementedError

    def send(self, rows: Sequence[Row]) -> Exception | None:
        """Send the rows. If the tracker refuses an image or a table, send the numbers and return that error."""
        raise NotImplementedError

    def close(self, outcome: Outcome) -> None:
        """Tell the tracker how the fit ended."""

    def abandon(self) -> None:
        """Release all resources at once. Unlike the other methods, this one is called from the training thread."""
