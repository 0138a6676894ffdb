"""A checkpoint's safetensors files: writing them as a stream, and reading tensors back from any shards."""

import json
import math
import struct
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stretto.checkpoint.migrate import migrate_shard
from stretto.errors import CheckpointError
from stretto.parallel import shards
from stretto.parallel.shards import Box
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


def place_of(tensor: Tensor, name: str) -> dict[str, Any]:
    """What a file's metadata says of this process's part of a sharded tensor."""
    try:
        return {"shape": list(tensor.shape), "boxes": [box._asdict() for box in shards.boxes(tensor)]}
    except ValueError as error:
        raise CheckpointError(
            f"{name} is a DTensor that can't be stored, since {error}. Redistribute it to Shard or Replicate."
        ) from None


class StoredTensors:
    """The tensors in some safetensors files. Only the boxes that are asked for are read.

    One that is asked for `like` a tensor among `into` is read into that tensor, and takes no memory of its own.
    """

    def __init__(self, files: list[Any], into: Iterable[Tensor] = ()) -> None:
        self._is_read = dict.fromkeys(map(id, into), False)
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._pieces: dict[str, list[tuple[Box, Any]]] = {}
        self._files: dict[str, Any] = {}
        for file in files:
            places = json.loads((file.metadata() or {}).get("shards", "{}"))
            for key in file.keys():  # noqa: SIM118 (the file is no dict)
                own = file.get_slice(key).get_shape()
                place = migrate_shard(places.get(key, {"shape": own}), own)
                self.shapes[key], self._files[key] = tuple(place["shape"]), file
                self._pieces.setdefault(key, []).extend((box, file) for box in _boxes(place, own))

    def get(self, key: str, like: Tensor | None = None) -> Tensor:
        """A tensor on the CPU, or sharded as `like` is if that is sharded and has its shape."""
        shape = self.shapes[key]
        whole = [Box([0] * len(shape), shape, [0] * len(shape))]
        if like is None or not self.matters(like) or tuple(like.shape) != shape:
            return self.assemble(key, whole, shape)
        own, is_sharded = shards.local(like).detach(), shards.is_sharded(like)
        wanted = shards.boxes(like) if is_sharded else whole
        if id(like) not in self._is_read:
            own = self.assemble(key, wanted, own.shape)
        elif self._is_read[id(like)]:  # Another name of a tied weight, which is to be compared with the first.
            own = self.assemble(key, wanted, own.shape, torch.empty_like(own))
        else:
            self._is_read[id(like)] = True
            self.assemble(key, wanted, own.shape, own)
            return like
        return shards.from_local(own, like) if is_sharded else own

    def matters(self, like: object) -> bool:
        """Whether passing this as `like` changes what `get` returns."""
        return shards.is_sharded(like) or id(like) in self._is_read

    def assemble(self, key: str, wanted: Sequence[Box], shape: Sequence[int], own: Tensor | None = None) -> Tensor:
        """A tensor of `shape` that holds each of the `wanted` boxes at its local offsets."""
        copies = []
        for box in wanted:
            parts = [(part, piece, file) for piece, file in self._pieces[key] if (part := _within(box, piece))]
            if not _cover_once([part for part, _, _ in parts], box):
                raise CheckpointError(f"The shards of {key} don't add up to its shape. Use another checkpoint.")
            copies += [(part, _within(piece, part), file) for part, piece, file in parts]
        # A tensor of the library's is a view of the mapped file, so only the blocks that are copied are read.
        if own is None:
            own = torch.empty(tuple(shape), dtype=self._files[key].get_tensor(key).dtype, device="cpu")
        for target, source, file in copies:
            assert source is not None
            values = shards.block(file.get_tensor(key), source.local_offsets, source.sizes)
            if values.shape != tuple(target.sizes):
                raise CheckpointError(f"A shard of {key} is smaller than its file says. Use another checkpoint.")
            shards.block(own, target.local_offsets, target.sizes).copy_(values)
        return own


def _boxes(place: Mapping[str, Any], own: Sequence[int]) -> list[Box]:
    if "boxes" in place:
        return [Box(**box) for box in place["boxes"]]
    return [Box([0] * len(own), own, [0] * len(own))]


def _cover_once(parts: Sequence[Box], box: Box) -> bool:
    reaching: list[Box] = []  # Only those that reach a part's first row can overlap it.
    for part in sorted(parts):
        reaching = [earlier for earlier in reaching if _within(_rows(earlier), _rows(part))]
        if any(_within(part, earlier) for earlier in reaching):
            return False
        reaching.append(part)
    return sum(math.prod(part.sizes) for part in parts) == math.prod(box.sizes)


def _rows(box: Box) -> Box:
    return Box(*(field[:1] for field in box))


def _within(box: Box, other: Box) -> Box | None:
    """The part of `box` that `other` covers."""
    offsets, sizes, local_offsets = [], [], []
    for start, size, at, other_start, other_size in zip(*box, other.offsets, other.sizes, strict=True):
        first, end = max(start, other_start), min(start + size, other_start + other_size)
        if end <= first:
            return None
        offsets.append(first)
        sizes.append(end - first)
        local_offsets.append(at + first - start)
    return Box(offsets, sizes, local_offsets)
