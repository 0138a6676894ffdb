"""The lines that a run logged, which a rerun follows and is checked against."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from stretto.checkpoint.rollbacks import RollbackRecords
from stretto.reporting.history import recorded_lines
from stretto.storage import Place
from stretto.time import Clock, Interval

Line = Mapping[str, Any]

_ROUNDING = 1e-3


def lines_between(folder: Place | None, start: int, step: int) -> dict[int, Line]:
    """By step, the lines after `start`, up to the first that covers `step`."""
    lines: dict[int, Line] = {}
    if folder is not None:
        with folder.explaining(f"The log in '{folder}' can't be read"):
            for line in recorded_lines(folder, without=RollbackRecords(folder).abandoned_lines()):
                if line is not None and line["batch"] > start:
                    lines[line["batch"]] = line
                    if line["batch"] >= step:
                        break
    return lines


class AsRecorded(Interval):
    """Due after `steps`, as far as the log goes. The wall clock or a callback may have chosen them."""

    def __init__(self, usual: Interval, clock: Clock, steps: Collection[int], until: int) -> None:
        super().__init__(usual.period, clock)
        self._steps, self._until = steps, until

    def due(self) -> bool:
        usually, step = super().due(), self._clock.timer.counts.batch
        return step in self._steps if step <= self._until else usually


def compare(
    recorded: Mapping[int, Line], rerun: Mapping[int, Line], step: int, losses: Sequence[str]
) -> tuple[bool | None, str]:
    """Whether the rerun gave what was logged, and that in a sentence."""
    steps, names = sorted(recorded.keys() & rerun.keys()), ("sample", "token", "discarded_steps", *losses)
    pairs = [(at, name, recorded[at].get(name), rerun[at].get(name)) for at in steps for name in names]
    if unequal := [(at, name, was, now) for at, name, was, now in pairs if was != now]:
        serious = [each for each in unequal if not _is_rounding(*each[2:])]
        at, name, was, now = (serious or unequal)[0]
        where = f"at step {at}, {name} was {was} and is now {now}"
        if not serious:
            return False, f"The rerun is within {_ROUNDING:.1%} of the log, but not exact: {where}."
        return False, (
            f"The rerun DIFFERS from the log: {where}. So this may not be what happened. Check that the code, data, "
            "device and number of processes are the run's; if they are, suspect a kernel that varies, or the hardware."
        )
    if not steps or steps[-1] < step:
        so_far = f"The rerun matches the log up to step {steps[-1]}, but there" if steps else "There"
        return None, f"{so_far} is no logged loss to check this step against."
    return True, f"The rerun matches the log exactly, up to step {steps[-1]}."


def _is_rounding(was: object, now: object) -> bool:
    return isinstance(was, float) and isinstance(now, float) and math.isclose(was, now, rel_tol=_ROUNDING)
