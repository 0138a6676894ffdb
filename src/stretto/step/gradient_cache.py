"""`loss_over="batch"`: the gradient of a loss of the whole global batch, at the memory of one microbatch.

Gao, Zhang, Han and Callan, "Scaling Deep Contrastive Learning Batch Size under Memory Limited Setup", 2021.
"""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from stretto.core.trees import tensors_in
from stretto.data.batch import own_copy
from stretto.errors import ConfigError
from stretto.objective.objective import ForwardAndLoss, Halves
from stretto.objective.parts import WHOLE
from stretto.objective.splitting import MicrobatchOutputs, detached, everyones, joined
from stretto.objective.weighting import LossSums, Microbatch, scaled_sum
from stretto.optim import Gate
from stretto.parallel import Precision, matrix_products
from stretto.parallel.shards import is_sharded
from stretto.state import RunState
from stretto.step.compiled import Calls
from stretto.step.phases import Backpropagate, StepInputs, StepPhase
from stretto.step.trials import Trials


@dataclass
class GradientCache:
    """A pass without gradients, the loss and its gradient at the outputs, and then `passes` with the same draws.

    Attributes:
        unchecked: Whether it has yet to be seen that the second pass gives the outputs of the first.
    """

    passes: Backpropagate
    saved: RunState
    gate: Gate
    trials: Trials
    unchecked: bool

    def __call__(self, phase: StepPhase, inputs: StepInputs) -> LossSums:
        if inputs.totals is None:
            return self.passes(phase, inputs)
        objective, parallel, scaler = phase.objective, self.trials.parallel, self.saved.scaler
        own = self._first_pass(phase, inputs.microbatches)
        pieces = everyones(own, parallel)
        entries = [output.requires_grad_() for piece in own for output in _floats(piece.outputs)]
        whole = joined(pieces)
        loss = objective.loss_of_whole(whole.outputs, whole.targets, self.saved.precision)
        losses = LossSums(objective.counting, None, self.saved.clock)
        parts = losses.add(loss, Microbatch(None, whole.samples, {WHOLE: whole.samples}))

        # All have taken the whole loss, so only one share logs it, and passes on the gradient of the loss's weights.
        leads = parallel.topology.data_rank == parallel.leader // parallel.topology.peers
        weights = [
            parameter
            for parameter in self.gate.parameters.values()
            if parameter.requires_grad and leads and not is_sharded(parameter)
        ]
        gradients: Sequence[Tensor | None] = []
        if entries and (seed := scaled_sum(parts, 1, scaler)) is not None:
            with matrix_products(self.saved.precision):
                found = torch.autograd.grad(seed, [*entries, *weights], allow_unused=True)
            gradients = [None if gradient is None else _widened(gradient) / scaler.factor[0] for gradient in found]
        assert losses.loss is not None
        second = _SecondPass(phase.calls, losses.loss, own, iter(gradients), self.unchecked)
        second.of_weights = list(zip(weights, gradients[len(entries) :], strict=False))
        unweighted = [microbatch._replace(terms={WHOLE: 1}) for microbatch in inputs.microbatches]
        self.passes(replace(phase, calls=second), inputs._replace(microbatches=unweighted, totals=None))
        self.unchecked &= not own
        if not leads:
            losses.loss, losses.parts = None, []
        return losses

    def _first_pass(self, phase: StepPhase, microbatches: Sequence[Microbatch]) -> list[MicrobatchOutputs]:
        trials, waiting = self.trials, iter(microbatches)

        def run(batch: Any) -> MicrobatchOutputs:
            microbatch = next(waiting)
            outputs, _, batch = trials.run(phase.objective, own_copy(batch), Halves(phase.calls.of(microbatch).forward))
            return MicrobatchOutputs(microbatch.samples, detached(outputs), detached(phase.objective.targets(batch)))

        with (
            trials.traceless(),
            phase.calls.in_force(self.saved.precision),
            torch.set_grad_enabled(not phase.calls.draws_alike_without_gradients),
        ):
            idle = partial(phase.objective.outputs, precision=self.saved.precision)
            return trials.on_each([microbatch.batch for microbatch in microbatches], run, idle)


class _SecondPass(Calls):
    """Gives the whole batch's loss for each microbatch's, with the gradient that was found for its outputs."""

    needs_python = 'loss_over="batch" takes the loss between two rounds of them'

    def __init__(
        self,
        calls: Calls,
        loss: Tensor,
        pieces: Sequence[MicrobatchOutputs],
        gradients: Iterator[Tensor | None],
        check: bool,
    ) -> None:
        self._calls, self._loss, self._check = calls, loss, check
        self._pieces, self._gradients = iter(pieces), gradients
        self.of_weights: list[tuple[Tensor, Tensor | None]] = []

    def in_force(self, precision: Precision) -> AbstractContextManager[None]:
        return self._calls.in_force(precision)

    def of(self, microbatch: Microbatch) -> ForwardAndLoss:
        return Halves(self._calls.of(microbatch).forward, partial(self.loss, microbatch))

    def loss(self, microbatch: Microbatch, outputs: Any, batch: Any) -> Tensor:
        now, before = _floats(outputs), _floats(next(self._pieces).outputs)
        if self._check and not all(map(_agree, now, before)):
            raise ConfigError(
                'loss_over="batch" runs each microbatch twice, but the model gave other outputs the second time, so '
                "the gradient would be wrong. Keep its state in buffers, and draw its noise with torch."
            )
        pairs, self.of_weights = [*zip(now, self._gradients, strict=False), *self.of_weights], []
        pull = sum((_widened(output) * gradient).sum() for output, gradient in pairs if gradient is not None)
        return self._loss + (pull - pull.detach()) if isinstance(pull, Tensor) else self._loss


def _floats(outputs: Any) -> list[Tensor]:
    return [tensor for tensor in tensors_in(outputs) if tensor.is_floating_point()]


def _widened(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _agree(first: Tensor, second: Tensor) -> bool:
    """Loosely, since kernels may differ with and without gradients. What is not finite is the gate's business."""
    first, second = _widened(first.detach()), _widened(second.detach())
    return not bool((first - second).norm() > 0.02 * second.norm())
