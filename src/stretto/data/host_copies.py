"""Remembers the host's copy of each table of integers that is moved to a device, such as a batch's token ids.

Code that runs inside the model's call can then look at them without making the host wait for the device.
"""

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from stretto.torch_private.tensors import base_of, version

_originals = WeakIdKeyDictionary()


def note_copy(copy: Tensor, source: Tensor) -> None:
    """`copy` has just been made from `source`, by a move or a clone."""
    if copy.is_cpu or copy is source or copy.ndim < 2 or copy.is_floating_point() or copy.is_inference():
        return
    is_dense = copy.layout is torch.strided and not copy.is_nested and copy.is_contiguous()
    if is_dense and (original := on_host(source)) is not None:
        _originals[copy] = original, version(copy)


def on_host(tensor: Tensor) -> Tensor | None:
    """The same values in host memory, for a tensor that was moved from there or is a view of one. Else None."""
    if tensor.is_cpu:
        return tensor
    original, when = _originals.get(base := base_of(tensor), (None, None))
    if original is None or version(base) != when or tensor.dtype is not base.dtype:
        return None
    flat: Tensor = original.contiguous()
    start = flat.storage_offset() + tensor.storage_offset() - base.storage_offset()
    return flat.as_strided(tensor.shape, tensor.stride(), start)
