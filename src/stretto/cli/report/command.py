"""`stretto report`: ranks the runs, and puts the tables, the data, the style and the scripts into one file."""

import json
from collections import Counter
from collections.abc import Sequence
from difflib import get_close_matches
from html import escape
from importlib import resources
from string import Template
from typing import Annotated

import typer

from stretto.arguments import require
from stretto.cli.report import tables
from stretto.cli.report.charts import chart_data, media_data
from stretto.cli.report.runs import AXES, Run, read_runs
from stretto.cli.run_folder import DEFAULT_GOAL, Goal
from stretto.errors import ConfigError, safe_message
from stretto.reporting.history import open_to_read
from stretto.storage import Place

_AXIS_TITLES = dict(zip(AXES, ("Batches", "Samples", "Tokens", "Time"), strict=True))
_SCRIPTS = ("state", "query", "runs", "axes", "traces", "zoom", "charts", "media", "page")  # They share one scope.


def report(
    run_dirs: Annotated[list[str], typer.Argument(metavar="RUN_DIR...", help="The runs' folders, as paths or URLs.")],
    output: Annotated[
        str, typer.Option("--output", "-o", metavar="FILE", help="The HTML file to write.")
    ] = "report.html",
    best: Annotated[
        str | None,
        typer.Option(
            "--best",
            metavar="METRIC",
            help="The result to rank by. By default, the runs' own Checkpoints(best=...), or eval/loss.",
        ),
    ] = None,
    mode: Annotated[
        str | None,
        typer.Option("--mode", metavar="min|max", help="Whether a lower (min) or a higher (max) result is better."),
    ] = None,
) -> None:
    """Compare runs in an HTML page of charts and tables.

    The page is a single file, and works offline.
    """
    require("plotly", "report", "stretto report")
    page = Place.of(output, "--output")
    # A forgotten file name must not cost a run its records: `--output runs/*` or `--output runs/a/run.json`.
    if page.exists() and not (page.is_file() and page.name.lower().endswith((".html", ".htm"))):
        raise ConfigError(f"--output '{output}' exists and is no HTML file. Name the page, such as report.html.")
    if page.exists() and not _may_replace(page):
        raise ConfigError(f"'{output}' exists and is not a Stretto report. Choose another --output, or delete it.")
    runs = read_runs(run_dirs)
    goal = _choose_goal(runs, best, mode)
    html = _render(_ranked(runs, goal), goal)
    with page.explaining(f"'{output}' can't be written", "Choose another --output."):
        page.parent.make_folder()
        page.replace(html.encode(errors="replace"))
    typer.echo(safe_message(f"Wrote {typer.format_filename(output)}"))


def _may_replace(page: Place) -> bool:
    """Whether the file is empty, or an earlier report."""
    with page.explaining(f"'{page}' can't be read", "Choose another --output."), open_to_read(page) as file:
        head = file.read(2**14)
    return not head or " · Stretto</title>".encode() in head


def _render(runs: Sequence[Run], goal: Goal | None) -> str:
    from plotly.offline import get_plotlyjs

    contents = chart_data(runs, goal) | {"media": media_data(runs, goal), "columns": tables.values(runs, goal)}
    data = json.dumps(contents, allow_nan=False, separators=(",", ":"))
    return Template(_asset("page.html")).substitute(
        title=escape(runs[0].name if len(runs) == 1 else f"{len(runs)} runs"),
        verdict=tables.verdict(runs, goal),
        summary=tables.summary(runs, goal),
        notes=tables.notes(runs, goal),
        settings=tables.settings(runs),
        axes=_axis_choices(runs),
        data=data.replace("<", "\\u003c"),  # So that no name can end the script element, or open a comment in it.
        style=_asset("page.css"),
        script="\n".join(_asset(f"{name}.js") for name in _SCRIPTS),
        plotly=get_plotlyjs(),
    )


def _axis_choices(runs: Sequence[Run]) -> str:
    """Batches, and each other axis along which some run has moved."""
    return "".join(
        f'<label><input type="radio" name="axis" value="{axis}" autocomplete="off">{title}</label>'
        for index, (axis, title) in enumerate(_AXIS_TITLES.items())
        if not index or any(run.end[index] for run in runs)
    )


def _asset(name: str) -> str:
    return resources.files("stretto.cli.report").joinpath(name).read_text("utf-8")


def _choose_goal(runs: Sequence[Run], metric: str | None, mode: str | None) -> Goal | None:
    """The metric that was asked for, or else the `best=` that most runs have, or else the lowest `eval/loss`."""
    if mode not in (None, "min", "max"):
        raise ConfigError(f"--mode {mode} is unknown. Use min or max.")
    names = sorted({name for run in runs for name in run.curves})
    if metric is not None and metric not in names:
        near = get_close_matches(metric, names, n=5, cutoff=0)
        raise ConfigError(f"No run has logged {metric!r}. Give --best one that they have: {', '.join(near) or 'none'}.")
    own = Counter(run.goal for run in runs if run.goal is not None and metric in (None, run.goal.metric))
    if own:
        goal = own.most_common(1)[0][0]
        return goal._replace(mode=mode or goal.mode)
    if metric is None:
        return Goal(DEFAULT_GOAL.metric, mode or DEFAULT_GOAL.mode) if DEFAULT_GOAL.metric in names else None
    if mode is None and "loss" not in metric.split("/"):
        raise ConfigError(f"No run says whether {metric!r} should be low or high. Add --mode min or --mode max.")
    return Goal(metric, mode or "min")


def _ranked(runs: Sequence[Run], goal: Goal | None) -> list[Run]:
    """Sorts the best run first. Runs that never logged the metric come last."""

    def place(run: Run) -> tuple[bool, float]:
        best = run.best(goal)
        return (True, 0) if best is None or goal is None else (False, best[1] if goal.mode == "min" else -best[1])

    return sorted(runs, key=place)
