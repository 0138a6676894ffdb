"""Runs each of torch's operations for the device: checks it, computes it on the host, and books its use of memory."""

import math
from functools import partial

import torch
from torch import Tensor

from tests.simulator import arithmetic, faults, graphs, memory, pinning, rules, streams

aten = torch.ops.aten
_WHOLE = {"convolution", "convolution_backward", "native_group_norm", "native_layer_norm"}
"""Operations that have no CPU kernel of their own, and whose general one doesn't know this device."""


def register(library):
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    special = {
        "empty.memory_format": partial(_allocate, aten.empty.memory_format),
        "empty_strided": partial(_allocate, aten.empty_strided.default),
        "_copy_from": _copy,
        "_to_copy": _to_copy,
        "_has_compatible_shallow_copy_type": lambda *_: True,  # So `module.to` keeps its Parameter objects.
    }
    for name, kernel in special.items():
        library.impl(name, partial(_undisturbed, kernel), "PrivateUse1")
    for lazy_sign in ("Conjugate", "Negative"):  # torch resolves these by a copy, so a copy must take them as they are.
        library.impl("_copy_from", torch.library.fallthrough_kernel, lazy_sign)
    library.impl("_thnn_fused_gru_cell", arithmetic.gru_cell, "AutogradPrivateUse1")
    library.impl("_thnn_fused_lstm_cell", arithmetic.lstm_cell, "AutogradPrivateUse1")

    for full_name in torch._C._dispatch_get_all_op_names():
        namespace, _, name = full_name.partition("::")
        packet, _, overload = name.partition(".")
        if namespace != "aten" or name in special or has_kernel(full_name, "CompositeImplicitAutograd"):
            continue
        if has_kernel(full_name, "CPU") or name in _WHOLE or packet.startswith("_foreach_"):
            operation = getattr(getattr(aten, packet), overload or "default")
            if operation.is_view or packet in ("set_", "is_set_to"):  # These read no memory.
                library.impl(operation, partial(operation.redispatch, memory.CPU_KEYS), "PrivateUse1")
            else:
                library.impl(operation, partial(_undisturbed, partial(_launch, operation)), "PrivateUse1")


def _undisturbed(kernel, /, *args, **kwargs):
    """What a kernel does inside is hidden from autograd, from the CPU's autocast and from `__torch_function__`."""
    with torch._C.DisableTorchFunction(), torch._C._DisableAutocast(), torch.no_grad():
        return kernel(*args, **kwargs)


def _allocate(factory, size, *args, dtype=None, **options):
    if (needed := math.prod(size) * (dtype or torch.get_default_dtype()).itemsize) > memory.CAPACITY:
        raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {needed} bytes.")
    host_tensor = factory(size, *args, dtype=dtype, **options | {"device": memory.CPU})
    memory.spoil(host_tensor.untyped_storage())
    return _adopt(host_tensor)


def _adopt(host_tensor, into=None):
    tensor = memory.to_device(host_tensor, into)
    graphs.note_allocation(host_tensor)
    return tensor


def _to_copy(source, *, dtype=None, device=None, non_blocking=False, memory_format=None, **_):
    target = torch.empty_like(source, dtype=dtype, device=device, memory_format=memory_format or torch.preserve_format)
    if non_blocking and target.is_cpu:
        pinning.pin(target)
    return target.copy_(source, non_blocking)


def _copy(source, target, non_blocking=False):
    source = torch.as_tensor(source)
    crosses = (source.is_cpu or target.is_cpu) and target.numel() > 0  # torch skips an empty copy.
    waits = crosses and rules.copy_waits(source if source.is_cpu else target, source.is_cpu, non_blocking)
    if crosses and not waits and graphs.is_capturing():
        faults.report(f"a graph captures a copy to or from the host, at {faults.calling_line()}")
    return _run(aten.copy_.default, (target, source), {}, waits)


def _launch(operation, /, *args, **kwargs):
    arguments = dict(zip(rules.parameters_of(operation), args, strict=False)) | kwargs
    rules.check_devices(operation, arguments)
    if arguments.get("generator") is not None:  # There is no other kind than the host's.
        rules.refuse_mixed_devices(operation.overloadpacket.__name__, "generator")
    return _run(operation, args, kwargs, rules.reads_the_device(operation, arguments))


def _run(operation, args, kwargs, waits):
    if waits:
        rules.check_sync_debug_mode()
        graphs.refuse_in_capture("a wait for the device")
    originals = {}  # Each tensor that the operation is given, by the id of the host tensor that stands for it.
    host_args = _on_host(args, originals)
    host_kwargs = {name: _on_host(value, originals) for name, value in kwargs.items()}
    parameters = rules.parameters_of(operation)
    arguments = dict(zip(parameters, host_args, strict=False)) | host_kwargs
    given = [(tensor, parameters[name]) for name, value in arguments.items() for tensor in rules.tensors_in(value)]

    graphs.note_inputs(operation, given)
    host_results = arithmetic.compute(operation, host_args, host_kwargs)
    for host_tensor, is_written in given:
        if is_written and memory.is_on_device(tensor := originals[id(host_tensor)]):
            _follow_resize(tensor, host_tensor)
    results = _on_device(host_results, originals)

    made = [None if id(tensor) in originals else tensor for tensor in rules.tensors_in(host_results)]
    if not graphs.note_operation(operation, host_args, host_kwargs, made):
        use = memory.Use.launch(operation.overloadpacket.__name__)
        for tensor, is_written in given + [(tensor, True) for tensor in made if tensor is not None]:
            memory.touch(tensor, use, is_written)
    if waits:
        streams.current_stream().synchronize()
    return results


def _on_host(value, originals):
    if isinstance(value, Tensor):
        host_tensor = memory.to_host(value) if memory.is_on_device(value) else value
        originals[id(host_tensor)] = value
        return host_tensor
    if isinstance(value, list | tuple):
        return [_on_host(item, originals) for item in value]
    return memory.CPU if isinstance(value, torch.device) else value


def _on_device(value, originals):
    if isinstance(value, Tensor):
        return originals[id(value)] if id(value) in originals else _adopt(value)
    if isinstance(value, list | tuple):
        items = [_on_device(item, originals) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return value


def _follow_resize(tensor, host_tensor):
    if tensor.untyped_storage().data_ptr() != host_tensor.untyped_storage().data_ptr():
        _adopt(host_tensor, into=tensor)
    elif tensor.shape != host_tensor.shape or tensor.stride() != host_tensor.stride():
        memory.view_like(tensor, tensor.untyped_storage(), host_tensor)
