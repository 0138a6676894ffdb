"""The `rollbacks/` folder of a run: a record of each rollback, beside the lines and checkpoints that it abandoned.

A rollback has happened once its record is written. What follows can be done again, and is until the record says so.
"""

import json
from collections.abc import Iterable, Mapping
from typing import Any

from stretto.errors import CheckpointError
from stretto.storage import ROLLBACKS, Place

_RECORD, _LINES = "rollback.json", "metrics.jsonl"


class RollbackRecords:
    def __init__(self, run_dir: Place) -> None:
        self._folder, self._checkpoints = run_dir / ROLLBACKS, run_dir / "checkpoints"

    def read(self) -> list[dict[str, Any]]:
        """Oldest first."""
        records: list[dict[str, Any]] = []
        while (file := self._place(len(records) + 1) / _RECORD).is_file():
            try:
                record = json.loads(file.read())
                whole = type(record["to"]) is type(record["skip_until"]) is int and "checkpoint" in record
            except (ValueError, TypeError, KeyError):
                whole = False
            if not whole:
                raise CheckpointError(f"'{file}' is damaged. Write it again from its entry in the run.json beside it.")
            records.append(record)
        return records

    def skips(self) -> dict[int, int]:
        """After which steps data is passed over, and up to which batch of the data."""
        skips: dict[int, int] = {}
        for record in self.read():
            skips[record["to"]] = max(record["skip_until"], skips.get(record["to"], 0))
        return skips

    def add(self, record: Mapping[str, Any], lines: bytes) -> None:
        folder = self._place(len(self.read()) + 1)
        folder.make_folder()
        (folder / _LINES).replace(lines)
        _write(folder, {**record, "unfinished": True})

    def finish(self, checkpoints: Iterable[str]) -> None:
        """If the latest rollback has yet to, move aside those of `checkpoints` that follow the one it returns to."""
        records = self.read()
        if records and records[-1].pop("unfinished", False):
            folder = self._place(len(records))
            for name in checkpoints:
                if name > records[-1]["checkpoint"]:
                    (self._checkpoints / name).move_to(folder / name)
            self._checkpoints.sync()
            _write(folder, records[-1])

    def _place(self, number: int) -> Place:
        return self._folder / f"{number:03d}"


def _write(folder: Place, record: Mapping[str, Any]) -> None:
    (folder / _RECORD).replace(json.dumps(record, indent=2).encode() + b"\n")
