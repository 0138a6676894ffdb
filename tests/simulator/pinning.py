"""Pinned host memory, which is ordinary memory with a mark. A host write during a copy from it is not noticed."""

from functools import wraps

import torch


def is_pinned(tensor, device=None):
    return hasattr(tensor.untyped_storage(), "is_marked_pinned")


def pin(tensor):
    tensor.untyped_storage().is_marked_pinned = True
    return tensor


def _pinned_copy(tensor, device=None):
    return pin(torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype).copy_(tensor))


def _taking_pin_memory(factory):
    @wraps(factory)
    def make(*args, pin_memory=False, **kwargs):
        tensor = factory(*args, **kwargs)
        return pin(tensor) if pin_memory else tensor

    return make


def register(library):
    library.impl("is_pinned", is_pinned, "CPU")
    library.impl("_pin_memory", _pinned_copy, "CPU")
    torch.tensor = _taking_pin_memory(torch.tensor)  # It would ask for an allocator, which only C++ can register.
