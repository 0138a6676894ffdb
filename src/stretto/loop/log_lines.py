"""Writes the lines of the metrics log during `fit`, and shows them on the display and to the callbacks."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from stretto.run.run import Run


def write_line(run: Run, results: dict[str, float] | None) -> dict[str, Any]:
    """The log keeps its values until the line is written, so a failure here loses none of them."""
    metrics = run.step.metrics
    _write(run, line := run.log.line(results, None if metrics is None else metrics.results()))
    run.log.clear()
    if metrics is not None:
        metrics.clear()
    return line


def report_line(run: Run, line: dict[str, Any]) -> None:
    """Show a line that has been written, and raise if it tells that the run has stopped learning."""
    _show(run, line)
    if "discarded" in line:  # Weights that are not finite spoil every gradient, and are then the cause to report.
        run.finite.check_training_weights()
    if report := run.log.report_discards(line):
        run.progress.note(report)
    run.log.check_something_was_learnt()


def write_provisional_line(run: Run, results: dict[str, float] | None = None) -> None:
    """Show what was gathered since the last line. A run that carries on takes it back, to log as if unbroken."""
    gathered, metrics = run.log.state_dict(), run.step.metrics
    if run.log.has_news or results is not None:
        scored = None if metrics is None else metrics.state_dict()
        try:
            with _taken_back(run):
                report_line(run, write_line(run, results))
        finally:
            run.log.load_state_dict(gathered)
            if metrics is not None:
                metrics.load_state_dict(scored)


def write_bare_line(run: Run, results: dict[str, float]) -> None:
    """A provisional line with only an evaluation's results, which needs no other process."""
    with _taken_back(run):
        _write(run, line := run.log.bare_line(results))
        _show(run, line)


def _write(run: Run, line: dict[str, Any]) -> None:
    if run.files is not None:
        run.files.write(line)


def _show(run: Run, line: dict[str, Any]) -> None:
    run.progress.update(line)
    run.plugins.share_line(line)


@contextmanager
def _taken_back(run: Run) -> Iterator[None]:
    """A line that is written inside it does not count, so a run that carries on writes over it."""
    length = 0 if run.files is None else run.files.length
    try:
        yield
    finally:
        if run.files is not None:
            run.files.length = length
