"""Training time: amounts in any unit, the counters of a run, and the clock that relates the two."""

from stretto.time.amount import Time, TimeLike, parse_time
from stretto.time.amount import parse_span as parse_span
from stretto.time.clock import Clock, Interval
from stretto.time.timer import Timer, Timestamp
from stretto.time.units import TimeUnit

__all__ = ["Clock", "Interval", "Time", "TimeLike", "TimeUnit", "Timer", "Timestamp", "parse_time"]
