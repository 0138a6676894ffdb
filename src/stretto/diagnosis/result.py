"""What a diagnosis finds, and how it prints."""

from dataclasses import dataclass
from typing import Any

_SHOWN = 5


@dataclass(frozen=True)
class Sample:
    """One sample of a step that was diagnosed.

    Attributes:
        dataset_index: The sample's index in the loader's dataset. It is None for a stream or a list of batches.
        loss: The sample's own loss, added up over the phases that ran. It is None if the loss can't be computed for one
            sample alone.
        process: The rank of the process that loaded the sample.
        row: The sample's position in that process's batch.
    """

    dataset_index: Any
    loss: float | None
    process: int
    row: int


@dataclass(frozen=True, repr=False)
class Diagnosis:
    """What `Trainer.diagnose` found in one step. Print it for a report.

    Attributes:
        step: The number of the step, counted from 1 as in the log.
        loss: The step's loss, added up over the phases that ran.
        applied: Whether the step updated the weights.
        samples: The step's samples, with the highest loss first.
        first_non_finite: The name of the first module that gave NaN or infinity in the forward pass or, if none did, in
            the backward pass. `"<model>"` stands for the model's own `forward`, and `"<loss>"` for the loss. It is None
            if the loss and the gradients are finite.
        gradient_norms: Each parameter's gradient norm before any clipping, by name, with the largest first.
        matches_log: Whether running the step again gave exactly the losses in the log. It is None if the log has no
            line for this step.
        notes: Other findings, as sentences.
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
