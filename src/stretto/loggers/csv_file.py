"""`CSVLogger`: copies the metrics to a CSV file."""

import csv
import io
import os
import re
from codecs import BOM_UTF8
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, islice, takewhile
from typing import Any

from stretto import State
from stretto.loggers.destination import Destination, Row, Start
from stretto.loggers.sender import TrackerLogger
from stretto.reporting.history import open_to_read
from stretto.state import Logger
from stretto.storage import Place
from stretto.time.units import COUNTERS

_FORMULA = r"(?=['\s]*[=+\-@])"
"""How a name begins if a spreadsheet would compute it, or if it would read back as one that was escaped."""


class CSVLogger(TrackerLogger):
    """Writes the metrics log to a CSV file, with a row for each log line and a column for each name.

    When the run resumes, the rows after its checkpoint are removed. If `path` holds a file that this run did not write,
    that file is renamed with a warning, for example from `results.csv` to `results.1.csv`.

    Args:
        path: A path or an fsspec URL. By default it is `metrics.csv` in the `run_dir`.
        timeout: How many seconds `fit` waits, as it ends, for the last lines to be written.
    """

    def __init__(self, path: str | os.PathLike[str] | None = None, *, timeout: float = 30) -> None:
        super().__init__(timeout)
        self.path = path

    def init(self, state: State, logger: Logger) -> None:
        super().init(state, logger)
        self._file = self._place(self.path, "path", "metrics.csv")

    def _destination(self) -> Destination:
        return _Table(self._file, is_default=self.path is None)


class _Table(Destination):
    def __init__(self, file: Place, is_default: bool) -> None:
        self._file, self._is_default = file, is_default
        self._columns = dict.fromkeys(COUNTERS)
        self._size = 0

    def open(self, start: Start) -> int:
        held = 0

        def kept() -> Iterator[Mapping[str, Any]]:
            nonlocal held
            for record in takewhile(lambda record: int(record["batch"]) <= start.logged, self._records()):
                held, self.mark = int(record["batch"]), self.mark or _mark(record)
                yield record

        self._file.parent.make_folder()
        if self._file.is_file() and not self._is_own(start):
            self._file.move_to(aside := self._file.unused(keep_suffix=True))
            self.notice = f"found a file at '{self._file}' that this run didn't write, and renamed it '{aside.name}'"
        if start.logged:
            self._columns |= dict.fromkeys(next(self._records(), ()))
        self._rewrite(self._columns, kept() if start.logged else ())
        return held

    def send(self, rows: Sequence[Row]) -> None:
        records = [{"batch": row.batch, **row.values} for row in rows]
        self.mark = self.mark or _mark(records[0])
        columns = self._columns | {name: None for record in records for name in record}
        if columns != self._columns or self._file.remote is not None:
            self._rewrite(columns, chain(self._records(), records))
            return
        with open(self._file.path, "r+b") as file:
            file.seek(self._size)  # Over whatever a failed attempt left.
            file.writelines(_encoded(columns, records))
            size = file.truncate()
        self._size = size

    def _is_own(self, start: Start) -> bool:
        """Whether the file is this run's, or has no rows to lose. Another run's has another time in its first row."""
        header = ",".join(COUNTERS).encode()
        with open_to_read(self._file) as file:
            head = file.read(len(BOM_UTF8 + header)).removeprefix(BOM_UTF8)
        if not head.startswith(header):
            return not head
        if self._is_default or (first := next(self._records(), None)) is None:
            return True
        # A run folder from before marks were saved has none.
        return _mark(first) == start.mark if start.mark else start.delivered is not None

    def _rewrite(self, columns: dict[str, None], records: Iterable[Mapping[str, Any]]) -> None:
        draft = self._file.parent / f".{self._file.name}.stretto-draft"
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


def _mark(first_row: Mapping[str, Any]) -> str:
    return f"{first_row['batch']},{first_row.get('seconds')}"


def _encoded(columns: Iterable[str], records: Iterable[Mapping[str, Any]]) -> Iterator[bytes]:
    records = iter(records)
    while block := list(islice(records, 1000)):
        text = io.StringIO()
        csv.DictWriter(text, list(columns)).writerows(block)
        yield text.getvalue().encode(errors="replace")
