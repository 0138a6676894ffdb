"""A cross-entropy that never holds the whole logits.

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
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from stretto import arguments
from stretto.errors import ConfigError, warn
from stretto.functional.wrapping import Level, Wrapper, runs, wrap
from stretto.integrations import adapter_for
from stretto.integrations.peft import base_layer
from stretto.objective.layers import on_own_rows
from stretto.parallel.shards import is_sharded
from stretto.torch_private.modules import uncompiled
from stretto.torch_private.tensors import register_pytree_node, tree_map_only

_Step = tuple[Callable[..., Tensor], tuple[Any, ...]]


def apply_chunked_loss(model: nn.Module, head: str | None = None, chunks: int = 8) -> None:
    """In training mode, put off the last linear layer until the cross-entropy. The arguments are `ChunkedLoss`'s."""
    wrap(_find_head(uncompiled(model), head), _Deferring(chunks))


def _find_head(model: nn.Module, name: str | None) -> nn.Module:
    head = adapter_for(model).head(model) if name is None else dict(model.named_modules()).get(name)
    if head is not None and isinstance(base_layer(head), nn.Linear):
        return head
    last = [name for name, module in model.named_modules() if isinstance(module, nn.Linear)][-1:]
    problem = "can't tell which layer gives the logits" if name is None else f"found no nn.Linear called {name!r}"
    fix = f'Name it, as in ChunkedLoss(head="{last[0]}").' if last else "The model has no nn.Linear, so remove it."
    raise ConfigError(f"ChunkedLoss {problem}. {fix}")


class _Deferring(Wrapper):
    level = Level.DEFER

    def __init__(self, chunks: int) -> None:
        self.chunks = chunks

    def __call__(self, hidden: Tensor) -> Any:
        if not self.module.training or hidden.ndim < 2 or not hidden.numel():
            return self.inner(hidden)
        kind = hidden.device.type
        dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
        with torch.no_grad():
            no_rows = self.project(hidden.new_empty(0, hidden.shape[-1]), dtype)
        if torch.is_grad_enabled() and not hidden.requires_grad:  # FSDP reduces only after a gradient for an output.
            hidden = hidden.detach().requires_grad_()
        return DeferredLogits(hidden, _Recipe(self, dtype, (), no_rows, hidden.ndim - 1))

    def project(self, rows: Tensor, dtype: torch.dtype | None) -> Tensor:
        if any(is_sharded(parameter) for parameter in self.module.parameters()):
            raise ConfigError(
                "ChunkedLoss needs the head's weights when the loss is taken, but FSDP has sharded them again by then. "
                "Pass parallel=FSDP(blocks=...) with blocks that leave the head out, and leave it out of a Mesh's plan."
            )
        # With a cached cast of the weights, the chunks' gradients would be added up in half precision.
        with torch.autocast(rows.device.type, dtype, enabled=dtype is not None, cache_enabled=False):
            logits: Tensor = self.inner(rows)
        return logits


class _Recipe:
    """How rows of hidden states become rows of logits.

    Attributes:
        no_rows: The logits of an empty batch, which give the number of classes and the dtype.
        axis: The dimension that holds the classes.
    """

    def __init__(
        self, head: _Deferring, dtype: torch.dtype | None, steps: tuple[_Step, ...], no_rows: Tensor, axis: int
    ) -> None:
        self.head, self.dtype, self.steps, self.no_rows, self.axis = head, dtype, steps, no_rows, axis

    def logits(self, rows: Tensor) -> Tensor:
        logits = self.head.project(rows, self.dtype)
        for function, others in self.steps:
            logits = function(logits, *others)
        return logits

    def losses(self, rows: Tensor, targets: Tensor, weight: Tensor | None, ignored: int, smoothing: float) -> Tensor:
        return F.cross_entropy(
            self.logits(rows), targets, weight, ignore_index=ignored, reduction="none", label_smoothing=smoothing
        )


@dataclass(eq=False)
class DeferredLogits:
    """Logits that are yet to be computed. Whatever can't be put off is done on the whole tensor, with a warning.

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
        with torch.no_grad():
            best = self._by_chunks(lambda rows: self.recipe.logits(rows).argmax(1)).view(self._row_shape)
        return best.unsqueeze(dim) if keepdim else best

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
        same, head = (weight, ignored, options.get("label_smoothing", 0.0)), self.recipe.head
        may_draw = not runs(head.module, nn.Linear)  # An adapter has dropout.
        losses = self._by_chunks(
            lambda *chunk: checkpoint(
                self.recipe.losses, *chunk, *same, use_reentrant=False, preserve_rng_state=may_draw
            ),
            target.reshape(-1),
        )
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

    def _by_chunks(self, function: Callable[..., Tensor], *others: Tensor) -> Tensor:
        """`function` of each chunk of the rows and of `others`. A whole batch has `chunks` for each microbatch."""

        def joined(parts: int, *tensors: Tensor) -> Tensor:
            chunks = [tensor.chunk(parts * self.recipe.head.chunks) for tensor in tensors]
            return torch.cat([function(*chunk) for chunk in zip(*chunks, strict=True)])

        return on_own_rows(joined, self._rows(), *others)

    def _of(self, hidden: Tensor, axis: int | None = None) -> "DeferredLogits":
        """Deferred logits that apply the same operations to other hidden states."""
        old, axis = self.recipe, hidden.ndim - 1 if axis is None else axis
        return DeferredLogits(hidden, _Recipe(old.head, old.dtype, old.steps, old.no_rows, axis))

    def _then(self, function: Callable[..., Tensor], *others: Any) -> "DeferredLogits":
        """These logits with one more deferred operation, which must treat every row alike."""
        old = self.recipe
        no_rows, steps = function(old.no_rows, *others).detach(), (*old.steps, (function, others))
        return DeferredLogits(self.hidden, _Recipe(old.head, old.dtype, steps, no_rows, old.axis))

    def _arithmetic(self, function: Callable[..., Tensor], other: Any) -> Any:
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
        if torch.is_grad_enabled() and not torch.compiler.is_compiling():
            warn(
                f"ChunkedLoss had to compute the whole logits, for `{use}`, so it saves no memory there. It can put "
                "off casts, reshapes, slices, arithmetic by a number or a row, tanh, argmax, and cross_entropy on "
                "class indices. Keep to those in training, and call model.eval() for anything else.",
                stacklevel=3,
            )
        logits = self.recipe.logits(self._rows())
        return logits.view(*self._row_shape, logits.shape[1]).movedim(-1, self.recipe.axis)


register_pytree_node(
    DeferredLogits,
    lambda logits: ([logits.hidden], logits.recipe),
    lambda values, recipe: DeferredLogits(next(iter(values)), recipe),
)


def _cast(logits: Tensor, dtype: torch.dtype) -> Tensor:
    return logits.to(dtype)


def _written_in_place() -> ConfigError:
    return ConfigError(
        "The logits are written in place, but under ChunkedLoss they are never held whole. Use the operation that "
        "returns a new tensor, or remove ChunkedLoss."
    )
