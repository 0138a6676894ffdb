"""Which metric decides between the runs, and their order by it."""

from collections import Counter
from collections.abc import Sequence
from difflib import get_close_matches

from stretto.cli.report.runs import Goal, Run
from stretto.errors import ConfigError


def choose_goal(runs: Sequence[Run], metric: str | None, mode: str | None) -> Goal | None:
    """The one asked for, else the `best=` that most runs have, else the lowest `eval/loss`."""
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
        return Goal("eval/loss", mode or "min") if "eval/loss" in names else None
    if mode is None and "loss" not in metric.split("/"):
        raise ConfigError(f"No run says whether {metric!r} should be low or high. Add --mode min or --mode max.")
    return Goal(metric, mode or "min")


def ranked(runs: Sequence[Run], goal: Goal | None) -> list[Run]:
    """The best first, and last those that have no value."""

    def place(run: Run) -> tuple[bool, float]:
        best = run.best(goal)
        return (True, 0) if best is None or goal is None else (False, best[1] if goal.mode == "min" else -best[1])

    return sorted(runs, key=place)
