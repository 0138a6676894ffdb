"""Frozen parameters are written once, in files that the run's checkpoints share.

Each is stored under a key made from its name and its bits. So one that has changed, by whatever means, has a key that
no file holds, and is written again.
"""

import hashlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from stretto.checkpoint.optimizer_state import is_wrapper_subclass
from stretto.core.checksums import checksums
from stretto.core.trees import size_in_bytes
from stretto.parallel import Channel, shards
from stretto.storage import Place

# Damage to a shared file reaches every checkpoint that lists it, which a small saving isn't worth.
_LEAST_BYTES = 2**16
_LEAST_SHARE = 0.1


@dataclass(frozen=True)
class FrozenFile:
    """A file of frozen parameters that has been written, and that later checkpoints can list too.

    Attributes:
        entry: Its size and checksum, as a manifest lists them.
        keys: The tensors that it holds, or holds rows of.
        stamp: Its `Place.stamp` when it was written or last verified.
    """

    entry: Mapping[str, Any]
    keys: frozenset[str]
    stamp: object


def untouched(files: Mapping[str, FrozenFile], folder: Place) -> dict[str, FrozenFile]:
    """The frozen files that a new checkpoint can reuse. If one shard's file has changed, no shard of it is reused."""
    lost = {key for name, file in files.items() if (folder / name).stamp() != file.stamp for key in file.keys}
    while dropped := [name for name, file in files.items() if file.keys & lost]:
        lost = lost.union(*(files[name].keys for name in dropped))
        files = {name: file for name, file in files.items() if name not in dropped}
    return dict(files)


def worth_sharing(
    weights: Mapping[str, Any], stored: Collection[str], channel: Channel, lasting: Collection[str] = ()
) -> dict[str, Tensor]:
    """The frozen parameters that are already `stored`, and the others too if they are large enough for a file.

    The `lasting` tensors count as frozen, and always merit one.
    """
    tensors: dict[object, tuple[str, Tensor]] = {}
    for name, tensor in weights.items():
        if isinstance(tensor, Tensor) and _is_plain(tensor):
            tensors.setdefault(shards.identity(tensor), (name, tensor))
    least = max(_LEAST_BYTES, _LEAST_SHARE * size_in_bytes([tensor for _, tensor in tensors.values()]))
    frozen = {
        name: tensor
        for name, tensor in tensors.values()
        if name in lasting or (isinstance(tensor, nn.Parameter) and not tensor.requires_grad)
    }
    keyed = _by_key(frozen if stored or lasting or size_in_bytes(frozen) >= least else {}, channel)
    if size_in_bytes([tensor for key, tensor in keyed.items() if key not in stored]) >= least:
        return keyed
    return {key: tensor for key, tensor in keyed.items() if key in stored or key.rpartition("@")[0] in lasting}


def _by_key(tensors: Mapping[str, Tensor], channel: Channel) -> dict[str, Tensor]:
    """Each tensor under a key of its name and a digest of all its shards. Every process gets the same keys."""
    written = [name for name, tensor in tensors.items() if shards.is_sharded(tensor) or channel.rank == 0]
    sums = checksums(shards.local(tensors[name]) for name in written)
    own = dict.fromkeys(tensors, "") | dict(zip(written, map(repr, sums), strict=True))
    shares, keyed = channel.gather(own), {}
    for name, tensor in tensors.items():
        if all(name in share for share in shares):
            digest = hashlib.sha256("".join(share[name] for share in shares).encode()).hexdigest()
            keyed[f"{name}@{digest[:16]}"] = tensor
    return keyed


def _is_plain(tensor: Tensor) -> bool:
    """Whether it is stored as it is, and its checksum is sure to cover its contents."""
    own = shards.local(tensor)
    dense = not is_wrapper_subclass(own) and not is_lazy(own) and own.layout is torch.strided
    return dense and not (own.is_complex() or own.is_quantized or own.is_meta)
