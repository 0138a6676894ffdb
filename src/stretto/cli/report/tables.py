"""The page's tables, as HTML. Every piece of a user's text is escaped here."""

import json
from collections.abc import Iterable, Mapping, Sequence
from html import escape
from typing import Any, NamedTuple

from stretto.cli.report.runs import Run
from stretto.cli.run_folder import Goal
from stretto.reporting.readout import TRAINING_LOSS, number_text

_MOST_RESULTS, _MOST_SETTINGS = 3, 5
_STATUSES = ("running", "finished", "stopped", "failed", "killed")
# These seldom explain a result, so they are the last to get a column.
_INCIDENTAL = ("callbacks", "checkpoints", "metrics", "log_interval", "eval_interval", "eval_batch_size", "versions")


class _Column(NamedTuple):
    """`cells` are HTML, one for each run."""

    title: str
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
    names = dict.fromkeys(name for run in runs for name in run.curves)
    results = [*filter(TRAINING_LOSS.fullmatch, names), *(name for name in names if name.startswith("eval/"))]
    results.sort(key=lambda name: goal is None or name != goal.metric)
    bests = [run.best(goal) for run in runs]
    values = [number_text(best[1]) if best else "" for best in bests]
    columns = [
        _Column("Status", [_status(run) for run in runs], "status"),
        _Column(f"Best {goal and goal.metric}", values, "number best"),
        _Column("At batch", [f"{best[0][0]:,.0f}" if best else "" for best in bests]),
        *_differing(runs)[:_MOST_SETTINGS],
        *(_Column(f"Last {name}", [_latest(run, name) for run in runs]) for name in results[:_MOST_RESULTS]),
        _Column("Batches", [f"{run.end[0]:,.0f}" for run in runs]),
        _Column("Samples", [_compact(run.end[1]) for run in runs]),
        _Column("Tokens", [_compact(run.end[2]) if run.end[2] else "" for run in runs]),
        _Column("Time", [_duration(run.end[3]) for run in runs]),
        _Column("Resumes", [_total(run.resumes.counted()) for run in runs]),
        _Column("Discarded", [_total(run.discards.counted()) for run in runs]),
        _Column("Skipped", [_total(run.skips.counted()) for run in runs]),
        _Column("Rollbacks", [_total(run.rollbacks.counted()) for run in runs]),
    ]
    labels = [f"<label>{_switch(index)}{_swatch(index)}{escape(run.name)}</label>" for index, run in enumerate(runs)]
    return _table_of_runs("runs", labels, [column for column in columns if any(column.cells)])


def settings(runs: Sequence[Run]) -> str:
    """The settings that differ, if the summary had no room for all; and folded away, those that the runs share."""
    sections = []
    if len(differing := _differing(runs)) > _MOST_SETTINGS:
        labels = [f"{_swatch(index)}{escape(run.name)}" for index, run in enumerate(runs)]
        table = _table_of_runs("differing", labels, differing)
        sections.append(f'<section class="card"><h2>Settings that differ</h2>{table}</section>')
    shared = {name: values[0] for name, values in _setting_values(runs).items() if len(set(values)) == 1}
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


def _setting_values(runs: Sequence[Run]) -> dict[str, tuple[str, ...]]:
    """Each run's value of each setting, the config first."""
    names = dict.fromkeys(name for run in runs for name in run.settings)
    order = sorted(names, key=lambda name: (not name.startswith("config."), name.partition(".")[0] in _INCIDENTAL))
    return {name: tuple(_setting(run.settings, name) for run in runs) for name in order}


def _differing(runs: Sequence[Run]) -> list[_Column]:
    """Settings with the same values, such as a rate in the config and in the optimizer, share a column."""
    names: dict[tuple[str, ...], list[str]] = {}
    for name, values in _setting_values(runs).items():
        if len(set(values)) > 1:
            names.setdefault(values, []).append(name)
    return [_Column("\n".join(titles), [*map(escape, values)], "setting") for values, titles in names.items()]


def _table_of_runs(name: str, labels: Sequence[str], columns: Sequence[_Column]) -> str:
    head = "".join(f'<th class="{kind}">{_breakable(title)}</th>' for title, _, kind in columns)
    rows = [
        f'<tr data-focus="{index}"><th>{label}</th>'
        + "".join(
            f'<td class="{kind}" data-title="{escape(title)}">{cells[index]}</td>' for title, cells, kind in columns
        )
        + "</tr>"
        for index, label in enumerate(labels)
    ]
    return _table(name, f"<thead><tr><th>Run</th>{head}</tr></thead>", rows)


def _table(name: str, head: str, rows: Iterable[str]) -> str:
    return f'<div class="scroll"><table id="{name}">{head}<tbody>{"".join(rows)}</tbody></table></div>'


def _breakable(name: str) -> str:
    return escape(name).replace(".", ".<wbr>")


def _setting(settings: Mapping[str, Any], name: str) -> str:
    value = settings.get(name, "\N{EN DASH}")
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _switch(index: int) -> str:
    return f'<input type="checkbox" checked id="run-{index}">'


def _swatch(index: int) -> str:
    return f'<i class="swatch" data-run="{index}"></i>'


def _status(run: Run) -> str:
    kind = run.status if run.status in _STATUSES else ""
    reason = f"<small>{escape(run.reason)}</small>" if run.reason and run.status != "finished" else ""
    return f'<span class="pill {kind}">{escape(run.status)}</span>{reason}'


def _latest(run: Run, name: str) -> str:
    return number_text(run.curves[name].latest) if name in run.curves else ""


def _total(marks: Iterable[tuple[object, int]]) -> str:
    total = sum(count for _, count in marks)
    return f"{total:,}" if total else ""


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
