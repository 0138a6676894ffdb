"""Chooses the charts, images and tables of the page, and lays them out as data for its scripts."""

import base64
import json
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from stretto.cli.report.runs import AXES, THROUGHPUT, Curve, Point, Position, Run
from stretto.cli.run_folder import Goal
from stretto.reporting.history import as_table
from stretto.reporting.readout import TRAINING_LOSS

_MOST_PAIRED = 3  # With more runs, dashes are needed to tell the runs apart.
_MOST_BYTES, _MOST_STEPS, _MOST_FILES, _MOST_ROWS = 40 * 2**20, 50, 1000, 100  # Of logged images and tables.
_OPTIMIZATION = {
    "lr": "Learning rate",
    "loss_scale": "Loss scale",
    **{name: name.capitalize() for name in THROUGHPUT},
}


def chart_data(runs: Sequence[Run], goal: Goal | None) -> dict[str, Any]:
    return {
        "runs": [
            {
                "name": run.name,
                "end": _columns([(run.end, 0)]),
                "resumes": _columns(run.resumes.counted()),
                "discards": _columns(run.discards.counted()),
                "skips": _columns(run.skips.counted()),
                "rollbacks": _columns(run.rollbacks.counted()),
                "milestones": _columns(run.milestones.counted()),
            }
            for run in runs
        ],
        "charts": [
            {
                "title": title,
                "scale": names[0] == "loss_scale",
                "fromZero": names[0] in ("lr", *THROUGHPUT),
                "series": [
                    _series(index, name, run.curves[name], run.best(goal) if goal and goal.metric == name else None)
                    for name in names
                    for index, run in enumerate(runs)
                    if name in run.curves
                ],
            }
            for title, names in _charts(runs, goal)
        ],
    }


def _charts(runs: Sequence[Run], goal: Goal | None) -> list[tuple[str, tuple[str, ...]]]:
    """Each chart's title and metrics. The goal comes first, then losses, evaluation, optimization and the rest."""
    names = dict.fromkeys(name for run in runs for name in run.curves if not _repeats_the_rate(run, name))
    charts: list[tuple[str, tuple[str, ...]]] = []
    for loss in dict.fromkeys(["train/loss", *filter(TRAINING_LOSS.fullmatch, names)]):
        pair = tuple(name for name in (loss, "eval" + loss.removeprefix("train")) if name in names)
        if len(runs) > _MOST_PAIRED:
            charts += [(name, (name,)) for name in pair]
        elif pair:
            charts.append(("Loss" if loss == "train/loss" else f"Loss of {loss.split('/')[1]}", pair))
    losses = {name for _, pair in charts for name in pair}
    order = dict.fromkeys([*(name for name in names if name.startswith("eval/")), *_OPTIMIZATION, *names])
    charts += [(_OPTIMIZATION.get(name, name), (name,)) for name in order if name in names and name not in losses]
    return sorted(charts, key=lambda chart: goal is None or goal.metric not in chart[1])


def _repeats_the_rate(run: Run, name: str) -> bool:
    """Whether a parameter group's learning rate equals the first group's, as when only weight decay differs."""
    return name.startswith("lr/") and "lr" in run.curves and run.curves[name].points() == run.curves["lr"].points()


def _series(run: int, name: str, curve: Curve, best: Point | None) -> dict[str, Any]:
    exact = name.startswith(("eval/", "lr/")) or name in ("lr", "loss_scale")
    return {
        "run": run,
        "name": name,
        "evaluation": name.startswith("eval/"),
        "points": _columns(curve.points()),
        "best": _columns([best] if best else []),
        "trend": _columns([] if exact else curve.trend()),
        "gaps": _columns(curve.gaps.counted()),
    }


def _columns(points: Sequence[Point | tuple[Position, int]]) -> dict[str, list[float]]:
    columns = {axis: [round(position[index], 3) for position, _ in points] for index, axis in enumerate(AXES)}
    return columns | {"value": [float(f"{value:.7g}") for _, value in points]}


def media_data(runs: Sequence[Run], goal: Goal | None) -> list[dict[str, Any]]:
    """For each name, each run's frames in the order of their steps. All have an equal share of the page."""
    count = sum(len(run.media) for run in runs)
    return [
        {
            "name": name,
            "kind": kind,
            "series": [
                {
                    "run": index,
                    "steps": len(run.media[name, kind]),
                    "frames": _frames(run, run.media[name, kind], goal, share=1 / count),
                }
                for index, run in enumerate(runs)
                if (name, kind) in run.media
            ],
        }
        for name, kind in dict.fromkeys(key for run in runs for key in run.media)
    ]


def _frames(run: Run, entries: Mapping[int, Mapping[str, Any]], goal: Goal | None, share: float) -> list[Any]:
    """Always includes the last step and the best step, and then as many others as there is room for."""
    steps, best = sorted(entries), run.best(goal)
    best_step = None if best is None else best[0][0]
    wanted = [step for step in steps if step in (steps[-1], best_step)]
    frames: list[dict[str, Any]] = []
    room = share * _MOST_BYTES
    for step in dict.fromkeys([*wanted, *_bisected(steps)]):
        if step not in wanted and (room <= 0 or len(frames) >= min(_MOST_STEPS, share * _MOST_FILES)):
            break
        entry = entries[step]
        frames.append({"step": step, "best": step == best_step, "count": entry["count"], **_contents(run, entry)})
        room -= len(json.dumps(frames[-1]))
    return sorted(frames, key=lambda frame: frame["step"])


def _bisected(steps: Sequence[int]) -> Iterator[int]:
    """Orders the steps by bisection, so that the first few are already spread over the whole run."""
    yield steps[0]
    gaps = deque([(0, len(steps) - 1)])
    while gaps:
        low, high = gaps.popleft()
        if high - low > 1:
            yield steps[middle := (low + high) // 2]
            gaps += [(low, middle), (middle, high)]


def _contents(run: Run, entry: Mapping[str, Any]) -> dict[str, Any]:
    """The logged image or table. The result is empty if its file is lost or damaged."""
    place = run.place / entry["file"]
    with place.explaining(f"'{place}' can't be read"):
        try:
            data = place.read()
            if entry["kind"] == "images":
                return {"png": base64.b64encode(data).decode()} if data.startswith(b"\x89PNG") else {}
            columns, rows = as_table(data)
        except (FileNotFoundError, ValueError, RecursionError):
            return {}
    return {"columns": columns, "rows": [[_text(cell) for cell in row] for row in rows[:_MOST_ROWS]]}


def _text(cell: Any) -> str:
    return "" if cell is None else f"{cell:.6g}" if isinstance(cell, float) else str(cell)
