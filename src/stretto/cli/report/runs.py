"""Reads each run, in one pass over its log, into what the page shows."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

from stretto.checkpoint.rollbacks import RollbackRecords
from stretto.checkpoint.store import CheckpointStore
from stretto.cli.report.thinning import AXES, Curve, Marks, Point, Position
from stretto.cli.run_folder import run_facts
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

THROUGHPUT = ("tokens per second", "samples per second")

_NOT_CURVES = frozenset({*COUNTERS, "discarded_steps"})
_LARGEST = 1e300  # Sums of values below it stay finite.
_position = itemgetter(*AXES)


class Goal(NamedTuple):
    """A metric, and whether the best of it is the `"min"` or the `"max"`."""

    metric: str
    mode: str


class Run:
    """
    Attributes:
        goal: What it keeps its best checkpoint by.
        media: By name and kind, the log's entry for each step.
        discards, skips: The steps that were discarded as not finite, and by an algorithm.
        end: The position of the last line.
        damaged: How many lines could not be read.
    """

    def __init__(self, name: str, place: Place, facts: Mapping[str, Any], milestones: Sequence[int] = ()) -> None:
        self.name, self.place = name, place
        self.status, self.reason = str(facts.get("status") or "unknown"), str(facts.get("reason") or "")
        self.settings = flattened({**_part(facts, "settings", dict), "versions": _part(facts, "versions", dict)})
        metric, mode = self.settings.get("checkpoints.best"), self.settings.get("checkpoints.mode")
        self.goal = Goal(metric, "max" if mode == "max" else "min") if isinstance(metric, str) else None
        self.media: dict[tuple[str, str], dict[int, dict[str, Any]]] = {}
        self.curves: defaultdict[str, Curve] = defaultdict(Curve)
        self.resumes, self.discards, self.skips, self.rollbacks, self.milestones = (Marks() for _ in range(5))
        self.end: Position = (0,) * len(AXES)
        self.damaged = 0
        batches = (resume.get("batch") for resume in _part(facts, "resumes", list) if isinstance(resume, dict))
        ahead = [(batch, self.resumes) for batch in batches if type(batch) is int]
        ahead += [(each["to"], self.rollbacks) for each in rollbacks_of(facts)]
        self._ahead = sorted([*ahead, *((batch, self.milestones) for batch in milestones)], key=lambda each: -each[0])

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
        while self._ahead and self._ahead[-1][0] <= position[0]:
            batch, marks = self._ahead.pop()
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
        """A live run may have resumed and logged nothing since."""
        while self._ahead:
            batch, marks = self._ahead.pop()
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
    """Each is named by as much of the end of its path as tells them all apart."""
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
