"""What `stretto inspect` needs of a log, gathered in one pass and in memory that doesn't grow with the log."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from tempfile import SpooledTemporaryFile
from typing import Any, TypeGuard

from stretto.reporting.history import discards_of

_MOST_IN_MEMORY = 2**16


class Steps:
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


class LogSummary:
    """
    Attributes:
        last: The last line.
        training: The latest of each training value. A phase that is seldom due is missing from most lines.
        evaluation: The numbers of the latest evaluation.
        best: The batch and the value of the first line with the best value of `metric`.
        discarded: The steps, by reason.
    """

    def __init__(self, metric: str, mode: str) -> None:
        self._metric, self._sign = metric, 1 if mode == "min" else -1
        self.last: Mapping[str, Any] = {}
        self.training: dict[str, Any] = {}
        self.evaluation: dict[str, float] = {}
        self.best: tuple[float, float] | None = None
        self.discarded: defaultdict[str, Steps] = defaultdict(Steps)

    def add(self, line: Mapping[str, Any]) -> None:
        self.last, evaluation = line, {}
        for name, value in line.items():
            if name.startswith("train/"):
                self.training[name] = value
            elif name.startswith("eval/") and is_number(value):
                evaluation[name] = value
        self.evaluation = evaluation or self.evaluation
        batch, score = line.get("batch"), line.get(self._metric)
        if is_number(batch) and is_number(score) and (self.best is None or self._sign * (score - self.best[1]) < 0):
            self.best = batch, score
        for reason, steps in discards_of(line).items() if "discarded" in line else ():
            for step in sorted(steps):
                self.discarded[reason].add(step)

    def close(self) -> None:
        for steps in self.discarded.values():
            steps.close()


def is_number(value: Any) -> TypeGuard[float]:
    return type(value) in (int, float) and abs(value) < 1e308
