"""The gate checks a step for non-finite values on the device, and lets only a finite step change anything."""

from collections.abc import Callable, Mapping, Sequence
from enum import Enum, auto
from functools import reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from stretto.models import Models
from stretto.optim.buffers import BufferGuard
from stretto.optim.closure import needs_closure, step_with_closure
from stretto.optim.fused import FusedStep
from stretto.optim.gradients import Gradients, norm_limit
from stretto.optim.scaler import DeviceScaler
from stretto.parallel import Strategy


class LateWrites(Enum):
    """What algorithms do to gradients and buffers between the screen and the update."""

    NONE = auto()
    ALIKE = auto()
    """The same on every process, so they have nothing to agree on."""
    MAY_DIFFER = auto()


class GateState(NamedTuple):
    """The gate's state in the middle of one update. A replayed CUDA graph saves it and puts it back.

    Attributes:
        unfused: The optimizers that have yet to make their own steps.
    """

    finite: Tensor
    norm: Tensor | None
    is_open: bool
    unfused: list[FusedStep]
    screened_norm: Tensor
    reasons: Mapping[str, Tensor]


class Gate:
    """Takes each update from `open`, through `screen` and `update`, to `finish_update`.

    Args:
        shares_late: Whether an algorithm writes buffers after the update. Each process then keeps its own until
            `share_buffers`, so that the algorithm can add them up.

    Attributes:
        finite: A device boolean: whether the latest step passed its screens and, after `update`, was not discarded.
        screened_norm: The gradients' norm as `screen` found it.
        reasons: Whether algorithms on this process discarded the step, by their reasons. After `update`, the empty
            reason tells whether any did on any process. They are left out in a run where none may.
    """

    def __init__(
        self,
        models: Models,
        optimizers: Sequence[Optimizer],
        scaler: DeviceScaler,
        parallel: Strategy,
        late_writes: LateWrites,
        may_discard: bool,
        shares_late: bool,
    ) -> None:
        device = parallel.device
        self._models, self.scaler, self._parallel, self._late_writes = models, scaler, parallel, late_writes
        self._steps = {optimizer: FusedStep(optimizer, device) for optimizer in optimizers}
        self._with_closure = set(filter(needs_closure, optimizers))
        self._zero, self._one = torch.arange(2, dtype=torch.float32, device=device)
        self._limits: dict[torch.dtype, Tensor] = {}
        self._norm: Tensor | None = None
        self.is_open = False
        self._shares_late, self._buffers_differ = shares_late, False
        self._unfused: list[FusedStep] = []
        self._may_discard, self.screened_norm = may_discard, self._zero
        self.reasons: Mapping[str, Tensor] = {}
        self.finite = torch.ones((), dtype=torch.bool, device=device)
        self.refresh()

    def refresh(self) -> None:
        """Find the parameters, buffers and optimizer state again, after something may have replaced them."""
        names = parameter_names(self._models, list(self._steps))
        self.parameters = {name: parameter for parameter, name in names.items()}
        self.gradients = Gradients(self.parameters, self._parallel)
        self.buffers = BufferGuard(self._models)
        self._has_buffers = bool(self.buffers)
        self.optimizer_state_changed()

    def optimizer_state_changed(self) -> None:
        self.gradients.untrained = set(self.parameters.values()).difference(held_by(*self._steps))
        for step in self._steps.values():
            step.forget()

    def open(self) -> None:
        """Begin an update, unless one has begun: from here on, what happens to the buffers can be undone."""
        if self._has_buffers and not self.is_open:
            self.share_buffers()  # An earlier phase may have left them unequal.
            self.buffers.save()
        self.is_open = True

    def screen(self) -> None:
        """Unscale the finished gradients, and screen them and the buffers."""
        self.collect()
        self._norm = self.screened_norm = self.gradients.norm()
        self.reasons = {}
        self.finite = self._norm_is_finite()
        if self._has_buffers:  # The gradients are the same everywhere by now, but the buffers are not.
            self.finite = self._parallel.everywhere(self.buffers.screen(self.finite))

    def collect(self) -> None:
        """Take in, and unscale, the gradients of a finished backward pass."""
        self.gradients.collect()
        if self.scaler.scaling:
            self.gradients.multiply(self.scaler.factor.reciprocal()[0])
        self._norm = None

    def gradients_changed(self) -> None:
        """Take in gradients that an algorithm may have written or replaced."""
        self.gradients.conform()
        self.gradients.collect()
        self._norm = None

    def scale_gradients(self, factor: Tensor) -> None:
        self.gradients.collect()
        self.gradients.multiply(factor)
        self._norm = None

    def discard(self, when: Tensor, reason: str) -> None:
        self.reasons = {**self.reasons, reason: self.reasons[reason] | when if reason in self.reasons else when.clone()}

    def screen_again(self, may_differ: bool = True) -> None:
        """Screen the gradients and buffers after algorithms have changed them. A failed step stays failed."""
        self.finite = self.finite & self._norm_is_finite()
        if self._has_buffers:
            self.finite = self.buffers.screen(self.finite)
        if may_differ:
            self.finite = self._parallel.everywhere(self.finite)

    @property
    def gradient_norm(self) -> Tensor:
        if self._norm is None:
            # Clipping spreads one NaN to every gradient, so a step that has already failed names no more culprits.
            self._norm = self.gradients.norm(counts_if=self.finite)
        return self._norm

    def update(self, optimizers: Sequence[Optimizer], closure: Callable[[bool], Any]) -> Tensor:
        """Make the fused updates if the step is finite, and else undo it. Returns 1 if it was not finite, or 0."""
        if self._late_writes is not LateWrites.NONE:
            self.screen_again(may_differ=self._late_writes is LateWrites.MAY_DIFFER)
        dropped = self._agree_on_discards() if self._may_discard else None
        if optimizers[0] in self._with_closure:  # It is then the only one.
            reasons = self.reasons
            made = bool(self.finite) and step_with_closure(optimizers[0], closure, self._passes_again)
            self.finite, optimizers = torch.full_like(self.finite, made), ()
            self.reasons = reasons
        # Exactly 0 or 1, as the kernels demand. Never a product with the gradients: 0 * inf is NaN.
        found_inf = torch.where(self.finite, self._zero, self._one)
        if self._has_buffers:
            self.buffers.keep_if(self.finite, share=None if self._shares_late else self._parallel.follow_leader)
        self.is_open = False
        with torch.set_grad_enabled(False):
            self._unfused = [
                step
                for step in map(self._steps.__getitem__, optimizers)
                if self._takes_sparse(step.optimizer) or not step.try_step(self.finite, found_inf)
            ]
        overflow = found_inf if dropped is None else found_inf.masked_fill(dropped, 0)
        self.scaler.advance(overflow, unless=dropped)
        return overflow

    def _agree_on_discards(self) -> Tensor:
        """Agree on whether an algorithm on any rank discarded the step. A non-finite step counts only as that."""
        asked = reduce(torch.logical_or, self.reasons.values(), torch.zeros_like(self.finite))
        dropped = self.finite & ~self._parallel.everywhere(~asked)
        self.finite, self.reasons = self.finite & ~dropped, {"": dropped, **self.reasons}
        return dropped

    def finish_update(self, own_step: Callable[[FusedStep], None]) -> None:
        """Let the optimizers that are off the fused path make their steps, which takes the one host read."""
        self._buffers_differ = self._shares_late
        if self._unfused and self.finite:
            with torch.no_grad():
                for step in self._unfused:
                    own_step(step)

    def share_buffers(self) -> None:
        """Make the buffers equal on all processes, if the latest update has left that for later."""
        if self._buffers_differ:
            self._buffers_differ = False
            self.buffers.share(self._parallel.follow_leader)

    def capture(self) -> GateState:
        return GateState(self.finite, self._norm, self.is_open, self._unfused, self.screened_norm, self.reasons)

    def restore(self, state: GateState) -> None:
        """Take on the state in which a recorded update left the gate."""
        self.finite, self._norm, self.is_open, self._unfused, self.screened_norm, self.reasons = state

    def parts(self) -> tuple[object, ...]:
        """The objects that hold the gate's tensors. A recorded update is valid only while they stay the same."""
        return self.gradients, *self.buffers.blocks

    def held_for(self, optimizers: Sequence[Optimizer]) -> dict[str, object]:
        """The optimizers that have a fused kernel, and what is cached of their state, by name."""
        steps = enumerate(map(self._steps.__getitem__, optimizers))
        return {f"optimizers[{index}]": (step.optimizer, step.buckets) for index, step in steps if step.has_kernel}

    def sum_up(self, applied: Sequence[Tensor]) -> None:
        """After the updates of one batch, make `finite` tell whether any of them was made."""
        if len(applied) != 1:
            self.finite = reduce(torch.logical_or, applied, torch.zeros_like(self.finite))

    def undo(self) -> None:
        """Drop the gradients, and put the buffers back if a step was begun and not finished."""
        self.gradients.clear()
        if self.is_open and self._has_buffers:
            self.buffers.keep_if(torch.zeros_like(self.finite))
        self.is_open = False

    def skip(self) -> None:
        """End a step that had no data. No update is applied, and nothing counts as having overflowed."""
        self.undo()
        self.finite, self._norm = torch.zeros_like(self.finite), None

    def take_non_finite(self) -> list[str]:
        """What was non-finite in the steps since the last call. It reads the device."""
        return self.gradients.take_non_finite() + self.buffers.take_non_finite()

    def _passes_again(self) -> bool:
        self.screen_again()
        return bool(self.finite)

    def _takes_sparse(self, optimizer: Optimizer) -> bool:
        return self.gradients.sparse and any(
            parameter.grad is not None and parameter.grad.is_sparse for parameter in held_by(optimizer)
        )

    def _norm_is_finite(self) -> Tensor:
        norm = self.gradient_norm
        limit = self._limits.get(norm.dtype)
        if limit is None:
            limit = self._limits[norm.dtype] = torch.full_like(norm, norm_limit(norm.dtype))
        return norm < limit


def held_by(*optimizers: Optimizer) -> list[Tensor]:
    """The tensors that these optimizers train, in order."""
    return [tensor for optimizer in optimizers for group in optimizer.param_groups for tensor in group["params"]]


def parameter_names(models: Models, optimizers: Sequence[Optimizer]) -> dict[Tensor, str]:
    """The models' parameters, and then what else the optimizers train."""
    names = models.parameter_names()
    for number, optimizer in enumerate(optimizers):
        for index, tensor in enumerate(held_by(optimizer)):
            names.setdefault(tensor, f"optimizers[{number}][{index}]")
    return names
