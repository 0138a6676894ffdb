"""Watches a loss or a metric being computed, to learn what each number in it is a mean of."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from stretto.arguments import is_number
from stretto.core.trees import flatten
from stretto.data.spec import Count, count_targets, is_integer
from stretto.torch_private.compiler import is_compiler_loaded

Path = tuple[Any, ...]
_Operation = tuple[Callable[..., Any], Sequence[Any], Mapping[str, Any]]

_CASTS = {"to", "type", "type_as", "long", "int", "float", "double", "contiguous", "clone", "detach", "cpu", "cuda"}
_RESHAPES = {"view", "reshape", "flatten", "squeeze", "unsqueeze", "view_as", "reshape_as", "ravel"}
_LAYOUTS = {*_RESHAPES, "transpose", "permute", "t", "narrow"}
_SUMS = {"add", "radd", "iadd", "sub", "rsub", "isub", "mul", "rmul", "imul", "neg", "nan_to_num"}
_QUOTIENTS = {"div", "truediv", "true_divide", "divide"}
_ELEMENTWISE_LOSSES = {
    *("mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss"),
    *("binary_cross_entropy", "binary_cross_entropy_with_logits"),
}


class Labels(NamedTuple):
    """The tensor of a batch that a cross-entropy scored, and whether it left out the first of each row."""

    path: Path
    skips_first: bool


@dataclass(frozen=True)
class CrossEntropy:
    """A call of `cross_entropy` or `nll_loss` on class indices.

    Attributes:
        weights: The class weights.
        labels: None if the targets or the weights were computed from values, so that only the call can count them.
    """

    targets: Tensor
    ignore_index: int
    weights: Tensor | None
    labels: Labels | None

    @property
    def count(self) -> Count:
        return count_targets(self.targets, self.ignore_index, self.weights)


@dataclass(frozen=True)
class Average:
    """Any other mean: that of so many elements, or a sum over a divisor. Some functions always count `samples`."""

    count: Count
    of_samples: bool = False


class _Sum(NamedTuple):
    """A sum, and what it was before any clamp kept it from 0."""

    raw: Tensor


class _Origin(NamedTuple):
    """How a tensor was laid out from one of the batch's, by operations that look at no value."""

    path: Path
    shape: torch.Size
    operations: tuple[_Operation, ...] = ()


class Watch(TorchFunctionMode):
    """Follows the batch's tensors forward into reductions, and their results forward through sums and factors."""

    def __init__(self, batch: Any = None) -> None:
        super().__init__()
        leaves, layout = flatten(batch)
        # By id, each beside its object, which keeps that id from being used again.
        self._origins = {
            id(leaf): (leaf, _Origin(path, leaf.shape))
            for path, leaf in zip(layout.paths(), leaves, strict=True)
            if isinstance(leaf, Tensor) and not leaf.is_nested
        }
        self._scalars: dict[int, tuple[Any, CrossEntropy | Average | _Sum]] = {}
        self._vectors: dict[int, Tensor | None] = {}  # Those made here, with the lasting one that each is a cast of.

    def reduction_of(self, result: Any) -> CrossEntropy | Average | None:
        """The mean that `result` is, give or take factors and added terms."""
        found = self._scalar(result)
        return None if isinstance(found, _Sum) else found

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        options = kwargs or {}
        result = func(*args, **options)
        if torch.compiler.is_compiling():
            return result
        args = args or (None,)
        name = getattr(func, "__name__", "")
        if id(args[0]) in self._origins or name == "cat":
            self._follow_layout(name, (func, args, options), result)
        if isinstance(result, float) or (isinstance(result, Tensor) and not result.ndim):
            if (found := self._reduction(name.strip("_"), func, args, options, result)) is not None:
                self._scalars[id(result)] = result, found
        elif isinstance(result, Tensor) and result.ndim == 1 and result is not args[0] and result.is_floating_point():
            self._vectors[id(result)] = self._lasting(args[0]) if name in _CASTS else None
        return result

    def _scalar(self, value: Any) -> CrossEntropy | Average | _Sum | None:
        return self._scalars.get(id(value), (None, None))[1]

    def _lasting(self, vector: Any) -> Tensor | None:
        return self._vectors.get(id(vector), vector)

    def _reduction(
        self, name: str, func: Any, args: Sequence[Any], options: Mapping[str, Any], result: Any
    ) -> CrossEntropy | Average | _Sum | None:
        first, known = args[0], self._scalar(args[0])
        takes_mean = options.get("reduction") == "mean"  # These functions hand on all their options by name.
        if (func is F.cross_entropy or func is F.nll_loss) and takes_mean:
            if is_integer(args[1]):
                return self._cross_entropy(args[1], options["ignore_index"], options["weight"])
            return Average(first.numel() // first.shape[min(1, first.ndim - 1)])
        if func is F.ctc_loss and takes_mean:
            return Average(first.shape[1] if first.ndim == 3 else 1, of_samples=True)
        if isinstance(first, Tensor) and first.ndim:
            if name == "mean" or (name in _ELEMENTWISE_LOSSES and takes_mean):
                return Average(first.numel())
            return _Sum(result) if name in ("sum", "count_nonzero") else None
        if name in _CASTS or name in _RESHAPES or name in ("item", "mean"):
            return known
        if isinstance(known, _Sum) and name in _QUOTIENTS:
            return Average(args[1] if is_number(args[1]) else self._unclamped(args[1]))
        if isinstance(known, _Sum):
            return known if name in ("clamp", "clamp_min", "clip") else None
        if name in _QUOTIENTS:
            return known
        if name in _SUMS:
            means = [found for argument in args if (found := self.reduction_of(argument)) is not None]
            return next((mean for mean in means if isinstance(mean, CrossEntropy)), means[0] if means else None)
        return None

    def _unclamped(self, divisor: Tensor) -> Tensor:
        found = self._scalar(divisor)
        return (found.raw if isinstance(found, _Sum) else divisor).detach()

    def _cross_entropy(self, targets: Tensor, ignore_index: int, weights: Tensor | None) -> CrossEntropy:
        lasting = self._lasting(weights)
        origin = self._origins.get(id(targets), (None, None))[1]
        if origin is None or (weights is not None and lasting is None):
            return CrossEntropy(targets, ignore_index, weights, None)
        return CrossEntropy(targets, ignore_index, lasting, _labels(origin, targets, ignore_index))

    def _follow_layout(self, name: str, operation: _Operation, result: Any) -> None:
        args = operation[1]
        known = [
            self._origins[id(tensor)][1]
            for tensor in (args[0] if name == "cat" else args[:1])
            if id(tensor) in self._origins
        ]
        if len(known) != 1:
            return
        (origin,) = known
        if name == "__setitem__" or name.startswith("__i") or (name.endswith("_") and not name.startswith("_")):
            if result is None or result is args[0]:  # Written in place, so its views no longer show the batch either.
                self._origins = {key: entry for key, entry in self._origins.items() if entry[1].path != origin.path}
        elif name in _CASTS and isinstance(result, Tensor):
            self._origins[id(result)] = result, origin
        elif name in _LAYOUTS or name in ("pad", "cat") or (name == "__getitem__" and _only_slices(args[1])):
            if name == "cat":  # Which of them is the one to replace by positions.
                operation = (
                    operation[0],
                    ([None if id(tensor) in self._origins else tensor for tensor in args[0]], *args[1:]),
                    operation[2],
                )
            self._origins[id(result)] = result, origin._replace(operations=(*origin.operations, operation))


class AutogradCalls(TorchFunctionMode):
    """Notices whether the code inside it takes gradients itself."""

    happened = False

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        self.happened |= func in (torch.autograd.grad, torch.autograd.backward, Tensor.backward)
        return func(*args, **kwargs or {})


@contextmanager
def watching(watch: Watch | None) -> Iterator[None]:
    """Watch a pass that is no part of training. What the user has compiled runs eagerly, to be seen into."""
    may_be_compiled = watch is not None and is_compiler_loaded()
    with torch.compiler.set_stance("force_eager") if may_be_compiled else nullcontext(), watch or nullcontext():
        yield


def _only_slices(index: Any) -> bool:
    parts = index if isinstance(index, tuple) else (index,)
    return all(part is None or part is Ellipsis or isinstance(part, slice) for part in parts)


def _labels(origin: _Origin, targets: Tensor, ignore_index: int) -> Labels | None:
    """Put the positions of the batch's tensor through the same operations, and see which of them were scored."""
    if all(func.__name__ in _RESHAPES for func, _, _ in origin.operations):
        return Labels(origin.path, skips_first=False)
    everything = positions = torch.arange(origin.shape.numel(), device="cpu").view(origin.shape)
    for func, args, options in origin.operations:
        if func.__name__ == "cat":
            added = [positions if tensor is None else torch.full(tensor.shape, -1, device="cpu") for tensor in args[0]]
            positions = func(added, *args[1:], **options)
        elif func.__name__ == "pad":
            positions = F.pad(positions, args[1], value=-1)
        else:
            positions = func(
                positions.contiguous() if func.__name__.startswith("view") else positions, *args[1:], **options
            )
    if (positions < 0).any() and not (targets.cpu()[positions < 0] == ignore_index).all():
        return None
    scored = positions[positions >= 0].sort().values
    for skips_first in (False, True)[: 1 + (everything.ndim > 1)]:
        if torch.equal(scored, (everything[..., 1:] if skips_first else everything).flatten()):
            return Labels(origin.path, skips_first)
    return None
