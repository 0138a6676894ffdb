"""Carries rows to a tracker on a thread of its own, so that training never waits for one."""

import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

from stretto.loggers.destination import Destination, Outcome, Row, Start
from stretto.loggers.receipt import Receipt
from stretto.reporting.history import recorded_lines
from stretto.storage import Place

_MOST_WAITING = 10_000
_ROWS_AT_ONCE = 1000
_SHORTEST_PAUSE, _LONGEST_PAUSE = 1.0, 30.0


class Courier:
    """Delivers one fit's rows in order. What it missed or had no room for, it fetches from `metrics.jsonl`.

    Attributes:
        trouble: The first thing that went wrong, as the end of a sentence.
    """

    def __init__(
        self,
        destination: Destination,
        receipt: Receipt,
        run_dir: Place | None,
        settings: dict[str, Any],
        step: int,
        logged: int,
    ) -> None:
        self._destination, self._receipt, self._run_dir = destination, receipt, run_dir
        self._settings, self._step, self._logged = settings, step, logged
        self._lock = threading.Lock()
        self._waiting: deque[Row] = deque()
        self._missed = logged or step  # Rows up to this batch are not in the queue.
        self._held: int | None = None
        self._sent: int | None = None
        self._already_there = 0
        self._outcome: Outcome = "failed"
        self._closing, self._abandoned = threading.Event(), False
        self._thread = threading.Thread(target=self._work, name="stretto-logger", daemon=True)
        self.trouble: str | None = None

    def put(self, row: Row) -> None:
        self._start()
        with self._lock:
            self._waiting.append(row)
            if len(self._waiting) > _MOST_WAITING:
                self._missed = self._waiting.popleft().batch
                if self._run_dir is None:
                    self._note(f"is more than {_MOST_WAITING:,} lines behind")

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
        """Not before the first row: a loader's workers, forked meanwhile, would keep the pipes of new subprocesses."""
        if self._thread.ident is None:
            self._thread.start()

    def _work(self) -> None:
        pause, last_round = _SHORTEST_PAUSE, False
        while not (last_round or self._abandoned):
            last_round, began = self._closing.is_set(), time.monotonic()
            try:
                self._deliver()
                self._leave_word()
                # A slow tracker gets fewer and larger parcels, and takes little of the interpreter's time.
                pause = 10 * (time.monotonic() - began)
            except Exception as error:
                self._note_failure(error)
                pause *= 2
            pause = min(max(pause, _SHORTEST_PAUSE), _LONGEST_PAUSE)
            self._closing.wait(pause)
        try:
            if self._held is not None:
                self._destination.close(self._outcome)
        except Exception as error:
            self._note_failure(error)

    def _deliver(self) -> None:
        if self._held is None:
            self._held = self._already_there = self._open()
        while not self._abandoned:
            with self._lock:
                missed, rows = self._missed, list(islice(self._waiting, _ROWS_AT_ONCE))
            if self._held < missed:
                recorded = self._recorded(self._held, missed)
                while not self._abandoned and (parcel := list(islice(recorded, _ROWS_AT_ONCE))):
                    self._send(parcel)
                self._held = missed
                continue
            self._send([row for row in rows if row.batch > self._already_there])
            with self._lock:
                for row in rows:
                    if self._waiting and self._waiting[0] is row:  # Some may have been pushed out meanwhile.
                        self._waiting.popleft()
            if len(rows) < _ROWS_AT_ONCE:
                return

    def _open(self) -> int:
        receipt, name = self._receipt, None if self._run_dir is None else self._run_dir.name
        receipt.load(self._settings, from_scratch=self._step == 0)
        return self._destination.open(Start(receipt.identity, name, self._settings, self._logged, receipt.delivered))

    def _send(self, rows: Sequence[Row]) -> None:
        if rows:
            self._destination.send(rows)
            self._held = self._sent = rows[-1].batch

    def _leave_word(self) -> None:
        if self._sent not in (None, self._receipt.delivered):
            self._receipt.save(self._sent)

    def _recorded(self, after: int, through: int) -> Iterator[Row]:
        for line in () if self._run_dir is None else filter(None, recorded_lines(self._run_dir)):
            if line["batch"] > through or self._abandoned:
                return
            if line["batch"] > after:
                yield Row.of(line)

    def _note_failure(self, error: Exception) -> None:
        self._note(f"failed ({type(error).__name__}: {' '.join(str(error).split())[:300]})")

    def _note(self, trouble: str) -> None:
        self.trouble = self.trouble or trouble
