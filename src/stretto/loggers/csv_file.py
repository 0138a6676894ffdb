"""`CSVLogger`."""

import csv
import io
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice, takewhile
from typing import Any

from stretto import State
from stretto.loggers.base import TrackerLogger
from stretto.loggers.destination import Destination, Row, Start
from stretto.reporting.history import open_to_read
from stretto.state import Logger
from stretto.storage import Place
from stretto.time.units import COUNTERS

_FORMULA = r"(?=['\s]*[=+\-@])"
"""How a name begins if a spreadsheet would compute it, or if it would read back as one that was escaped."""


class CSVLogger(TrackerLogger):
    """Writes a row for each metrics line, and a column for each name. A resume rewinds the file with the run.

    Args:
        path: A path or an fsspec URL. By default `metrics.csv` in the run's folder.
        timeout: The most seconds that the end of a fit waits for the last rows to be written.
    """

    def __init__(self, path: str | os.PathLike[str] | None = None, *, timeout: float = 30) -> None:
        super().__init__(timeout)
        self.path = path

    def init(self, state: State, logger: Logger) -> None:
        super().init(state, logger)
        self._file = self._place(self.path, "path", "metrics.csv")

    def _destination(self) -> Destination:
        return _Table(self._file)


class _Table(Destination):
    def __init__(self, file: Place) -> None:
        self._file = file
        self._columns = dict.fromkeys(COUNTERS)
        self._size = 0

    def open(self, start: Start) -> int:
        held = 0

        def kept() -> Iterator[Mapping[str, Any]]:
            nonlocal held
            for record in takewhile(lambda record: int(record["batch"]) <= start.logged, self._records()):
                held = int(record["batch"])
                yield record

        self._file.parent.make_folder()
        if start.logged:
            self._columns |= dict.fromkeys(next(self._records(), ()))
        self._rewrite(self._columns, kept() if start.logged else ())
        return held

    def send(self, rows: Sequence[Row]) -> None:
        records = [{"batch": row.batch, **row.values} for row in rows]
        columns = self._columns | {name: None for record in records for name in record}
        if columns != self._columns or self._file.remote is not None:
            self._rewrite(columns, chain(self._records(), records))
            return
        with open(self._file.path, "r+b") as file:
            file.seek(self._size)  # Over whatever a failed attempt left.
            file.writelines(_encoded(columns, records))
            size = file.truncate()
        self._size = size

    def _rewrite(self, columns: dict[str, None], records: Iterable[Mapping[str, Any]]) -> None:
        draft = self._file.parent / f"{self._file.name}.tmp"
        draft.create(_encoded(columns, chain([{name: re.sub(f"^{_FORMULA}", "'", name) for name in columns}], records)))
        size = draft.size()
        draft.move_to(self._file)
        self._columns, self._size = columns, size

    def _records(self) -> Iterator[dict[str, str]]:
        """The rows in the file, but for a last one that a kill cut short."""
        if self._file.exists():
            with io.TextIOWrapper(open_to_read(self._file), "utf-8-sig", "replace", newline="") as text:
                rows = csv.DictReader(line for line in text if line.endswith(("\n", "\r")))
                rows.fieldnames = [re.sub(f"^'{_FORMULA}", "", name) for name in rows.fieldnames or ()]
                yield from rows


def _encoded(columns: Iterable[str], records: Iterable[Mapping[str, Any]]) -> Iterator[bytes]:
    records = iter(records)
    while block := list(islice(records, 1000)):
        text = io.StringIO()
        csv.DictWriter(text, list(columns)).writerows(block)
        yield text.getvalue().encode(errors="replace")
