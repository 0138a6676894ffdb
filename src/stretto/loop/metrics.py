"""The running totals of one evaluation loader: exact means, however the data is batched."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, suppress
from typing import Any

from torch import Tensor, nn

from stretto.core.device_queue import DeviceQueue
from stretto.data.batch import describe, host_copy, move
from stretto.data.rows import even_slices, split_batch
from stretto.data.spec import Count
from stretto.errors import ConfigError, noting
from stretto.integrations.torchmetrics import compute_together, is_torchmetric, update_arguments
from stretto.mean import Mean
from stretto.objective.watching import Watch, watching
from stretto.parallel import Strategy
from stretto.state.logger import Logged, MeanSums, merged


def is_stateful(metric: Any) -> bool:
    return all(callable(getattr(metric, method, None)) for method in ("update", "compute", "reset"))


def checked_metrics(metrics: Any) -> dict[str, Any]:
    if metrics is None:
        return {}
    if not hasattr(metrics, "items"):
        raise ConfigError(f'metrics must be a dict, but got {describe(metrics)}. Write metrics={{"accuracy": ...}}.')
    for name, metric in metrics.items():
        if not isinstance(name, str) or name == "loss":
            raise ConfigError(f'A metric can\'t be called {name!r}. Use a string other than "loss".')
        if isinstance(metric, type) or not (callable(metric) or is_stateful(metric)):
            raise ConfigError(
                f"The metric {name!r} is {metric!r}. Pass a function of (outputs, targets), or an instance with "
                "update, compute and reset."
            )
    return dict(metrics.items())


class Tally:
    """
    Attributes:
        needs_every_batch: Whether some metric object can't merge its state across processes, as torchmetrics can.
            Then every process shows it every process's outputs.

    With `warn`, metric functions are checked for depending on how the data is batched.
    """

    def __init__(
        self, metrics: Mapping[str, Any], parallel: Strategy, warn: Callable[[str, str], None] | None = None
    ) -> None:
        self._parallel, self._channel, device = parallel, parallel.channel, parallel.device
        self._device = device
        self._objects = {name: metric for name, metric in metrics.items() if is_stateful(metric)}
        self._functions = {name: metric for name, metric in metrics.items() if name not in self._objects}
        apart = self._channel.size > 1
        distinct = {id(metric): (name, metric) for name, metric in self._objects.items()}  # One may have two names.
        self._unmerged = {name: metric for name, metric in distinct.values() if apart and not is_torchmetric(metric)}
        self._local = {name: metric for name, metric in distinct.values() if name not in self._unmerged}
        self.needs_every_batch = bool(self._unmerged)
        self._queue = DeviceQueue(device)
        self._sums, self._totals = MeanSums(), MeanSums()
        self._warn, self._batches, self._has_data = warn, 0, False
        self._first: tuple[Any, Any, int, Count] | None = None
        for metric in metrics.values():
            if isinstance(metric, nn.Module):
                metric.to(device)
        for name, metric in self._objects.items():
            with _raised_by(name):
                metric.reset()

    def add_mean(self, name: str, mean: Any, count: Count, fallback: int = 0) -> None:
        if name in self._functions:
            raise ConfigError(f"A metric and a part of the loss are both called {name!r}. Rename one of them.")
        self._add(name, mean, count, fallback)

    def _add(self, name: str, mean: Any, count: Count, fallback: int) -> None:
        self._queue.put((_number(name, mean), count), lambda read: self._sums.add(name, read[0], read[1], fallback))

    def add_logged(self, means: Iterable[Logged]) -> None:
        for logged in means:
            self.add_mean(*logged)

    def add_metrics(self, outputs: Any, targets: Any, samples: int, terms: Count, is_shifted: bool) -> None:
        """`terms` are the loss's. `is_shifted` says that it scores each position against the next one's label."""
        self._has_data = True
        for name, function in self._functions.items():
            with _raised_by(name):
                mean, count = _measured(function, outputs, targets, samples, terms)
            self._add(name, mean, *count)
        if self._functions and self._warn is not None and self._first is None:
            self._first = outputs, targets, samples, terms
        self._batches += 1
        for name, metric in self._local.items():
            with _raised_by(name):
                metric.update(*update_arguments(metric, outputs, targets, is_shifted))
        if self._unmerged:
            self._show_all([host_copy((outputs, targets))])

    def add_nothing(self) -> None:
        """Take the turn of a process that has no batch."""
        if self._unmerged:
            self._show_all([])

    def _show_all(self, own: list[tuple[Any, Any]]) -> None:
        for share in self._parallel.gather_shares(own):
            for outputs, targets in move(share, self._device):
                for name, metric in self._unmerged.items():
                    with _raised_by(name):
                        metric.update(outputs, targets)

    def results(self) -> dict[str, float]:
        """Every mean, by name. One with no terms is NaN."""
        self._queue.read()
        for share in self._channel.gather(dict(self._sums)):
            self._totals.merge(share)
        results = self._totals.means()
        if self._warn is not None and self._first is not None and (self._batches > 1 or self._channel.size > 1):
            for name, function in self._functions.items():
                if complaint := _dependence_on_batches(function, *self._first):
                    self._warn(f"metric {name}", f"The metric {name!r} {complaint}")
        for name, metric in self._objects.items():
            merges = self._channel.size > 1 and is_torchmetric(metric)
            with _raised_by(name):
                if merges:
                    value = compute_together(metric, self._parallel.gather_shares, self._has_data)
                else:
                    value = metric.compute()
            results = merged(results, dict(_scalars(name, value)))
        return results

    def has_terms(self, name: str) -> bool:
        """Whether a mean among the `results` had any."""
        return bool(self._totals[name][1])


def _raised_by(name: str) -> AbstractContextManager[None]:
    return noting(f"Raised by the metric {name!r}.")


def _number(name: str, mean: Any) -> float | Tensor:
    if isinstance(mean, Tensor) and mean.numel() == 1:
        return mean.detach().reshape(())
    if not getattr(mean, "ndim", 0) and hasattr(mean, "__float__"):
        return float(mean)
    raise ConfigError(f"The metric {name!r} returned {describe(mean)}. Return the batch's mean as a scalar.")


def _measured(function: Any, outputs: Any, targets: Any, samples: int, terms: Count) -> tuple[Any, tuple[Count, int]]:
    """A metric's value, with its count and fallback: a Mean's own, else those of the mean that it was seen to take."""
    with watching(watch := Watch((outputs, targets))):
        mean = function(outputs, targets)
    if isinstance(mean, Mean):
        return mean, (samples if mean.count is None else mean.count, 0)
    found = watch.form_of(mean)
    return mean, (terms, samples) if isinstance(found, str) or not found.means else (found.means[0].count, 0)


def _dependence_on_batches(function: Any, outputs: Any, targets: Any, samples: int, terms: Count) -> str | None:
    """What to say if a batch's score is not the weighted one of its halves."""
    with suppress(Exception):  # Not every model's outputs can be cut into rows.
        sums = MeanSums()
        halves = split_batch({"outputs": outputs, "targets": targets}, 2, samples)
        sizes = [rows.stop - rows.start for rows in even_slices(samples, 2)]
        for half, size in zip(halves, sizes, strict=True):
            mean, (count, fallback) = _measured(function, half["outputs"], half["targets"], size, size)
            if fallback and float(terms) != samples:  # It goes by the loss's terms, which only the whole batch tells.
                return None
            sums.add("", float(mean), float(count), fallback)
        together, apart = float(function(outputs, targets)), sums.means()[""]
        if abs(together - apart) > 0.02 * max(abs(together), abs(apart), 0.01):
            return (
                f"is {together:.5g} for one batch, but {apart:.5g} from its halves, so it depends on the batch size. "
                "Return a stretto.Mean with its own count or, if it is no mean, as F1 and perplexity are not, pass an "
                "object with update, compute and reset, such as one of torchmetrics'."
            )
    return None


def _scalars(name: str, value: Any) -> Iterator[tuple[str, float]]:
    """A result as named numbers: a dict's by key, and a vector's by index."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, (Mapping, list, tuple)):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _scalars(f"{name}/{key}", item)
    elif hasattr(value, "__float__"):
        yield name, float(value)
    else:
        raise ConfigError(f"The metric {name!r} computed {describe(value)}. Return a number, or a dict of numbers.")
