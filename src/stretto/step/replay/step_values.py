"""The trainer's own values that a stretch of the step reads, so that it can be recorded again after the step."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch.optim import Optimizer

from stretto.optim.gate import Gate
from stretto.state import Current, RunState
from stretto.step.compiled import Calls

_OF_THE_STEP = ("outputs", "loss", "samples", "phase", "objective", "borrowed")
_OF_THE_RUN = ("precision", "grad_accum", "eval_metrics")


@dataclass(frozen=True)
class StepValues:
    """Some attributes of the trainer's objects, and the learning rates, as they were at one moment of a step."""

    attributes: list[tuple[object, str, Any]]
    rates: list[tuple[dict[str, Any], Any]]
    grad_enabled: bool

    @classmethod
    def of(
        cls, saved: RunState, current: Current, gate: Gate, calls: Calls, optimizers: Sequence[Optimizer]
    ) -> "StepValues":
        places: list[tuple[object, str]] = [
            (owner, name) for owner in (gate, gate.gradients, calls) for name in vars(owner)
        ]
        places += [(current, name) for name in _OF_THE_STEP] + [(saved, name) for name in _OF_THE_RUN]
        places += [(parameter, "grad") for parameter in gate.parameters.values()]
        groups = [group for optimizer in optimizers for group in optimizer.param_groups if "lr" in group]
        return cls._read(places, groups)

    def can_be_restored(self) -> bool:
        """A gradient no longer fits a parameter that has been resized or cast."""
        gradients = ((owner, value) for owner, _, value in self.attributes if isinstance(owner, torch.Tensor))
        return all(grad is None or (grad.shape, grad.dtype) == (owner.shape, owner.dtype) for owner, grad in gradients)

    @contextmanager
    def restored(self) -> Iterator[None]:
        now = self._read([(owner, name) for owner, name, _ in self.attributes], [group for group, _ in self.rates])
        try:
            self._write()
            yield
        finally:
            now._write()

    @classmethod
    def _read(cls, places: list[tuple[object, str]], groups: list[dict[str, Any]]) -> "StepValues":
        attributes = [(owner, name, getattr(owner, name)) for owner, name in places]
        return cls(attributes, [(group, group["lr"]) for group in groups], torch.is_grad_enabled())

    def _write(self) -> None:
        for owner, name, value in self.attributes:
            if getattr(owner, name) is not value:
                setattr(owner, name, value)
        for group, rate in self.rates:
            group["lr"] = rate
        torch.set_grad_enabled(self.grad_enabled)
