"""The check that keeps non-finite weights out of checkpoints and exports, and a run that has them from finishing."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from stretto.checkpoint.weights import count_non_finite, inexact_values
from stretto.core.device_queue import DeviceQueue
from stretto.errors import NonFiniteError, listed
from stretto.models import all_weights
from stretto.parallel import Channel, shards
from stretto.state import RunState

_Counts = dict[str, tuple[int, int]]
"""How many NaNs and how many infinities, for each tensor that has any."""


class FiniteWeights:
    """A tensor may hold as many NaNs and infinities as it did when training began, as a mask does, and no more.

    NaN in a trainable parameter is more likely left by an earlier run, so it passes only once a step has been applied
    with it there. A buffer that training has made or resized may hold infinities, as a mask that grows does.
    """

    def __init__(self, saved: RunState, results: DeviceQueue, channel: Channel) -> None:
        self._saved, self._results, self._channel = saved, results, channel
        self._allowed: _Counts = {}
        self._at_start: _Counts = {}
        self._shapes: dict[str, torch.Size] | None = None
        self._passed_at: int | None = None
        self._applied_before = 0

    def begin(self) -> None:
        """Allow the weights' present non-finite values, unless training may have made them. It doesn't sync."""
        if self._shapes is None or self._passed_at == self._step:
            weights = all_weights(self._saved.models)
            tensors = inexact_values(weights)
            self._shapes = {name: weights[name].shape for name in tensors}
            self._applied_before = self._applied()
            self._count(tensors, self._at_start)
        self._passed_at = None

    def begin_once(self) -> None:
        """Call `begin` unless it has been called, as for a run that has not trained."""
        if self._shapes is None:
            self.begin()
            self._passed_at = self._step  # So that `fit` looks again.

    def check_training_weights(self, meanwhile: Callable[[], None] = lambda: None) -> None:
        """Check the weights, at most once between two steps. If `meanwhile` reads the device, one read serves both."""
        if self._passed_at == self._step:
            meanwhile()
        else:
            self.check("weights", meanwhile)
            self._passed_at = self._step

    def check(self, what: str, meanwhile: Callable[[], None] = lambda: None) -> None:
        """Raise if the model holds non-finite values that were not meant. Every process calls it, and all agree."""
        weights = all_weights(self._saved.models)
        own = self._non_finite(inexact_values(weights), meanwhile)
        copies = {name for name in (*self._at_start, *own) if _is_copy(weights.get(name))}
        counted = [{name: found[name] for name in found.keys() - copies} for found in (self._at_start, own)]
        shares = self._channel.gather(counted)
        at_start, now = (_together(counts, weights) for counts in zip(*shares, strict=True))
        self._allow(at_start, weights)
        if spoilt := [name for name, counts in now.items() if not self._is_meant(name, weights[name], *counts)]:
            raise NonFiniteError(
                f"After step {self._step} the {what} are not finite, in {listed(spoilt)}. Nothing was saved or "
                "exported from them, and any earlier checkpoints are kept. Lower the learning rate, call "
                "model.float() if the weights are float16, and check the optimizer and the algorithms that write "
                "or average weights."
            )

    def state_dict(self) -> dict[str, list[int]]:
        return {name: list(counts) for name, counts in self._allowed.items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._allowed = {name: (nans, infinities) for name, (nans, infinities) in state.items()}
        self._at_start, self._shapes, self._passed_at = {}, None, None

    @property
    def _step(self) -> int:
        return self._saved.clock.timer.counts.batch

    def _applied(self) -> int:
        return self._step - self._saved.scaler.skipped_steps

    def _non_finite(self, tensors: Mapping[str, Tensor], meanwhile: Callable[[], None]) -> _Counts:
        """A sum is the quickest pass over a tensor, and is finite only if all of it is."""
        sums: list[float] = []
        self._results.put([_sum(tensor) for tensor in tensors.values()], sums.extend)
        meanwhile()
        self._results.read()
        found: _Counts = {}
        self._count({name: tensors[name] for name, total in zip(tensors, sums, strict=True) if total - total}, found)
        self._results.read()
        return found

    def _count(self, tensors: Mapping[str, Tensor], found: _Counts) -> None:
        """Fill `found` when the queue is next read."""
        counts = [count for tensor in tensors.values() for count in count_non_finite(tensor)]
        self._results.put(counts, partial(_receive, list(tensors), found))

    def _allow(self, at_start: _Counts, weights: Mapping[str, Any]) -> None:
        harmless = self._applied() > self._applied_before
        for name, (nans, infinities) in at_start.items():
            nans = nans if harmless or not weights[name].requires_grad else 0
            earlier = self._allowed.get(name, (0, 0))
            self._allowed[name] = max(earlier[0], nans), max(earlier[1], infinities)

    def _is_meant(self, name: str, tensor: Tensor, nans: int, infinities: int) -> bool:
        assert self._shapes is not None
        allowed = self._allowed.get(name, (0, 0))
        is_new_buffer = not isinstance(tensor, nn.Parameter) and self._shapes.get(name) != tensor.shape
        return nans <= allowed[0] and (is_new_buffer or infinities <= allowed[1])


def _is_copy(tensor: Any) -> bool:
    """Whether another process counts this shard, so that the sums are the same on any mesh."""
    return shards.is_sharded(tensor) and not shards.is_first_replica(tensor)


def _sum(tensor: Tensor) -> Tensor:
    return tensor.sum() if tensor.element_size() > 1 else tensor.bfloat16().sum()


def _receive(names: list[str], found: _Counts, values: list[float]) -> None:
    pairs = zip(names, values[::2], values[1::2], strict=True)
    found.update({name: (int(nans), int(infinities)) for name, nans, infinities in pairs if nans or infinities})


def _together(shares: tuple[_Counts, ...], weights: Mapping[str, Any]) -> _Counts:
    """The counts over all processes: the sum for a sharded tensor, and the largest for a replicated one."""
    found: _Counts = {}
    for name, tensor in weights.items():
        if counts := [share[name] for share in shares if name in share]:
            join: Any = sum if shards.is_sharded(tensor) else max
            found[name] = join(nans for nans, _ in counts), join(infinities for _, infinities in counts)
    return found
