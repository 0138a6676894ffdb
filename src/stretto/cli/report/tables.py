"""The page's tables, as HTML. Every piece of a user's text is escaped here."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from html import escape
from typing import Any, NamedTuple

from stretto.cli.report.runs import Marks, Run
from stretto.cli.run_folder import Goal
from stretto.reporting.readout import TRAINING_LOSS, number_text

_MOST_RESULTS, _MOST_SETTINGS = 3, 5
_ABSENT = "\N{EN DASH}"
_STATUSES = ("running", "finished", "stopped", "failed", "killed")
# These seldom explain a result, so they are the last to get a column.
_INCIDENTAL = ("callbacks", "checkpoints", "metrics", "log_interval", "eval_interval", "eval_batch_size", "versions")


class _Column(NamedTuple):
    """For each run, `values` has what the page sorts and filters by, or None, and `cells` has the HTML to show."""

    title: str
    values: Sequence[float | str | None]
    cells: Sequence[str]
    kind: str = "number"


def verdict(runs: Sequence[Run], goal: Goal | None) -> str:
    """Who won, in a sentence. The runs are in their order of merit."""
    scored = [(run, best) for run in runs if (best := run.best(goal)) is not None]
    if goal is None or not scored:
        return ""
    (winner, (position, value)), *others = scored
    name, extreme = f"<b>{escape(winner.name)}</b>", "lowest" if goal.mode == "min" else "highest"
    text = f"{name} has the {extreme}" if runs[1:] else f"The {extreme}"
    text += f" {escape(goal.metric)}: <b>{number_text(value)}</b>, at batch {position[0]:,.0f}."
    for second, (_, next_value) in others[:1]:
        gap = abs(next_value - value)
        text += f" {escape(second.name)} is {f'{gap:.3g} behind' if gap else 'level with it'}."
    return f'<p id="verdict">{text}</p>'


def summary(runs: Sequence[Run], goal: Goal | None) -> str:
    """A row for each run: how well it did, how it differs, and how far it got. Its name hides its curves."""
    columns = [*_standing(runs, goal), *_differing(runs)[:_MOST_SETTINGS], *_results(runs, goal)]
    return _table_of_runs("runs", runs, [column for column in columns if any(column.cells)])


def values(runs: Sequence[Run], goal: Goal | None) -> list[tuple[str, Sequence[float | str | None]]]:
    """The name of each column and of each setting, with its value in each run, for the page to sort and filter by."""
    columns = [*_standing(runs, goal), *_results(runs, goal)]
    return [
        ("Run", [run.name for run in runs]),
        *((column.title, column.values) for column in columns if any(column.cells)),
        *_setting_values(runs).items(),
    ]


def settings(runs: Sequence[Run]) -> str:
    """The settings that differ, if the summary had no room for all; and folded away, those that the runs share."""
    sections = []
    if len(differing := _differing(runs)) > _MOST_SETTINGS:
        table = _table_of_runs("differing", runs, differing)
        sections.append(f'<section class="card"><h2>Settings that differ</h2>{table}</section>')
    shared = {name: texts[0] or "" for name, texts in _setting_values(runs).items() if len(set(texts)) == 1}
    if shared:
        title = "Settings" if len(runs) == 1 else "Settings in common"
        rows = (f"<tr><th>{_breakable(name)}</th><td>{escape(value)}</td></tr>" for name, value in shared.items())
        sections.append(f'<details class="card"><summary>{title}</summary>{_table("shared", "", rows)}</details>')
    return "".join(sections)


def notes(runs: Sequence[Run], goal: Goal | None) -> str:
    """What a reader should know before trusting the curves."""
    found = [f"{run.name} has logged nothing yet." for run in runs if not run.curves]
    found += [f"{run.name}: {run.damaged:,} damaged line(s) of the log are left out." for run in runs if run.damaged]
    for own in dict.fromkeys(run.goal for run in runs):
        if own is not None and own != goal:
            names = ", ".join(run.name for run in runs if run.goal == own)
            found.append(f"{names}: the best checkpoint is chosen otherwise, by the {own.mode} of {own.metric}.")
    if (more := len(_differing(runs)) - _MOST_SETTINGS) > 0:
        found.append(f"{more} more setting(s) differ. All are listed at the end of the page.")
    if any(curve.thinned for run in runs for curve in run.curves.values()):
        found.append("Long curves are thinned to the highest and the lowest point of each stretch.")
    return "".join(f'<p class="note">{escape(note)}</p>' for note in found)


def _standing(runs: Sequence[Run], goal: Goal | None) -> list[_Column]:
    bests = [run.best(goal) for run in runs]
    return [
        _Column("Status", [run.status for run in runs], [_status(run) for run in runs], "status"),
        _numbers(f"Best {goal and goal.metric}", [best[1] if best else None for best in bests], number_text, "best"),
        _numbers("At batch", [best[0][0] if best else None for best in bests]),
    ]


def _results(runs: Sequence[Run], goal: Goal | None) -> list[_Column]:
    """The last values of the main metrics, and how far each run got."""
    names = dict.fromkeys(name for run in runs for name in run.curves)
    metrics = [*filter(TRAINING_LOSS.fullmatch, names), *(name for name in names if name.startswith("eval/"))]
    metrics.sort(key=lambda name: goal is None or name != goal.metric)
    return [
        *(_latest(runs, name) for name in metrics[:_MOST_RESULTS]),
        _numbers("Batches", [run.end[0] for run in runs]),
        _numbers("Samples", [run.end[1] for run in runs], _compact),
        _numbers("Tokens", [run.end[2] or None for run in runs], _compact),
        _numbers("Time", [run.end[3] for run in runs], _duration),
        _totals("Resumes", [run.resumes for run in runs]),
        _totals("Discarded", [run.discards for run in runs]),
        _totals("Skipped", [run.skips for run in runs]),
        _totals("Rollbacks", [run.rollbacks for run in runs]),
    ]


def _numbers(
    title: str, numbers: Sequence[float | None], text: Callable[[float], str] = "{:,.0f}".format, kind: str = ""
) -> _Column:
    return _Column(title, numbers, ["" if number is None else text(number) for number in numbers], f"number {kind}")


def _latest(runs: Sequence[Run], name: str) -> _Column:
    curves = [run.curves.get(name) for run in runs]
    cells = [number_text(curve.latest) if curve else "" for curve in curves]
    return _Column(f"Last {name}", [curve.latest if curve else None for curve in curves], cells)


def _totals(title: str, events: Sequence[Marks]) -> _Column:
    totals = [sum(count for _, count in marks.counted()) for marks in events]
    return _Column(title, totals, [f"{total:,}" if total else "" for total in totals])


def _setting_values(runs: Sequence[Run]) -> dict[str, tuple[str | None, ...]]:
    """Each run's value of each setting, the config first."""
    names = dict.fromkeys(name for run in runs for name in run.settings)
    order = sorted(names, key=lambda name: (not name.startswith("config."), name.partition(".")[0] in _INCIDENTAL))
    return {name: tuple(_setting(run.settings, name) for run in runs) for name in order}


def _differing(runs: Sequence[Run]) -> list[_Column]:
    """Settings with the same values, such as a rate in the config and in the optimizer, share a column."""
    names: dict[tuple[str | None, ...], list[str]] = {}
    for name, texts in _setting_values(runs).items():
        if len(set(texts)) > 1:
            names.setdefault(texts, []).append(name)
    return [
        _Column("\n".join(titles), texts, [_ABSENT if text is None else escape(text) for text in texts], "setting")
        for texts, titles in names.items()
    ]


def _table_of_runs(name: str, runs: Sequence[Run], columns: Sequence[_Column]) -> str:
    head = _heading("Run", "") + "".join(_heading(column.title, column.kind) for column in columns)
    rows = [
        f'<tr data-focus="{index}">'
        f'<th><button class="name"><i class="swatch" data-run="{index}"></i>{escape(run.name)}</button></th>'
        + "".join(f'<td class="{column.kind}">{column.cells[index]}</td>' for column in columns)
        + "</tr>"
        for index, run in enumerate(runs)
    ]
    return _table(name, f"<thead><tr>{head}</tr></thead>", rows)


def _heading(title: str, kind: str) -> str:
    """Settings that share a column have a line each in its title, and any of them sorts it."""
    name = title.partition("\n")[0]
    return f'<th class="{kind}"><button data-sort="{escape(name)}">{_breakable(title)}</button></th>'


def _table(name: str, head: str, rows: Iterable[str]) -> str:
    return f'<div class="scroll"><table id="{name}">{head}<tbody>{"".join(rows)}</tbody></table></div>'


def _breakable(name: str) -> str:
    return escape(name).replace(".", ".<wbr>")


def _setting(settings: Mapping[str, Any], name: str) -> str | None:
    if name not in settings:
        return None
    value = settings[name]
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _status(run: Run) -> str:
    kind = run.status if run.status in _STATUSES else ""
    reason = f"<small>{escape(run.reason)}</small>" if run.reason and run.status != "finished" else ""
    return f'<span class="pill {kind}">{escape(run.status)}</span>{reason}'


def _compact(count: float) -> str:
    for suffix, size in (("T", 1e12), ("B", 1e9), ("M", 1e6)):
        if count >= size:
            return f"{count / size:.2f}{suffix}"
    return f"{count:,.0f}"


def _duration(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.1f} s"
    minutes, second = divmod(round(seconds), 60)
    return f"{minutes // 60} h {minutes % 60:02} min" if minutes >= 60 else f"{minutes} min {second:02} s"
