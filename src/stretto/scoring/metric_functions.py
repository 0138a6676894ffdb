"""Scores an evaluation with its metric functions: batch by batch for a mean, and else once on all the outputs."""

import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, suppress
from typing import Any

from stretto.data.batch import move, own_copy
from stretto.data.rows import RowsError
from stretto.data.spec import Count
from stretto.errors import ConfigError, noting
from stretto.parallel import Strategy
from stretto.scoring.kept_outputs import KeptOutputs, Scored, join, padded
from stretto.scoring.mean_form import MetricFunction, checked_number, is_close

MOST_KEPT_BYTES = 2 * 2**30
"""The outputs and targets of all the processes together."""
_KEPT_IN_CASE_BYTES = 64 * 2**20
"""For a function that has proved to be a mean on the data so far, but might take another branch on other data."""


class MetricFunctions:
    """The metrics that are plain functions, and the outputs that are kept for those that are no means."""

    def __init__(
        self, functions: Mapping[str, Callable[[Any, Any], Any]], parallel: Strategy, ignore_index: int
    ) -> None:
        self.names, self._parallel, self._ignore_index = functions.keys(), parallel, ignore_index
        self._functions = [MetricFunction(name, function) for name, function in functions.items()]
        self._kept, self._batches, self._has_other_rows = KeptOutputs(), 0, False

    def add(
        self, turn: int, outputs: Any, targets: Any, samples: int, has_other_rows: bool
    ) -> Iterator[tuple[str, Any, Count]]:
        """Gives the name, value and count of each mean on this batch, and keeps the batch if any function needs it."""
        self._batches += 1
        self._has_other_rows |= has_other_rows
        for function in self._functions:
            was_mean = function.is_mean
            # It may write to its arguments, which may have to be kept.
            given = own_copy((outputs, targets)) if was_mean and self._kept.is_complete else (outputs, targets)
            with raised_by_metric(function.name):
                measured = function.measure(given[0], given[1], samples)
            if was_mean and not function.is_mean and not self._kept.is_complete:
                raise ConfigError(
                    f"The metric {function.name!r} was a mean on the first batches, but not on batch {turn}. {_REMEDY}"
                )
            if measured is not None and measured.terms is not None:
                yield function.name, measured.value, measured.terms
        if self._kept.is_complete:
            self._keep(turn, outputs, targets, samples)
        for function in self._functions:
            if function.is_mean is False and not self._kept.is_complete:
                raise _too_large(function)

    def _keep(self, turn: int, outputs: Any, targets: Any, samples: int) -> None:
        waiting = [function for function in self._functions if not (function.is_mean and function.is_certain)]
        if not waiting:
            self._kept.drop()
            return
        batch = Scored.of(outputs, targets, samples)
        batch = batch if any(function.reads_rows for function in waiting) else batch.without_rows()
        limit = _KEPT_IN_CASE_BYTES if all(function.is_mean for function in waiting) else MOST_KEPT_BYTES
        if self._kept.size + batch.size > limit // self._parallel.topology.data_size:
            self._kept.drop()
        else:
            self._kept.add(turn, batch)

    def results(self, loss: float | None) -> dict[str, float]:
        """The scores that take the place of the averages over the batches. All processes must call it."""
        if not self._functions:
            return {}
        own = self._kept.is_complete, self._has_other_rows, [function.is_mean for function in self._functions]
        is_complete, has_other_rows, verdicts = zip(*self._parallel.channel.gather(own), strict=True)
        batches, results = None, {}
        for function, *found in zip(self._functions, *verdicts, strict=True):
            if True in found and False not in found:
                continue
            if self._batches == len(found) == 1 and function.value is not None:  # That one batch was all the data.
                results[function.name] = float(function.value)
                continue
            if not all(is_complete):
                raise _too_large(function)
            if any(has_other_rows):
                raise _refusal(function, "the collator makes more rows than samples, so batches can't be joined")
            batches = self._kept.from_all_processes(self._parallel) if batches is None else batches
            results[function.name] = self._on_rows_or_pairs(function, batches, loss)
        return results

    def _on_rows_or_pairs(self, function: MetricFunction, batches: Sequence[Scored], loss: float | None) -> float:
        """Outputs that pair up a batch's samples can't be joined, so a function of them is averaged over batches."""
        squares, sizes = set.intersection(*(batch.squares for batch in batches)), [batch.rows for batch in batches]
        may_be_chance = len(set(sizes)) == 1  # Such as ten classes, in batches of ten.
        if not squares or len(batches) == 1 or (may_be_chance and batches[0].tree["targets"] is not None):
            return self._on_all(function, batches, loss)
        with suppress(AttributeError, IndexError, TypeError):  # What a function raises that needs one of the squares.
            return self._on_all(function, [batch.without_outputs(squares) for batch in batches], loss)
        if may_be_chance:
            reason = f"an output of {sizes[0]} x {sizes[0]} in batches of {sizes[0]} may pair up a batch's samples"
            raise _refusal(function, f"{reason}. If it doesn't, evaluate at another batch size")
        return statistics.fmean([self._on_all(function, [batch], loss) for batch in batches], sizes)

    def _on_all(self, function: MetricFunction, batches: Sequence[Scored], loss: float | None) -> float:
        def score(batches: Sequence[Scored]) -> float:
            try:
                whole = join(batches)
            except RowsError as error:
                raise _refusal(function, f"the batches' {error.path} can't be joined, because {error}") from None
            whole = whole if loss is None else whole.with_loss(loss)
            arguments = move(own_copy(whole.arguments) if len(batches) == 1 else whole.arguments, self._parallel.device)
            with raised_by_metric(function.name), noting(_GIVEN_ALL):
                return float(checked_number(function.name, function.function(*arguments)))

        lengths = {batch.length for batch in batches}
        if len(lengths) == 1 or None in lengths:
            return score(batches)
        longest = max(length or 0 for length in lengths)
        value, on_longer = (score(padded(batches, length, self._ignore_index)) for length in (longest, longest + 1))
        if not is_close(value, on_longer):
            reason = f"the batches have different lengths, and it doesn't leave out targets of {self._ignore_index}"
            raise _refusal(function, reason)
        return value


_REMEDY = (
    "If it is a mean, return stretto.Mean(value, count). If not, pass an object with update, compute and reset, such "
    "as one of torchmetrics'."
)
_GIVEN_ALL = (
    "It was not seen to be a mean, so it was given all the outputs and targets at once, without those that have no row "
    f"for each sample. {_REMEDY}"
)


def raised_by_metric(name: str) -> AbstractContextManager[None]:
    return noting(f"Raised by the metric {name!r}.")


def _refusal(function: MetricFunction, reason: str) -> ConfigError:
    return ConfigError(
        f"The metric {function.name!r} was not seen to be a mean over samples, so it needs all the outputs at once. "
        f"But {reason}. {_REMEDY}"
    )


def _too_large(function: MetricFunction) -> Exception:
    """If it failed on a batch, that is the more likely fault."""
    error = _refusal(function, f"they are too large to keep (the limit is {MOST_KEPT_BYTES / 2**30:g} GiB)")
    error.__cause__ = function.error
    return error
