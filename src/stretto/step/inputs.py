"""What a step takes and gives."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from stretto.objective.objective import Objective
from stretto.objective.weighting import LossSums, Microbatch, Totals
from stretto.optim import Gate
from stretto.step.batches import Filler
from stretto.step.compiled import Calls


@dataclass(frozen=True, slots=True)
class Phase:
    """An objective, the way that it is called, and the gate in front of the optimizers that it moves."""

    objective: Objective
    calls: Calls
    gate: Gate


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


class StepResult(NamedTuple):
    """A step's losses, and 1 if it was discarded."""

    losses: LossSums
    found_inf: Tensor


Backpropagate = Callable[[Phase, StepInputs], LossSums]
