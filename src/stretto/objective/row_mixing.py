"""Finds a loss that mixes its rows from the operations that it runs, whatever their values.

A comparison of gradients is blind to a term that is zero for now: one whose weight is still to rise, or that needs a
rare label or two samples of one class. The operations are there all the same. So the loss is traced on some rows and on
fewer, and a dimension that grows in proportion is one of rows.
"""

from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

from torch import Size, Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from stretto.objective.torch_functions import (
    CASTS,
    RESHAPES,
    takes_only_shape,
    tensors_among,
    tensors_made,
    writes_in_place,
)

_ORDERINGS = {
    **dict.fromkeys(("sort", "cumsum", "cumprod", "cummax", "cummin", "logcumsumexp", "softmax", "log_softmax"), 1),
    **dict.fromkeys(("topk", "kthvalue"), 2),
}
"""Operations in which each element depends on the others along `dim`, with the position of that argument."""
_SUMS = {"sum", "mean", "nansum", "nanmean", "count_nonzero"}
_SPREADS = {"std", "var", "std_mean", "var_mean", "norm", "logsumexp"}
_LINEAR = {"add", "radd", "iadd", "sub", "rsub", "neg", "mul", "rmul", "div", "truediv", "getitem", "unbind", "stack"}
_GROUPINGS = {"getitem", "view", "reshape", "unflatten", "chunk", "split"}


class _TracedCall(NamedTuple):
    """One call of a torch function.

    Attributes:
        sources: For each tensor among the arguments, the number of the operation that made it, if one did.
        dim: The dimension that an ordering runs along.
        is_in_layer: Whether it ran inside one of the model's layers, which may sort or pair rows and then undo that.
    """

    name: str
    sources: list[int | None]
    given: list[Size]
    made: list[Size]
    dim: int | None
    has_gradient: bool
    is_in_layer: bool


class ShapeTrace(TorchFunctionMode):
    """The operations of one call of a loss, with the shapes of their tensors. The last of them gives the total."""

    def __init__(self, roots: Iterable[nn.Module], total: Callable[[], Tensor]) -> None:
        super().__init__()
        self.operations: list[_TracedCall] = []
        self._makers, self._depth = WeakIdKeyDictionary(), 0
        layers = {layer for root in roots for child in root.children() for layer in child.modules()}
        with ExitStack() as hooks:
            for layer in (layer for layer in layers if next(layer.parameters(), None) is not None):
                hooks.enter_context(layer.register_forward_pre_hook(self._enter))
                hooks.enter_context(layer.register_forward_hook(self._leave))
            with self:
                total().clone()

    def _enter(self, *_: Any) -> None:
        self._depth += 1

    def _leave(self, *_: Any) -> None:
        self._depth -= 1

    def __torch_function__(
        self, function: Any, _: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        kwargs, name = kwargs or {}, getattr(function, "__name__", "")
        result = function(*args, **kwargs)
        made = tensors_made(name, args, result)
        given = list(tensors_among([*args, *kwargs.values()]))[: 1 if name in CASTS else None]
        is_passed_on = result is next(iter(given), None) and not writes_in_place(name)
        if made and not is_passed_on and not any(tensor.is_nested for tensor in (*given, *made)):
            position = _ORDERINGS.get(name, len(args))
            dim = kwargs.get("dim", args[position] if position < len(args) else -1)
            self.operations.append(
                _TracedCall(
                    name.strip("_"),
                    [None if takes_only_shape(name) else self._makers.get(tensor) for tensor in given],
                    [tensor.shape for tensor in given],
                    [tensor.shape for tensor in made],
                    dim if name in _ORDERINGS and isinstance(dim, int) else None,
                    any(tensor.requires_grad for tensor in made),
                    self._depth > 0,
                )
            )
            for tensor in made:
                self._makers[tensor] = len(self.operations) - 1
        return result


def how_rows_mix(whole: ShapeTrace, rows: int, part: ShapeTrace, fewer: int, may_group: bool) -> str | None:
    """What ties the loss's rows together, as a clause, or None. It sees as far as the two traces run alike.

    Args:
        may_group: Whether the step never cuts a group of rows, such as a pair, so that the loss may form those.
    """

    def growing(shapes: list[Size], smaller: list[Size]) -> list[list[int]]:
        return [
            [dim for dim, (size, less) in enumerate(zip(*pair, strict=False)) if size and size * fewer == less * rows]
            for pair in zip(shapes, smaller, strict=False)
        ]

    causes: dict[int | None, str] = {}
    statistics: set[int | None] = set()
    others = deque(operation for operation in part.operations if not operation.is_in_layer)
    for index, own in enumerate(whole.operations):
        cause = next((causes[source] for source in own.sources if source in causes), None)
        other = others.popleft() if others and not own.is_in_layer else None
        if other is not None and other.name != own.name:
            others.clear()
        elif other is not None and cause is None:
            given, made = growing(own.given, other.given), growing(own.made, other.made)
            of_statistics = [
                shape for source, shape in zip(own.sources, own.given, strict=True) if source in statistics
            ]
            reduces = any(given) and not any(made) and own.name in _SUMS | _SPREADS
            if reduces or (of_statistics and not any(made)):
                statistics.add(index)
            cause = _cause(own, given, made, of_statistics, rows, may_group)
        if cause is not None:
            causes[index] = cause
    return causes.get(len(whole.operations) - 1)


def _cause(
    own: _TracedCall, given: list[list[int]], made: list[list[int]], statistics: list[Size], rows: int, may_group: bool
) -> str | None:
    """`given` and `made` are the dimensions of rows in the operation's arguments and results."""
    if any(len(dims) > 1 for dims in made):
        return "the loss compares each sample with the others"
    if statistics and any(given) and own.name != "grad":  # A gradient penalty sums the outputs only to start from them.
        return "the loss scales or shifts its terms by a statistic of the batch"
    has_fewer_rows = any(shape[dim] < rows for shape, dims in zip(own.made, made, strict=False) for dim in dims)
    if has_fewer_rows and own.name in _GROUPINGS and len(own.given) == 1 and not may_group:
        return "the loss takes its rows in pairs or groups"
    if not own.has_gradient or not given:
        return None
    if own.dim is not None and given[0] and own.dim % len(own.given[0]) in given[0]:
        return f"the loss takes a {own.name} over the samples"
    is_linear = own.name in _LINEAR | _SUMS | CASTS | RESHAPES
    if (any(given) and not any(made) and own.name in _SPREADS) or (any(statistics) and not is_linear):
        return "the loss is a function of the batch's statistics"
    return None
