"""Tells a live run from one that was killed: by its folder's lock, or where there is none, by a heartbeat."""

import errno
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from typing import Any

from stretto.reporting.history import recorded_facts
from stretto.storage import Place

_SECONDS_BETWEEN_BEATS = 60.0
_LONGEST_SILENCE = timedelta(minutes=10)  # Enough for a few failed writes, and for clocks that disagree.


class Heartbeat:
    """Calls `beat` on a thread of its own, so that a long step or evaluation doesn't pass for a kill."""

    def __init__(self, beat: Callable[[], None]) -> None:
        self._beat, self._stopped = beat, threading.Event()
        self._thread = threading.Thread(target=self._work, name="stretto-heartbeat", daemon=True)
        self._thread.start()

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join()

    def _work(self) -> None:
        while not self._stopped.wait(_SECONDS_BETWEEN_BEATS):
            with suppress(Exception):  # If the storage stays down, the next save says so.
                self._beat()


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
