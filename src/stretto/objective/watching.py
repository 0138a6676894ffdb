"""Watches a loss or a metric being computed, to learn what each number in it is a mean of."""

import inspect
import math
import operator
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import replace
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from stretto.arguments import is_number
from stretto.core.trees import tensors_in
from stretto.data import batch as batches
from stretto.data.spec import Count, is_integer
from stretto.mean import Mean
from stretto.objective import forms
from stretto.objective.dependence import Dependence, Depends
from stretto.objective.forms import EPSILON, Average, CrossEntropy, Form, Found, Reduction, Sum
from stretto.objective.labels import Operation, Origins, labels_of
from stretto.objective.torch_functions import CASTS, READS, RESHAPES, tensors_among, writes_in_place
from stretto.torch_private.compiler import is_compiler_loaded

_UNCLEAR = "divides by a Python number that could be either of two counts"
_STATISTICS = {"std", "var", "norm", "median", "logsumexp"}
_QUOTIENTS = {"div", "truediv", "itruediv", "true_divide", "divide"}
_ELEMENTWISE_LOSSES = {
    *("mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "kl_div", "poisson_nll_loss", "gaussian_nll_loss"),
    *("binary_cross_entropy", "binary_cross_entropy_with_logits", "soft_margin_loss", "hinge_embedding_loss"),
    "margin_ranking_loss",
}
_ROW_LOSSES = {
    *("cosine_embedding_loss", "triplet_margin_loss", "triplet_margin_with_distance_loss", "multi_margin_loss"),
    *("multilabel_margin_loss", "multilabel_soft_margin_loss"),
}


class Watch(TorchFunctionMode):
    """Follows the batch's tensors forward into sums and means, and those forward through additions and factors.

    A tensor that was made before the watch began is taken not to depend on the batch. So if the forward pass is not
    watched, give its outputs to `follow`.

    Attributes:
        branches: Whether Python took a decision on the targets' values, so that another batch may take another path.
    """

    def __init__(self, batch: Any = None) -> None:
        super().__init__()
        self.branches = False
        self._origins = Origins(batch)
        self._dependence = Dependence()
        # By id, each beside its object, which keeps that id from being used again.
        self._forms: dict[int, tuple[Any, Found]] = {}
        self._stacks: dict[int, tuple[Tensor, list[Form]]] = {}
        self._averages: dict[int, tuple[Form, Average]] = {}
        self._counts_read: list[tuple[float, Form]] = []
        self._has_read = self._has_selected = False
        self.follow(batch)
        for tensor in tensors_in(None if batch is None else batches.find(batch, "targets")):
            self._dependence.mark(tensor, Depends.BATCH | Depends.TARGETS)

    @property
    def scores_next_labels(self) -> bool:
        """Whether a cross-entropy scored each position against the next one's label, as a language model's does."""
        means = {mean for _, form in self._forms.values() if isinstance(form, Form) for mean in form.means}
        scored = [
            labels_of(mean.origin, mean.targets, mean.ignore_index)
            for mean in means
            if isinstance(mean, CrossEntropy) and mean.origin is not None
        ]
        return any(labels is not None and labels.skips_first for labels in scored)

    def follow(self, tree: Any, scalars: bool = True) -> None:
        """Take the tensors in `tree` to depend on the batch. Without `scalars`, leave out the single numbers."""
        for tensor in tensors_in(tree):
            if (scalars or tensor.ndim) and not self._dependence.is_marked(tensor):
                self._dependence.mark(tensor, Depends.BATCH)

    def form_of(self, result: Any) -> Found:
        """`result` as a sum of means, or else why it is none."""
        if not isinstance(result, Tensor) and id(result) not in self._forms:
            return "is a Python number that was not read from a mean"
        return forms.as_loss(self._form(result))

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        options = kwargs or {}
        if torch.compiler.is_compiling():
            return func(*args, **options)
        name, given = getattr(func, "__name__", ""), list(tensors_among((*args, *options.values())))
        if name == "__get__":
            name = getattr(func.__self__, "__name__", "")
        if writes_in_place(name) and given[1:] and given[0].numel() == 1 and self._is_number(given[1]):
            self._keep_form(given[0])
        result = func(*args, **options)
        args = args or given or (None,)
        self._origins.follow(name, (func, args, options), result)
        depends = self._dependence.of_result(name, args, given, result)
        if Depends.BATCH in depends:
            self._has_selected |= Depends.SELECTION in depends
            if name == "__bool__":
                self.branches |= Depends.TARGETS in depends
            elif name in READS:
                self._read(given[0], result)
            elif self._follow_numbers(name, (func, args, options), given, result, depends):
                depends |= Depends.STATISTIC
        self._dependence.pass_on(depends, name, args, result)
        return result

    def _follow_numbers(
        self, name: str, operation: Operation, given: list[Tensor], result: Any, depends: Depends
    ) -> bool:
        """Find the form of a result that is one number. Returns whether a statistic went into a larger one."""
        _, args, options = operation
        numbers = [tensor for tensor in given if self._is_number(tensor)]
        if writes_in_place(name):
            self._stacks.pop(id(args[0]), None)
        if name == "__setitem__":
            self._forms.pop(id(args[0]), None)
        elif not isinstance(result, Tensor) or result.is_nested:
            return False
        elif name == "stack" and numbers and all(tensor.numel() == 1 for tensor in given):
            stacked = [form for form in map(self._form, given) if isinstance(form, Form)]
            if len(stacked) == len(given):
                self._stacks[id(result)] = result, stacked
        elif not result.ndim or (numbers and result.numel() == 1):
            with _saving_apart():
                found = self._reduced(name, operation, result, depends) or self._combined(name, args, options)
            if found or numbers or name in _STATISTICS:
                self._forms[id(result)] = result, found or f"applies {name.strip('_')} to the batch as a whole"
            return False
        return any(number.is_floating_point() for number in numbers)

    def _read(self, tensor: Tensor, number: Any) -> None:
        found = self._forms.get(id(tensor), (None, None))[1]
        if isinstance(found, Form) and found.is_sum and is_number(number):
            self._counts_read.append((number, found))
        if found is not None and isinstance(number, float):
            self._forms[id(number)] = number, found
        # A loss that is read to be printed decides no shape.
        self._has_read |= not (isinstance(found, Form) and found.means)

    def _is_number(self, value: Any) -> bool:
        """Whether it is a single number that was made from sums or means of the batch."""
        return id(value) in self._forms or isinstance(value, Mean)

    def _form(self, value: Any) -> Found:
        if id(value) in self._forms:
            return self._forms[id(value)][1]
        if isinstance(value, Mean):
            count = value.count
            found = self._form(value.value) if count is None else Form({Average(count, _callers()): value.value})
            self._forms[id(value)] = value, found
            return found
        if not isinstance(value, Tensor):
            return Form(rest=value) if hasattr(value, "__float__") else "is not a number"
        if Depends.BATCH in (depends := self._dependence.of(value)) or value.numel() != 1:
            return "has a term that depends on the batch but is no mean"
        return Form(rest=value.reshape(()).clone(), trains_rest=Depends.GRADIENT in depends)

    def _keep_form(self, tensor: Tensor) -> None:
        """Note what a number is before it is written to, as by `loss += term`."""
        if isinstance(found := self._form(tensor), Form):
            self._forms[id(tensor)] = tensor, found

    def _reduced(self, name: str, operation: Operation, result: Tensor, depends: Depends) -> Found | None:
        """The form of a sum or a mean of a tensor's elements. None for any other operation."""
        first = operation[1][0]
        if not hasattr(first, "numel") or id(first) in self._forms:  # Deferred logits are no tensor.
            return None
        if id(first) in self._stacks and name in ("sum", "mean"):
            stacked = self._stacks[id(first)][1]
            total = forms.added(stacked)
            return total if name == "sum" or isinstance(total, str) else forms.divided(total, Form(rest=len(stacked)))
        if (reduction := self._reduction(name, operation, depends)) is None:
            return None
        if Depends.STATISTIC in depends:
            return "uses a statistic of the whole batch in each of its terms"
        return Form({reduction: result.clone()})

    def _reduction(self, name: str, operation: Operation, depends: Depends) -> Reduction | None:
        func, args, options = operation
        first, how = args[0], options.get("reduction")  # torch's losses hand on all their options by name.
        if how == "sum" or (name in ("sum", "nansum", "count_nonzero") and first.ndim):
            return Sum(first.shape, _callers())
        is_entropy = func is F.cross_entropy or func is F.nll_loss
        if how == "mean" and is_entropy and is_integer(args[1]):
            weights = options["weight"]
            lasting = None if weights is None else self._dependence.lasting(weights)
            origin = self._origins.of(args[1]) if weights is None or lasting is not None else None
            return CrossEntropy(args[1], options["ignore_index"], lasting if origin else weights, origin, _callers())
        if name == "mean" and first.ndim:
            count = first.numel()
        elif how == "batchmean" or (how == "mean" and name in _ROW_LOSSES):
            count = len(first) if first.ndim > 1 or how == "batchmean" else 1
        elif how != "mean":
            return None
        elif is_entropy:
            count = first.numel() // first.shape[min(1, first.ndim - 1)]
        elif func is F.ctc_loss:
            count = first.shape[1] if first.ndim == 3 else 1
        elif name in _ELEMENTWISE_LOSSES and not (
            name in ("mse_loss", "l1_loss") and options.get("weight") is not None
        ):
            count = first.numel()
        else:
            return None
        return Average(count, _callers(), has_fixed_shape=not (Depends.SELECTION in depends or self._has_read))

    def _combined(self, name: str, args: Sequence[Any], options: Mapping[str, Any]) -> Found | None:
        """The form of the result of arithmetic on single numbers. None if the operation is not linear."""
        name = name.strip("_")
        if not any(map(self._is_number, args[:2])):
            return None
        if isinstance(first := self._form(args[0]), str):
            return first
        if name in ("detach", "data"):
            return first.mapped(lambda piece: piece.detach() if isinstance(piece, Tensor) else piece)
        if name in CASTS or name in RESHAPES or name in ("mean", "sum", "getitem"):
            return first if first.pieces and (first.is_sum or name not in ("long", "int")) else None
        if name == "neg":
            return first.mapped(operator.neg)
        if name == "nan_to_num":
            return first.mapped(torch.nan_to_num) if len(first.pieces) == 1 and not first.has_rest else None
        if name in ("clamp", "clamp_min", "clip"):
            least, *most = (*args[1:], *(options[key] for key in ("min", "max") if options.get(key) is not None))
            is_guard = first.is_sum and not most and options.get("max") is None and is_number(least) and least <= 1
            return replace(first, is_clamped=True) if is_guard else None
        if len(args) != 2 or options:
            return None
        if isinstance(second := self._form(args[1]), str):
            return second
        if name in ("add", "radd", "iadd"):
            return forms.added([first, second])
        if name in ("sub", "isub", "rsub"):
            first, second = (second, first) if name == "rsub" else (first, second)
            return forms.added([first, second.mapped(operator.neg)])
        if name in ("mul", "rmul", "imul"):
            return forms.multiplied(first, second)
        return self._quotient(first, second, args[1]) if name in _QUOTIENTS else None

    def _quotient(self, form: Form, divisor: Form, given: Any) -> Found:
        if not isinstance(given, Tensor) and (found := self._over_number(form, given)):
            return found
        if not divisor.pieces:
            return forms.divided(form, divisor)
        if isinstance(given, Tensor) and Depends.GRADIENT in self._dependence.of(given):
            return "divides by a number that depends on the batch and has a gradient"
        if not divisor.is_sum:
            return "divides by a number that depends on the batch but is no count"
        if id(divisor) not in self._averages:  # Sums that share a divisor are one mean.
            self._averages[id(divisor)] = divisor, _over(divisor.total().detach(), form.callers | divisor.callers)
        return forms.averaged(form, self._averages[id(divisor)][1])

    def _over_number(self, form: Form, number: float) -> Found | None:
        """`form` over a count that was read from a tensor, or over one of its sizes. None if the number is neither."""
        reads = [read for read in self._counts_read if math.isclose(number, read[0], rel_tol=0, abs_tol=EPSILON * 1.01)]
        if not form.is_sum:  # Its own divisor may have been a factor that only looked like a count.
            is_unclear = reads and any(is_number(mean.divisor) and mean.divisor != number for mean in form.means)
            return _UNCLEAR if is_unclear else None
        shapes = [reduction.shape for reduction in form.pieces if isinstance(reduction, Sum)]
        is_size = any(number in accumulate(shape, operator.mul) for shape in shapes)
        if number == 1 and (empty := [read for read in self._counts_read if not read[0]]):  # As from `max(count, 1)`.
            if is_size or reads:
                return _UNCLEAR
            reads = empty
        if reads:
            count, source = reads[-1]
            return forms.averaged(form, _over(count, form.callers | source.callers))
        average = replace(_over(number, form.callers), has_fixed_shape=not (self._has_read or self._has_selected))
        return forms.averaged(form, average) if is_size else None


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


@contextmanager
def _saving_apart() -> Iterator[None]:
    """Hide the pieces from activation checkpointing, which must find the same saved tensors when it runs unwatched."""
    with ExitStack() as held:
        with suppress(RuntimeError):  # torch.func allows no such hooks, and so no checkpointing either.
            held.enter_context(torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved))
        yield


def _over(count: Count, callers: frozenset[int]) -> Average:
    return Average(count, callers, divisor=forms.nonzero(count))


def _callers() -> frozenset[int]:
    """The ids of the modules whose `forward` is running."""
    frame, callers = inspect.currentframe(), set()
    while frame is not None:
        if frame.f_code.co_name == "forward":
            callers.add(id(frame.f_locals.get("self")))
        frame = frame.f_back
    return frozenset(callers)
