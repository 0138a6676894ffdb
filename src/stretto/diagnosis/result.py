"""What a diagnosis finds, and how it prints."""

from dataclasses import dataclass
from typing import Any

_SHOWN = 5


@dataclass(frozen=True)
class Sample:
    """One sample of a diagnosed step: where it came from, and its own loss.

    Attributes:
        dataset_index: Its index in the loader's dataset. None for a stream, or for batches that come ready made.
        loss: Its own loss, added up over the phases that were due. None if it can't be scored alone.
        process: The one that drew it.
        row: Its place in that process's batch.
    """

    dataset_index: Any
    loss: float | None
    process: int
    row: int


@dataclass(frozen=True, repr=False)
class Diagnosis:
    """What `Trainer.diagnose` found in one step, which prints as a report.

    Attributes:
        step: The step, counted from 1 as in the log.
        loss: Its loss, added up over the phases that were due.
        applied: Whether an update was made.
        samples: Its samples, worst first.
        first_non_finite: The first module to give NaN or infinity, in the forward pass or else the backward pass.
            `"<model>"` is the model's own code and `"<loss>"` the loss. None if the loss and gradients are finite.
        gradient_norms: By parameter, largest first, before any clipping.
        matches_log: Whether the rerun gave exactly the logged losses. None if the log has no line for this step.
        notes: What else there is to know, in sentences.
    """

    step: int
    loss: float
    applied: bool
    samples: list[Sample]
    first_non_finite: str | None
    gradient_norms: dict[str, float]
    matches_log: bool | None
    notes: list[str]

    def __repr__(self) -> str:
        outcome = "the update was made" if self.applied else "no update was made"
        several = any(sample.process for sample in self.samples)
        samples = [(_label(sample, several), sample.loss) for sample in self.samples]
        return "\n".join(
            [
                f"Step {self.step}: loss {self.loss:.5g}, and {outcome}.",
                *self.notes,
                *_table("Worst samples", "loss", samples),
                *_table("Largest gradients", "norm", list(self.gradient_norms.items())),
            ]
        )


def _label(sample: Sample, several: bool) -> str:
    if sample.dataset_index is not None:
        return f"index {sample.dataset_index!r}"
    return f"row {sample.row}" + f" of process {sample.process}" * several


def _table(title: str, column: str, rows: list[tuple[str, Any]]) -> list[str]:
    if not rows:
        return []
    title += f", of {len(rows):,}" * (len(rows) > _SHOWN)
    shown = [(title, column), *((f"  {name}", "?" if v is None else f"{v:.5g}") for name, v in rows[:_SHOWN])]
    width = max(len(name) for name, _ in shown)
    return ["", *(f"{name:<{width}}{value:>13}" for name, value in shown)]
