"""`run.json` and `metrics.jsonl`."""

import json
import os
import platform
import tempfile
from collections.abc import Mapping
from contextlib import AbstractContextManager
from datetime import UTC, datetime
from typing import Any, BinaryIO

import torch

from stretto import __version__
from stretto.reporting.history import FACTS, METRICS, recorded_facts
from stretto.storage import Place

_encode = json.JSONEncoder(allow_nan=False).encode


class RunFiles:
    """Writes the facts and the metrics of the run in `folder`.

    Remote storage can't append, so there the metrics gather in a temporary file and `flush` uploads them. A
    failure of the storage is a CheckpointError.

    Attributes:
        length: How many bytes of the metrics count. `open` drops whatever follows them.
    """

    def __init__(self, folder: Place, settings: Mapping[str, Any]) -> None:
        self._folder, self._settings = folder, settings
        self._facts: dict[str, Any] = {}
        self._metrics: BinaryIO | None = None
        self.length = 0

    def open(self, resumed_at: int, resumed_from: str | None) -> None:
        self._facts = self._read_facts()
        self._facts.setdefault("started", _now())
        self._facts.setdefault("resumes", [])
        if resumed_at:
            self._facts["resumes"].append({"batch": resumed_at, "time": _now(), "checkpoint": resumed_from})
        versions = {"stretto": __version__, "torch": torch.__version__, "python": platform.python_version()}
        self._write_facts(status="running", reason=None, settings=self._settings, versions=versions)
        with self._writing():
            self._metrics = self._open_metrics()
            self.length = _whole_lines(self._metrics, self.length)
            self._metrics.truncate(self.length)

    def write(self, line: Mapping[str, Any]) -> None:
        assert self._metrics is not None
        data = (_encode(line) + "\n").encode()
        try:
            self._metrics.write(data)
            self._metrics.flush()
        except OSError:
            with self._writing():  # Entered only now, because lines may be written at every step.
                raise
        self.length += len(data)

    def flush(self) -> None:
        """Make the lines so far outlive this machine. Any thread may call it."""
        assert self._metrics is not None
        descriptor = self._metrics.fileno()
        if self._folder.remote is None:
            os.fsync(descriptor)
        else:
            with open(self._metrics.name, "rb") as spool:
                (self._folder / METRICS).replace(spool.read())

    def close(self, status: str, reason: str, progress: Mapping[str, Any]) -> None:
        assert self._metrics is not None
        with self._writing(), self._metrics:
            self.flush()
        self._write_facts(status=status, reason=reason, progress=progress)

    def confirm_finished(self, progress: Mapping[str, Any]) -> None:
        """Mend the facts of a run that was killed between its last checkpoint and its last word."""
        self._facts = self._read_facts()
        if self._facts.get("status") != "finished":
            self._facts.setdefault("settings", self._settings)
            self._write_facts(status="finished", reason="max_duration", progress=progress)

    def _writing(self) -> AbstractContextManager[None]:
        return self._folder.explaining(
            f"The run's records can't be written to '{self._folder}'",
            "Any checkpoints are whole. Mend that, and run again to resume.",
        )

    def _open_metrics(self) -> BinaryIO:
        place = self._folder / METRICS
        if place.remote is None:
            return open(place.path, "a+b")
        spool: Any = tempfile.NamedTemporaryFile("a+b", prefix="stretto-")  # noqa: SIM115 (closed by `close`)
        spool.write(place.read() if self.length and place.exists() else b"")
        spool.flush()
        return spool  # type: ignore[no-any-return]

    def _read_facts(self) -> dict[str, Any]:
        # A lost or damaged file is begun again: the checkpoints hold all that a resume needs.
        with self._writing():
            facts = recorded_facts(self._folder)
        return facts if isinstance(facts.get("resumes", []), list) else {}

    def _write_facts(self, **changes: Any) -> None:
        self._facts |= changes
        with self._writing():
            (self._folder / FACTS).replace(json.dumps(self._facts, indent=2).encode() + b"\n")


def _whole_lines(file: BinaryIO, limit: int) -> int:
    """The length of the complete lines among the first `limit` bytes."""
    end = min(limit, file.seek(0, os.SEEK_END))
    while end:
        start = file.seek(max(end - 2**16, 0))
        if newline := file.read(end - start).rfind(b"\n") + 1:
            return start + newline
        end = start
    return 0


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")
