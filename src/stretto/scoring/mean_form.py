"""Finds out whether a metric function is a mean of terms that each depend on one sample.

Values alone can't tell, because on a batch of one class the macro F1 is the accuracy. So the function is watched as it
runs on a few rows, and again on those rows given twice. If it treats rows independently, each tensor that it computes
on the way to the mean is then just the first one twice. A sort, a count by class or a comparison of pairs is not.
"""

import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext, suppress
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

from torch import Tensor
from torch.overrides import TorchFunctionMode

from stretto.core.trees import tensors_in
from stretto.data.batch import describe, own_copy
from stretto.data.rows import RowsError, even_slices
from stretto.data.spec import Count
from stretto.errors import ConfigError
from stretto.mean import Mean
from stretto.objective.forms import Average
from stretto.objective.torch_functions import READS, tensors_made
from stretto.objective.watching import Watch, watching
from stretto.scoring.kept_outputs import Scored, join
from stretto.state.logger import MeanSums

_PROBED_BYTES = 16 * 2**20
_OF_SMALL_BATCHES = (ArithmeticError, AssertionError, IndexError, RuntimeError, ValueError)
"""What a sound metric may raise on one batch, for lack of a class or of samples."""
_READS = {*READS, "__bool__", "__contains__"}


class Measured(NamedTuple):
    """What a function returned. `terms` is None unless it was seen to be a mean, and may follow from shapes alone."""

    value: Any
    terms: Count | None
    follows_shapes: bool = False

    @property
    def is_empty(self) -> bool:
        """Whether it is what a mean of no terms gives."""
        return not self.terms and (not (value := float(self.value)) or math.isnan(value))


class MetricFunction:
    """One metric function, and what this evaluation has shown of it so far.

    Attributes:
        is_mean: None until a batch has had terms to tell by.
        is_certain: Whether no other batch could show otherwise, so that no outputs need be kept in case one does.
        reads_rows: False if it looks only at single numbers, such as the loss among the outputs.
        value: What it gave on the latest batch that it was examined on.
        error: What it raised on one batch, as some do on a batch of one class.
    """

    def __init__(self, name: str, function: Callable[[Any, Any], Any]) -> None:
        self.name, self.function = name, function
        self.is_mean: bool | None = None
        self.is_certain, self.reads_rows = False, True
        self.value: float | Tensor | None = None
        self.error: Exception | None = None
        self._delays_reads = False
        self._terms_by_shapes: dict[tuple[Any, ...], Count | None] = {}

    def measure(self, outputs: Any, targets: Any, samples: int) -> Measured | None:
        """This batch's mean and count, unless it has no terms or the function is no mean."""
        if self.is_mean is None:
            with warnings.catch_warnings(action="ignore"):  # They would be about a batch that nobody asked to score.
                measured = self._examine(outputs, targets, samples)
        elif self.is_mean:
            measured = self._call_known_mean(outputs, targets, samples)
            self.is_mean = measured.terms is not None or measured.is_empty
        else:
            return None
        if self.is_mean is not False and measured is not None and measured.terms is None:
            measured = measured._replace(terms=self._hidden_term(outputs, targets, samples))
        return None if self.is_mean is False or measured is None or measured.terms is None else measured

    def _hidden_term(self, outputs: Any, targets: Any, samples: int) -> Count | None:
        """Python's `max(1, count)` makes one term look like none. Given the batch twice, it shows two."""
        with suppress(RowsError, *_OF_SMALL_BATCHES):
            twice = join([Scored.of(outputs, targets, samples)] * 2).arguments
            return terms / 2 if (terms := self._call(*twice, 2 * samples).terms) else None
        return None

    def _call_known_mean(self, outputs: Any, targets: Any, samples: int) -> Measured:
        """Watching takes longer than most metrics do, so it is left out where the shapes tell the count."""
        shapes = samples, *(None if tensor.is_nested else tensor.shape for tensor in tensors_in((outputs, targets)))
        if shapes in self._terms_by_shapes:
            return Measured(self.function(outputs, targets), self._terms_by_shapes[shapes])
        measured = self._call(outputs, targets, samples)
        if self.is_certain and measured.follows_shapes and None not in shapes:
            self._terms_by_shapes[shapes] = measured.terms
        return measured

    def _call(self, outputs: Any, targets: Any, samples: int, trace: "_ValueTrace | None" = None) -> Measured:
        with (
            watching(watch := Watch((outputs, targets))),
            trace or nullcontext(),
            _DelayedReads() if self._delays_reads else nullcontext(),
        ):
            value = self.function(outputs, targets)
        if isinstance(value, Mean):
            return Measured(value, samples if value.count is None else value.count)
        means = [] if isinstance(form := watch.form_of(value), str) else form.means
        # Several means are one only if their counts agree on any batch, as those that follow from shapes do.
        counts = {mean.count if isinstance(mean, Average) and mean.has_fixed_shape else mean for mean in means}
        return Measured(value, means[0].count, means[0] not in counts) if len(counts) == 1 else Measured(value, None)

    def _examine(self, outputs: Any, targets: Any, samples: int) -> Measured | None:
        try:
            measured, trace = self._traced(outputs, targets, samples)
        except _OF_SMALL_BATCHES as error:  # If the fault is its own, it comes up again when it is given all the data.
            self.is_mean, self.error = False, error
            return None
        self.value = checked_number(self.name, measured.value)
        if isinstance(measured.value, Mean):
            self.is_mean = self.is_certain = True
            return measured
        self.reads_rows = trace.reads_rows or not trace.reads_numbers
        try:
            if trace.branches and not isinstance(measured.value, Tensor) and not self._delays_reads:
                self._delays_reads = True
                measured, trace = self._traced(outputs, targets, samples)
            # One look at a value may be a guard against a batch with no terms. More are a loop over the classes.
            if trace.mixes_rows or trace.branches > 1 or not self.reads_rows:
                self.is_mean = False
            elif measured.terms is None:
                self.is_mean = None if trace.branches and measured.is_empty else False
            else:
                self._confirm(Scored.of(outputs, targets, samples), measured.terms)
        except Exception:
            self.is_mean = False
        return measured

    def _traced(self, outputs: Any, targets: Any, samples: int, sums: bool = False) -> tuple[Measured, "_ValueTrace"]:
        outputs, targets = own_copy((outputs, targets))  # It may write to them, and they may have to be kept.
        return self._call(outputs, targets, samples, trace := _ValueTrace((outputs, targets), sums)), trace

    def _confirm(self, batch: Scored, count: Count) -> None:
        """Try a few of the batch's rows: given twice, and in two parts."""
        rows = min(batch.rows, max(2, _PROBED_BYTES * batch.rows // max(batch.size, 1)))
        try:
            few = batch.cut(slice(0, rows))
            once, trace = self._traced(*few.arguments, rows, sums=True)
        except Exception:  # What it reads can't be cut into rows, so only the number of its terms can tell.
            self.is_mean = self.is_certain = isinstance(count, int) and not count % batch.rows
            return
        twice, doubled_trace = self._traced(*join([few, few]).arguments, 2 * rows, sums=True)
        terms = float(once.terms or 0)
        if not trace.is_doubled_in(doubled_trace) or not is_close(2 * terms, float(twice.terms or 0)):
            self.is_mean = False
        elif not terms:
            self.is_mean = None if once.is_empty else False
        else:
            apart = MeanSums()
            for part in map(few.cut, even_slices(rows, 2)):
                outputs, targets = own_copy(part.arguments)
                measured = self._call(outputs, targets, part.rows)
                apart.add(self.name, float(measured.value), float(measured.terms or 0))
            # A selection that is empty beside one with terms is a class that this batch happens to lack.
            self.is_mean = not trace.has_empty and all(
                is_close(float(once.value), other) for other in (float(twice.value), apart.means()[self.name])
            )
            self.is_certain = self.is_mean and rows > 1 and not trace.branches


def checked_number(name: str, value: Any) -> float | Tensor:
    if isinstance(value, Tensor) and value.numel() == 1:
        return value.detach().reshape(())
    if not getattr(value, "ndim", 0) and hasattr(value, "__float__"):
        return float(value)
    raise ConfigError(f"The metric {name!r} returned {describe(value)}. Return a scalar, such as a mean.")


def is_close(first: float, second: float) -> bool:
    """Whether they differ by no more than rounding."""
    return math.isclose(first, second, rel_tol=1e-4, abs_tol=1e-6) or (math.isnan(first) and math.isnan(second))


class _ValueTrace(TorchFunctionMode):
    """Notes each tensor that a function computes from its arguments. With `sums`, it notes their magnitudes too.

    Attributes:
        mixes_rows: Whether something that was taken over all the rows went back into a tensor, or out of torch.
        branches: How often Python looked at a single value.
        reads_rows: Whether it used an argument that has dimensions.
        reads_numbers: Whether it used one that has none.
    """

    def __init__(self, arguments: Any, sums: bool) -> None:
        super().__init__()
        self._arguments = {id(tensor): tensor for tensor in tensors_in(arguments)}
        self._derived, self._sums = WeakValueDictionary(self._arguments), sums
        self._magnitudes: list[tuple[int, Tensor]] = []
        self.mixes_rows = self.reads_rows = self.reads_numbers = False
        self.branches = 0

    @property
    def has_empty(self) -> bool:
        return not all(elements for elements, _ in self._magnitudes)

    def is_doubled_in(self, other: "_ValueTrace") -> bool:
        return len(self._magnitudes) == len(other._magnitudes) and all(
            2 * elements == other_elements and is_close(2 * float(total), float(other_total))
            for (elements, total), (other_elements, other_total) in zip(
                self._magnitudes, other._magnitudes, strict=True
            )
        )

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        result, name = func(*args, **kwargs or {}), getattr(func, "__name__", "")
        sources = [tensor for tensor in tensors_in((args, kwargs)) if id(tensor) in self._derived]
        if not sources:
            return result
        given = [bool(tensor.ndim) for tensor in sources if id(tensor) in self._arguments]
        self.reads_rows, self.reads_numbers = self.reads_rows or any(given), self.reads_numbers or not all(given)
        if name in _READS:
            self.mixes_rows |= bool(sources[0].ndim)
            self.branches += 1
        for tensor in tensors_made(name, args, result):
            self._derived[id(tensor)] = tensor
            self.mixes_rows |= bool(tensor.ndim) and any(not source.ndim for source in sources)
            if tensor.ndim and self._sums:
                self._magnitudes.append((tensor.numel(), tensor.float().abs().nan_to_num_(0, 0).sum()))
        return result


class _DelayedReads(TorchFunctionMode):
    """Makes `item()` give the tensor itself, so that what Python then does with the number can be watched."""

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        return args[0].clone() if func is Tensor.item and not args[0].ndim else func(*args, **kwargs or {})
