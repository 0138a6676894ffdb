"""What a step takes and gives, and how the host prepares that from a batch."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from stretto.data.spec import Count
from stretto.modules import training_batch_norms
from stretto.objective.objective import Objective
from stretto.objective.weighting import divisor, is_known_empty, zero_weight
from stretto.optim import Gate
from stretto.parallel import Strategy
from stretto.state import RunState
from stretto.step.batches import BatchSource, Filler
from stretto.step.compiled import Calls


@dataclass(frozen=True, slots=True)
class Phase:
    """An objective, the way that it is called, and the gate in front of the optimizers that it moves."""

    objective: Objective
    calls: Calls
    gate: Gate


class Microbatch(NamedTuple):
    """A part of the batch, and its share of the global batch's loss terms."""

    batch: Any
    weight: Count


class StepInputs(NamedTuple):
    """All that the host works out for a step. Each weight, and each share of mixed targets, may be a device tensor.

    So may the rates, which are set beforehand in the optimizers' own groups, where plug-ins see and change them.

    Attributes:
        batch: This process's whole share, or None.
        parts: The `grad_accum` that it was split by.
        fillers: How many passes follow the microbatches, on the `filler`, because other processes have more.
        terms: The loss terms of the global batch.
    """

    batch: Any
    parts: int
    microbatches: list[Microbatch]
    fillers: int
    filler: Filler
    terms: Count


Losses = dict[str, Tensor]


class StepResult(NamedTuple):
    """A step's losses by metric name, the number of terms in them, and 1 if it was discarded."""

    losses: Losses
    terms: Count
    found_inf: Tensor


Backpropagate = Callable[[Phase, StepInputs], Losses]


class Preparer:
    """Splits a batch into microbatches and weights them, in agreement with the other processes."""

    def __init__(self, saved: RunState, source: BatchSource, parallel: Strategy) -> None:
        self._saved, self._source, self._parallel = saved, source, parallel

    def __call__(self, objective: Objective, batch: Any, earlier: StepInputs | None = None) -> StepInputs:
        """To split a batch again, pass the `earlier` inputs, and the processes need not trade their counts anew."""
        parallel, source = self._parallel, self._source
        microbatches = counted = [] if batch is None else self.split(objective, batch)
        if microbatches and (on_host := source.host_batch()) is not None:
            counted = self.split(objective, on_host)  # It gives the same counts, with no kernel launched.
        terms = [objective.count_terms(each) for each in counted]
        total, fillers = sum(terms[1:], terms[0]) if terms else 0, 0
        if parallel.topology.size > 1:
            total, fillers = (earlier.terms, earlier.fillers) if earlier else source.agree(total, microbatches)
        whole = divisor(total)
        weights = [count / whole for count in terms]
        if parallel.lockstep:
            weights = [zero_weight(parallel.device) if is_known_empty(each) else each for each in weights]
        weighted = list(map(Microbatch, microbatches, weights))
        return StepInputs(batch, self._saved.grad_accum, weighted, fillers, source.filler, total)

    def split(self, objective: Objective, batch: Any) -> list[Any]:
        """`grad_accum` parts, or fewer where that saves a short batch from showing BatchNorm a single sample."""
        saved, parts = self._saved, self._saved.grad_accum
        size = None if parts == 1 or saved.feed is None else saved.feed.batch_size
        usual = 1 if size is None else -(-size // (self._parallel.topology.data_size * parts))
        short = usual > 1 and (samples := objective.count_samples(batch)) < 2 * parts
        if short and list(training_batch_norms(saved.models.main)):
            parts = max(samples // 2, -(-samples // usual), 1)
        return objective.split(batch, parts)

    def arithmetic(self) -> str:
        """How a batch is divided. Other trainers multiply by grad_accum, so this is always spelt out."""
        feed, parts, shares = self._saved.feed, self._saved.grad_accum, self._parallel.topology.data_size
        size = None if feed is None else feed.batch_size
        parts = parts if size is None else min(parts, -(-size // shares))
        division = f"{shares} process{'es' * (shares > 1)} x {parts} microbatch{'es' * (parts > 1)}"
        if size is None:
            return f"each loader batch is one step: {division}"
        each, rest = divmod(size, shares * parts)
        return f"batch {size} = {division} x {each}" + (f" or {each + 1}" if rest else "")
