"""The running totals of one evaluation loader: exact means, however the data is batched."""

import math
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from torch import Tensor, nn

from stretto.data.batch import describe, host_copy, move
from stretto.data.spec import Count
from stretto.device_queue import DeviceQueue
from stretto.errors import ConfigError, noting
from stretto.loop.torchmetrics import compute_together, is_torchmetric
from stretto.parallel import Strategy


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
    """

    def __init__(self, metrics: Mapping[str, Any], parallel: Strategy) -> None:
        self._channel, device = parallel.channel, parallel.device
        self._device = device
        self._objects = {name: metric for name, metric in metrics.items() if is_stateful(metric)}
        self._functions = {name: metric for name, metric in metrics.items() if name not in self._objects}
        apart = self._channel.size > 1
        distinct = {id(metric): (name, metric) for name, metric in self._objects.items()}  # One may have two names.
        self._unmerged = {name: metric for name, metric in distinct.values() if apart and not is_torchmetric(metric)}
        self._local = {name: metric for name, metric in distinct.values() if name not in self._unmerged}
        self.needs_every_batch = bool(self._unmerged)
        self._queue = DeviceQueue(device)
        self._sums: dict[str, list[float]] = {}
        for metric in metrics.values():
            if isinstance(metric, nn.Module):
                metric.to(device)
        for name, metric in self._objects.items():
            with _raised_by(name):
                metric.reset()

    def add_mean(self, name: str, mean: Any, weight: Count) -> None:
        if isinstance(mean, Tensor) and mean.numel() == 1:
            mean = mean.detach().reshape(())
        elif not getattr(mean, "ndim", 0) and hasattr(mean, "__float__"):
            mean = float(mean)
        else:
            raise ConfigError(f"The metric {name!r} returned {describe(mean)}. Return the batch's mean as a scalar.")
        self._queue.put((mean, weight), partial(self._receive, name))

    def _receive(self, name: str, values: list[float]) -> None:
        mean, weight = values
        _add(self._sums, name, mean * weight if weight else 0.0, weight)

    def add_metrics(self, outputs: Any, targets: Any, weight: Count) -> None:
        for name, function in self._functions.items():
            with _raised_by(name):
                mean = function(outputs, targets)
            self.add_mean(name, mean, weight)
        for name, metric in self._local.items():
            with _raised_by(name):
                metric.update(_predictions(outputs, metric), targets)
        if self._unmerged:
            self._show_all([host_copy((outputs, targets))])

    def add_nothing(self) -> None:
        """Take the turn of a process that has no batch."""
        self._show_all([])

    def _show_all(self, own: list[tuple[Any, Any]]) -> None:
        for share in self._channel.gather(own):
            for outputs, targets in move(share, self._device):
                for name, metric in self._unmerged.items():
                    with _raised_by(name):
                        metric.update(outputs, targets)

    def results(self) -> dict[str, float]:
        """Every mean, by name. One with no terms is NaN."""
        self._queue.read()
        own = self._sums
        sums: dict[str, list[float]] = {}
        for share in self._channel.gather(own):
            for name, (total, weight) in share.items():
                _add(sums, name, total, weight)
        results = {name: total / weight if weight else math.nan for name, (total, weight) in sums.items()}
        for name, metric in self._objects.items():
            merges = self._channel.size > 1 and is_torchmetric(metric)
            with _raised_by(name):
                value = compute_together(metric, self._channel, has_data=bool(own)) if merges else metric.compute()
            results.update(_scalars(name, value))
        return results


def _raised_by(name: str) -> AbstractContextManager[None]:
    return noting(f"Raised by the metric {name!r}.")


def _add(sums: dict[str, list[float]], name: str, total: float, weight: float) -> None:
    earlier = sums.get(name, [0.0, 0.0])
    sums[name] = [earlier[0] + total, earlier[1] + weight]


def _predictions(outputs: Any, metric: Any) -> Any:
    """torchmetrics takes tensors, so it gets the logits of a Hugging Face model's outputs."""
    if isinstance(outputs, Mapping) and "logits" in outputs and type(metric).__module__.startswith("torchmetrics."):
        return outputs["logits"]
    return outputs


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
