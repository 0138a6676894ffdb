"""The `rollbacks/` folder of a run: a record of each rollback, beside the lines and checkpoints that it abandoned.

A rollback has happened once its record is written. What follows can be done again, and is until the record says so.
A run that began with `start_from` also keeps here the data that the other run's rollbacks skipped.
"""

import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from stretto.errors import CheckpointError
from stretto.storage import ROLLBACKS, Place

_RECORD, _LINES, _INHERITED = "rollback.json", "metrics.jsonl", "inherited.json"


@dataclass(frozen=True)
class History:
    """A run as its rollbacks have left it. `CheckpointStore.history` reads it.

    Attributes:
        checkpoints: The names of the current checkpoints, oldest first, whether or not they verify.
        abandoned: The checkpoints that an interrupted rollback has yet to move aside.
        rollbacks: The record of each, oldest first.
        skips: After which steps data is passed over, and up to which batch of the data.
    """

    checkpoints: list[str]
    abandoned: list[str] = field(default_factory=list)
    rollbacks: list[dict[str, Any]] = field(default_factory=list)
    skips: dict[int, int] = field(default_factory=dict)


class RollbackRecords:
    def __init__(self, run_dir: Place) -> None:
        self._folder, self._checkpoints = run_dir / ROLLBACKS, run_dir / "checkpoints"

    def read(self) -> list[dict[str, Any]]:
        """The record of each rollback, oldest first."""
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

    def history(self, finished: list[str]) -> History:
        """The history of a run whose `checkpoints/` folder holds the checkpoints `finished`."""
        if not self._folder.names():
            return History(finished)
        records = self.read()
        abandoned = _abandoned(records, finished)
        own = [(record["to"], record["skip_until"]) for record in records]
        current = [name for name in finished if name not in abandoned]
        return History(current, abandoned, records, _merged_skips(own, self._inherited()))

    def abandoned_lines(self) -> frozenset[bytes]:
        """The lines that the latest rollback took back. The log holds them until the run has been restored."""
        if count := len(self.read()):
            with suppress(FileNotFoundError):
                return frozenset((self._place(count) / _LINES).read().splitlines(keepends=True))
        return frozenset()

    def inherit(self, skips: Mapping[int, int]) -> None:
        """Record the skips of the run that this one starts from."""
        if not skips:
            (self._folder / _INHERITED).remove()
            return
        self._folder.make_folder()
        entries = [{"to": step, "skip_until": until} for step, until in sorted(skips.items())]
        (self._folder / _INHERITED).replace(json.dumps(entries, indent=2).encode() + b"\n")

    def add(self, record: Mapping[str, Any], lines: bytes) -> None:
        folder = self._place(len(self.read()) + 1)
        folder.make_folder()
        (folder / _LINES).replace(lines)
        _write(folder, {**record, "unfinished": True})

    def finish(self, checkpoints: Iterable[str]) -> None:
        """Move aside the `checkpoints` that the latest rollback abandoned, unless that has been done already."""
        records = self.read()
        if records and records[-1].get("unfinished"):
            folder = self._place(len(records))
            for name in _abandoned(records, checkpoints):
                (self._checkpoints / name).move_to(folder / name)
            self._checkpoints.sync()
            _write(folder, {key: value for key, value in records[-1].items() if key != "unfinished"})

    def _inherited(self) -> list[tuple[int, int]]:
        file = self._folder / _INHERITED
        if not file.is_file():
            return []
        data = file.read()
        try:
            return [(int(entry["to"]), int(entry["skip_until"])) for entry in json.loads(data)]
        except (ValueError, TypeError, KeyError, OverflowError):
            raise CheckpointError(
                f"'{file}' is damaged. Write it again as a list of the rollbacks in the run.json of the run that this "
                "one started from."
            ) from None

    def _place(self, number: int) -> Place:
        return self._folder / f"{number:03d}"


def _abandoned(records: list[dict[str, Any]], checkpoints: Iterable[str]) -> list[str]:
    if not (records and records[-1].get("unfinished")):
        return []
    return [name for name in checkpoints if name > records[-1]["checkpoint"]]


def _merged_skips(own: list[tuple[int, int]], inherited: list[tuple[int, int]]) -> dict[int, int]:
    """Each pair is a step, and the batch of the data to go on to after it. `lead` is how far the data is ahead.

    A run that has skipped data of its own reaches an inherited stretch of the data at an earlier step.
    """
    stretches, lead = [], 0
    for step, until in sorted(inherited):
        stretches.append((step + lead, until))
        lead = max(lead, until - step)
    skips: dict[int, int] = {}
    own, step, lead = sorted(own), 0, 0
    while own or stretches:
        if own and not (stretches and stretches[0][0] - lead < own[0][0]):
            step, until = own.pop(0)
        else:
            start, until = stretches.pop(0)
            step = max(start - lead, step)
        skips[step], lead = max(until, skips.get(step, 0)), max(lead, until - step)
    return skips


def _write(folder: Place, record: Mapping[str, Any]) -> None:
    (folder / _RECORD).replace(json.dumps(record, indent=2).encode() + b"\n")
