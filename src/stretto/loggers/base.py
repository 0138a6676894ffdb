"""What the loggers share: the part that runs on the training thread, and never blocks or fails."""

import os
import re
from collections.abc import Mapping
from typing import Any

from stretto import Callback, ConfigError, State
from stretto.arguments import positive
from stretto.errors import warn
from stretto.loggers.destination import Destination, Outcome, Row
from stretto.loggers.sender import BackgroundSender, SyncState
from stretto.state import Logger
from stretto.storage import Place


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
        self._run_dir = state._around.run_dir  # It refuses writes once another run has taken the folder over.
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
            sender.close(self._outcome, self.timeout)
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
