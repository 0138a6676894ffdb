"""The passes through the model, with no events, that plug-ins can ask for. None of them changes the model."""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from stretto.core.rewind import Rewind
from stretto.data.batch import own_copy
from stretto.data.rows import split_batch
from stretto.data.targets import weighted_targets, with_plain_targets
from stretto.errors import ConflictError
from stretto.objective.objective import Halves, Objective
from stretto.objective.watching import Watch, watching
from stretto.parallel import Strategy
from stretto.state import Current, RunState
from stretto.step.preparing import parts_for
from stretto.step.trials import leaving_no_trace


@dataclass(frozen=True)
class ExtraPasses:
    """What `state.compute_loss` and `state.compute_sample_losses` call."""

    current: Current
    saved: RunState
    parallel: Strategy

    @property
    def objective(self) -> Objective:
        if self.current.objective is None:
            raise ConflictError(
                "A plug-in asked for the loss of a batch between phases, but each phase has a loss of its own.\n"
                "Ask from BEFORE_FORWARD to AFTER_STEP, where it is that of state.phase, or remove the plug-in."
            )
        return self.current.objective  # type: ignore[no-any-return]

    def loss(self, batch: Any) -> Tensor:
        if weighted_targets(batch) is not None:
            self._learn_terms(batch)
        with self._undoing():
            return self._loss(batch)

    def sample_losses(self, batch: Any) -> Tensor:
        if self.objective.loss_over == "batch":  # Otherwise they are what an unsplit run gives.
            raise ConflictError(
                'A plug-in asked for sample losses, but under loss_over="batch" no sample has a loss of its own.\n'
                "Use state.compute_loss, or remove the plug-in."
            )
        with torch.no_grad(), self._undoing():
            parts = parts_for(self.objective.count_samples(batch), self.saved, self.parallel)
            microbatches = self.objective.split(batch, parts)
            self._learn_terms(microbatches[0])
            return torch.cat([self._sample_losses(microbatch) for microbatch in microbatches])

    def _undoing(self) -> AbstractContextManager[object]:
        """The global generators move on, so that two calls draw different dropout, as two calls of a model do."""
        return Rewind(self.saved.models.values()).undoing()

    def _learn_terms(self, batch: Any) -> None:
        """Watch the loss if no step has yet. Otherwise a resumed run would count its terms unlike an unbroken one."""
        objective = self.objective
        if not objective.counting.settled and not any(map(is_lazy, self.saved.models.parameter_names())):
            batch = own_copy(with_plain_targets(batch))
            with (
                leaving_no_trace(self.saved.models, self.parallel),
                watching(watch := Watch(batch)),
            ):
                _, loss = objective(batch, self.saved.precision)
                objective.counting.learn(watch, loss, batch, objective.count_samples(batch))
            objective.counting.settled = False  # That is for the processes to agree on.

    def _loss(self, batch: Any, halves: Halves | None = None) -> Tensor:
        return self.objective.total(self.objective(batch, self.saved.precision, halves)[1], self.saved.clock)

    def _loss_of_outputs(self, batch: Any, outputs: Any) -> Tensor:
        return self._loss(batch, Halves(lambda _: outputs, self.objective.loss))

    def _sample_losses(self, batch: Any) -> Tensor:
        objective = self.objective
        count = objective.count_samples(batch)
        if objective.in_forward:  # The model gives only the mean of what it is shown.
            samples = objective.split(batch, count)
            alone = list(map(self._loss, samples))
        else:
            outputs, losses = objective(
                batch, self.saved.precision, Halves(objective.forward, objective.unreduced_loss)
            )
            if losses is not None:
                return losses.float()  # type: ignore[no-any-return]
            samples = objective.split(batch, count)
            alone = list(map(self._loss_of_outputs, samples, split_batch(outputs, count, count)))
        losses = torch.stack([loss.float() for loss in alone])
        terms = torch.stack([losses.new_zeros(()) + objective.count_terms(sample, 1) for sample in samples])
        return losses.where((terms > 0) | losses.isfinite(), 0)
