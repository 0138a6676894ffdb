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
from stretto.data.targets import weighted_targets
from stretto.errors import ConfigError
from stretto.integrations.packing import Positions
from stretto.mean import Mean
from stretto.objective.counting import Counting, Piece, UncountedError
from stretto.objective.forms import nonzero
from stretto.objective.growth import reductions_in
from stretto.objective.parts import (
    WHOLE,
    check_total,
    described,
    items_of,
    name_of,
    parts_of,
    trained_parts,
    value_of,
    weight_of,
)
from stretto.objective.watching import Watch
from stretto.optim.gradients import Gradients
from stretto.optim.scaler import DeviceScaler
from stretto.parallel import Strategy
from stretto.schedules import Schedule
from stretto.state.logger import Logged
from stretto.time import Clock
from stretto.torch_private.autograd import is_scalar


class Microbatch(NamedTuple):
    """A part of a batch.

    Attributes:
        terms: Those of each piece of its loss. They are left out while they are being learnt.
        is_watched: Whether its loss must be taken under a `Watch`, to find the pieces.
    """

    batch: Any
    samples: int
    terms: Mapping[str, Count] | None
    positions: Positions = None
    is_watched: bool = False


class Totals(NamedTuple):
    """What the microbatches of all processes add up to.

    Attributes:
        terms: By piece.
        measured: The pieces whose `terms` are right even if they are `Mean`s.
        late: A loss's one trained piece, if only the loss can count it. Its total is then taken after the passes.
        agrees_on_misfits: Whether the processes ask each other, after the passes, if any had a *misfit*: a loss that
            is not made of the means that were counted, and so could not be weighted.
        by_samples: Whether each microbatch's loss is taken as it is, and weighted by its share of the samples.
        may_grow: Whether to look out for a term that the loss didn't have at first.
    """

    samples: int
    terms: Mapping[str, Count]
    measured: frozenset[str] = frozenset()
    late: str | None = None
    agrees_on_misfits: bool = False
    by_samples: bool = False
    may_grow: bool = False


class Weighted(NamedTuple):
    """A part of a microbatch's loss, what its gradient is multiplied by, and whether it is known to have no terms."""

    value: Tensor
    weight: Count
    is_empty: bool


def is_known_empty(weight: Count) -> bool:
    """Whether the host can tell, without reading the device, that there are no loss terms."""
    return not isinstance(weight, Tensor) and not weight


def zero_weight(device: torch.device) -> Tensor:
    return torch.zeros((), dtype=torch.float32, device=device)


class LossSums:
    """Weights the microbatches of one step, and adds up this process's losses. With no `totals` the batch is whole.

    Attributes:
        loss: This process's share of the global batch's loss.
        terms: Those of the global batch, in the first trained piece that has any.
        parts: Each microbatch's parts, unweighted, under their names in the log less its prefix.
        scores: What the training metrics have made of each microbatch.
    """

    def __init__(self, counting: Counting, totals: Totals | None, clock: Clock) -> None:
        self._counting, self._totals, self._clock = counting, totals, clock
        self._late_terms: Count = 0
        self._misfit: str | None = None
        self._known_reductions = {} if totals is None else counting.reductions.copy()
        self.loss: Tensor | None = None
        self.terms = 0 if totals is None else _first_nonzero([totals.terms[key] for key in counting.trained])
        self.samples = 0 if totals is None else totals.samples
        self.parts: list[Logged] = []
        self.scores: tuple[Any, ...] = ()

    def add(
        self, loss: Any, microbatch: Microbatch, as_returned: Any = None, watch: Watch | None = None
    ) -> list[Weighted]:
        """Take a microbatch's loss. Parts that algorithms have changed keep the counts that they were returned with.

        Raises:
            UncountedError: If the loss can't be weighted by the totals. Where another process may not have seen that,
                it is `finish` that raises, in all of them.
        """
        counting, totals, samples = self._counting, self._totals, microbatch.samples
        if totals is None and type(loss) is Tensor and as_returned is loss and not loss.ndim and microbatch.terms:
            count = microbatch.terms[WHOLE]
            if type(count) is int and count and self.loss is None:  # The usual step: one mean, of the whole batch.
                self.loss, self.terms, self.samples = loss.detach(), count, samples
                return [Weighted(loss, 1, False)]
        parts = parts_of(loss)
        if counting.has_unchecked_total:
            check_total(parts)
            counting.has_unchecked_total = False
        terms = microbatch.terms or counting.count(microbatch.batch, samples)
        try:
            pieces = self._pieces(loss, loss if as_returned is None else as_returned, microbatch, terms, watch)
            trained = trained_pieces(pieces)
            sums = {key: self._total(key, piece, samples) for key, piece in trained.items()}
        except UncountedError as error:
            if totals is None or not totals.agrees_on_misfits:
                raise
            self._misfit = error.why
            return weightless(loss, next(iter(parts.values())).device)
        if totals is None:
            self.samples = samples
            self.terms = _first_nonzero([*sums.values(), *(terms[key] for key in counting.trained if key not in sums)])
        weighted = []
        for key, piece in trained.items():
            part, value = weigh(piece, sums[key], samples / (self.samples or 1), self._clock, len(trained) == 1)
            self.loss = value if self.loss is None else self.loss + value
            weighted.append(part._replace(is_empty=True) if counting.branches else part)
        self.parts += [self._logged(key, part, pieces, samples) for key, part in parts.items() if key != WHOLE]
        return weighted

    def finish(self, gradients: Gradients, parallel: Strategy) -> None:
        """End the passes. If only they could count the terms, they divided by the samples, and that is put right."""
        totals, channel = self._totals, parallel.channel
        if totals is not None and totals.agrees_on_misfits and any(channel.exchange([self._misfit is not None])[0]):
            raise UncountedError(next(why for why in channel.gather(self._misfit) if why is not None))
        if totals is not None and totals.late is not None:
            self.terms = parallel.total(zero_weight(parallel.device) + self._late_terms)
            factor = zero_weight(parallel.device) + self.samples / nonzero(self.terms)
            gradients.collect()
            gradients.multiply(factor)
            self.loss = None if self.loss is None else self.loss * factor

    def mapped(self, function: Callable[[Any], Any]) -> "LossSums":
        """A copy with `function` applied to each count."""
        twin = copy.copy(self)
        twin.terms, twin._late_terms = function(self.terms), function(self._late_terms)
        twin.parts = [part._replace(terms=function(part.terms)) for part in self.parts]
        return twin

    def _pieces(
        self, loss: Any, as_returned: Any, microbatch: Microbatch, terms: Mapping[str, Count], watch: Watch | None
    ) -> dict[str, Piece]:
        counting, batch, samples = self._counting, microbatch.batch, microbatch.samples
        pieces = counting.pieces(as_returned, batch, samples, watch, terms)
        if self._totals is not None and not self._totals.by_samples:
            for key, piece in trained_pieces(pieces).items():
                if piece.source == "rule" and key not in counting.trained and piece.value.requires_grad:
                    raise UncountedError(f"{described(key)} was not there when the loss was first called")
        if self._totals and self._totals.may_grow and not counting.branches and weighted_targets(batch) is None:
            self._check_growth(trained_parts(parts_of(as_returned)))
        if as_returned is loss:
            return pieces
        before, now, changed = items_of(as_returned), items_of(loss), dict[str, Piece]()
        for key, piece in counting.pieces(loss, batch, samples, None, terms).items():
            own = {name: old for name, old in pieces.items() if old.part == key}
            if own and before[key] is now[key]:
                changed |= own
            elif len(own or pieces) > len(before) or len(own) > 1:
                raise UncountedError(f"an algorithm changes {described(key)}, which is a sum of means")
            elif own and not isinstance(piece.source, Mean):
                changed[key] = own[key]._replace(value=piece.value, divisor=own[key].terms, is_safe=piece.is_safe)
            else:
                changed[key] = piece
        return changed

    def _check_growth(self, parts: Mapping[str, Tensor]) -> None:
        """Raise if a part has gained a reduction. Parts whose counts the user has stated are taken on trust."""
        counting = self._counting
        for key, part in parts.items():
            if not isinstance(part, Mean) and key not in counting.stated and (found := reductions_in(part)):
                if not found <= self._known_reductions.get(key, found):
                    raise UncountedError(f"{described(key)} has gained a term since the loss was first called")
                counting.reductions[key] = found | counting.reductions.get(key, found)

    def _total(self, key: str, piece: Piece, samples: int) -> Count:
        """What a trained piece's terms are divided by."""
        totals, source = self._totals, piece.source
        if totals is None:
            return piece.terms
        if totals.by_samples:
            return piece.terms * (totals.samples / samples)
        if key == totals.late and (isinstance(source, Mean) or source == "call"):
            self._late_terms = self._late_terms + piece.terms
            return totals.samples
        if totals.late is not None:
            raise UncountedError(f"{described(piece.part)} is not what it was when the loss was first called")
        if isinstance(source, Mean) and source.count is None:
            return totals.samples
        if isinstance(source, Mean) and key not in totals.measured:
            raise UncountedError(f"{described(key)} is a Mean that was not there when the loss was first called")
        return totals.terms.get(key, totals.terms[WHOLE])

    def _logged(self, key: str, part: Tensor, pieces: Mapping[str, Piece], samples: int) -> Logged:
        own = {name: piece for name, piece in pieces.items() if piece.part == key}
        if len(own) == 1 or self._totals is None:
            return Logged(name_of(key, part), own[key].value.detach(), own[key].terms)
        if key not in self._counting.trained:
            return Logged(name_of(key, part), value_of(part).detach(), samples)
        # Its share of the whole batch's value, scaled so that the log's mean over the samples adds the shares up.
        totals = self._totals.terms
        shares = [_finite_value(piece) * (piece.divisor / nonzero(totals[name])) for name, piece in own.items()]
        return Logged(name_of(key, part), sum(shares[1:], shares[0]) * (self.samples / samples), samples)


def trained_pieces(pieces: Mapping[str, Piece]) -> dict[str, Piece]:
    parts = {piece.part: piece.source if isinstance(piece.source, Mean) else piece.value for piece in pieces.values()}
    trained = trained_parts(parts)
    return {key: piece for key, piece in pieces.items() if piece.part in trained}


def weigh(piece: Piece, total: Count, fraction: float, clock: Clock, is_alone: bool) -> tuple[Weighted, Tensor]:
    """A piece with its weight in a batch that has `total` such terms, and what it adds to that batch's logged loss.

    Args:
        fraction: The microbatch's share of the batch's samples.
        is_alone: Whether no other piece is trained.
    """
    value, divisor, source = piece.value, piece.divisor, piece.source
    weight = divisor / nonzero(total)
    if isinstance(divisor, Tensor) or not divisor:
        empty = (divisor == 0).to(value.device) if isinstance(divisor, Tensor) else value.new_ones((), dtype=torch.bool)
        if not piece.is_safe:
            _silence(value, empty, is_alone)
        if not isinstance(source, Mean) and source != "stated":
            # With no terms anywhere, what else the piece holds, such as weight decay, is trained as in plain torch.
            weight = torch.where(empty & (total == 0), fraction, weight)
    if isinstance(source, Mean):
        if callable(source.weight) and isinstance(source.weight, Schedule):
            source.weight.check(clock)  # The loss makes it, so it can't be checked before the first step.
        weight = weight * weight_of(source, clock)
    logged = _finite_value(piece)
    if isinstance(weight, Tensor) or weight != 1:
        logged = logged.float() * weight
    return Weighted(value, weight, is_known_empty(piece.terms)), logged


def add_up(calls: Sequence[Mapping[str, Piece]], samples: Sequence[int], clock: Clock) -> Tensor:
    """The loss of a batch from the `Counting.pieces` of its microbatches, weighted as a step weights them."""
    trained, loss = list(map(trained_pieces, calls)), torch.zeros(())
    for pieces, size in zip(trained, samples, strict=True):
        for key, piece in pieces.items():
            total = sum(others[key].terms for others in trained if key in others)
            (value, weight, _), _ = weigh(piece, total, size / sum(samples), clock, len(pieces) == 1)
            loss = loss + torch.where(torch.as_tensor(piece.divisor == 0) & ~value.isfinite(), 0, value) * weight
    return loss


def _finite_value(piece: Piece) -> Tensor:
    """A piece's value with no gradient, and with 0 in place of the NaN of a mean of no terms."""
    value, divisor = piece.value.detach(), piece.divisor
    if isinstance(divisor, Tensor):
        return torch.where((divisor == 0).to(value.device) & ~value.isfinite(), 0, value)
    return value if divisor else torch.where(value.isfinite(), value, 0)


def _first_nonzero(counts: Sequence[Count]) -> Count:
    first, *others = counts or [0]
    if not others or not (isinstance(first, Tensor) or is_known_empty(first)):
        return first
    rest = _first_nonzero(others)
    return torch.where(first == 0, rest, first) if isinstance(first, Tensor) else rest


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
