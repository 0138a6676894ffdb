"""Notices a GPU that is waiting for the host, and says once what would help. It never waits for the GPU itself."""

from collections.abc import Callable
from time import perf_counter
from typing import Any

from stretto.state import Current

WARM_UP, STEPS = 30, 100
_NEARLY_ALWAYS, _MUCH = 0.9, 0.3


class HostBound:
    """Records an event at the end of each of 100 steps, and asks whether the GPU is past it when the next batch comes.

    Args:
        mark: A `torch.Event` on the GPU.
        replays: Whether the run has `replay=True` already.
    """

    def __init__(self, mark: Any, current: Current, note: Callable[[str], None], replays: bool) -> None:
        self._mark, self._current, self._note, self._replays = mark, current, note, replays
        self._steps = self._idle = 0
        self._ended = self._began = self._waited = self._between = 0.0

    def batch_arrived(self) -> None:
        if self._mark is not None and self._steps >= WARM_UP:
            self._idle += self._mark.query()
            self._between += perf_counter() - self._ended

    def step_queued(self) -> None:
        if self._mark is None:
            return
        self._steps += 1
        self._ended = perf_counter()
        if self._steps == WARM_UP:
            self._began, self._waited = self._ended, self._current.data_wait_seconds
        if self._steps == WARM_UP + STEPS:
            self._mark = None
            self._advise(self._ended - self._began, self._current.data_wait_seconds - self._waited)
        elif self._steps >= WARM_UP:
            self._mark.record()

    def _advise(self, seconds: float, data_wait: float) -> None:
        if self._idle < _NEARLY_ALWAYS * STEPS:
            return
        seen = f"The GPU had nothing to do at the start of {self._idle} of the last {STEPS} steps"
        if data_wait > _MUCH * seconds:
            self._note(f"{seen}, and loading took {data_wait / seconds:.0%} of the time. Give the loader more workers.")
        # Much time between steps means that the host waited there for the GPU, as it does to log or to evaluate.
        elif not self._replays and self._between - data_wait < _MUCH * seconds:
            self._note(f"{seen}: it is waiting for Python to launch its kernels. Try Trainer(replay=True).")
