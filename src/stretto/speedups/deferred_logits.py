"""Logits that are computed only when, and only where, a cross-entropy needs them.

The head returns `DeferredLogits` in place of a tensor. They take note of what the model and the loss then do to them,
such as shifting, scaling or capping, and `cross_entropy` does the same to one chunk of rows at a time. So the loss is
the user's own, and nothing is assumed about it.
"""

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from stretto import arguments
from stretto.errors import ConfigError
from stretto.objective.slices import is_in_slice
from stretto.speedups.head import Head, Scoring
from stretto.torch_private.tensors import register_pytree_node, tree_map_only

_Step = tuple[Callable[..., Tensor], tuple[Any, ...]]


def deferred(head: Head, hidden: Tensor) -> Any:
    """What the head would give for `hidden`, yet to be computed."""
    if hidden.ndim < 2 or not hidden.numel() or is_in_slice():  # Deferred logits can't be joined, or sent.
        return head.forward(hidden)
    kind = hidden.device.type
    dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
    with torch.no_grad():
        no_rows = head.project(hidden.new_empty(0, hidden.shape[-1]), dtype)
    if torch.is_grad_enabled() and not hidden.requires_grad:  # FSDP reduces only after a gradient for an output.
        hidden = hidden.detach().requires_grad_()
    # A copy, since the model may yet write to its hidden states, and FSDP warns of an output that is a view.
    return DeferredLogits(hidden.clone(), _Recipe(head, dtype, (), no_rows, hidden.ndim - 1, True))


class _Recipe:
    """How rows of hidden states become rows of logits.

    Attributes:
        no_rows: The logits of an empty batch, which give the number of classes and the dtype.
        axis: The dimension that holds the classes.
        has_graph: False if the head or any later operation was called under `no_grad`. The logits then have no
            gradient, wherever they are computed.
    """

    def __init__(
        self,
        head: Head,
        dtype: torch.dtype | None,
        steps: tuple[_Step, ...],
        no_rows: Tensor,
        axis: int,
        had_graph: bool,
    ) -> None:
        self.head, self.dtype, self.steps, self.no_rows, self.axis = head, dtype, steps, no_rows, axis
        self.has_graph = had_graph and torch.is_grad_enabled()

    def grad_mode(self) -> torch.set_grad_enabled:
        return torch.set_grad_enabled(self.has_graph and torch.is_grad_enabled())

    def logits(self, rows: Tensor) -> Tensor:
        logits = self.head.project(rows, self.dtype)
        for function, others in self.steps:
            logits = function(logits, *others)
        return logits

    def scoring(self, score: Callable[[Tensor, Tensor], Tensor], ignored: int, is_summed: bool) -> Scoring:
        """`score` takes rows of logits and their targets."""
        trains_more = any(getattr(other, "requires_grad", False) for _, others in self.steps for other in others)
        is_fp16 = torch.float16 in (self.dtype, next(self.head.module.parameters()).dtype)
        function = lambda rows, targets: score(self.logits(rows), targets)  # noqa: E731
        return Scoring(function, self.no_rows.shape[1], ignored, is_summed, not (trains_more or is_fp16))


@dataclass(eq=False)
class DeferredLogits:
    """Logits that are yet to be computed. Whatever can't be put off is done on the whole tensor.

    It is a dataclass and a pytree, so that FSDP finds `hidden` among a model's outputs.
    """

    hidden: Tensor
    recipe: _Recipe

    @property
    def shape(self) -> torch.Size:
        sizes, axis = tuple(self.hidden.shape), self.recipe.axis
        return torch.Size((*sizes[:axis], self.recipe.no_rows.shape[1], *sizes[axis + 1 :]))

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def numel(self) -> int:
        return math.prod(self.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def contiguous(self) -> "DeferredLogits":
        return self

    def float(self) -> Any:
        return self.to(torch.float32)

    def to(self, *args: Any, **kwargs: Any) -> Any:
        where = [*args, *kwargs.values()]
        if len(where) == 1 and isinstance(where[0], torch.dtype):
            return self._then(_cast, where[0])
        if len(where) == 1 and isinstance(where[0], torch.device) and where[0] == self.hidden.device:
            return self
        return self._whole("to").to(*args, **kwargs)

    def tanh(self) -> "DeferredLogits":
        return self._then(torch.tanh)

    def reshape(self, *shape: Any) -> Any:
        sizes = tuple(shape[0]) if isinstance(shape[0], (tuple, list)) else shape
        classes = self.shape[-1]
        keeps_rows = sizes[-1] == classes or (sizes[-1] == -1 and math.prod(sizes[:-1]) * classes == self.numel())
        if not (self._classes_last and keeps_rows):
            return self._whole("reshape").reshape(sizes)
        return self._of(self.hidden.reshape(*sizes[:-1], self.hidden.shape[-1]))

    view = reshape

    def flatten(self, start_dim: int = 0, end_dim: int = -1) -> Any:
        if not self._classes_last or end_dim % self.hidden.ndim == self.recipe.axis:
            return self._whole("flatten").flatten(start_dim, end_dim)
        return self._of(self.hidden.flatten(start_dim, end_dim))

    def permute(self, *dims: Any) -> "DeferredLogits":
        order = [dim % self.hidden.ndim for dim in (dims[0] if isinstance(dims[0], (tuple, list)) else dims)]
        return self._of(self.hidden.permute(order), order.index(self.recipe.axis))

    def transpose(self, dim0: int, dim1: int) -> "DeferredLogits":
        order = list(range(self.hidden.ndim))
        order[dim0], order[dim1] = order[dim1], order[dim0]
        return self.permute(order)

    def __getitem__(self, index: Any) -> Any:
        ndim, parts = self.hidden.ndim, index if isinstance(index, tuple) else (index,)
        if self._classes_last and isinstance(index, Tensor) and (index.ndim if index.dtype == torch.bool else 1) < ndim:
            return self._of(self.hidden[index])
        if self._classes_last and all(part is ... or isinstance(part, (int, slice)) for part in parts):
            if parts[-1] is ... or (len(parts) < ndim and not any(part is ... for part in parts)):
                return self._of(self.hidden[parts])
            if isinstance(parts[-1], slice):
                return self._of(self.hidden[(*parts[:-1], slice(None))])._then(operator.getitem, (..., parts[-1]))
        return self._whole("indexing")[index]

    def __mul__(self, other: Any) -> Any:
        return self._arithmetic(operator.mul, other)

    def __truediv__(self, other: Any) -> Any:
        return self._arithmetic(operator.truediv, other)

    def __add__(self, other: Any) -> Any:
        return self._arithmetic(operator.add, other)

    def __sub__(self, other: Any) -> Any:
        return self._arithmetic(operator.sub, other)

    __rmul__, __radd__ = __mul__, __add__

    def __imul__(self, other: Any) -> Any:
        return self._become(self * other)

    def __itruediv__(self, other: Any) -> Any:
        return self._become(self / other)

    def __iadd__(self, other: Any) -> Any:
        return self._become(self + other)

    def __isub__(self, other: Any) -> Any:
        return self._become(self - other)

    def __setitem__(self, index: Any, value: Any) -> None:
        raise _written_in_place()

    def __neg__(self) -> Any:
        return self * -1

    def __pow__(self, other: Any) -> Any:
        return self._arithmetic(operator.pow, other)

    def detach(self) -> Tensor:
        with torch.no_grad():
            return self._whole("detach")

    def argmax(self, dim: int | None = None, keepdim: bool = False) -> Tensor:
        if dim is None or dim % self.hidden.ndim != self.recipe.axis:
            return self._whole("argmax").argmax(dim, keepdim)
        recipe = self.recipe
        best = recipe.head.by_chunks(lambda rows: recipe.logits(rows).argmax(1), self._rows(), self.shape[dim])
        best = best.view(self._row_shape)
        return best.unsqueeze(dim) if keepdim else best

    def largest_sizes(self) -> Tensor:
        """The largest absolute value in each row, which is finite only if the whole row is."""
        recipe = self.recipe
        return recipe.head.by_chunks(
            lambda rows: recipe.logits(rows).abs().amax(1), self._rows(), self.shape[recipe.axis]
        )

    def scores(
        self, score: Callable[[Tensor, Tensor], Tensor], targets: Tensor, ignored: int, is_summed: bool
    ) -> Tensor:
        """`score` of each row of logits and its target, computed in chunks. `Scoring` explains the arguments."""
        with self.recipe.grad_mode():
            return self.recipe.head.scores(self.recipe.scoring(score, ignored, is_summed), self._rows(), targets)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        if name in ("dtype", "is_floating_point"):
            return getattr(self.recipe.no_rows, name)
        if name in ("ndim", "dim", "device", "is_cuda", "requires_grad"):
            return getattr(self.hidden, name)
        if name.endswith("_"):
            raise _written_in_place()
        return getattr(self._whole(name), name)

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        options, name = kwargs or {}, func.__name__
        if args and isinstance(args[0], cls):
            if func is F.cross_entropy and args[0]._has_classes_for(*args[1:], **options):
                return args[0]._cross_entropy(*args[1:], **options)
            if name in ("tanh", "reshape", "flatten", "permute", "transpose", "argmax"):
                return getattr(args[0], name)(*args[1:], **options)
            if name.endswith("_") or options.get("inplace"):
                raise _written_in_place()
        args, options = tree_map_only(
            cls, partial(cls._whole, use=name), (args, options), is_leaf=lambda value: isinstance(value, cls)
        )
        return func(*args, **options)

    def _has_classes_for(self, target: Any, *_: Any, **options: Any) -> bool:
        is_indices = isinstance(target, Tensor) and not target.is_floating_point() and target.shape == self._row_shape
        is_current = options.get("size_average") is None and options.get("reduce") is None
        return self.recipe.axis == 1 and is_indices and is_current

    def _cross_entropy(self, target: Tensor, weight: Tensor | None = None, **options: Any) -> Tensor:
        ignored, reduction = options.get("ignore_index", -100), options.get("reduction", "mean")
        smoothing = options.get("label_smoothing", 0.0)
        score = partial(
            F.cross_entropy, weight=weight, ignore_index=ignored, reduction="none", label_smoothing=smoothing
        )
        losses = self.scores(score, target.reshape(-1), ignored, is_summed=reduction != "none")
        if reduction == "none":
            return losses.view(target.shape)
        total, kept = losses.sum(dtype=torch.promote_types(losses.dtype, torch.float32)), target != ignored
        if reduction == "mean":
            count = (kept if weight is None else weight[torch.where(kept, target, 0).long()] * kept).sum()
            # With no terms it is NaN with a gradient of zero, as torch's is.
            total = total / torch.where(count == 0, 1, count) + torch.where(count == 0, torch.nan, 0)
        return total.to(losses.dtype)

    @property
    def _classes_last(self) -> bool:
        return self.recipe.axis == self.hidden.ndim - 1

    @property
    def _row_shape(self) -> torch.Size:
        return self.hidden.movedim(self.recipe.axis, -1).shape[:-1]

    def _rows(self) -> Tensor:
        return self.hidden.movedim(self.recipe.axis, -1).reshape(-1, self.hidden.shape[self.recipe.axis])

    def _of(self, hidden: Tensor, axis: int | None = None) -> "DeferredLogits":
        """Deferred logits that apply the same operations to other hidden states."""
        old, axis = self.recipe, hidden.ndim - 1 if axis is None else axis
        return DeferredLogits(hidden, _Recipe(old.head, old.dtype, old.steps, old.no_rows, axis, old.has_graph))

    def _then(self, function: Callable[..., Tensor], *others: Any) -> "DeferredLogits":
        """These logits with one more deferred operation, which must treat every row alike."""
        old = self.recipe
        no_rows, steps = function(old.no_rows, *others).detach(), (*old.steps, (function, others))
        return DeferredLogits(self.hidden, _Recipe(old.head, old.dtype, steps, no_rows, old.axis, old.has_graph))

    def _arithmetic(self, function: Callable[..., Tensor], other: Any) -> Any:
        if not self.recipe.has_graph and torch.is_grad_enabled() and getattr(other, "requires_grad", False):
            return function(self._whole(function.__name__), other)
        if arguments.is_number(other) or (isinstance(other, Tensor) and not other.ndim):
            return self._then(function, other)
        is_row = isinstance(other, Tensor) and other.ndim <= self.hidden.ndim and other.numel() == other.shape[-1]
        if is_row and self._classes_last:
            return self._then(function, other.reshape(-1))
        return function(self._whole(function.__name__), other)

    def _become(self, result: Any) -> "DeferredLogits":
        if not isinstance(result, DeferredLogits):
            raise _written_in_place()
        self.recipe = result.to(self.dtype).recipe
        return self

    def _whole(self, use: str) -> Tensor:
        self.recipe.head.on_whole(use)
        with self.recipe.grad_mode():
            logits = self.recipe.logits(self._rows())
        return logits.view(*self._row_shape, logits.shape[1]).movedim(-1, self.recipe.axis)


def _on_whole(name: str) -> Callable[..., Any]:
    return lambda logits, *others: getattr(logits._whole(name.strip("_")), name)(*others)


# Python looks for operators on the class, so `__getattr__` doesn't see these.
for _name in [
    "eq",
    "ne",
    "lt",
    "le",
    "gt",
    "ge",
    "abs",
    "rsub",
    "rtruediv",
    "rpow",
    "floordiv",
    "mod",
    "matmul",
    "rmatmul",
    "iter",
    "array",
]:
    setattr(DeferredLogits, f"__{_name}__", _on_whole(f"__{_name}__"))

register_pytree_node(
    DeferredLogits,
    lambda logits: ([logits.hidden], logits.recipe),
    lambda values, recipe: DeferredLogits(next(iter(values)), recipe),
)


def _cast(logits: Tensor, dtype: torch.dtype) -> Tensor:
    return logits.to(dtype)


def _written_in_place() -> ConfigError:
    return ConfigError(
        "The logits are written in place, but they are never held whole. Use the operation that returns a new "
        "tensor. Or pass speedups=False, and remove ChunkedLoss if you use it."
    )
