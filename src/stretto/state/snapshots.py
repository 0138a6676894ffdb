"""Copies of the weights for other threads, taken only between two steps."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from dataclasses import dataclass

from torch import Tensor

from stretto.errors import StateAccessError
from stretto.models import whole_weights
from stretto.state.run_state import Current, RunState
from stretto.time import Timestamp

_PATIENCE_SECONDS = 0.05


@dataclass(frozen=True)
class Snapshot:
    """The training weights, by `state_dict` name and on the CPU, as they were at `timestamp`."""

    timestamp: Timestamp
    weights: dict[str, Tensor]


class Snapshots:
    """While a thread is at work on the model, others queue their requests, and it serves them between steps.

    Args:
        sharded: Whether a copy of the weights needs all the processes.
        watching: Gives one object for as long as the training thread stays in one event's callbacks, and else None.

    Attributes:
        unsettled: Why the weights are not those of a finished step at this moment, or None if they are.
    """

    def __init__(self, saved: RunState, current: Current, sharded: bool, watching: Callable[[], object]) -> None:
        self._saved, self._current, self._sharded, self._watching = saved, current, sharded, watching
        self._lock = threading.RLock()  # A signal handler may take a snapshot in a thread that holds it.
        self._builder = threading.get_ident()
        self._waiting: list[Future[Snapshot]] = []
        self.unsettled: str | None = None

    @contextmanager
    def owned(self) -> Iterator[None]:
        """Make this the one thread that may change the State."""
        current, me = self._current, threading.get_ident()
        with self._lock:
            outer = current.thread
            if outer not in (None, me):
                raise StateAccessError(
                    "This Trainer is at work in another thread. From here, use trainer.snapshot() or "
                    "trainer.state.request_eval(), or wait until it returns."
                )
            current.thread = me
        try:
            yield
        finally:
            if outer is None:
                with self._lock:
                    current.thread = None
                    self.serve()

    def take(self) -> Snapshot:
        if self._sharded and threading.get_ident() != (self._current.thread or self._builder):
            raise StateAccessError(
                "Under FSDP a snapshot gathers shards from all processes, so only the training thread may take one, "
                "on every process at the same step. Take it in a Callback's batch_end."
            )
        with self._lock:  # With no owner, holding it keeps anyone from becoming one.
            if self._current.thread in (None, threading.get_ident()):
                return self._copy()
            request: Future[Snapshot] = Future()
            self._waiting.append(request)
        while not wait([request], _PATIENCE_SECONDS).done:
            if (snapshot := self._copy_beside_callbacks()) is not None:
                return snapshot
        return request.result()

    def serve(self) -> None:
        """Answer those who are waiting now. Later arrivals wait for the next step, so training is never starved."""
        for _ in range(len(self._waiting)):
            request = self._waiting[0]
            try:
                if not request.done():  # Ctrl-C may have come between the answer and its removal.
                    request.set_result(self._copy())
            except Exception as error:
                request.set_exception(error)
            del self._waiting[0]

    def _copy_beside_callbacks(self) -> Snapshot | None:
        """A callback may be waiting for this very thread, to join it at FIT_END, say, and would never get to serve it.

        Callbacks write nothing, so a copy is sound if the training thread was in the same ones before and after it.
        """
        if (visit := self._watching()) is not None:
            with suppress(RuntimeError, StateAccessError):  # In mid-step, or the model changed under the copy.
                snapshot = self._copy()
                if self._watching() is visit:
                    return snapshot
        return None

    def _copy(self) -> Snapshot:
        if self.unsettled is not None:
            raise StateAccessError(
                f"A snapshot can't be taken {self.unsettled}. Take it between steps: at BATCH_END, or from another "
                "thread while fit is running."
            )
        weights = {
            name: weight
            for name, weight in whole_weights(self._saved.models.main).items()
            if isinstance(weight, Tensor)
        }
        return Snapshot(self._saved.clock.timer.get_timestamp(), weights)
