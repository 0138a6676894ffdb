"""Writes each number in a loss as a sum of pieces: multiples of sums and means, and a rest that ignores the batch.

The pieces are real tensors with their own gradients, so each one can be given its own weight afterwards.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from stretto.data.spec import Count, count_targets
from stretto.objective.labels import Origin

EPSILON = 1e-5
"""A number up to this size that is added to a divisor only keeps it from 0."""


@dataclass(frozen=True, eq=False)
class Sum:
    """The sum of a tensor that depends on the batch.

    Attributes:
        callers: The ids of the modules that were running.
    """

    shape: torch.Size
    callers: frozenset[int]


@dataclass(frozen=True, eq=False)
class Average:
    """A mean of `count` terms.

    Attributes:
        has_fixed_shape: Whether the count comes from shapes that no value in the batch can change.
        divisor: For a sum that the loss divided itself: the count, or 1 if that is 0.
    """

    count: Count
    callers: frozenset[int]
    has_fixed_shape: bool = False
    divisor: Count | None = None


@dataclass(frozen=True, eq=False)
class CrossEntropy:
    """A call of `cross_entropy` or `nll_loss` on class indices.

    Attributes:
        weights: The class weights.
        origin: None if the targets or the weights were computed from values, so that only the call can count them.
    """

    targets: Tensor
    ignore_index: int
    weights: Tensor | None
    origin: Origin | None
    callers: frozenset[int]
    divisor = None

    @property
    def count(self) -> Count:
        if self.weights is None:
            return (self.targets.long() != self.ignore_index).sum()
        return count_targets(self.targets, self.ignore_index, self.weights)


Reduction = Sum | Average | CrossEntropy


@dataclass(frozen=True)
class Form:
    """A number that equals the sum of `pieces` and `rest`. Each piece is a multiple of the reduction that is its key.

    Attributes:
        trains_rest: Whether the rest has a gradient, as weight decay does.
        trains_factor: Whether a piece was multiplied by something with a gradient.
        is_clamped: Whether the number was then kept from 0, so that it can serve only as a divisor.
    """

    pieces: dict[Reduction, Tensor] = field(default_factory=dict)
    rest: Any = 0
    trains_rest: bool = False
    trains_factor: bool = False
    is_clamped: bool = False

    @property
    def means(self) -> list[Average | CrossEntropy]:
        return [reduction for reduction in self.pieces if not isinstance(reduction, Sum)]

    @property
    def has_rest(self) -> bool:
        return isinstance(self.rest, Tensor) or self.rest != 0

    @property
    def is_sum(self) -> bool:
        """Whether its value for a whole batch is the sum of its values for the microbatches."""
        is_negligible = not isinstance(self.rest, Tensor) and abs(self.rest) <= EPSILON
        return bool(self.pieces) and not self.means and is_negligible

    @property
    def callers(self) -> frozenset[int]:
        return frozenset().union(*(reduction.callers for reduction in self.pieces))

    def total(self) -> Tensor:
        first, *others = self.pieces.values()
        return sum(others, first)

    def mapped(self, linear: Callable[[Any], Any]) -> "Form":
        pieces = {reduction: linear(piece) for reduction, piece in self.pieces.items()}
        return replace(self, pieces=pieces, rest=linear(self.rest) if self.has_rest else 0)


Found = Form | str
"""A number's form, or else what the number is, in words that follow "the loss"."""


def added(terms: Sequence[Form]) -> Found:
    if any(term.is_clamped for term in terms):
        return "clamps a sum over the batch"
    pieces: dict[Reduction, Tensor] = {}
    for term in terms:
        for reduction, piece in term.pieces.items():
            pieces[reduction] = pieces[reduction] + piece if reduction in pieces else piece
    rest = sum(term.rest for term in terms if term.has_rest)
    return Form(pieces, rest, any(term.trains_rest for term in terms), any(term.trains_factor for term in terms))


def multiplied(first: Form, second: Form) -> Found:
    if first.pieces and second.pieces:
        return "multiplies two numbers that both depend on the batch"
    form, factor = (first, second) if first.pieces else (second, first)
    if not factor.has_rest and not form.means:  # `outputs.sum() * 0` is the usual loss of a batch with no terms.
        return Form(rest=form.total() * 0) if form.pieces else Form()
    return _scaled(form, factor, lambda piece: piece * factor.rest)


def divided(form: Form, divisor: Form) -> Found:
    """`form` over a number that does not depend on the batch."""
    if not divisor.has_rest:
        return "divides by zero"
    return _scaled(form, divisor, lambda piece: piece / divisor.rest)


def averaged(total: Form, average: Average) -> Found:
    """A sum over its count. The division is made anew, so that no terms give 0 and not 0/0."""
    if not total.is_sum or total.is_clamped:
        return "divides something other than a sum by a number that depends on the batch"
    assert average.divisor is not None
    return Form({average: total.total() / average.divisor}, trains_factor=total.trains_factor)


def as_loss(found: Found) -> Found:
    """`found`, or a reason if it still holds a sum that nothing has divided by a count."""
    if isinstance(found, Form) and len(found.means) < len(found.pieces):
        return "has a sum over the batch that is not divided by a count of its terms"
    return found


def by_way_of(piece: Tensor, whole: Tensor) -> Tensor:
    """`piece`, tied to `whole` so that a backward pass visits that too. FSDP has hooks on what a model returns."""
    return _ByWayOf.apply(piece, whole)  # type: ignore[no-any-return, no-untyped-call]


class _ByWayOf(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, piece: Tensor, whole: Tensor) -> Tensor:
        return piece.clone()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None  # A zero would become NaN in the 0/0 of a mean with no terms.


def nonzero(count: Count) -> Count:
    """`count`, or 1 in place of 0, so that with no terms anywhere every weight is 0."""
    return torch.where(count == 0, 1, count) if isinstance(count, Tensor) else count or 1


def _scaled(form: Form, factor: Form, scale: Callable[[Any], Any]) -> Form:
    return replace(
        form.mapped(scale),
        trains_rest=form.trains_rest or (form.has_rest and factor.trains_rest),
        trains_factor=form.trains_factor or factor.trains_rest,
    )
