"""Weights each microbatch by its share of the loss terms, so that any split gives the whole batch's gradient."""

import copy
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from stretto.core.trees import tensors_in
from stretto.data.spec import Count
from stretto.errors import ConfigError
from stretto.mean import Mean
from stretto.objective.counting import Counting, Terms
from stretto.objective.parts import WHOLE, name_of, parts_of, trained_parts, value_of, weight_of
from stretto.optim.gradients import Gradients
from stretto.optim.scaler import DeviceScaler
from stretto.parallel import Strategy
from stretto.schedules import Schedule
from stretto.state.logger import Logged
from stretto.time import Clock
from stretto.torch_private.dispatch import is_scalar


class Microbatch(NamedTuple):
    """A part of a batch, with the terms of each part of its loss. They are left out while they are being learnt."""

    batch: Any
    samples: int
    terms: Mapping[str, Terms] | None
    skips_ahead: bool = False


class Totals(NamedTuple):
    """What the microbatches of all processes add up to.

    Attributes:
        terms: By part.
        measured: The parts whose `terms` are right even if they are `Mean`s.
        late: A loss's one trained part, if it is a `Mean` whose total is taken only after the passes.
    """

    samples: int
    terms: Mapping[str, Count]
    measured: frozenset[str] = frozenset()
    late: str | None = None


class Weighted(NamedTuple):
    """A part of a microbatch's loss, what its gradient is multiplied by, and whether it is known to have no terms."""

    value: Tensor
    weight: Count
    is_empty: bool


def is_known_empty(weight: Count) -> bool:
    """Whether the host can tell, without reading the device, that there are no loss terms."""
    return not isinstance(weight, Tensor) and not weight


def divisor(total: Count) -> Count:
    """`total`, or 1 in place of 0, so that with no terms anywhere every weight is 0."""
    return torch.where(total == 0, 1, total) if isinstance(total, Tensor) else total or 1


def zero_weight(device: torch.device) -> Tensor:
    return torch.zeros((), dtype=torch.float32, device=device)


class LossSums:
    """Weights the microbatches of one step, and adds up this process's losses. With no `totals` the batch is whole.

    Attributes:
        loss: This process's share of the global batch's loss.
        terms: Those of the global batch, in the first trained part.
        parts: Each microbatch's parts, unweighted, under their names in the log less its prefix.
    """

    def __init__(self, counting: Counting, totals: Totals | None, clock: Clock) -> None:
        self._counting, self._totals, self._clock = counting, totals, clock
        self._late_terms: Count = 0
        self.loss: Tensor | None = None
        self.terms: Count = 0 if totals is None else totals.terms.get(counting.trained[0], totals.terms[WHOLE])
        self.samples = 0 if totals is None else totals.samples
        self.parts: list[Logged] = []

    def add(self, loss: Any, microbatch: Microbatch, as_returned: Any = None) -> list[Weighted]:
        """Take a microbatch's loss. Parts that algorithms have changed keep the counts that they were returned with."""
        if self._totals is None and type(loss) is Tensor and as_returned is loss and not loss.ndim and microbatch.terms:
            count = microbatch.terms[WHOLE].count
            if type(count) is int and count and self.loss is None:  # The usual step: one mean, of the whole batch.
                self.loss, self.terms, self.samples = loss.detach(), count, microbatch.samples
                return [Weighted(loss, 1, False)]
        parts = parts_of(loss)
        if as_returned is not None and as_returned is not loss:
            for key, was in parts_of(as_returned).items():
                if isinstance(was, Mean) and key in parts and not isinstance(parts[key], Mean):
                    parts[key] = Mean(parts[key], was.count, was.weight)
        if self._counting.has_unchecked_total:
            self._counting.check_total(parts)
        counted = microbatch.terms or self._counting.count(microbatch.batch, microbatch.samples)
        trained = trained_parts(parts, self._counting.has_total)
        weighted: list[Weighted] = []
        for key, part in parts.items():
            terms, total = self._terms(key, part, counted, microbatch.samples, is_trained=key in trained)
            if key != WHOLE:
                fallback = 0 if terms.stated else microbatch.samples
                self.parts.append(Logged(name_of(key, part), value_of(part).detach(), terms.count, fallback))
            if key in trained:
                if self._totals is None and not weighted:
                    self.terms, self.samples = total, microbatch.samples
                weighted.append(self._weigh(part, terms, total, microbatch.samples, is_alone=len(trained) == 1))
        return weighted

    def finish(self, gradients: Gradients, parallel: Strategy) -> None:
        """Where the total comes late, the passes have divided by the samples instead. Put that right."""
        if self._totals is not None and self._totals.late is not None:
            self.terms = parallel.total(zero_weight(parallel.device) + self._late_terms)
            factor = zero_weight(parallel.device) + self.samples / divisor(self.terms)
            gradients.collect()
            gradients.multiply(factor)
            self.loss = None if self.loss is None else self.loss * factor

    def mapped(self, function: Callable[[Any], Any]) -> "LossSums":
        """A copy with `function` applied to each count."""
        twin = copy.copy(self)
        twin.terms, twin._late_terms = function(self.terms), function(self._late_terms)
        twin.parts = [part._replace(terms=function(part.terms)) for part in self.parts]
        return twin

    def _terms(
        self, key: str, part: Tensor, counted: Mapping[str, Terms], samples: int, is_trained: bool
    ) -> tuple[Terms, Count]:
        """A part's terms in this microbatch, and what they are divided by."""
        totals = self._totals
        if not isinstance(part, Mean) or (totals is not None and key in totals.measured and part.count is not None):
            key = key if key in counted else WHOLE
            return counted[key], counted[key].count if totals is None else totals.terms[key]
        terms = Terms(samples if part.count is None else part.count, stated=True)
        if totals is None or not is_trained:
            return terms, terms.count
        if key == totals.late:
            self._late_terms = self._late_terms + terms.count
        elif part.count is not None:
            raise _unforeseen(key)
        return terms, totals.samples

    def _weigh(self, part: Tensor, terms: Terms, total: Count, samples: int, is_alone: bool) -> Weighted:
        value, count, totals = value_of(part), terms.count, self._totals
        share = count / divisor(total)
        if totals is not None and totals.late is not None and not isinstance(part, Mean):
            raise _unforeseen(WHOLE)
        logged = value.detach()
        if isinstance(count, Tensor) or not count:
            empty = (count == 0).to(value.device) if isinstance(count, Tensor) else value.new_ones((), dtype=torch.bool)
            if not getattr(part, "_safe_when_empty", self._counting.safe_when_empty and not isinstance(part, Mean)):
                _silence(value, empty, is_alone)
            finite = logged.isfinite()
            if not terms.stated:  # With no terms anywhere, its gradient is taken as plain torch would take it.
                share = torch.where(empty & (finite | (total == 0)), samples / (self.samples or 1), share)
            logged = torch.where(empty & ~finite, 0, logged)
        weight = share * self._weight_of(part) if isinstance(part, Mean) else share
        if isinstance(weight, Tensor) or weight != 1:
            logged = logged.float() * weight
        self.loss = logged if self.loss is None else self.loss + logged
        return Weighted(value, weight, is_known_empty(count))

    def _weight_of(self, part: Mean) -> float:
        if callable(part.weight) and isinstance(part.weight, Schedule):
            part.weight.check(self._clock)  # The loss makes it, so it can't be checked before the first step.
        return weight_of(part, self._clock)


def weightless(loss: Any, device: torch.device) -> list[Weighted]:
    """The parts of a loss that is to add exactly nothing."""
    values = [value_of(part) for part in parts_of(loss).values()]
    for value in values:
        _silence(value, torch.ones((), dtype=torch.bool, device=device), is_alone=True)
    return [Weighted(value, 0.0, is_empty=True) for value in values]


def _silence(value: Tensor, empty: Tensor, is_alone: bool) -> None:
    """Where `empty`, keep the 0/0 of a masked mean from reaching the model. What else `value` holds keeps its gradient.

    The hooks go on the arithmetic of single numbers that `value` came from. A compiled graph is one node, with other
    parts' gradients in it, unless the part `is_alone`.
    """
    seen, waiting = {None}, [value.grad_fn]
    while waiting:
        node: Any = waiting.pop()
        if node not in seen and (is_alone or not isinstance(node, BackwardCFunction)):
            seen.add(node)
            node.register_hook(partial(_finite_where, empty))
            waiting += [
                source for source, _ in node.next_functions if source and source.next_functions and is_scalar(source)
            ]


def _finite_where(empty: Tensor, gradients: Sequence[Tensor | None], _: object) -> tuple[Tensor | None, ...]:
    return tuple(
        None if gradient is None else gradient.masked_fill(empty & ~gradient.isfinite(), 0) for gradient in gradients
    )


def backward(parts: Sequence[Weighted], outputs: Any, factor: float, scaler: DeviceScaler) -> None:
    """Add a microbatch's weighted, scaled gradient to the parameters'. `factor` makes up for a reduction's mean."""
    if (loss := scaled_sum(parts, factor, scaler)) is None:
        # Every parameter still gets its zeros, and FSDP its collectives.
        if entries := [output for output in tensors_in(outputs) if output.requires_grad and output.ndim]:
            torch.autograd.backward(entries, [torch.zeros_like(entry) for entry in entries])
    else:
        loss.backward()


def scaled_sum(parts: Sequence[Weighted], factor: float, scaler: DeviceScaler) -> Tensor | None:
    """What the backward pass starts from. None if the loss is a constant because it has no terms."""
    loss = None
    for value, weight, _ in parts:
        if value.requires_grad:
            weight = weight if factor == 1 else weight * factor
            if scaler.scaling:
                value = value * (scaler.factor[0] * weight)
            elif isinstance(weight, Tensor) or weight != 1:
                value = value * weight
            loss = value if loss is None else loss + value
    if loss is None and not any(part.is_empty for part in parts):
        raise ConfigError(
            "The loss does not depend on any trainable parameter, so nothing would be learnt. Check that the model "
            "is not frozen, and that the loss is not detached, turned into a number or taken under torch.no_grad()."
        )
    return loss


def _unforeseen(key: str) -> ConfigError:
    what = "another kind of result" if key == WHOLE else f"a Mean called {key!r}"
    return ConfigError(
        f"The loss returned {what} that it did not return when it was first called, so the counts of the whole batch "
        "were not gathered for it. Return the same parts from the loss every time: one that is not yet wanted can have "
        "count=0, or a schedule for its weight."
    )
