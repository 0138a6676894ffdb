"""Checksums that show whether tensors have changed.

A tensor's version counter can't show that, because writes through `.data`, NumPy or a fused kernel don't raise it.
"""

import zlib
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from stretto.core.trees import children, flatten
from stretto.torch_private.tensors import sparse_indices, sparse_values

# A tensor is read a chunk at a time, so the temporaries do not grow with it.
_CHUNK_WORDS = 2**20
_CHUNK_BYTES = 4 * _CHUNK_WORDS


def checksum(value: Any) -> object:
    """Something that compares equal for as long as `value`, a tensor or a nesting of them, holds the same bits."""
    return checksums([value])[0]


def checksums(values: Iterable[Any]) -> list[object]:
    """The `checksum` of each value. The host waits for a device once, however many tensors lie there."""
    reading = _Reading()
    found = [reading.of_value(value) for value in values]
    reading.finish()
    return found


def raw_bytes(tensor: Tensor) -> bytes:
    """The bits of a dense tensor's values in order, whatever its type, strides and device."""
    flat = torch.empty(tensor.numel(), dtype=tensor.dtype, device="cpu").copy_(tensor.detach().flatten())
    return flat.view(torch.uint8).numpy().tobytes()


class _Reading:
    """Computes checksums. Those of tensors on a GPU are filled in by `finish`."""

    def __init__(self) -> None:
        self._devices: dict[torch.device, _DeviceSums] = {}

    def of_value(self, value: Any) -> object:
        leaves, layout = flatten(value, _is_empty)  # As a leaf, an empty container shows among the paths.
        if layout.structure is None:
            return self._of_leaf(value)
        # An optimizer's state has tensors for keys, and those can't be compared with ==.
        paths = [[id(key) if isinstance(key, Tensor) else key for key in path] for path in layout.paths()]
        return [(path, self._of_leaf(leaf)) for path, leaf in zip(paths, leaves, strict=True)]

    def _of_leaf(self, leaf: Any) -> object:
        if isinstance(leaf, Tensor):
            return None if is_lazy(leaf) or leaf.is_meta else self._of_tensor(leaf.detach())
        if isinstance(leaf, np.ndarray) and leaf.dtype != object:
            return leaf.shape, zlib.crc32(leaf.tobytes())
        if _is_empty(leaf):
            return []
        return repr(leaf) if leaf is None or isinstance(leaf, (int, float, str)) else id(leaf)

    def finish(self) -> None:
        for sums in self._devices.values():
            sums.fetch()

    def _of_tensor(self, tensor: Tensor) -> object:
        if tensor.is_sparse:
            return self._of_tensor(sparse_indices(tensor)), self._of_tensor(sparse_values(tensor))
        if tensor.is_nested:
            return [self._of_tensor(part) for part in tensor.unbind()]
        if hasattr(tensor, "__tensor_flatten__"):  # A wrapper, such as a DTensor, whose contents are other tensors.
            return [self.of_value(getattr(tensor, name)) for name in tensor.__tensor_flatten__()[0]]
        opaque = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
        if opaque or tensor.layout is not torch.strided or tensor.is_quantized or not tensor.numel():
            return tensor.shape
        return tensor.shape, tensor.stride(), tensor.dtype, self._of_bytes(tensor.as_subclass(Tensor))

    def _of_bytes(self, tensor: Tensor) -> object:
        if tensor.is_cpu:
            crc = 0
            for chunk in _byte_chunks(tensor):
                crc = zlib.crc32(np.from_dlpack(chunk).data, crc)
            return crc
        if tensor.device not in self._devices:
            self._devices[tensor.device] = _DeviceSums(tensor.device)
        return self._devices[tensor.device].add(tensor)


def _is_empty(node: Any) -> bool:
    return children(node) == {}


class _DeviceSums:
    """Sums tensors' bits on their device, weighted by position so that a permutation shows."""

    def __init__(self, device: torch.device) -> None:
        self._weights = torch.empty(0, dtype=torch.int64, device=device)
        self._totals: list[Tensor] = []
        self._results: list[list[int]] = []

    def add(self, tensor: Tensor) -> list[int]:
        """Start on the tensor's sum. Returns an empty list, into which `fetch` puts it."""
        sums = (self._sum(words) for chunk in _byte_chunks(tensor) for words in _as_words(chunk))
        total = next(sums)
        for later in sums:
            total = later.add_(total, alpha=1_000_003)
        self._totals.append(total)
        self._results.append([])
        return self._results[-1]

    def fetch(self) -> None:
        for result, total in zip(self._results, torch.stack(self._totals).tolist(), strict=True):
            result.append(total)

    def _sum(self, words: Tensor) -> Tensor:
        if (count := len(words)) > len(self._weights):
            positions = torch.arange(1, count + 1, device=words.device)
            # Each weight is odd, so a change to any one word changes the sum, even when that overflows.
            self._weights = (positions * 0x9E3779B1).add_(1).mul_(positions).mul_(2).add_(1)
            del positions
        return words.long().mul_(self._weights[:count]).sum()


def _byte_chunks(tensor: Tensor) -> Iterator[Tensor]:
    """The bytes of the elements in order, at most `_CHUNK_BYTES` at a time. Only a chunk is ever copied."""
    if tensor.is_contiguous():
        tensor = tensor.view(-1)
    if tensor.nbytes <= _CHUNK_BYTES:
        flat = tensor.resolve_conj().resolve_neg().reshape(-1)
        # Bytes can be viewed only along a stride of 1.
        yield (flat if flat.stride(0) == 1 else flat.clone(memory_format=torch.contiguous_format)).view(torch.uint8)
        return
    rows = _CHUNK_BYTES // (tensor.nbytes // len(tensor))
    for part in tensor.split(rows) if rows else tensor.unbind():
        yield from _byte_chunks(part)


def _as_words(chunk: Tensor) -> tuple[Tensor, ...]:
    """Four bytes to a word where they are aligned, and otherwise one."""
    if chunk.numel() % 4 == 0 and chunk.storage_offset() % 4 == 0:
        return (chunk.view(torch.int32),)
    return tuple(chunk.split(_CHUNK_WORDS))
