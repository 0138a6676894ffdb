"""Sends metrics lines to a tracker from a background thread, so that a slow or broken tracker never stops training.

`TrackerLogger`, the base of every logger, runs on the training thread and hands each line to a `BackgroundSender`.
"""

import json
import os
import re
import sys
import threading
import time
import uuid
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from stretto import Callback, ConfigError, State
from stretto.arguments import positive
from stretto.checkpoint.rollbacks import RollbackRecords
from stretto.errors import is_pruning, safe_message, warn
from stretto.loggers.destination import Destination, Outcome, Row, Start
from stretto.redaction import redact
from stretto.reporting.history import recorded_lines
from stretto.state import Logger
from stretto.storage import Place

# A run that starts over with nothing but these changed would log the same values again.
_IGNORED_SETTINGS = ("callbacks", "checkpoints")
_MOST_WAITING = 10_000
_ROWS_AT_ONCE, _MEDIA_AT_ONCE = 1000, 20
_SHORTEST_PAUSE, _LONGEST_PAUSE = 1.0, 30.0


class SyncState:
    """Records which run in the tracker belongs to this run, and how far the metrics have been sent.

    It is kept outside the checkpoints, since a run can be killed before its first one. Without a `file` it lasts as
    long as the Trainer.

    Attributes:
        identity: Names the run to the tracker.
        delivered: The last batch that was sent, or None before the tracker is first reached.
        rollbacks: The number of rollbacks that the run had made by then.
        mark: The destination's mark at that time.
    """

    def __init__(self, file: Place | None) -> None:
        self._file = file
        self._settings: dict[str, Any] = {}
        self.identity = uuid.uuid4().hex
        self.delivered: int | None = None
        self.rollbacks = 0
        self.mark: str | None = None

    def load(self, settings: Mapping[str, Any], from_scratch: bool) -> None:
        """Continue the earlier tracker run, unless the folder is starting over as another experiment."""
        self._settings = {key: value for key, value in settings.items() if key not in _IGNORED_SETTINGS}
        if self._file is not None:
            with suppress(FileNotFoundError, ValueError, KeyError, TypeError):
                saved = json.loads(self._file.read())
                if not from_scratch or redact(saved["settings"]) == self._settings:
                    self.identity, self.delivered = saved["identity"], saved["delivered"]
                    self.mark = saved.get("mark")
                    self.rollbacks = 0 if from_scratch else int(saved.get("rollbacks", 0))
        self.save(self.delivered, self.rollbacks, self.mark)

    def save(self, delivered: int | None, rollbacks: int, mark: str | None) -> None:
        self.delivered, self.rollbacks, self.mark = delivered, rollbacks, mark
        if self._file is not None:
            self._file.parent.make_folder()
            facts = {"identity": self.identity, "delivered": delivered, "rollbacks": rollbacks, "mark": mark}
            self._file.replace(json.dumps(facts | {"settings": self._settings}).encode())


class BackgroundSender:
    """Delivers one fit's rows in order. Rows that it missed, or had no room to queue, are read from `metrics.jsonl`.

    Attributes:
        problem: The first thing that went wrong, as the end of a sentence.
    """

    def __init__(
        self,
        destination: Destination,
        sync_state: SyncState,
        run_dir: Place | None,
        settings: dict[str, Any],
        step: int,
        logged: int,
    ) -> None:
        self._destination, self._sync_state, self._run_dir = destination, sync_state, run_dir
        self._settings, self._step, self._logged = settings, step, logged
        self._rolled_back_to = _rollback_targets(run_dir)  # Now, before this fit can add to them.
        self._lock = threading.Lock()
        self._waiting: deque[Row] = deque()
        self._missed = logged or step  # Rows up to this batch are not in the queue.
        self._held: int | None = None
        self._sent: int | None = None
        self._already_there = 0
        self._outcome: Outcome = "failed"
        self._closing, self._abandoned = threading.Event(), False
        self._thread = threading.Thread(target=self._work, name="stretto-logger", daemon=True)
        self.problem: str | None = None

    def take_notice(self) -> str | None:
        """The destination's notice, the first time that it is asked for."""
        if (notice := self._destination.notice) is not None:
            self._destination.notice = None
        return notice

    def put(self, row: Row) -> None:
        with self._lock:
            self._missed = min(self._missed, row.batch - 1)  # The first line may be for the step that was resumed at.
            self._waiting.append(row)
            if len(self._waiting) > _MOST_WAITING:
                self._missed = self._waiting.popleft().batch
                if self._run_dir is None:
                    self._note(f"is more than {_MOST_WAITING:,} lines behind")
        self._start()

    def close(self, outcome: Outcome, timeout: float) -> None:
        """Deliver what is left, or give it up after `timeout` seconds."""
        self._outcome = outcome
        self._closing.set()
        self._start()
        try:
            self._thread.join(timeout)
            if self._thread.is_alive():
                self._note(f"was not done {timeout:g} seconds after the fit ended")
        finally:
            self._abandoned = True
            self._destination.abandon()
            self._thread.join(_SHORTEST_PAUSE)

    def _start(self) -> None:
        """Starts the thread only at the first row. Loader workers that fork later would inherit a tracker's pipes."""
        if self._thread.ident is None:
            self._thread.start()

    def _work(self) -> None:
        pause, last_round = _SHORTEST_PAUSE, False
        while not (last_round or self._abandoned):
            last_round, began = self._closing.is_set(), time.monotonic()
            try:
                self._deliver()
                self._save_progress()
                # A slow tracker gets fewer and larger chunks, and takes little of the interpreter's time.
                pause = 10 * (time.monotonic() - began)
            except Exception as error:
                self._note(f"failed ({_brief(error)})")
                pause *= 2
            pause = min(max(pause, _SHORTEST_PAUSE), _LONGEST_PAUSE)
            self._closing.wait(pause)
        try:
            if self._held is not None:
                rolls_back = len(_rollback_targets(self._run_dir)) > len(self._rolled_back_to)
                self._destination.close("stopped" if rolls_back else self._outcome)
        except Exception as error:
            self._note(f"failed ({_brief(error)})")

    def _deliver(self) -> None:
        if self._held is None:
            self._held = self._already_there = self._open()
        while not self._abandoned:
            with self._lock:
                missed, rows, waiting = self._missed, _chunk(self._waiting), len(self._waiting)
            if self._held < missed:
                recorded = self._recorded(self._held, missed)
                while not self._abandoned and (chunk := _chunk(recorded)):
                    self._send(chunk)
                self._held = missed
                continue
            self._send([row for row in rows if row.batch > self._already_there])
            with self._lock:
                for row in rows:
                    if self._waiting and self._waiting[0] is row:  # Some may have been pushed out meanwhile.
                        self._waiting.popleft()
            if len(rows) == waiting:
                return

    def _open(self) -> int:
        sync_state, name = self._sync_state, None if self._run_dir is None else self._run_dir.name
        sync_state.load(self._settings, from_scratch=self._step == 0)
        start = Start(sync_state.identity, name, self._settings, self._logged, sync_state.delivered, sync_state.mark)
        # A resume logs the same values again, so a tracker may keep those that it has. A rollback logs others.
        return min([self._destination.open(start), *self._rolled_back_to[sync_state.rollbacks :]])

    def _send(self, rows: Sequence[Row]) -> None:
        if rows:
            if (refusal := self._destination.send(rows)) is not None:
                self._note(f"left out images or tables ({_brief(refusal)})")
            self._held = self._sent = rows[-1].batch

    def _save_progress(self) -> None:
        progress, saved = (self._sent, len(self._rolled_back_to), self._destination.mark), self._sync_state
        if self._sent is not None and progress != (saved.delivered, saved.rollbacks, saved.mark):
            saved.save(*progress)

    def _recorded(self, after: int, through: int) -> Iterator[Row]:
        for line in () if self._run_dir is None else filter(None, recorded_lines(self._run_dir)):
            if line["batch"] > through or self._abandoned:
                return
            if line["batch"] > after:
                yield Row.of(line, self._run_dir)

    def _note(self, problem: str) -> None:
        self.problem = self.problem or problem


def _rollback_targets(run_dir: Place | None) -> list[int]:
    if run_dir is None:
        return []
    with run_dir.explaining(f"The rollbacks in '{run_dir}' can't be read"):
        return [record["to"] for record in RollbackRecords(run_dir).read()]


def _chunk(rows: Iterable[Row]) -> list[Row]:
    """Takes as many rows from the start of `rows` as one request may carry."""
    chunk, media = [], 0
    for row in rows:
        chunk.append(row)
        media += len(row.media)
        if len(chunk) == _ROWS_AT_ONCE or media >= _MEDIA_AT_ONCE:
            break
    return chunk


def _brief(error: Exception) -> str:
    return f"{type(error).__name__}: {safe_message(' '.join(str(error).split()))[:300]}"


class TrackerLogger(Callback):
    """Hands each metrics line of process 0 to a background sender. A subclass says where it goes."""

    def __init__(self, timeout: float) -> None:
        self.timeout = positive(timeout, f"{type(self).__name__}'s timeout")
        self._sender: BackgroundSender | None = None
        self._logged = 0

    def _destination(self) -> Destination:
        raise NotImplementedError

    def init(self, state: State, logger: Logger) -> None:
        self._logged = 0
        self._run_dir = state._context.run_dir  # It refuses writes once another run has taken the folder over.
        same_name = [callback for callback in state.callbacks if callback.name == self.name]
        number = f"-{same_name.index(self) + 1}" if same_name[0] is not self else ""
        file_name = re.sub(r"[^\w-]", "_", self.name) + f"{number}.json"
        self._sync_state = SyncState(None if self._run_dir is None else self._run_dir / "loggers" / file_name)

    def fit_start(self, state: State, logger: Logger) -> None:
        self._outcome: Outcome = "failed"
        self._previous: Row | None = None
        self._warned = False
        if state.rank == 0:
            destination = self._destination()
            self._sender = BackgroundSender(
                destination, self._sync_state, self._run_dir, state.settings, state.step, self._logged
            )

    def metrics_line(self, state: State, line: Mapping[str, Any]) -> None:
        if self._outcome != "stopped":  # The line after a stop is one that the next fit takes back.
            self._logged = line["batch"]
        if self._sender is not None:
            row = Row.of(line, self._run_dir)
            self._sender.put(row.without(self._previous))
            self._previous = row
            self._warn(self._sender)

    def fit_end(self, state: State, logger: Logger) -> None:
        # A signal may have left the last evaluation, and its line, to the next fit.
        self._outcome = "finished" if state.clock.finished and self._logged == state.step else "stopped"

    def close(self) -> None:
        sender, self._sender = self._sender, None
        if sender is not None:
            is_pruned = self._outcome == "failed" and is_pruning(sys.exception())  # The one that is ending the fit.
            sender.close("stopped" if is_pruned else self._outcome, self.timeout)
            self._warn(sender)

    def state_dict(self) -> dict[str, Any]:
        return {"logged": self._logged}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._logged = state["logged"]

    def _place(self, given: str | os.PathLike[str] | None, argument: str, default: str) -> Place:
        """The path that the user gave, or else `default` in the run's folder."""
        kind = type(self).__name__
        if given is not None:
            return Place.of(given, f"{kind}'s {argument}")
        if self._run_dir is None:
            raise ConfigError(f'{kind} has nowhere to write. Give the Trainer a run_dir, or use {kind}("{default}").')
        return self._run_dir / default

    def _warn(self, sender: BackgroundSender) -> None:
        if (notice := sender.take_notice()) is not None:
            warn(f"{self.name} {notice}.", stacklevel=2)
        if (problem := sender.problem) is None or self._warned:
            return
        self._warned = True
        consequence = (
            "lines that never reach the tracker are lost, as there is no run_dir to keep them"
            if self._run_dir is None
            else "metrics.jsonl has every line, and what the tracker lacks is sent once it answers, after a resume too"
        )
        warn(f"{self.name} {problem}. Training is not affected; {consequence}.", RuntimeWarning, stacklevel=2)
