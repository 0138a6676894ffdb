"""How a step calls the model and the loss when nothing is compiled. `compiled.py` has the subclasses that compile."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from stretto.data.targets import weighted_targets
from stretto.integrations.packing import assuming
from stretto.objective.objective import ForwardAndLoss, Halves, Objective
from stretto.objective.watching import Watch
from stretto.objective.weighting import Microbatch
from stretto.parallel import Precision, matrix_products
from stretto.torch_private.modules import is_compiled


class Calls:
    """Calls the forward pass and the loss eagerly. In an unsplit run, the first call is watched to count its terms.

    Attributes:
        is_bypassed: Whether the latest step ran the objective on the whole batch, with its layers in slices.
    """

    is_bypassed = False

    def __init__(self, objective: Objective) -> None:
        self._objective = objective
        self._watch: Watch | None = None

    def begin(self, batch: Any) -> None:
        """Take note of a step's whole batch."""
        self._watch = None

    def watch_next(self, batch: Any) -> bool:
        """Watch the step's one pass, if that can't change its bits, and so save a trial. Returns whether it will."""
        objective = self._objective
        # Mixed targets are weighted by the counts. Under a watch, torch leaves its fast paths and compiles anew.
        modules = objective.models.modules() if objective.in_forward else []
        if weighted_targets(batch) is not None or any(not module.training or is_compiled(module) for module in modules):
            return False
        self._watch = Watch(batch)
        return True

    @property
    def variant(self) -> object:
        """What, apart from the batch, decides which kernels this step's calls run."""
        return None

    def in_force(self, precision: Precision) -> AbstractContextManager[None]:
        """To be entered round the forward and backward passes."""
        return matrix_products(precision)

    @property
    def is_watching(self) -> bool:
        return self._watch is not None

    def of(self, microbatch: Microbatch) -> ForwardAndLoss:
        """The forward pass and the loss for this microbatch."""
        if self._watch is None and microbatch.positions is None:
            return self._objective
        return self._halves(microbatch)

    def _halves(self, microbatch: Microbatch) -> Halves:
        within = assuming(microbatch.positions)  # As a decorator, it is entered anew for each call.
        return Halves(within(partial(self.forward, microbatch)), within(partial(self.loss, microbatch)))

    def forward(self, microbatch: Microbatch, batch: Any) -> Any:
        """The outputs for `batch`, which is what algorithms have made of the microbatch."""
        if self._watch is None or not self._objective.in_forward:
            return self._objective.forward(batch)
        with self._watch:
            return self._objective.forward(batch)

    def loss(self, microbatch: Microbatch, outputs: Any, batch: Any) -> Any:
        watch, self._watch = self._watch, None
        if watch is None:
            return self._objective.loss(outputs, batch)
        watch.follow(outputs)
        with watch:
            loss = self._objective.loss(outputs, batch)
        self._objective.counting.learn(watch, loss, microbatch.batch, microbatch.samples)
        return loss

    def explain(self) -> list[str]:
        return []

    def state_dict(self) -> dict[str, Any] | None:
        return None

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take back what `state_dict` gave."""
