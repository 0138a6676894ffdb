"""The running totals of the metrics on some batches: exact means, however the data is batched."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from torch import nn

from stretto.core.device_queue import DeviceQueue
from stretto.core.trees import in_fp32
from stretto.data.batch import describe, host_copy, move
from stretto.data.spec import Count
from stretto.errors import ConfigError
from stretto.integrations.torchmetrics import compute_together, is_torchmetric, update_arguments
from stretto.parallel import Strategy
from stretto.scoring.mean_form import checked_number
from stretto.scoring.metric_functions import MetricFunctions, raised_by_metric
from stretto.state.logger import Logged, MeanSums, merged


def is_stateful(metric: Any) -> bool:
    return all(callable(getattr(metric, method, None)) for method in ("update", "compute", "reset"))


def checked_metrics(metrics: Any, argument: str = "metrics") -> dict[str, Any]:
    if metrics is None:
        return {}
    if not hasattr(metrics, "items"):
        raise ConfigError(
            f'{argument} must be a dict, but got {describe(metrics)}. Write {argument}={{"accuracy": ...}}.'
        )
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
    """Takes in batches and logged means one at a time, and gives the scores of all processes together.

    Attributes:
        needs_every_batch: Whether some metric object can't merge its state across processes, as torchmetrics can.
            Then every process shows it every process's outputs.
    """

    def __init__(self, metrics: Mapping[str, Any], parallel: Strategy, ignore_index: int = -100) -> None:
        self._parallel, self._channel, self._device = parallel, parallel.channel, parallel.device
        self._objects = {name: metric for name, metric in metrics.items() if is_stateful(metric)}
        functions = {name: metric for name, metric in metrics.items() if name not in self._objects}
        self._functions = MetricFunctions(functions, parallel, ignore_index)
        apart = self._channel.size > 1
        distinct = {id(metric): (name, metric) for name, metric in self._objects.items()}  # One may have two names.
        self._unmerged = {name: metric for name, metric in distinct.values() if apart and not is_torchmetric(metric)}
        self._local = {name: metric for name, metric in distinct.values() if name not in self._unmerged}
        self.needs_every_batch = bool(self._unmerged)
        self._queue = DeviceQueue(self._device)
        self._sums = MeanSums()
        self._turns, self._has_data = 0, False
        for metric in metrics.values():
            if isinstance(metric, nn.Module):
                metric.to(self._device)
        for name, metric in self._objects.items():
            with raised_by_metric(name):
                metric.reset()

    def check_name(self, name: str) -> None:
        """Refuse the name of a part of the loss, if a metric function has it."""
        if name in self._functions.names:
            raise ConfigError(f"A metric and a part of the loss are both called {name!r}. Rename one of them.")

    def _add(self, name: str, mean: Any, count: Count) -> None:
        numbers = checked_number(name, mean), count
        self._queue.put(numbers, lambda read: self._sums.add(name, read[0], read[1]))

    def add_logged(self, means: Iterable[Logged]) -> None:
        for logged in means:
            self._add(logged.name, logged.value, logged.terms)

    def add_metrics(self, outputs: Any, targets: Any, samples: int, is_shifted: bool, has_other_rows: bool) -> None:
        """Score this process's share of the next batch.

        Args:
            is_shifted: Whether the loss scores each position against the next one's label.
            has_other_rows: Whether the collator made more rows than it was given samples.
        """
        self._has_data, self._turns = True, self._turns + 1
        outputs = in_fp32(outputs)
        for name, mean, count in self._functions.add(self._turns, outputs, targets, samples, has_other_rows):
            self._add(name, mean, count)
        for name, metric in self._local.items():
            with raised_by_metric(name):
                metric.update(*update_arguments(metric, outputs, targets, is_shifted))
        if self._unmerged:
            self._show_all([host_copy((outputs, targets))])

    def add_nothing(self) -> None:
        """Take the turn of a process that has no batch."""
        self._turns += 1
        if self._unmerged:
            self._show_all([])

    def _show_all(self, own: list[tuple[Any, Any]]) -> None:
        for share in self._parallel.gather_shares(own):
            for outputs, targets in move(share, self._device):
                for name, metric in self._unmerged.items():
                    with raised_by_metric(name):
                        metric.update(outputs, targets)

    def results(self, loss: float | None = None) -> dict[str, float]:
        """Every score by name. A mean with no terms is NaN. `loss` is that of all the data, if the model takes it."""
        self._queue.read()
        totals = MeanSums()
        for share in self._channel.gather(dict(self._sums)):
            totals.merge(share)
        results = totals.means() | self._functions.results(loss)
        for name, metric in self._objects.items():
            results = merged(results, object_scores(name, metric, self._parallel, self._has_data))
        return results


def object_scores(name: str, metric: Any, parallel: Strategy, has_data: bool) -> dict[str, float]:
    """What a metric object computes, as named numbers. One of torchmetrics' is merged over the processes."""
    merges = parallel.channel.size > 1 and is_torchmetric(metric)
    with raised_by_metric(name):
        value = compute_together(metric, parallel.gather_shares, has_data) if merges else metric.compute()
    return dict(_scalars(name, value))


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
