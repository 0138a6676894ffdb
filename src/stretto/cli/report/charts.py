"""Decides which curves share a chart, and lays them out as the data that `page.js` draws."""

from collections.abc import Sequence
from typing import Any

from stretto.cli.report.runs import THROUGHPUT, Goal, Run
from stretto.cli.report.thinning import AXES, Curve, Point, Position
from stretto.reporting.readout import TRAINING_LOSS

_MOST_PAIRED = 3  # With more runs, dashes are needed to tell the runs apart.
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
    """The deciding metric; each loss with its evaluation's; then evaluation, optimization and the rest."""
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
    """Parameter groups often differ only in weight decay."""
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
