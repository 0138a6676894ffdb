"""What a logger writes, and what it writes to."""

import math
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Self

Outcome = Literal["finished", "stopped", "failed"]


class Row(NamedTuple):
    """The numbers of a metrics line, and the wall-clock time at which it was taken."""

    batch: int
    values: dict[str, float]
    time: float

    @classmethod
    def of(cls, line: Mapping[str, Any]) -> Self:
        values = {
            name: math.nan if value is None else value
            for name, value in line.items()
            if name != "batch" and isinstance(value, int | float | None)
        }
        return cls(line["batch"], values, time.time())

    def without(self, earlier: Self | None) -> Self:
        """What is logged at `FIT_END` makes a second line for the last batch. A tracker needs only the new names."""
        if earlier is None or earlier.batch != self.batch:
            return self
        return self._replace(values={name: value for name, value in self.values.items() if name not in earlier.values})


@dataclass(frozen=True)
class Start:
    """Where a fit begins.

    Attributes:
        identity: Made up when the run first starts, and the same after every resume.
        name: That of the run's folder, if it has one.
        settings: As `run.json` has them.
        logged: The batch of the last line that still counts. Later ones are about to be trained again.
        delivered: The batch of the last line known to have been sent, if any fit has saved it.
    """

    identity: str
    name: str | None
    settings: dict[str, Any]
    logged: int
    delivered: int | None


class Destination:
    """One fit's connection to a tracker. It may block or fail: a failed `open` or `send` is tried again."""

    def open(self, start: Start) -> int:
        """Begin or continue the run. Returns the last batch that the tracker holds; only later ones will be sent."""
        raise NotImplementedError

    def send(self, rows: Sequence[Row]) -> None:
        raise NotImplementedError

    def close(self, outcome: Outcome) -> None:
        """Tell the tracker how the fit ended."""

    def abandon(self) -> None:
        """Let go of everything at once. Unlike the others, it is called from the training thread."""
