"""Chooses the images and tables that the page holds, and lays them out as the data that `media.js` shows."""

import base64
import json
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from stretto.cli.report.runs import Goal, Run
from stretto.reporting.history import as_table

_MOST_BYTES, _MOST_STEPS, _MOST_FILES = 40 * 2**20, 50, 1000
_MOST_ROWS = 100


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
    """The last step and the best one whatever they weigh, and then as many others as there is room for."""
    steps, best = sorted(entries), run.best(goal)
    best_step = None if best is None else best[0][0]
    wanted = [step for step in steps if step in (steps[-1], best_step)]
    frames: list[dict[str, Any]] = []
    room = share * _MOST_BYTES
    for step in dict.fromkeys([*wanted, *_ever_finer(steps)]):
        if step not in wanted and (room <= 0 or len(frames) >= min(_MOST_STEPS, share * _MOST_FILES)):
            break
        entry = entries[step]
        frames.append({"step": step, "best": step == best_step, "count": entry["count"], **_contents(run, entry)})
        room -= len(json.dumps(frames[-1]))
    return sorted(frames, key=lambda frame: frame["step"])


def _ever_finer(steps: Sequence[int]) -> Iterator[int]:
    """In an order of which any beginning is spread over the whole run."""
    yield steps[0]
    gaps = deque([(0, len(steps) - 1)])
    while gaps:
        low, high = gaps.popleft()
        if high - low > 1:
            yield steps[middle := (low + high) // 2]
            gaps += [(low, middle), (middle, high)]


def _contents(run: Run, entry: Mapping[str, Any]) -> dict[str, Any]:
    """Nothing, if the file is lost or damaged."""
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
