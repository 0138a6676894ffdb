"""Summaries of a stream that stay small however long it is, and keep what stands out."""

from collections.abc import Sequence
from operator import itemgetter
from typing import NamedTuple

Position = tuple[float, ...]
"""A moment of the run on each of `AXES`."""
Point = tuple[Position, float]

AXES = ("batch", "sample", "token", "seconds")

_MOST_STRETCHES = 1000
_MOST_MARKS = 200
_TREND_POINTS = 100

_value = itemgetter(1)


class _Stretch(NamedTuple):
    low: Point
    high: Point
    middle: Position
    total: float
    size: int


class Curve:
    """Cuts the points into equal stretches, and keeps the lowest, the highest and the mean of each.

    Attributes:
        gaps: Where the value was not finite.
        latest: The last value, or None if that was not finite.
        lowest, highest: The first point with that value.
    """

    def __init__(self) -> None:
        self._stretches: list[_Stretch] = []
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
            self._stretches.append(_stretch_of(self._pending))
            self._pending = []
            if len(self._stretches) == _MOST_STRETCHES:
                self._stretches = _merged(self._stretches, 2)
                self._width *= 2

    def add_gap(self, position: Position) -> None:
        self.gaps.add(position)
        self.latest = None

    @property
    def thinned(self) -> bool:
        return self._width > 2

    def points(self) -> list[Point]:
        """Points of the curve itself, in order: its ends, and each stretch's extremes."""
        extremes = [point for stretch in self._all_stretches() for point in (stretch.low, stretch.high)]
        return sorted({*extremes, *filter(None, (self._first, self._last))})

    def trend(self) -> list[Point]:
        """Means over all the points, not just the kept ones. Empty for a curve that is short enough to read."""
        stretches = self._all_stretches()
        if len(stretches) <= _TREND_POINTS:
            return []
        merged = _merged(stretches, round(len(stretches) / _TREND_POINTS + 0.5))
        return [(stretch.middle, stretch.total / stretch.size) for stretch in merged]

    def _all_stretches(self) -> list[_Stretch]:
        return [*self._stretches, _stretch_of(self._pending)] if self._pending else self._stretches


class Marks:
    """Moments in the order of time. Once they are many, neighbours share a mark; a lone one keeps its own."""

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


def _stretch_of(points: Sequence[Point]) -> _Stretch:
    # Searched from opposite ends, so that a flat stretch keeps two points.
    low, high = min(points, key=_value), max(reversed(points), key=_value)
    return _Stretch(low, high, _halfway(points[0][0], points[-1][0]), sum(map(_value, points)), len(points))


def _merged(stretches: Sequence[_Stretch], at_a_time: int) -> list[_Stretch]:
    merged = []
    for start in range(0, len(stretches), at_a_time):
        lows, highs, middles, totals, sizes = zip(*stretches[start : start + at_a_time], strict=True)
        low, high = min(lows, key=_value), max(reversed(highs), key=_value)
        merged.append(_Stretch(low, high, _halfway(middles[0], middles[-1]), sum(totals), sum(sizes)))
    return merged


def _halfway(first: Position, second: Position) -> Position:
    return tuple((one + other) / 2 for one, other in zip(first, second, strict=True))
