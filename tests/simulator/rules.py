"""CUDA's rules for an operation: which of its tensors may be on the host, and whether the host waits for it."""

from functools import cache

import torch
from torch import Tensor

from tests.simulator import faults, pinning

_INDEXING = {"index", "index_put_", "_index_put_impl_"}
_HOST_ARGUMENTS = {"scalars", "lr", "lengths", "batch_sizes"}
_READS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_STAGED_BYTES = 2**16
"""A copy from pageable memory is queued without a wait only up to this size."""

_sync_debug_mode = 0


def get_sync_debug_mode():
    return _sync_debug_mode


def set_sync_debug_mode(mode):
    """As in torch, one switch serves all threads. "warn" does nothing here."""
    global _sync_debug_mode
    _sync_debug_mode = {"default": 0, "warn": 1, "error": 2}.get(mode, mode)


def tensors_in(value):
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in tensors_in(item)]
    return [value] if isinstance(value, Tensor) else []


@cache
def parameters_of(operation):
    """Whether the operation writes each of its arguments, by name and in order."""
    arguments = operation._schema.arguments
    written = {argument.name: bool(argument.alias_info and argument.alias_info.is_write) for argument in arguments}
    if operation is torch.ops.aten.native_batch_norm.default:  # Its schema doesn't say so.
        written |= {"running_mean": True, "running_var": True}
    return written


def check_devices(operation, arguments):
    """A host tensor may be an index, or a single number that is only read. The fused optimizers take neither."""
    name = operation.overloadpacket.__name__
    for parameter, value in arguments.items():
        if parameter in _HOST_ARGUMENTS or (name in _INDEXING and parameter == "indices"):
            continue
        takes_numbers = not (parameters_of(operation)[parameter] or name.startswith("_fused_"))
        if any(tensor.is_cpu and (tensor.ndim or not takes_numbers) for tensor in tensors_in(value)):
            refuse_mixed_devices(name, parameter)


def refuse_mixed_devices(name, parameter):
    faults.report(f"mixed devices: {name} is given its {parameter!r} on the host, at {faults.calling_line()}")
    raise RuntimeError(f"Expected all tensors to be on the same device, but {name} found its {parameter!r} on the cpu")


def reads_the_device(operation, arguments):
    """Whether the host needs a value from the device, such as the size of the result, or must copy indices to it.

    `x[mask] = 0` counts as a read, though it is none on CUDA: only there does torch leave the number on the host.
    """
    name = operation.overloadpacket.__name__
    if name not in _INDEXING:
        return _is_tagged_as_reading(operation) and arguments.get("output_size") is None
    indices, values = tensors_in(arguments["indices"]), arguments.get("values")
    masks = [index for index in indices if index.dtype in (torch.bool, torch.uint8)]
    is_masked_fill = len(indices) == len(masks) == 1 and values is not None and values.is_cpu
    return any(index.is_cpu and index.ndim for index in indices) or (bool(masks) and not is_masked_fill)


@cache
def _is_tagged_as_reading(operation):
    return not _READS.isdisjoint(operation.tags)


def copy_waits(host_tensor, to_device, non_blocking):
    is_staged = to_device and host_tensor.nbytes <= _STAGED_BYTES
    return not (non_blocking and (is_staged or pinning.is_pinned(host_tensor)))


def check_sync_debug_mode():
    if _sync_debug_mode == 2:
        raise RuntimeError("called a synchronizing CUDA operation")
