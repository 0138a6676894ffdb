"""Brings training batches to the device."""

from collections import deque
from typing import Any

import torch
from torch import Tensor

from stretto import cuda
from stretto.core.trees import tensors_in
from stretto.data.batch import compact, is_strided, move

_NEVER_WAITS = 2**16
"""The most bytes that CUDA copies from pageable memory without making the host wait for the stream."""
_WORTH_A_STREAM = 2**20
"""The bytes from which a copy takes longer than it takes to set it on another stream."""
_MOST_IN_FLIGHT = 2**26


class InFlight:
    """Keeps the host from running so far ahead that the batches which wait for the device fill its memory."""

    def __init__(self) -> None:
        self._batches: deque[tuple[Any, int]] = deque()
        self._bytes = 0

    def admit(self, reached: Any, size: int) -> None:
        """Wait until there is room for a batch, whose step begins at the event `reached`."""
        self._batches.append((reached, size))
        self._bytes += size
        while self._bytes > _MOST_IN_FLIGHT and len(self._batches) > 2:  # With two queued, the device never idles.
            event, passed = self._batches.popleft()
            event.synchronize()
            self._bytes -= passed


class Upload:
    """On CUDA a batch is pinned and, if it is large, copied on a stream of its own.

    The host never waits for a step, so it is ahead of the GPU: the copy runs while the step before is still computing.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = cuda.runtime.Stream(device) if cuda.is_gpu(device) else None
        self._in_flight = InFlight()

    def __call__(self, batch: Any) -> Any:
        device = self._device
        if (
            self._stream is None
            or (size := sum(each.nbytes for each in tensors_in(batch) if _can_pin(each))) <= _NEVER_WAITS
        ):
            return move(batch, device)
        main = cuda.runtime.current_stream(device)
        stream = self._stream if size >= _WORTH_A_STREAM else main
        self._in_flight.admit(main.record_event(), size)

        def copy(tensor: Tensor) -> Tensor:
            if not _can_pin(tensor):
                return tensor.to(device, non_blocking=True)
            with cuda.runtime.stream(stream):
                pinned = compact(tensor).pin_memory()  # One that is pinned stays as it is.
                copied = pinned.to(device, non_blocking=True)
            copied.record_stream(main)  # Or its memory could go to the next batch while this step still reads it.
            return copied

        batch = move(batch, device, copy)
        if stream is not main:
            main.wait_stream(stream)
        return batch


def _can_pin(tensor: Tensor) -> bool:
    return tensor.is_cpu and is_strided(tensor)
