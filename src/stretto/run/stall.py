"""Reports a run that has stopped advancing.

A thread looks at the clock now and then. Code that can block says what it waits for, with `stretto.waiting`.
"""

import sys
import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import FrameType

from torch import nn

from stretto.core.callers import is_users
from stretto.data.workers import Workers
from stretto.parallel import Strategy
from stretto.parallel.failures import Beat
from stretto.time import Clock, Time
from stretto.waiting import Wait, own_waits

_LOOKS = 20
"""In each `stall`. Looks are counted, not seconds, so a job that was suspended doesn't report that as a stall."""
_MOST_NAMED = 8
_COLLECTIVES = "torch.distributed.distributed_c10d"
_ANOTHER_PROCESS = "another process"

EVALUATOR = "the evaluator {!r}"
"""What a thread says that it waits for while an evaluator runs."""


class StallWatch:
    def __init__(self, limit: Time | None, clock: Clock, parallel: Strategy) -> None:
        self._limit, self._clock, self._parallel = limit, clock, parallel
        self._other_work = 0
        self._is_watching = False

    def advance(self) -> None:
        """For work that is not a step: a batch was evaluated, or part of a checkpoint written."""
        self._other_work += 1

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Watch the calling thread. The calls nest, as when a callback evaluates."""
        if self._limit is None or self._is_watching:
            yield
            return
        stopped = threading.Event()
        arguments = self._limit, threading.get_ident(), own_waits(), stopped
        thread = threading.Thread(target=self._watch, args=arguments, name="stretto-stall", daemon=True)
        thread.start()
        self._is_watching = True
        try:
            yield
        finally:
            self._is_watching = False
            stopped.set()
            thread.join()

    def _watch(self, limit: Time, watched: int, live_waits: list[Wait], stopped: threading.Event) -> None:
        peers, seen, in_model, advances, idle = _Peers(self._parallel), self._counts(), None, 0, 0
        while not stopped.wait(min(limit.value / _LOOKS, threading.TIMEOUT_MAX)):
            waits, frames = live_waits.copy(), _stack(watched)
            now, place = self._counts(), _place_in_evaluated_model(waits, frames) or in_model
            moved = (now, place) != (seen, in_model)
            seen, in_model, advances = now, place, advances + moved
            waits_for = "" if moved else _what_holds_up(waits, frames)
            idle = 0 if peers.have_advanced(advances, waits_for) or moved else idle + 1
            if idle == _LOOKS:
                self._report(limit, waits_for, peers.described(), watched, waits)
            del waits, frames  # They would keep their tensors alive.

    def _counts(self) -> tuple[int, int]:
        return self._clock.timer.counts.batch, self._other_work

    def _report(self, limit: Time, waits_for: str, peers: list[str], watched: int, waits: list[Wait]) -> None:
        place = self._parallel.topology
        who = "The run" if place.size == 1 else f"Process {place.rank}"
        workers = next((subject for _, subject in waits if isinstance(subject, Workers)), None)
        lines = [
            f"\nStall: nothing has advanced for {limit.value:,} s, after step {self._counts()[0]}. "
            f"{who} is waiting for {waits_for}.",
            *peers,
            "It goes on waiting. If this is expected, pass a longer stall=, or stall=None.",
            *_stacks(watched),
            *(["The loader's workers:"] if workers is not None else []),
        ]
        with suppress(OSError, ValueError):  # Nobody is listening.
            print("\n".join(lines), file=sys.stderr, flush=True)
        if workers is not None:
            workers.print_stacks()


class _Peers:
    """A process that waits for one which is still at work has not stalled."""

    def __init__(self, parallel: Strategy) -> None:
        self._pulse = parallel.pulse
        self._beats: dict[int, Beat | None] = {}
        self._silent_looks: dict[int, int] = {}
        self._store_answers = True

    def have_advanced(self, own_advances: int, waits_for: str) -> bool:
        """Tell the others of this process. Only while it waits does it ask after them."""
        if self._pulse is None:
            return False
        try:
            self._pulse.post(own_advances, waits_for)
            beats, self._store_answers = self._pulse.others() if waits_for else {}, True
        except (RuntimeError, TimeoutError):
            self._store_answers = False
            return False
        earlier, self._beats = self._beats, beats
        self._silent_looks = {
            rank: self._silent_looks.get(rank, 0) + 1 for rank, beat in beats.items() if beat == earlier.get(rank)
        }
        return any(
            beat and (before := earlier.get(rank)) and beat.advances != before.advances for rank, beat in beats.items()
        )

    def described(self) -> list[str]:
        """Those that are not simply waiting for another."""
        if self._pulse is None:
            return []
        if not self._store_answers:
            return [f"The processes' store doesn't answer. It usually lives with process 0 on {self._pulse.hosts[0]}."]
        lines = []
        for rank, beat in self._beats.items():
            name = f"Process {rank} on {self._pulse.hosts[rank]}"
            if beat is None or self._silent_looks.get(rank, 0) > _LOOKS // 2:
                lines.append(f"{name} gives no sign of life: it is frozen, or has left this call.")
            elif beat.waits_for and beat.waits_for != _ANOTHER_PROCESS:
                lines.append(f"{name} is waiting for {beat.waits_for}.")
        return lines[:_MOST_NAMED] + [f"And {len(lines) - _MOST_NAMED} more."] * (len(lines) > _MOST_NAMED)


def _stack(thread: int) -> list[FrameType]:
    """Innermost first."""
    frame = sys._current_frames().get(thread)
    return [] if frame is None else [outer for outer, _ in traceback.walk_stack(frame)]


def _is_inside(module: str, frames: list[FrameType]) -> bool:
    return any(frame.f_globals.get("__name__") == module for frame in frames)


def _place_in_evaluated_model(waits: list[Wait], frames: list[FrameType]) -> object:
    """An evaluator has no batches to count. It advances while it is found at other places inside a module's call."""
    if any(template == EVALUATOR for template, _ in waits) and _is_inside(nn.Module.__module__, frames):
        return [(id(frame), frame.f_lasti) for frame in frames]
    return None


def _what_holds_up(waits: list[Wait], frames: list[FrameType]) -> str:
    """The innermost thing that the thread waits for, and the innermost line of the user's."""
    if _is_inside(_COLLECTIVES, frames):  # The user's own code may call one, and doesn't say so.
        return _ANOTHER_PROCESS
    # Workers belong to a loader, whose name says more.
    causes = [template.format(subject) for template, subject in waits if not isinstance(subject, Workers)]
    cause = causes[-1] if causes else "the model, the loss or the device"
    for frame in frames:
        if frame.f_globals.get("__name__") == "stretto.trainer":  # Above it is only the script.
            break
        if is_users(frame.f_code.co_filename):
            return f"{cause}, at {frame.f_code.co_filename}:{frame.f_lineno}"
    return cause


def _stacks(first: int) -> Iterator[str]:
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    for thread, frame in sorted(sys._current_frames().items(), key=lambda item: item[0] != first):
        if thread != threading.get_ident():
            yield f"Thread {names.get(thread, thread)}:\n{''.join(traceback.format_stack(frame)).rstrip()}"
