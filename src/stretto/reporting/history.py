"""Reads a run's records and its status, without torch. The run may still be writing them, or may have been killed."""

import errno
import json
import math
import re
import sys
from collections.abc import Container, Iterator, Mapping
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import Any, BinaryIO

from stretto.redaction import redact
from stretto.storage import Place
from stretto.time.units import COUNTERS

FACTS, METRICS = "run.json", "metrics.jsonl"
MEDIA, MEDIA_KEY = "media", "media_files"
MEDIA_FILE = re.compile(r"media/[\w-]+/(?P<step>\d{12})-[0-9a-f]{12}\.(png|json)", re.ASCII)
NON_FINITE = "non-finite"
PARTS = "metrics-parts"
"""Remote storage can't append. During a fit the log goes on here, in files named for the byte that they begin at."""

_LONGEST_SILENCE = timedelta(minutes=10)  # Enough for a few failed writes, and for clocks that disagree.


def open_to_read(file: Place) -> BinaryIO:
    """Opens a file as a stream, so that a long log is never held whole in memory."""
    return open(file.path, "rb") if file.remote is None else file.remote.open(file.path, "rb")


def recorded_facts(run_dir: Place) -> dict[str, Any]:
    """The contents of `run.json`, or an empty dict if it is lost or damaged."""
    with suppress(FileNotFoundError):
        return dict(redact(as_object((run_dir / FACTS).read())))  # An older folder may hold secrets.
    return {}


def rollbacks_of(facts: Mapping[str, Any]) -> list[dict[str, Any]]:
    """The well-formed entries under `rollbacks` in `run.json`."""
    entries, kinds = facts.get("rollbacks"), {"began": int, "to": int, "skip_until": int, "reason": str}
    return [
        entry
        for entry in (entries if isinstance(entries, list) else ())
        if isinstance(entry, dict) and all(type(entry.get(key)) is kind for key, kind in kinds.items())
    ]


def discards_of(line: Mapping[str, Any]) -> dict[str, list[int]]:
    """The steps that a recorded line says were discarded, by reason. The gate's own are under `NON_FINITE`."""

    def steps(listed: Any) -> list[int]:
        return [step for step in listed if type(step) is int] if isinstance(listed, list) else []

    if not isinstance(discarded := line.get("discarded"), dict):
        return {}
    reasons = discarded.get("reasons")
    found = {reason: steps(listed) for reason, listed in reasons.items()} if isinstance(reasons, dict) else {}
    explained = set().union(*found.values())
    others = [step for step in steps(discarded.get("steps")) if step not in explained]
    return found | {NON_FINITE: [*found.get(NON_FINITE, ()), *others]} if others else found


def recorded_lines(run_dir: Place, without: Container[bytes] = ()) -> Iterator[dict[str, Any] | None]:
    """Each line of `metrics.jsonl`, or None for a damaged one. A last line that is still being written is left out."""
    for text in recorded_text(run_dir, without):
        line = _parsed(text)
        if line is not None or (text.endswith(b"\n") and text.strip()):
            yield line


def recorded_text(run_dir: Place, without: Container[bytes] = ()) -> Iterator[bytes]:
    """The log's lines, unparsed, but for those in `without`. The last is what follows the last newline."""
    rest = b""
    for block in recorded_blocks(run_dir):  # Not fsspec's readline, which copies its whole buffer for each line.
        *whole, rest = (rest + block).split(b"\n")
        for text in whole:
            if (line := text + b"\n") not in without:
                yield line
    yield rest


def recorded_blocks(run_dir: Place) -> Iterator[bytes]:
    """The bytes of `metrics.jsonl`, and of the parts that follow on from it."""
    position, parts = 0, set((run_dir / PARTS).names())
    for block in _blocks(run_dir / METRICS):
        position += len(block)
        yield block
    while (name := part_name(position)) in parts:
        parts.remove(name)
        try:
            block = (run_dir / PARTS / name).read()
        except FileNotFoundError:  # The fit has just ended, and joined them.
            yield from _blocks(run_dir / METRICS, position)
            return
        position += len(block)
        yield block


def part_name(position: int) -> str:
    return f"{position:015d}.jsonl"


def media_of(line: Mapping[str, Any]) -> list[dict[str, Any]]:
    """A recorded line's images and tables. A folder may come from anyone, so no path but the run's own form passes."""
    entries = line.get(MEDIA_KEY)
    return [
        entry
        for entry in (entries if isinstance(entries, list) else ())
        if isinstance(entry, dict)
        and [type(entry.get(key)) for key in ("name", "step", "count", "file")] == [str, int, int, str]
        and entry.get("kind") in ("images", "table")
        and MEDIA_FILE.fullmatch(entry["file"])
    ]


def as_table(data: bytes) -> tuple[list[str], list[list[Any]]]:
    """A logged table's columns and rows. A list or a dict in a cell becomes its JSON, and a missing cell None."""

    def cell(value: Any) -> Any:
        value = json.dumps(value, ensure_ascii=False) if isinstance(value, list | dict) else value
        return value.encode(errors="replace").decode() if isinstance(value, str) else value

    records = json.loads(data)
    if not isinstance(records, list) or not all(isinstance(record, dict) for record in records):
        raise ValueError("The file holds no table.")
    columns = list(dict.fromkeys(column for record in records for column in record))
    return [*map(cell, columns)], [[cell(record.get(column)) for column in columns] for record in records]


def as_object(data: bytes) -> dict[str, Any]:
    """A JSON object, with None for each number that is not finite. Empty, if `data` is anything else."""

    def finite(text: str) -> float | None:
        return number if math.isfinite(number := float(text)) else None

    with suppress(ValueError, RecursionError):
        if isinstance(found := json.loads(data, parse_float=finite, parse_constant=finite), dict):
            return found
    return {}


def flattened(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested settings under dotted names, such as `optimizers.0.groups.0.lr`. A list of plain values stays whole."""
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        if isinstance(value, list) and any(isinstance(item, dict) for item in value):
            value = dict(enumerate(value))
        flat |= flattened(value, f"{prefix}{key}.") if isinstance(value, dict) else {f"{prefix}{key}": value}
    return flat


def _blocks(file: Place, start: int = 0) -> Iterator[bytes]:
    with suppress(FileNotFoundError), open_to_read(file) as stream:
        stream.seek(start)
        while block := stream.read(2**20):
            yield block


def _parsed(text: bytes) -> dict[str, Any] | None:
    try:
        line = json.loads(text)
        for name in COUNTERS:
            if not 0 <= line[name] < 1e30:
                return None
    except (ValueError, TypeError, KeyError, RecursionError):
        return None
    return line  # type: ignore[no-any-return]


def is_locked(run_dir: Place) -> bool | None:
    """Whether a run holds the folder's lock, or None where there are no locks."""
    if run_dir.remote is not None or sys.platform == "win32":
        return None
    import fcntl

    try:
        with open((run_dir / ".lock").path, "rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)  # A run that starts just now waits until it is closed.
    except BlockingIOError:
        return True
    except OSError as error:
        return False if error.errno == errno.ENOENT else None
    return False


def current_facts(run_dir: Place) -> dict[str, Any]:
    """`run.json`, with the status `killed` if it says `running` and the run is gone."""
    was_locked, facts = is_locked(run_dir), recorded_facts(run_dir)
    if facts.get("status") != "running":
        return facts
    with suppress(KeyError, TypeError, ValueError):
        if datetime.now(UTC) - datetime.fromisoformat(facts["heartbeat"]) > _LONGEST_SILENCE:
            return facts | {"status": "killed", "reason": f"it has given no sign of life since {facts['heartbeat']}"}
        return facts
    if was_locked is False and is_locked(run_dir) is False:  # Before and after, or it may just have begun or ended.
        return facts | {"status": "killed", "reason": "no process holds the run, and it left no last word"}
    return facts
