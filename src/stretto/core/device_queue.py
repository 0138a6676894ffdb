"""The queue in which numbers wait on the device, to be read together."""

import threading
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

_PACK_EVERY = 512

Receiver = Callable[[list[float]], object]


class DeviceQueue:
    """Putting never waits for the device, and `read` waits once. Any thread may read."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._has_device = device, device.type != "cpu"
        self._lock = threading.RLock()
        self._rows: list[Tensor] = []
        self._packs: list[Tensor] = []
        self._entries: list[tuple[Receiver, list[float | None]]] = []

    def put(self, values: Sequence[float | Tensor], receive: Receiver) -> None:
        """Queue numbers and 0-dim tensors for `receive`. The tensors are copied, so their memory may be used again."""
        known: list[float | None] = []
        tensors = []
        for value in values:
            if not isinstance(value, Tensor):
                known.append(value)
            elif self._has_device and value.is_cpu:  # Reading it waits for nothing, and MPS couldn't take a float64.
                known.append(float(value.item()))
            else:
                known.append(None)
                tensors.append(value if value.dtype is torch.float32 else self._widened(value))
        row = (
            torch.stack([tensor.to(self._device) for tensor in tensors] if self._has_device else tensors)
            if tensors
            else None
        )
        with self._lock:
            self._entries.append((receive, known))
            if row is not None:
                self._rows.append(row)
            if len(self._rows) >= _PACK_EVERY:  # So that a number nobody has asked for costs a few bytes.
                self._packs.append(torch.cat(self._rows))
                self._rows = []

    def read(self) -> None:
        """Hand everything that is queued to its receivers, in order."""
        with self._lock:
            rows = [*self._packs, *self._rows]
            fetched = iter(torch.cat(rows).tolist() if rows else ())
            entries, self._entries, self._packs, self._rows = self._entries, [], [], []
            for receive, known in entries:
                receive([next(fetched) if value is None else value for value in known])

    def _widened(self, value: Tensor) -> Tensor:
        # float32 would round a count over 2**24, but it is the widest that MPS has.
        return value.to(torch.float32 if self._device.type == "mps" else torch.float64)
