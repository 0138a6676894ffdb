"""Reads each run's log in one pass, into curves that stay small however long the log is and still show its spikes."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

from stretto.checkpoint.rollbacks import RollbackRecords
from stretto.checkpoint.store import CheckpointStore
from stretto.cli.run_folder import Goal, dig, goal_of, run_facts
from stretto.errors import ConfigError
from stretto.reporting.history import (
    FACTS,
    MEDIA_KEY,
    METRICS,
    NON_FINITE,
    discards_of,
    flattened,
    media_of,
    recorded_lines,
    rollbacks_of,
)
from stretto.storage import Place
from stretto.time.units import COUNTERS

Position = tuple[float, ...]
"""A moment of the run on each of `AXES`."""
Point = tuple[Position, float]

AXES = ("batch", "sample", "token", "seconds")
THROUGHPUT = ("tokens per second", "samples per second")

_NOT_CURVES = frozenset({*COUNTERS, "discarded_steps"})
_LARGEST = 1e300  # Sums of values below it stay finite.
_MOST_BUCKETS = 1000
_MOST_MARKS = 200
_TREND_POINTS = 100

_position, _value = itemgetter(*AXES), itemgetter(1)


class _Bucket(NamedTuple):
    low: Point
    high: Point
    middle: Position
    total: float
    size: int


class Curve:
    """One metric's points. They go into buckets of equal size, and each bucket keeps its lowest, highest and mean.

    Attributes:
        gaps: Where the value was not finite.
        latest: The last value, or None if that was not finite.
        lowest, highest: The first point with that value.
    """

    def __init__(self) -> None:
        self._buckets: list[_Bucket] = []
        self._pending: list[Point] = []
        self._width = 2  # The lowest and the highest of two points are both of them, so a short curve stays whole.
        self._first: Point | None = None
        self._last: Point | None = None
        self.latest: float | None = None
        self.lowest: Point | None = None
        self.highest: Point | None = None
        self.gaps = Marks()

    def add(self, position: Position, value: float) -> None:
        self._last, self.latest = (position, value), value
        if self.lowest is None or value < self.lowest[1]:
            self.lowest = self._last
        if self.highest is None or value > self.highest[1]:
            self.highest = self._last
        self._pending.append(self._last)
        if len(self._pending) == self._width:
            self._first = self._first or self._pending[0]
            self._buckets.append(_bucket_of(self._pending))
            self._pending = []
            if len(self._buckets) == _MOST_BUCKETS:
                self._buckets = _merged(self._buckets, 2)
                self._width *= 2

    def add_gap(self, position: Position) -> None:
        self.gaps.add(position)
        self.latest = None

    @property
    def thinned(self) -> bool:
        return self._width > 2

    def points(self) -> list[Point]:
        """Points of the curve itself, in order: its ends, and each bucket's extremes."""
        extremes = [point for bucket in self._all_buckets() for point in (bucket.low, bucket.high)]
        return sorted({*extremes, *filter(None, (self._first, self._last))})

    def trend(self) -> list[Point]:
        """Means over all the points, not just the kept ones. Empty for a curve that is short enough to read."""
        buckets = self._all_buckets()
        if len(buckets) <= _TREND_POINTS:
            return []
        merged = _merged(buckets, round(len(buckets) / _TREND_POINTS + 0.5))
        return [(bucket.middle, bucket.total / bucket.size) for bucket in merged]

    def _all_buckets(self) -> list[_Bucket]:
        return [*self._buckets, _bucket_of(self._pending)] if self._pending else self._buckets


class Marks:
    """Where events of one kind happened, such as resumes. When there are many, neighbouring events share a mark."""

    def __init__(self) -> None:
        self._cells: dict[float, tuple[Position, int]] = {}
        self._width = 1

    def add(self, position: Position, count: int = 1) -> None:
        self._put(position, count)
        while len(self._cells) > _MOST_MARKS:
            marks, self._cells = self.counted(), {}
            self._width *= 2
            for mark in marks:
                self._put(*mark)

    def counted(self) -> list[tuple[Position, int]]:
        """The first moment of each mark, and how many it stands for."""
        return list(self._cells.values())

    def _put(self, position: Position, count: int) -> None:
        cell = position[0] // self._width
        first, earlier = self._cells.get(cell, (position, 0))
        self._cells[cell] = first, earlier + count


def _bucket_of(points: Sequence[Point]) -> _Bucket:
    # Searched from opposite ends, so that a flat bucket keeps two points.
    low, high = min(points, key=_value), max(reversed(points), key=_value)
    return _Bucket(low, high, _halfway(points[0][0], points[-1][0]), sum(map(_value, points)), len(points))


def _merged(buckets: Sequence[_Bucket], at_a_time: int) -> list[_Bucket]:
    merged = []
    for start in range(0, len(buckets), at_a_time):
        lows, highs, middles, totals, sizes = zip(*buckets[start : start + at_a_time], strict=True)
        low, high = min(lows, key=_value), max(reversed(highs), key=_value)
        merged.append(_Bucket(low, high, _halfway(middles[0], middles[-1]), sum(totals), sum(sizes)))
    return merged


def _halfway(first: Position, second: Position) -> Position:
    return tuple((one + other) / 2 for one, other in zip(first, second, strict=True))


class Run:
    """What the report shows of one run.

    Attributes:
        goal: What it chooses its best checkpoint by.
        media: By name and kind, the log's entry for each step.
        discards, skips: The steps that were discarded as not finite, and by an algorithm.
        end: The position of the last line.
        damaged: How many lines could not be read.
    """

    def __init__(self, name: str, place: Place, facts: dict[str, Any], milestones: Sequence[int] = ()) -> None:
        self.name, self.place = name, place
        self.status, self.reason = str(facts.get("status") or "unknown"), str(facts.get("reason") or "")
        self.settings = flattened({**_part(facts, "settings", dict), "versions": _part(facts, "versions", dict)})
        self.goal = goal_of(dig(facts, "settings", "checkpoints"))
        self.media: dict[tuple[str, str], dict[int, dict[str, Any]]] = {}
        self.curves: defaultdict[str, Curve] = defaultdict(Curve)
        self.resumes, self.discards, self.skips, self.rollbacks, self.milestones = (Marks() for _ in range(5))
        self.end: Position = (0,) * len(AXES)
        self.damaged = 0
        batches = (resume.get("batch") for resume in _part(facts, "resumes", list) if isinstance(resume, dict))
        unplaced = [(batch, self.resumes) for batch in batches if type(batch) is int]
        unplaced += [(rollback["to"], self.rollbacks) for rollback in rollbacks_of(facts)]
        unplaced += [(batch, self.milestones) for batch in milestones]
        self._unplaced = sorted(unplaced, key=itemgetter(0), reverse=True)

    def add(self, line: Mapping[str, Any]) -> None:
        position, curves = _position(line), self.curves
        for name, value in line.items():
            if name in _NOT_CURVES:
                continue
            if type(value) in (float, int) and -_LARGEST < value < _LARGEST:
                curves[name].add(position, value)
            elif value is None or type(value) is float:
                curves[name].add_gap(position)
        self._add_throughput(position)
        while self._unplaced and self._unplaced[-1][0] <= position[0]:
            batch, marks = self._unplaced.pop()
            marks.add(self._at_batch(batch, position))
        if "discarded" in line:
            reasons = discards_of(line)
            for step in reasons.pop(NON_FINITE, ()):
                self.discards.add(self._at_batch(step, position))
            for step in sorted(set().union(*reasons.values())):
                self.skips.add(self._at_batch(step, position))
        for entry in media_of(line) if MEDIA_KEY in line else ():
            self.media.setdefault((entry["name"], entry["kind"]), {})[entry["step"]] = entry
        self.end = position

    def best(self, goal: Goal | None) -> Point | None:
        if goal is None or goal.metric not in self.curves:
            return None
        return self.curves[goal.metric].lowest if goal.mode == "min" else self.curves[goal.metric].highest

    def finish(self) -> None:
        """Places the marks that lie after the last line. A live run may have resumed and logged nothing since."""
        while self._unplaced:
            batch, marks = self._unplaced.pop()
            marks.add((batch, *self.end[1:]))

    def _add_throughput(self, position: Position) -> None:
        (_, samples, tokens, seconds), (_, samples_before, tokens_before, seconds_before) = position, self.end
        # The first line may follow training that was logged elsewhere, and holds the start-up time.
        if seconds - seconds_before > 1e-9 and samples > samples_before and seconds_before:
            done = tokens - tokens_before if tokens else samples - samples_before
            self.curves[THROUGHPUT[not tokens]].add(position, done / (seconds - seconds_before))

    def _at_batch(self, batch: int, position: Position) -> Position:
        """Where `batch` falls between the last line and the one at `position`."""
        steps = position[0] - self.end[0]
        share = min(max(batch - self.end[0], 0), steps) / steps if steps > 0 else 1
        return (batch, *(low + share * (high - low) for low, high in zip(self.end[1:], position[1:], strict=True)))


def read_runs(run_dirs: Sequence[str]) -> list[Run]:
    """Reads the runs, and names each by the shortest end of its path that tells it from the others."""
    places = {str(place): place for place in (Place.of(run_dir, "RUN_DIR") for run_dir in run_dirs)}
    facts = [_facts(place) for place in places.values()]  # A misspelt folder is refused before a long log is read.
    paths, depth = [path.replace("\\", "/").split("/") for path in places], 1
    while len({tuple(path[-depth:]) for path in paths}) < len(paths) and depth < max(map(len, paths)):
        depth += 1
    names = ("/".join(path[-depth:]) for path in paths)
    runs = list(map(Run, names, places.values(), facts, map(_milestones, places.values())))
    for run in runs:
        with run.place.explaining(f"The metrics in '{run.place}' can't be read"):
            for line in recorded_lines(run.place, without=RollbackRecords(run.place).abandoned_lines()):
                if line is None:
                    run.damaged += 1
                else:
                    run.add(line)
        run.finish()
    return runs


def _facts(place: Place) -> dict[str, Any]:
    """`run.json`. The curves can be drawn without it."""
    with place.explaining(f"'{place}' can't be read"):
        if not _is_run(place):
            raise _no_run(place)
        return run_facts(place)


def _milestones(place: Place) -> list[int]:
    with place.explaining(f"'{place}' can't be read"):
        return CheckpointStore(place / "checkpoints").milestones()


def _is_run(place: Place) -> bool:
    return (place / METRICS).is_file() or (place / FACTS).is_file()


def _no_run(place: Place) -> ConfigError:
    inner = next((place / name for name in place.names() if _is_run(place / name)), None)
    fix = "Name the folder that was the Trainer's run_dir." if inner is None else f"Name runs in it, such as '{inner}'."
    return ConfigError(f"'{place}' {'has no run.json or metrics.jsonl' if place.exists() else 'does not exist'}. {fix}")


def _part(record: Mapping[str, Any], key: str, kind: type) -> Any:
    value = record.get(key)
    return value if isinstance(value, kind) else kind()
