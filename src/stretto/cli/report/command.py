"""The command: it puts the tables, the data, the style and the scripts into one file."""

import json
from collections.abc import Sequence
from html import escape
from importlib import resources
from string import Template
from typing import Annotated

import typer

from stretto.cli.report import tables
from stretto.cli.report.charts import chart_data
from stretto.cli.report.media import media_data
from stretto.cli.report.ranking import choose_goal, ranked
from stretto.cli.report.runs import Goal, Run, read_runs
from stretto.cli.report.thinning import AXES
from stretto.errors import ConfigError, safe_message
from stretto.extras import require
from stretto.reporting.history import open_to_read
from stretto.storage import Place

_AXIS_TITLES = dict(zip(AXES, ("Batches", "Samples", "Tokens", "Time"), strict=True))


def report(
    run_dirs: Annotated[list[str], typer.Argument(metavar="RUN_DIR...", help="The runs to draw: paths or URLs.")],
    output: Annotated[str, typer.Option("--output", "-o", metavar="FILE", help="The page to write.")] = "report.html",
    best: Annotated[str | None, typer.Option("--best", metavar="METRIC", help="Rank by this, not by best=.")] = None,
    mode: Annotated[str | None, typer.Option("--mode", metavar="min|max", help="Which end of it is best.")] = None,
) -> None:
    """Rank and draw one or more runs on an HTML page that works offline."""
    require("plotly", "report", "stretto report")
    page = Place.of(output, "--output")
    # A forgotten file name must not cost a run its records: `--output runs/*` or `--output runs/a/run.json`.
    if page.exists() and not (page.is_file() and page.name.lower().endswith((".html", ".htm"))):
        raise ConfigError(f"--output '{output}' exists and is no HTML file. Name the page, such as report.html.")
    if page.exists() and not _may_replace(page):
        raise ConfigError(f"'{output}' exists and is not a Stretto report. Choose another --output, or delete it.")
    runs = read_runs(run_dirs)
    goal = choose_goal(runs, best, mode)
    html = _render(ranked(runs, goal), goal)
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

    contents = chart_data(runs, goal) | {"media": media_data(runs, goal)}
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
        script=_asset("page.js") + _asset("media.js"),
        plotly=get_plotlyjs(),
    )


def _axis_choices(runs: Sequence[Run]) -> str:
    """Batches, and each other axis along which some run has moved."""
    return "".join(
        f'<label><input type="radio" name="axis" value="{axis}"{"" if index else " checked"}>{title}</label>'
        for index, (axis, title) in enumerate(_AXIS_TITLES.items())
        if not index or any(run.end[index] for run in runs)
    )


def _asset(name: str) -> str:
    return resources.files("stretto.cli.report").joinpath(name).read_text("utf-8")
