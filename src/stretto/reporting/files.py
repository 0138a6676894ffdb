"""Writes a run's records: `run.json` and `metrics.jsonl`."""

import json
import os
import platform
import tempfile
import threading
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, suppress
from datetime import UTC, datetime
from typing import Any, BinaryIO

import torch

from stretto import __version__
from stretto.errors import CheckpointError, warn
from stretto.redaction import redact
from stretto.reporting.history import (
    FACTS,
    METRICS,
    PARTS,
    as_object,
    is_locked,
    media_of,
    part_name,
    recorded_blocks,
    recorded_facts,
    recorded_lines,
    recorded_text,
)
from stretto.reporting.readout import repeating
from stretto.storage import ROLLBACKS, SET_ASIDE, Place

PRUNED = "Optuna pruned the trial."
"""How the reason of such a stop begins. Unlike any other stop, it saves no checkpoint."""

_encode = json.JSONEncoder(allow_nan=False).encode
_SECONDS_BETWEEN_BEATS = 60.0


class RunFiles:
    """Writes the facts and the metrics of the run in `folder`.

    Remote storage can't append, so there the metrics gather in a temporary file and `flush` uploads what is
    new. A failure of the storage is a CheckpointError.

    Attributes:
        length: How many bytes of the metrics count. `open` drops whatever follows them.
    """

    def __init__(self, folder: Place, settings: Mapping[str, Any]) -> None:
        self._folder, self._settings = folder, settings
        self._facts: dict[str, Any] = {}
        self._metrics: BinaryIO | None = None
        self._heartbeat = ExitStack()
        self._changing_facts = threading.Lock()
        self._uploaded = 0
        self._unsent = b""  # The whole log, if the last `fit` could not upload all of it.
        self._is_rolling_back = False
        self.length = 0

    def had_checkpoint(self) -> bool:
        """Whether the records are those of a run that has saved."""
        facts = self._read_facts()
        is_pruned = str(facts.get("reason")).startswith(PRUNED)
        saved_at_end = facts.get("status") in ("stopped", "finished") and not is_pruned
        return facts.get("saved") is True or (saved_at_end and self._has_lines())

    def set_aside(self) -> Place | None:
        """Move an earlier attempt's records out of the way of a run that begins again. Returns their new folder."""
        with self._writing():
            if not (self._has_lines() or self.had_checkpoint()):
                return None
            aside = (self._folder / SET_ASIDE / "attempt").unused()
            media = [entry["file"] for line in filter(None, recorded_lines(self._folder)) for entry in media_of(line)]
            for name in (*media, ROLLBACKS, PARTS, METRICS, FACTS):
                if (self._folder / name).exists():
                    (self._folder / name).move_into((aside / name).parent)
        return aside

    def open(self, resumed_at: int, resumed_from: str | None, rollbacks: Sequence[Mapping[str, Any]] = ()) -> None:
        self._facts = self._read_facts()
        self._facts.setdefault("started", _now())
        self._facts.setdefault("resumes", [])
        self._facts["rollbacks"] = list(rollbacks)
        if resumed_at and not self._is_rolling_back:
            self._facts["resumes"].append({"batch": resumed_at, "time": _now(), "checkpoint": resumed_from})
        self._is_rolling_back = False
        versions = {"stretto": __version__, "torch": torch.__version__, "python": platform.python_version()}
        beat = None if is_locked(self._folder) else _now()
        self._write_facts(status="running", reason=None, heartbeat=beat, settings=self._settings, versions=versions)
        with self._writing():
            self._join_parts()
            self._metrics, self._uploaded = self._open_metrics(), 0
            if (found := _whole_lines(self._metrics, self.length)) < self.length:
                warn(
                    f"'{self._folder / METRICS}' had {self.length:,} bytes at step {resumed_at}, and only {found:,} "
                    "are left. Training is not affected, but the log will have a gap.",
                    RuntimeWarning,
                )
            self.length = found
            self._metrics.truncate(self.length)
        if beat is not None:
            self._heartbeat.enter_context(repeating(self._beat, _SECONDS_BETWEEN_BEATS, "stretto-heartbeat"))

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
            return
        with open(self._metrics.name, "rb") as spool:
            spool.seek(self._uploaded)
            news = spool.read()
        if not self._uploaded:
            (self._folder / METRICS).replace(news)
        elif news:
            (self._folder / PARTS).make_folder()
            (self._folder / PARTS / part_name(self._uploaded)).replace(news)
        self._uploaded += len(news)

    def note_saved(self) -> None:
        """Record that there is a checkpoint, so that its loss is not taken for a run that never saved."""
        if not self._facts.get("saved"):
            self._write_facts(saved=True)

    def close(self, status: str, reason: str | None, progress: Mapping[str, Any]) -> None:
        assert self._metrics is not None
        self._heartbeat.close()
        with self._writing(), self._metrics:
            self._keep_unsent()
            self._uploaded = 0
            self.flush()
            self._unsent = b""
            if self._folder.remote is not None:
                (self._folder / PARTS).remove()
        self._write_facts(status=status, reason=reason, progress=progress)

    def lines_after(self, step: int) -> bytes:
        with self._writing():
            self.flush()
            texts = filter(bytes.strip, recorded_text(self._folder))
            return b"".join(text for text in texts if as_object(text).get("batch", 0) > step)

    def note_rollback(self, record: Mapping[str, Any]) -> None:
        """The run goes on, so the `open` that follows is no resume."""
        self._write_facts(rollbacks=[*self._facts["rollbacks"], record])
        self._is_rolling_back = True

    def abandon(self) -> None:
        """Let go of the log, and write nothing more."""
        self._heartbeat.close()
        if self._metrics is not None:
            with suppress(OSError):
                self._keep_unsent()
                self._metrics.close()

    def confirm_finished(self, progress: Mapping[str, Any]) -> None:
        """Mark a run as finished if it was killed after its last checkpoint, before it could say so itself."""
        self._facts = self._read_facts()
        if self._facts.get("status") != "finished":
            with self._writing():
                self._join_parts()
            self._facts.setdefault("settings", self._settings)
            self._write_facts(status="finished", reason="max_duration", progress=progress)

    def _keep_unsent(self) -> None:
        """Closing the temporary file of a remote log deletes it."""
        if self._folder.remote is not None and self._metrics is not None and not self._metrics.closed:
            with open(self._metrics.name, "rb") as spool:
                self._unsent = spool.read()

    def _beat(self) -> None:
        """Record that the run is alive, so that a long step or evaluation doesn't pass for a kill."""
        with suppress(CheckpointError):  # If the storage stays down, the next save says so.
            self._write_facts(heartbeat=_now())

    def _writing(self) -> AbstractContextManager[None]:
        return self._folder.explaining(
            f"The run's records can't be written to '{self._folder}'",
            "Any checkpoints are whole. Mend that, and run again to resume.",
        )

    def _has_lines(self) -> bool:
        return any(recorded_blocks(self._folder))

    def _join_parts(self) -> None:
        """Put the log of a remote run that was killed into one file again."""
        parts = self._folder / PARTS
        if names := parts.names():
            (self._folder / METRICS).replace(log := b"".join(recorded_blocks(self._folder)))
            if names[-1] < part_name(len(log)):
                parts.remove()
            else:
                aside = parts.move_into(self._folder / SET_ASIDE)
                warn(f"A part of the log is lost. The others are in '{aside}'.", RuntimeWarning)

    def _open_metrics(self) -> BinaryIO:
        place = self._folder / METRICS
        if place.remote is None:
            return open(place.path, "a+b")
        spool: Any = tempfile.NamedTemporaryFile("a+b", prefix="stretto-")  # noqa: SIM115 (closed by `close`)
        stored = place.read() if self.length and place.exists() else b""
        spool.write(self._unsent if len(stored) < self.length and self._unsent.startswith(stored) else stored)
        spool.flush()
        return spool  # type: ignore[no-any-return]

    def _read_facts(self) -> dict[str, Any]:
        # A lost or damaged file is begun again: the checkpoints hold all that a resume needs.
        with self._writing():
            facts = recorded_facts(self._folder)
        return facts if isinstance(facts.get("resumes", []), list) else {}

    def _write_facts(self, **changes: Any) -> None:
        with self._changing_facts, self._writing():
            self._facts |= changes
            (self._folder / FACTS).replace(json.dumps(redact(self._facts), indent=2).encode() + b"\n")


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
