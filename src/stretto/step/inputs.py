"""What a step takes and gives."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch.optim import Optimizer

from stretto.objective.objective import Objective
from stretto.objective.weighting import LossSums, Microbatch, Totals
from stretto.plugins.dispatch import StepEvents
from stretto.state import Current
from stretto.step.batches import Filler
from stretto.step.compiled import Calls
from stretto.time import Time


@dataclass(frozen=True, slots=True, eq=False)
class StepPhase:
    """An objective, the way that it is called, and the optimizers that it moves if the gate lets it.

    A run that was given no phases has one, with no name, which runs on every batch and trains every parameter.
    """

    objective: Objective
    calls: Calls
    optimizers: Sequence[Optimizer]
    name: str | None = None
    every: Time | None = None
    start: Time | None = None


class StepInputs(NamedTuple):
    """All that the host works out for a step. Each count, and each share of mixed targets, may be a device tensor.

    So may the rates, which are set beforehand in the optimizers' own groups, where plug-ins see and change them.

    Attributes:
        batch: This process's whole share, or None.
        parts: The `grad_accum` that it was split by.
        totals: What each microbatch is weighted against. None if there is only one, on one process.
        fillers: How many passes follow the microbatches, on the `filler`, because other processes have more.
    """

    batch: Any
    parts: int
    microbatches: list[Microbatch]
    totals: Totals | None
    fillers: int
    filler: Filler


Backpropagate = Callable[[StepPhase, StepInputs], LossSums]


def show_outputs(current: Current, on: StepEvents, outputs: Any) -> tuple[Any, Any]:
    """Fire the events between the forward pass and the loss. Returns the outputs and the batch that they leave."""
    current.outputs = outputs
    on.after_forward()
    on.before_loss()
    return current.outputs, current.batch
