"""Copies a run's state into host memory on the training thread, so that another thread can write it."""

import json
import mmap
import sys
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from stretto.checkpoint.codec import KeyPath, encode
from stretto.checkpoint.frozen import FrozenFile, worth_sharing
from stretto.checkpoint.manifest import MILESTONE, STATE, new_frozen_name
from stretto.checkpoint.tensor_file import check_storable, place_of, safetensors_chunks
from stretto.parallel import Channel, shards
from stretto.storage import SizedChunks

_ALIGNMENT = 64
_MADV_WIPEONFORK = 18  # Linux's, which Python has no name for.


class HostMemory:
    """Blocks that are kept from one save to the next, since touching new pages takes far longer than the copy."""

    def __init__(self) -> None:
        self._blocks: dict[str, Tensor] = {}

    def copy(self, name: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Contiguous copies of `tensors`. They overwrite those that were last made under this name."""
        sizes = [tensor.nbytes + -tensor.nbytes % _ALIGNMENT for tensor in tensors.values()]
        if name not in self._blocks or len(self._blocks[name]) < sum(sizes):
            self._blocks.pop(name, None)
            # Room for state that grows a little at each save. Pages that are never touched take no memory.
            self._blocks[name] = _allocate(sum(sizes) + sum(sizes) // 16 + mmap.PAGESIZE)
        places = self._blocks[name][: sum(sizes)].split(sizes)
        return {
            key: place[: tensor.nbytes].view(tensor.dtype).view(tensor.shape).copy_(tensor.detach())
            for (key, tensor), place in zip(tensors.items(), places, strict=True)
        }

    def release(self) -> None:
        self._blocks.clear()


def _allocate(size: int) -> Tensor:
    if sys.platform != "linux":
        return torch.empty(size, dtype=torch.uint8, device="cpu")
    block = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    # Huge pages fill faster. And a forked loader worker would hold on to each page that the next save overwrites.
    for advice in (mmap.MADV_HUGEPAGE, _MADV_WIPEONFORK):
        with suppress(OSError):
            block.madvise(advice)
    return torch.frombuffer(block, dtype=torch.uint8)


OWN_PART = "process"
"""The part that differs between processes. Of the others, the first process writes all that is not sharded."""

WEIGHT_PARTS = ("weights", "eval_weights")
"""The parts that are stored without strides, because the model's own tensors have the right ones."""


def own_json(rank: int) -> str:
    """The name of the JSON file that the process of this rank writes for itself."""
    return f"{OWN_PART}-{rank:05d}.json"


@dataclass
class _Part:
    tree: Any = None
    tensors: dict[str, Tensor] = field(default_factory=dict)
    shards: dict[str, dict[str, Any]] = field(default_factory=dict)

    def take(self, key: str, tensor: Tensor, writes_whole: bool) -> None:
        own = shards.local(tensor)
        check_storable(own, key)
        if own is not tensor:
            place = place_of(tensor, key)  # On every replica, so that all refuse together.
            if shards.is_first_replica(tensor):
                self.tensors[key], self.shards[key] = own, place
        elif writes_whole:
            self.tensors[key] = own

    def chunks(self) -> SizedChunks:
        return safetensors_chunks(self.tensors, {"shards": json.dumps(self.shards)} if self.shards else {})


class Staged:
    """This process's files of one checkpoint, in host memory.

    Args:
        earlier: The frozen files that are written already, by name.
    """

    def __init__(self, rank: int, memory: HostMemory, earlier: Mapping[str, FrozenFile] | None = None) -> None:
        self._rank, self._memory, self._earlier = rank, memory, earlier or {}
        self.is_milestone = False
        self.keep_from: int | None = None  # The earliest step that a rollback may yet go back to.
        self._parts: dict[str, _Part] = {}
        self._frozen = _Part()
        self._shared: dict[str, Tensor] = {}
        self._used: set[str] = set()

    @property
    def reused(self) -> dict[str, FrozenFile]:
        """The earlier frozen files that this checkpoint lists."""
        return {name: file for name, file in self._earlier.items() if file.keys & self._used}

    @property
    def frozen_keys(self) -> frozenset[str]:
        """The tensors in this process's new frozen file."""
        return frozenset(self._frozen.tensors)

    def share_frozen(self, weights: Mapping[str, Any], channel: Channel, lasting: Collection[str] = ()) -> None:
        """Put the frozen parameters among `weights` in shared files. Parts that are added later refer to those."""
        stored = self._used.union(*(file.keys for file in self._earlier.values()))
        self._shared, new = worth_sharing(weights, stored, channel, lasting), _Part()
        self._used.update(self._shared)
        for key, tensor in self._shared.items():
            if key not in stored:
                new.take(key, tensor, writes_whole=self._rank == 0)
        self._frozen.shards |= new.shards
        if new.tensors:
            self._frozen.tensors |= HostMemory().copy("frozen", new.tensors)  # Later saves won't need this memory.

    def add(self, name: str, state: Any) -> None:
        part = self._parts[name] = _Part()
        keys = {shards.identity(tensor): key for key, tensor in self._shared.items() if name != OWN_PART}
        taken: set[str] = set()
        sources = []  # Kept alive, or a temporary's address could be used again and pass for a tie.

        def put(path: KeyPath, tensor: Tensor) -> str:
            sources.append(tensor)
            if (identity := shards.identity(tensor)) in keys:  # Tied weights are stored once.
                return keys[identity]
            key = "/".join(path)
            while key in taken or key == "__metadata__":
                key += "'"
            keys[identity] = key
            taken.add(key)
            part.take(key, tensor, writes_whole=name == OWN_PART or self._rank == 0)
            return key

        part.tree = encode(state, put, strides=name not in WEIGHT_PARTS)
        if part.tensors:
            part.tensors = self._memory.copy(name, part.tensors)

    def files(self) -> Iterator[tuple[str, SizedChunks]]:
        """Each file's name and contents."""
        if self._frozen.tensors:
            yield new_frozen_name(), self._frozen.chunks()
        for name, part in self._parts.items():
            if part.tensors:
                yield f"{name}-{self._rank:05d}.safetensors", part.chunks()
        trees = {name: part.tree for name, part in self._parts.items()}
        yield own_json(self._rank), _json(trees.pop(OWN_PART))
        if self._rank == 0:
            yield STATE, _json(trees)
            if self.is_milestone:
                yield MILESTONE, _json({})


def _json(tree: Any) -> SizedChunks:
    text = json.dumps(tree, allow_nan=False, separators=(",", ":")).encode()
    return SizedChunks([text], len(text))
