"""`stretto inspect`: shows how far a run has come, in memory that doesn't grow with its log."""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import closing
from tempfile import SpooledTemporaryFile
from typing import Annotated, Any, TypeGuard

import typer
from rich.filesize import decimal

from stretto.checkpoint.manifest import MILESTONE, is_frozen
from stretto.checkpoint.store import best_of, ranked
from stretto.cli.run_folder import DEFAULT_GOAL, CheckedCheckpoint, Goal, RunDir, RunFolder, dig
from stretto.errors import safe_message
from stretto.redaction import redact
from stretto.reporting.history import discards_of, rollbacks_of
from stretto.terminal import printable
from stretto.time.units import COUNTERS

_MOST_IN_MEMORY = 2**16


class _DiscardedSteps:
    """The steps that were discarded for one reason. A long list of them waits in a temporary file."""

    def __init__(self) -> None:
        self.count, self.last = 0, -1
        self._text = SpooledTemporaryFile(_MOST_IN_MEMORY, "w+")  # noqa: SIM115 (closed by `close`)

    def add(self, step: int) -> None:
        """Steps come in order, so one that is no later than the last is from a line that was read twice."""
        if step > self.last:
            self._text.write(f", {step}" if self.count else str(step))
            self.count, self.last = self.count + 1, step

    def json_pieces(self) -> Iterator[str]:
        self._text.seek(0)
        yield "["
        yield from iter(lambda: self._text.read(_MOST_IN_MEMORY), "")
        yield "]"

    def close(self) -> None:
        self._text.close()


class _LogSummary:
    """What `inspect` shows of a metrics log, gathered in one pass.

    Attributes:
        last: The last line.
        training: The latest of each training value. A phase that is seldom due is missing from most lines.
        evaluation: The numbers of the latest evaluation.
        best: The batch and the value of the first line with the best value of the goal's metric.
        discarded: The steps, by reason.
    """

    def __init__(self, goal: Goal) -> None:
        self._metric, self._sign = goal.metric, 1 if goal.mode == "min" else -1
        self.last: Mapping[str, Any] = {}
        self.training: dict[str, Any] = {}
        self.evaluation: dict[str, float] = {}
        self.best: tuple[float, float] | None = None
        self.discarded: defaultdict[str, _DiscardedSteps] = defaultdict(_DiscardedSteps)

    def add(self, line: Mapping[str, Any]) -> None:
        self.last, evaluation = line, {}
        for name, value in line.items():
            if name.startswith("train/"):
                self.training[name] = value
            elif name.startswith("eval/") and _is_finite(value):
                evaluation[name] = value
        self.evaluation = evaluation or self.evaluation
        batch, score = line.get("batch"), line.get(self._metric)
        if _is_finite(batch) and _is_finite(score) and (self.best is None or self._sign * (score - self.best[1]) < 0):
            self.best = batch, score
        for reason, steps in discards_of(line).items() if "discarded" in line else ():
            for step in sorted(steps):
                self.discarded[reason].add(step)

    def close(self) -> None:
        for steps in self.discarded.values():
            steps.close()


def inspect(
    run_dir: RunDir, as_json: Annotated[bool, typer.Option("--json", help="Print the same as one JSON object.")] = False
) -> None:
    """Show a run's status, progress, best score and checkpoints.

    Each checkpoint is checked for damage. You can use it while the run is still training.
    """
    folder = RunFolder(run_dir)
    with folder.reading():
        goal = folder.goal()
    with closing(_LogSummary(goal or DEFAULT_GOAL)) as log:
        with folder.reading():
            summary = redact(_summary(folder, goal, log))
        if as_json:
            for piece in _json_pieces(summary):
                typer.echo(piece, nl=False)
            return
        for label, text in _rows(summary):
            typer.echo(f"{label:<13}" + printable(safe_message(text).replace("\n", " ")))


def _json_pieces(summary: dict[str, Any]) -> Iterator[str]:
    """The discarded steps come last, and are streamed, because there may be millions."""
    others = {key: value for key, value in summary.items() if key != "discarded"}
    yield json.dumps(others, indent=2).removesuffix("\n}") + ',\n  "discarded": {'
    for index, (reason, steps) in enumerate(summary["discarded"].items()):
        yield ", " * bool(index) + f"{json.dumps(redact(reason))}: "
        yield from steps.json_pieces()
    yield "}\n}\n"


def _summary(folder: RunFolder, goal: Goal | None, log: _LogSummary) -> dict[str, Any]:
    facts = folder.facts()
    for line in folder.lines():
        log.add(line)
    checkpoints = folder.checkpoints()
    status, reason = facts.get("status"), facts.get("reason")
    if not isinstance(status, str):
        status, reason = "unknown", "run.json is missing or damaged"
    return {
        "run_dir": str(folder.place),
        "status": status,
        "reason": reason,
        "progress": _progress(log.last, checkpoints),
        "max_duration": dig(facts, "settings", "max_duration"),
        "config": dig(facts, "settings", "config") or {},
        "resumes": len(facts["resumes"]) if isinstance(facts.get("resumes"), list) else 0,
        "discarded": log.discarded,
        "rollbacks": rollbacks_of(facts),
        "metrics": _numbers(log.training) | log.evaluation,
        "best": _best(goal, checkpoints, log),
        "kept_best": _kept_best(goal, dig(folder.policy(), "keep_best"), checkpoints),
        "checkpoints": [_described(saved) for saved in checkpoints],
        "set_aside": folder.set_aside(),
    }


def _numbers(line: Mapping[str, Any]) -> dict[str, float]:
    return {name: value for name, value in line.items() if _is_finite(value)}


def _progress(line: Mapping[str, Any], checkpoints: list[CheckedCheckpoint]) -> dict[str, float | None]:
    """The last metrics line's counters. If a checkpoint is further on than the log, only its step is known."""
    counters, saved = _numbers(line), max((saved.manifest.batch for saved in checkpoints if saved.manifest), default=0)
    if saved > counters.get("batch", -1):
        counters = {"batch": saved}
    return {name: counters.get(name) for name in COUNTERS}


def _best(goal: Goal | None, checkpoints: list[CheckedCheckpoint], log: _LogSummary) -> Any:
    """The best checkpoint by the run's own metric. A run that keeps none has its lowest logged `eval/loss`."""
    metric, mode = goal or DEFAULT_GOAL
    manifests = {saved.name: saved.manifest for saved in checkpoints if saved.manifest}
    names = {manifest.batch: name for name, manifest in manifests.items() if metric in manifest.metrics}
    scored = [{"batch": batch, **manifests[name].metrics} for batch, name in names.items()]
    logged = [{"batch": log.best[0], metric: log.best[1]}] if log.best else []
    candidates = map(_numbers, scored if goal and scored else [*logged, *scored])
    scores = {str(values["batch"]): values[metric] for values in candidates if {"batch", metric} <= values.keys()}
    if (best := best_of(scores, mode)) is None:
        return None
    batch = int(float(best))
    return {"metric": metric, "mode": mode, "value": scores[best], "batch": batch, "checkpoint": names.get(batch)}


def _kept_best(goal: Goal | None, keep_best: Any, checkpoints: list[CheckedCheckpoint]) -> list[str]:
    """The names of the checkpoints that the run keeps for their scores, best first."""
    if goal is None:
        return []
    results = {saved.name: saved.manifest.metrics for saved in checkpoints if saved.manifest}
    scores = {name: metrics[goal.metric] for name, metrics in results.items() if _is_finite(metrics.get(goal.metric))}
    return ranked(scores, goal.mode)[: keep_best if type(keep_best) is int else 1]


def _described(saved: CheckedCheckpoint) -> dict[str, Any]:
    manifest = saved.manifest
    return {
        "name": saved.name,
        "batch": manifest and manifest.batch,
        "bytes": manifest and sum(file["bytes"] for file in manifest.files.values()),
        "shared_bytes": manifest and sum(file["bytes"] for name, file in manifest.files.items() if is_frozen(name)),
        "metrics": _numbers(dict(manifest.metrics)) if manifest else {},
        "milestone": manifest is not None and MILESTONE in manifest.files,
        "verifies": saved.problem is None,
        "problem": saved.problem,
    }


def _rows(summary: dict[str, Any]) -> Iterator[tuple[str, str]]:
    best = summary["best"]
    yield "Run", summary["run_dir"]
    yield "Status", summary["status"] + (f": {summary['reason']}" if summary["reason"] else "")
    whole = {name: round(value or 0) for name, value in summary["progress"].items()}
    counters = (f"{name} {value:,}" for name, value in whole.items() if value or name == "batch")
    yield "Progress", ", ".join(counters) + (f" (to {summary['max_duration']})" if summary["max_duration"] else "")
    if summary["config"]:
        yield "Config", json.dumps(summary["config"], ensure_ascii=False)
    if summary["resumes"]:
        yield "Resumes", str(summary["resumes"])
    for index, (reason, steps) in enumerate(summary["discarded"].items()):
        yield "" if index else "Discarded", f"{steps.count:,} step(s): {reason}, last at batch {steps.last:,}"
    for index, rollback in enumerate(summary["rollbacks"]):
        went = f"back to batch {rollback['to']:,}, and on to batch {rollback['skip_until']:,} of the data"
        yield "" if index else "Rollbacks", f"{rollback['reason']} at batch {rollback['began']:,}: {went}"
    if summary["metrics"]:
        yield "Latest", ", ".join(f"{name} {value:.6g}" for name, value in summary["metrics"].items())
    if best:
        yield "Best", f"{best['metric']} {best['value']:.6g} ({best['mode']}), at batch {best['batch']:,}"
    rows = [_checkpoint_row(saved, best, summary["kept_best"]) for saved in summary["checkpoints"]]
    rows += [f"{name}  damaged, and set aside by a resume" for name in summary["set_aside"]]
    for index, row in enumerate(rows or ["none"]):
        yield "" if index else "Checkpoints", row


def _checkpoint_row(checkpoint: dict[str, Any], best: Any, kept_best: list[str]) -> str:
    if not checkpoint["verifies"]:
        return f"{checkpoint['name']}  DOES NOT VERIFY: {checkpoint['problem']}"
    name = checkpoint["name"]
    mark = "  best" if best and name == best["checkpoint"] else ""
    if name in kept_best and len(kept_best) > 1:
        score = f"{best['metric']} {checkpoint['metrics'][best['metric']]:.6g}"
        mark = f"  best {kept_best.index(name) + 1} of {len(kept_best)}: {score}"
    mark += "  milestone" if checkpoint["milestone"] else ""
    shared = checkpoint["shared_bytes"]
    size = decimal(checkpoint["bytes"] - shared) + (f" + {decimal(shared)} shared" if shared else "")
    return f"{checkpoint['name']}  verifies  {size}" + mark


def _is_finite(value: Any) -> TypeGuard[float]:
    return type(value) in (int, float) and abs(value) < 1e308
