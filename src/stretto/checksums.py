"""Checksums of contents. A tensor's version counter won't do: `.data`, NumPy and fused kernels all get past it."""

import zlib
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from stretto.data.batch import children
from stretto.data.spec import on_host

_CHUNK = 2**24


def checksum(value: Any) -> object:
    """Something that compares equal for as long as `value`, a tensor or a nesting of them, holds the same bits."""
    if isinstance(value, Tensor):
        return None if is_lazy(value) or value.is_meta else _of_tensor(value.detach())
    if isinstance(value, np.ndarray) and value.dtype != object:
        return value.shape, zlib.crc32(value.tobytes())
    if (items := children(value)) is not None:
        return [(id(key) if isinstance(key, Tensor) else key, checksum(item)) for key, item in items.items()]
    return repr(value) if value is None or isinstance(value, (int, float, str)) else id(value)


def _of_tensor(tensor: Tensor) -> object:
    if tensor.is_sparse:
        return _of_tensor(tensor._indices()), _of_tensor(tensor._values())
    if tensor.is_nested:
        return [_of_tensor(part) for part in tensor.unbind()]
    if hasattr(tensor, "__tensor_flatten__"):  # A wrapper, such as a DTensor, whose contents are other tensors.
        return [checksum(getattr(tensor, name)) for name in tensor.__tensor_flatten__()[0]]
    opaque = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    if opaque or tensor.layout is not torch.strided or tensor.is_quantized or not tensor.numel():
        return tensor.shape
    # Through a one-dimensional copy if need be: bytes can be viewed only along a stride of 1.
    flat = tensor.as_subclass(Tensor).resolve_conj().resolve_neg().reshape(-1)
    data = (flat if flat.stride(0) == 1 else flat.clone(memory_format=torch.contiguous_format)).view(torch.uint8)
    view = on_host(data)
    return tensor.shape, tensor.stride(), tensor.dtype, _on_device(data) if view is None else zlib.crc32(view.data)


def _on_device(data: Tensor) -> int:
    """A sum weighted by position, so that a permutation shows. Only eight bytes come to the host."""
    words = data.view(torch.int32) if data.numel() % 4 == 0 and data.storage_offset() % 4 == 0 else data
    total = torch.zeros((), dtype=torch.int64, device=data.device)
    for chunk in words.split(_CHUNK):
        positions = torch.arange(1, chunk.numel() + 1, device=data.device)
        weights = (positions * positions * 0x9E3779B1 + positions) * 2 + 1
        total = total * 1_000_003 + (chunk.long() * weights).sum()
    return int(total)
