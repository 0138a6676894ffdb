"""How ranks agree on something: small collectives on the CPU, which never make a host wait for its GPU."""

import pickle
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist

from stretto.errors import StrettoError

T = TypeVar("T")


class Channel:
    """A gloo group that one thread uses. With no group there is one process, and nothing is sent."""

    def __init__(self, group: Any = None) -> None:
        self._group = group
        self.rank: int = 0 if group is None else dist.get_rank(group)
        self.size: int = 1 if group is None else dist.get_world_size(group)

    def exchange(self, numbers: Sequence[float]) -> list[list[float]]:
        """Send `numbers` to all ranks in one collective. Returns, for each number, a list of every rank's value."""
        if self._group is None:
            return [[number] for number in numbers]
        # Each sends to all at once. That is one trip, where gloo's all_reduce and all_gather go round a ring.
        sent = np.tile(np.array(numbers, dtype=np.float64), (self.size, 1))
        received = np.empty_like(sent)
        dist.all_to_all_single(torch.from_numpy(received), torch.from_numpy(sent), group=self._group)
        table: list[list[float]] = received.T.tolist()
        return table

    def gather(self, value: T) -> list[T]:
        """Every process's `value`, by rank. Tensors in it must be on the CPU."""
        if self._group is None:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, group=self._group)
        return values

    def broadcast(self, value: T, source: int) -> T:
        """The `value` of the rank `source`. Tensors in it must be on the CPU."""
        values = [value]
        if self._group is not None:
            dist.broadcast_object_list(values, group=self._group, group_src=source)
        return values[0]

    def on_each(self, work: Callable[[], T]) -> list[T]:
        """Run `work` on every rank and gather the results. If it raises on any rank, this raises on all."""
        if self._group is None:
            return [work()]
        try:
            result = work()
        except Exception as error:
            self.gather((None, _portable(error, self.rank)))
            raise
        outcomes = self.gather((result, None))
        for _, failure in outcomes:
            if failure is not None:
                raise failure
        return [value for value, _ in outcomes]

    def on_first(self, work: Callable[[], T]) -> T:
        """Run `work` on rank 0 only. Every rank gets its result, or raises its error."""
        return self.on_each(lambda: work() if self.rank == 0 else None)[0]  # type: ignore[return-value]


def _portable(error: Exception, rank: int) -> Exception:
    """`error` itself if another rank is sure to be able to unpickle it, and otherwise its traceback as an error."""
    if isinstance(error, StrettoError) or type(error).__module__ == "builtins":
        with suppress(Exception):
            pickle.loads(pickle.dumps(error))
            return error
    return StrettoError(f"Process {rank} failed:\n{''.join(traceback.format_exception(error))}")
