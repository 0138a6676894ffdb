"""What the progress displays share: their base class, and a run's position, pace and metrics as short texts."""

import contextvars
import re
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import NamedTuple, Self

from stretto.terminal import printable
from stretto.time import Clock, TimeUnit

Line = Mapping[str, float | None]
TRAINING_LOSS = re.compile(r"train/(?:(?!loss/)([^/]+)/)?loss")
"""Matches the name of the run's training loss, or of a phase's. The group is the phase's name."""

# Throughput looks back this far, so that a slow start (compiling, filling caches) is soon forgotten.
_WINDOW_SECONDS = 20.0


class Progress:
    """A progress display, which is entered for the length of one fit. This base class shows nothing."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._latest: dict[str, float | None] = {}
        self._stack = ExitStack()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._stack.close()

    def note(self, text: str) -> None:
        """Show a line to the user, above the bar if there is one."""

    def update(self, line: Line) -> None:
        """Take a new metrics line."""
        self._latest.update(line)


@contextmanager
def repeating(work: Callable[[], None], seconds: float, name: str = "stretto-progress") -> Iterator[None]:
    """Calls `work` at this interval, on a background thread of this name, until the block ends."""
    finished = threading.Event()

    def repeat() -> None:
        while not finished.wait(seconds):
            work()

    # A Jupyter kernel knows from a context variable which cell an output belongs to.
    thread = threading.Thread(target=contextvars.copy_context().run, args=(repeat,), name=name, daemon=True)
    thread.start()
    try:
        yield
    finally:
        finished.set()
        thread.join()


class _Mark(NamedTuple):
    seconds: float
    sample: int
    token: int


class Readout:
    """Describes a fit's progress from its clock, which may start above zero. Use it from one thread at a time."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._began = time.monotonic()
        self._first = self._mark()
        self._first_fraction = self.fraction()
        self._marks = deque([self._first])

    def fraction(self) -> float:
        """How much of the run is done."""
        return self._clock.elapsed

    def percent(self) -> str:
        """Rounded down, so that 100% means finished."""
        return f"{int(self.fraction() * 100 + 1e-9)}%"

    def position(self) -> str:
        """Progress in the budget's own unit, such as `120/2,000 ba`."""
        budget = self._clock.max_duration
        if budget is None:
            return f"{self._clock.timer.counts.batch:,} ba"
        done, unit = self._clock.position(budget.unit), budget.unit
        if unit is TimeUnit.SECOND:
            return f"{_clock_face(done)}/{_clock_face(budget.value)}"
        if unit in (TimeUnit.SAMPLE, TimeUnit.TOKEN):
            return f"{_compact(done)}/{_compact(budget.value)} {unit.value}"
        shown = f"{int(done * 100 + 1e-9) / 100:.2f}" if unit is TimeUnit.EPOCH else f"{int(done):,}"
        return f"{shown}/{budget.value:,} {unit.value}"

    def timing(self, final: bool) -> str:
        """The time left at this fit's mean pace, or at the end, the time it took. Empty while there is no pace."""
        if final:
            return f"took {_clock_face(time.monotonic() - self._began)}"
        fraction = self.fraction()
        if fraction <= self._first_fraction:
            return ""
        pace = (self._mark().seconds - self._first.seconds) / (fraction - self._first_fraction)
        return f"{_clock_face(pace * (1 - fraction))} left"

    def throughput(self, final: bool) -> str:
        """Recent tokens per second, or samples if there are no tokens. The final figure is over the whole fit."""
        marks, now = self._marks, self._mark()
        if now.sample != marks[-1].sample:
            marks.append(now)
        while len(marks) > 2 and now.seconds - marks[1].seconds >= _WINDOW_SECONDS:
            marks.popleft()
        start, end = self._first if final else marks[0], marks[-1]
        if end.seconds <= start.seconds:
            return ""
        tokens = end.token - start.token
        count, unit = (tokens, "tok") if tokens else (end.sample - start.sample, "sp")
        return f"{_compact(count / (end.seconds - start.seconds))} {unit}/s"

    def _mark(self) -> _Mark:
        counts = self._clock.timer.counts
        return _Mark(counts.seconds, counts.sample, counts.token)


def training_text(line: Line) -> str:
    """The loss of the run or of each phase, the reward and the learning rate, as far as `line` has them."""
    found = {name: TRAINING_LOSS.fullmatch(name) for name in line}
    losses = [f"{printable(match[1] or 'loss')} {number_text(line[name])}" for name, match in found.items() if match]
    if "train/reward" in line:  # A policy gradient's loss stays near 0, so only this shows progress.
        losses.append(f"reward {number_text(line['train/reward'])}")
    rate = line.get("lr")
    return joined(*losses, "" if rate is None else f"lr {rate:.2e}")


def discarded_text(line: Line) -> str:
    """The number of discarded steps, if there are any."""
    count = line.get("discarded_steps")
    return f"{int(count):,} discarded" if count else ""


def evaluation_text(line: Line) -> str:
    """The evaluation's metrics, if `line` has any."""
    metrics = [f"{name[5:]} {number_text(value)}" for name, value in line.items() if name.startswith("eval/")]
    return printable(f"eval {joined(*metrics)}") if metrics else ""


def joined(*pieces: str) -> str:
    """The pieces that are not empty, on one line."""
    return "  ".join(filter(None, pieces))


def number_text(value: float | None) -> str:
    if value is None:
        return "non-finite"
    return f"{value:.4f}" if value == 0 or 1e-2 <= abs(value) < 1e4 else f"{value:.3e}"


def _compact(value: float) -> str:
    for suffix in ("", "k", "M", "B"):
        if value < 999.5:
            return f"{value:.3g}{suffix}"
        value /= 1000
    return f"{value:.3g}T"


def _clock_face(seconds: float) -> str:
    minutes, second = divmod(round(seconds), 60)
    hours, minute = divmod(minutes, 60)
    return f"{hours}:{minute:02}:{second:02}" if hours else f"{minute}:{second:02}"
