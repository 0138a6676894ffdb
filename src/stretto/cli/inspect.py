"""`stretto inspect`: where a run stands."""

import json
from collections.abc import Iterator, Mapping
from contextlib import closing
from typing import Annotated, Any

import typer
from rich.filesize import decimal

from stretto.checkpoint.manifest import MILESTONE, is_frozen
from stretto.checkpoint.store import best_of
from stretto.cli.log_summary import LogSummary, is_number
from stretto.cli.run_folder import RunFolder, Saved, dig
from stretto.errors import safe_message
from stretto.redaction import redact
from stretto.reporting.history import rollbacks_of
from stretto.terminal import printable
from stretto.time.units import COUNTERS

_DEFAULT_GOAL = ("eval/loss", "min")

RunDir = Annotated[str, typer.Argument(metavar="RUN_DIR", help="A run's folder: a path or an fsspec URL.")]


def inspect(
    run_dir: RunDir, as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False
) -> None:
    """Show a run's progress, its best score, why it stopped, and whether each checkpoint verifies."""
    folder = RunFolder(run_dir)
    with folder.reading():
        policy = folder.best_policy()
    with closing(LogSummary(*policy or _DEFAULT_GOAL)) as log:
        with folder.reading():
            summary = redact(_summary(folder, policy, log))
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


def _summary(folder: RunFolder, policy: tuple[str, str] | None, log: LogSummary) -> dict[str, Any]:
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
        "best": _best(policy, checkpoints, log),
        "checkpoints": [_described(each) for each in checkpoints],
        "set_aside": folder.set_aside(),
    }


def _numbers(line: Mapping[str, Any]) -> dict[str, float]:
    return {name: value for name, value in line.items() if is_number(value)}


def _progress(line: Mapping[str, Any], checkpoints: list[Saved]) -> dict[str, float | None]:
    """The last metrics line's counters. If a checkpoint is further on than the log, only its step is known."""
    counters, saved = _numbers(line), max((each.manifest.batch for each in checkpoints if each.manifest), default=0)
    if saved > counters.get("batch", -1):
        counters = {"batch": saved}
    return {name: counters.get(name) for name in COUNTERS}


def _best(policy: tuple[str, str] | None, checkpoints: list[Saved], log: LogSummary) -> Any:
    """The best checkpoint by the run's own metric. A run that keeps none has its lowest logged `eval/loss`."""
    metric, mode = policy or _DEFAULT_GOAL
    kept = {each.manifest.batch: each for each in checkpoints if each.manifest and metric in each.manifest.metrics}
    scored = [{"batch": batch, **each.manifest.metrics} for batch, each in kept.items() if each.manifest]
    logged = [{"batch": log.best[0], metric: log.best[1]}] if log.best else []
    candidates = map(_numbers, scored if policy and scored else [*logged, *scored])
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
        yield "" if index else "Discarded", f"{steps.count:,} step(s): {reason}, last at batch {steps.last:,}"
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
