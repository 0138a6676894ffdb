"""Scores the training batches since the last log line, with no host read in a step.

A function that is a mean is called on each microbatch, and its result waits on the device. Any other metric may read
the device, so the outputs wait for it there until the line is written. Nothing counts until the step's update has been
applied, so a discarded step or a pass that is run again leaves nothing behind.
"""

import copy
import math
from collections import deque
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stretto.core.device_queue import DeviceQueue
from stretto.core.trees import detached, in_fp32, map_leaves, size_in_bytes
from stretto.data.batch import host_copy, move, own_copy
from stretto.data.rows import join_rows, split_rows
from stretto.data.spec import targets_of
from stretto.data.targets import with_plain_targets
from stretto.errors import ConfigError
from stretto.integrations import torchmetrics
from stretto.mean import Mean
from stretto.objective.joining import from_all_processes, joinable, stands_for_tensor
from stretto.objective.objective import Objective
from stretto.objective.weighting import LossSums
from stretto.parallel import Strategy
from stretto.scoring.mean_form import MetricFunction, checked_number
from stretto.scoring.metric_functions import MOST_KEPT_BYTES, raised_by_metric
from stretto.scoring.stored_outputs import restored, stored
from stretto.scoring.tally import Tally, is_stateful, object_scores
from stretto.state.logger import Logged, MeanSums, merged

MOST_WAITING_BYTES = 256 * 2**20
"""Outputs that wait on the device are scored early, or moved to the host, once they take more than this."""
_KEPT_IN_CASE_BYTES = 16 * 2**20
"""A microbatch of the first step is kept up to this size, in case another process finds that a function is no mean."""


class _Outputs(NamedTuple):
    outputs: Any
    targets: Any
    samples: int
    is_shifted: bool


class _MicrobatchScores(NamedTuple):
    """A microbatch's means, and its outputs if another metric needs them."""

    samples: int
    means: list[Logged]
    kept: _Outputs | None


class TrainMetrics:
    """The run's `train_metrics`. All processes must call `add_step` and `results` alike.

    Args:
        results: The queue that the log reads.
        restores_targets: Whether algorithms rewrite the targets, and leave the rows of the batch where they are.
    """

    def __init__(
        self,
        metrics: Mapping[str, Any],
        objective: Objective,
        results: DeviceQueue,
        parallel: Strategy,
        restores_targets: bool,
    ) -> None:
        self._metrics, self._objective, self._results, self._parallel = metrics, objective, results, parallel
        self._restores_targets = restores_targets
        self._functions = [MetricFunction(name, given) for name, given in metrics.items() if not is_stateful(given)]
        # These are copies, since an evaluation may use the same objects in the middle of a line.
        self._running = {
            name: copy.deepcopy(metric).to(parallel.device)
            for name, metric in metrics.items()
            if torchmetrics.has_plain_state(metric)
        }
        self._means: list[str] | None = None  # The names of the functions that are means, once a step has shown them.
        self._stated: set[str] = set()  # Those that return a `Mean`.
        self._loaded: list[tuple[Any, int]] = []  # This process's targets and samples, if it has a share.
        self._waiting: deque[_Outputs] = deque()
        self._waiting_bytes, self._steps = 0, 0
        self.clear()

    def clear(self) -> None:
        """Begin the next line."""
        self._sums, self._kept = MeanSums(), list[_Outputs]()
        self._has_steps = self._has_data = False
        self._kept_bytes = 0
        for metric in self._running.values():
            metric.reset()

    def begin_step(self, loaded: Any) -> None:
        """Take this process's share of the batch as it was loaded, or None."""
        if self._steps == 1 or self._waiting_bytes > MOST_WAITING_BYTES:  # A broken metric then fails at once.
            self._settle()
        if self._restores_targets:
            objective, device = self._objective, self._parallel.device
            targets = None if loaded is None else move(targets_of(loaded, objective.spec), device)
            self._loaded = [] if loaded is None else [(targets, objective.count_samples(loaded))]

    def add(self, losses: LossSums, outputs: Any, batch: Any, samples: int) -> None:
        """Score the next microbatch of this process's share. The scores stay with the `losses` of its attempt."""
        if self._restores_targets:
            (whole, rows), first = self._loaded[0], sum(earlier.samples for earlier in losses.scores)
            targets = whole if samples == rows else split_rows(whole, [slice(first, first + samples)], rows)[0]
        else:
            targets = targets_of(with_plain_targets(batch), self._objective.spec)
        self._add(losses, outputs, targets, samples)

    def add_global(self, losses: LossSums, outputs: Any, batch: Any, samples: int) -> None:
        """Score the global batch, of which every process has the outputs. All must call it."""
        parallel = self._parallel
        if self._restores_targets:
            shares, sizes = zip(*from_all_processes(self._loaded, parallel), strict=True)
            targets = join_rows(shares, sizes, "targets")
        else:
            targets = targets_of(with_plain_targets(batch), self._objective.spec)
        if not parallel.topology.data_rank:
            self._add(losses, outputs, targets, samples)

    @torch.no_grad()
    def _add(self, losses: LossSums, outputs: Any, targets: Any, samples: int) -> None:
        outputs, means = in_fp32(map_leaves(_detached, outputs, stands_for_tensor)), []
        is_first, called = self._is_first_step, set(self._means or ())
        for function in self._functions:
            if is_first or function.name in called:
                with raised_by_metric(function.name):
                    measured = function.measure(outputs, targets, samples)
                if measured is not None and measured.terms is not None:
                    means.append(Logged(function.name, checked_number(function.name, measured.value), measured.terms))
                    self._stated |= {function.name} if isinstance(measured.value, Mean) else set()
                elif function.is_mean is False and not is_first:
                    raise ConfigError(
                        f"The training metric {function.name!r} was a mean on earlier batches, but is not on this one. "
                        "If it is a mean, return stretto.Mean(value, count). If not, pass an object with update, "
                        "compute and reset."
                    )
        if is_first:
            called = {function.name for function in self._functions if self._is_mean(function, samples)}
        kept = None
        if len(called) < len(self._metrics) or (is_first and size_in_bytes(outputs) <= _KEPT_IN_CASE_BYTES):
            is_shifted = self._objective.shifts_labels or self._objective.counting.scores_next_labels
            kept = _Outputs(own_copy(joinable(outputs)), own_copy(targets), samples, is_shifted)
        losses.scores += (_MicrobatchScores(samples, means, kept),)

    def add_step(self, losses: LossSums, is_applied: Tensor) -> None:
        """Queue the scores of the attempt that the step's update was made from."""
        scores: Sequence[_MicrobatchScores] = losses.scores
        if self._is_first_step:
            self._agree_on_means(scores[0].samples if scores else 0)
        means = [mean for scored in scores for mean in scored.means if mean.name in (self._means or ())]
        kept = [scored.kept for scored in scores if scored.kept is not None]
        numbers = [number for mean in means for number in (mean.value, mean.terms)]
        self._results.put([is_applied, *numbers], partial(self._receive, [mean.name for mean in means], kept))
        self._waiting_bytes += size_in_bytes(kept)
        self._has_steps, self._steps = True, self._steps + 1

    @property
    def _is_first_step(self) -> bool:
        return self._means is None or not self._steps

    def _is_mean(self, function: MetricFunction, samples: int) -> bool:
        """What the first step has shown. A resumed run keeps its choice, unless the script's function has changed."""
        if self._means is not None and function.name not in self._stated:
            return function.name in self._means and function.is_mean is not False
        return bool(function.is_mean) and (function.is_certain or samples == 1)  # One row can't give certainty.

    def _agree_on_means(self, samples: int) -> None:
        own = [self._is_mean(function, samples) if samples else None for function in self._functions]
        verdicts = zip(self._functions, *self._parallel.channel.gather(own), strict=True)
        self._means = [function.name for function, *found in verdicts if True in found and False not in found]
        self._sums = MeanSums({name: sums for name, sums in self._sums.items() if name in self._means})

    def _receive(self, names: list[str], kept: list[_Outputs], values: list[float]) -> None:
        if values[0]:
            for name, value, terms in zip(names, values[1::2], values[2::2], strict=True):
                self._sums.add(name, value, terms)
            self._waiting += kept

    def _others(self) -> dict[str, Any]:
        """The metrics that are shown the batches only when the line is written."""
        done = {*self._running, *(self._means or ())}
        return {name: metric for name, metric in self._metrics.items() if name not in done}

    @torch.no_grad()
    def _settle(self) -> None:
        """Read which steps were applied, and take their outputs off the device."""
        self._results.read()
        self._waiting_bytes, others = 0, self._others()
        while self._waiting:
            batch, self._has_data = self._waiting.popleft(), True
            if others:
                self._keep(host_copy(batch))
            for name, metric in self._running.items():
                with raised_by_metric(name):
                    metric.update(*torchmetrics.update_arguments(metric, *batch[:2], batch.is_shifted))
        if self._kept_bytes > MOST_KEPT_BYTES // self._parallel.topology.data_size:
            raise ConfigError(
                f"The training metric {next(iter(others))!r} needs all the outputs since the last log line, and they "
                f"are too large to keep (the limit is {MOST_KEPT_BYTES / 2**30:g} GiB). Shorten log_interval, return "
                "stretto.Mean(value, count) if it is a mean, or pass a single torchmetrics Metric."
            )

    def _keep(self, batch: _Outputs) -> None:
        self._kept.append(_Outputs(restored(stored(batch.outputs)), restored(stored(batch.targets)), *batch[2:]))
        self._kept_bytes += size_in_bytes(batch)

    @torch.no_grad()
    def results(self) -> dict[str, float]:
        """The line's scores by name. If all its steps were discarded, they are NaN."""
        if not self._has_steps:
            return {}
        self._settle()
        parallel, totals = self._parallel, MeanSums({name: [0.0, 0.0] for name in self._means or ()})
        shares = parallel.gather_shares((dict(self._sums), self._has_data, len(self._kept)))
        sums, has_data, counts = zip(*shares, strict=True)
        for share in sums:
            totals.merge(share)
        scores = dict.fromkeys(self._metrics if not any(has_data) else (), math.nan) | totals.means()
        for name, metric in self._running.items() if any(has_data) else ():
            scores = merged(scores, object_scores(name, metric, parallel, self._has_data))
        if any(counts):
            tally = Tally(self._others(), parallel, self._objective.ignore_index)
            for batch in self._kept:
                outputs, targets = move(own_copy(batch[:2]), parallel.device)  # A stop may ask for them again.
                tally.add_metrics(outputs, targets, batch.samples, batch.is_shifted, False)
            for _ in range(max(counts) - len(self._kept)):
                tally.add_nothing()
            scores = merged(scores, tally.results())
        return {f"train/{name}": value for name, value in scores.items()}

    def state_dict(self) -> dict[str, Any]:
        """What this process has gathered since the last line. It reads the device."""
        self._settle()
        return {
            "metrics": {name: type(metric).__name__ for name, metric in self._metrics.items()},
            "means": self._means,
            "has_steps": self._has_steps,
            "has_data": self._has_data,
            "sums": copy.deepcopy(dict(self._sums)),
            "running": {name: torchmetrics.state_of(metric) for name, metric in self._running.items()},
            "kept": [[stored(batch.outputs), stored(batch.targets), *batch[2:]] for batch in self._kept],
        }

    def load_state_dict(self, state: Mapping[str, Any] | None) -> None:
        """With no `state`, or one of other metrics, the line begins here."""
        self._results.read()
        self._waiting, self._waiting_bytes = deque(), 0
        self.clear()
        if state is None or state["metrics"] != {name: type(metric).__name__ for name, metric in self._metrics.items()}:
            return
        self._means, self._has_steps, self._has_data = state["means"], state["has_steps"], state["has_data"]
        self._sums = MeanSums(copy.deepcopy(state["sums"]))
        for name, metric in self._running.items():
            torchmetrics.load_state(metric, state["running"][name])
        for outputs, targets, *rest in state["kept"]:
            self._keep(_Outputs(restored(outputs), restored(targets), *rest))


def _detached(leaf: Any) -> Any:
    if stands_for_tensor(leaf):
        raise ConfigError("train_metrics need the logits, which ChunkedLoss never computes whole. Remove one of them.")
    return detached(leaf)
