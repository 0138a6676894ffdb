"""Writes safetensors files as a stream.

The library reads them. Its own writer needs a local path or a second copy of everything in memory, and can't feed a
checksum as it goes.
"""

import json
import struct
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from stretto.errors import CheckpointError
from stretto.storage import SizedChunks

_CHUNK = 16 * 2**20
_DTYPES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.complex64: "C64",
    torch.bool: "BOOL",
    **{
        getattr(torch, f"{sign}int{bits}"): f"{sign.upper() or 'I'}{bits}"
        for sign in ("", "u")
        for bits in (8, 16, 32, 64)
    },
}


def check_storable(tensor: Tensor, name: str) -> None:
    if tensor.dtype not in _DTYPES or tensor.is_meta:
        raise CheckpointError(
            f"{name} is a {tensor.dtype} tensor on {tensor.device}, which safetensors can't hold. "
            "Give it data and a standard type, or leave it out of state_dict()."
        )


def safetensors_chunks(tensors: Mapping[str, Tensor], metadata: Mapping[str, str]) -> SizedChunks:
    """The bytes of a file that holds `tensors`. Those that are not contiguous host tensors are copied one at a time."""
    # The widest first, so that every tensor is aligned without padding, which the format forbids.
    ordered = sorted(tensors.items(), key=lambda item: -item[1].element_size())
    header: dict[str, object] = {"__metadata__": {"format": "pt", **metadata}}
    end = 0
    for key, tensor in ordered:
        start, end = end, end + tensor.numel() * tensor.element_size()
        header[key] = {"dtype": _DTYPES[tensor.dtype], "shape": list(tensor.shape), "data_offsets": [start, end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    prefix = struct.pack("<Q", len(text)) + text
    return SizedChunks(chain([prefix], _data(tensor for _, tensor in ordered)), len(prefix) + end)


def _data(tensors: Iterable[Tensor]) -> Iterator[bytes | memoryview]:
    for tensor in tensors:
        if tensor.numel():
            ready = (tensor if tensor.is_cpu else tensor.cpu()).detach().resolve_conj().resolve_neg().contiguous()
            data = np.from_dlpack(ready.as_strided((ready.numel(),), (1,)).view(torch.uint8)).data
            for start in range(0, len(data), _CHUNK):
                yield data[start : start + _CHUNK]
