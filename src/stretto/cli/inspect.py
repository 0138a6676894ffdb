"""`stretto inspect`: where a run stands."""

import json
from collections.abc import Iterator
from typing import Annotated, Any

import typer
from rich.filesize import decimal

from stretto.checkpoint.manifest import MILESTONE, is_frozen
from stretto.checkpoint.store import best_of
from stretto.cli.run_folder import RunFolder, Saved, dig
from stretto.reporting.history import discards_of, rollbacks_of
from stretto.time.units import COUNTERS

RunDir = Annotated[str, typer.Argument(metavar="RUN_DIR", help="A run's folder: a path or an fsspec URL.")]


def inspect(
    run_dir: RunDir, as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False
) -> None:
    """Show a run's progress, its best score, why it stopped, and whether each checkpoint verifies."""
    folder = RunFolder(run_dir)
    with folder.reading():
        summary = _summary(folder)
    if as_json:
        typer.echo(json.dumps(summary, indent=2))
        return
    for label, text in _rows(summary):
        typer.echo(f"{label:<13}" + "".join(each if each.isprintable() else " " for each in text))


def _summary(folder: RunFolder) -> dict[str, Any]:
    facts, lines, checkpoints = folder.facts(), list(folder.lines()) or [{}], folder.checkpoints()
    status, reason = facts.get("status"), facts.get("reason")
    if not isinstance(status, str):
        status, reason = "unknown", "run.json is missing or damaged"
    # A phase that is seldom due is missing from most lines.
    training = {name: value for line in lines for name, value in line.items() if name.startswith("train/")}
    evaluations = (_numbers(line, "eval/") for line in reversed(lines))
    return {
        "run_dir": str(folder.place),
        "status": status,
        "reason": reason,
        "progress": _progress(lines[-1], checkpoints),
        "max_duration": dig(facts, "settings", "max_duration"),
        "config": dig(facts, "settings", "config") or {},
        "resumes": len(facts["resumes"]) if isinstance(facts.get("resumes"), list) else 0,
        "discarded": _discarded(lines),
        "rollbacks": rollbacks_of(facts),
        "metrics": _numbers(training) | next(filter(None, evaluations), {}),
        "best": _best(folder.best_policy(), checkpoints, lines),
        "checkpoints": [_described(each) for each in checkpoints],
        "set_aside": folder.set_aside(),
    }


def _numbers(line: dict[str, Any], prefix: str = "") -> dict[str, float]:
    numbers = {name: value for name, value in line.items() if type(value) in (int, float) and abs(value) < 1e308}
    return {name: value for name, value in numbers.items() if name.startswith(prefix)}


def _discarded(lines: list[dict[str, Any]]) -> dict[str, list[int]]:
    steps: dict[str, set[int]] = {}
    for line in lines:
        for reason, listed in discards_of(line).items():
            steps.setdefault(reason, set()).update(listed)
    return {reason: sorted(listed) for reason, listed in steps.items() if listed}


def _progress(line: dict[str, Any], checkpoints: list[Saved]) -> dict[str, float | None]:
    """The last metrics line's counters. If a checkpoint is further on than the log, only its step is known."""
    counters, saved = _numbers(line), max((each.manifest.batch for each in checkpoints if each.manifest), default=0)
    if saved > counters.get("batch", -1):
        counters = {"batch": saved}
    return {name: counters.get(name) for name in COUNTERS}


def _best(policy: tuple[str, str] | None, checkpoints: list[Saved], lines: list[dict[str, Any]]) -> Any:
    """The best checkpoint by the run's own metric. A run that keeps none has its lowest logged `eval/loss`."""
    metric, mode = policy or ("eval/loss", "min")
    kept = {each.manifest.batch: each for each in checkpoints if each.manifest and metric in each.manifest.metrics}
    scored = [{"batch": batch, **each.manifest.metrics} for batch, each in kept.items() if each.manifest]
    candidates = map(_numbers, scored if policy and scored else [*lines, *scored])
    scores = {str(each["batch"]): each[metric] for each in candidates if {"batch", metric} <= each.keys()}
    if (best := best_of(scores, mode)) is None:
        return None
    batch = int(float(best))
    name = kept[batch].name if batch in kept else None
    return {"metric": metric, "mode": mode, "value": scores[best], "batch": batch, "checkpoint": name}


def _described(saved: Saved) -> dict[str, Any]:
    manifest = saved.manifest
    return {
        "name": saved.name,
        "batch": manifest and manifest.batch,
        "bytes": manifest and sum(each["bytes"] for each in manifest.files.values()),
        "shared_bytes": manifest and sum(each["bytes"] for name, each in manifest.files.items() if is_frozen(name)),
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
        yield "" if index else "Discarded", f"{len(steps):,} step(s): {reason}, last at batch {steps[-1]:,}"
    for index, each in enumerate(summary["rollbacks"]):
        went = f"back to batch {each['to']:,}, and on to batch {each['skip_until']:,} of the data"
        yield "" if index else "Rollbacks", f"{each['reason']} at batch {each['began']:,}: {went}"
    if summary["metrics"]:
        yield "Latest", ", ".join(f"{name} {value:.6g}" for name, value in summary["metrics"].items())
    if best:
        yield "Best", f"{best['metric']} {best['value']:.6g} ({best['mode']}), at batch {best['batch']:,}"
    rows = [_checkpoint_row(each, best and best["checkpoint"]) for each in summary["checkpoints"]]
    rows += [f"{name}  damaged, and set aside by a resume" for name in summary["set_aside"]]
    for index, row in enumerate(rows or ["none"]):
        yield "" if index else "Checkpoints", row


def _checkpoint_row(checkpoint: dict[str, Any], best: str | None) -> str:
    if not checkpoint["verifies"]:
        return f"{checkpoint['name']}  DOES NOT VERIFY: {checkpoint['problem']}"
    mark = "  best" if checkpoint["name"] == best else ""
    mark += "  milestone" if checkpoint["milestone"] else ""
    shared = checkpoint["shared_bytes"]
    size = decimal(checkpoint["bytes"] - shared) + (f" + {decimal(shared)} shared" if shared else "")
    return f"{checkpoint['name']}  verifies  {size}" + mark
