"""Collectives on device tensors. gloo carries the bytes, and NCCL's rules apply.

- A group of the backend `NAME` takes no tensor from the host, and every tensor must be contiguous.
- A collective runs on a stream of its own, after the work that the caller's stream has queued.
- `wait()` makes the current stream wait for it, and not the host. Its tensors are kept alive until then.

A gloo group takes device tensors too, as it takes CUDA's, and is given the same rules. A collective can't be captured.
"""

from functools import partial

import torch
import torch.distributed as dist

from tests.simulator import DEVICE_TYPE, graphs, memory, rules, streams

NAME = "simulated_nccl"
_OPERATIONS = """allreduce_ allreduce_coalesced_ broadcast_ reduce_ barrier allgather_ _allgather_base_
    allgather_into_tensor_coalesced_ reduce_scatter_ _reduce_scatter_base_ reduce_scatter_tensor_coalesced_ gather_
    scatter_ alltoall_ alltoall_base_"""
"""Each writes its first argument, and only reads the others."""

_stream = streams.Stream()
_unfinished = {}  # The event and the tensors of each Work that nothing has waited for.


def register(library, functional_library):
    dist.Backend.register_backend(NAME, dist.ProcessGroupGloo, devices=[DEVICE_TYPE])
    for name in _OPERATIONS.split():
        library.impl(name, partial(_run, getattr(torch.ops.c10d, name).default), "PrivateUse1")
    functional_library.impl("wait_tensor", _wait_for_tensor, "PrivateUse1")
    dist.Work.wait = _also_on_the_device(dist.Work.wait)


def _run(operation, /, *args):
    name, tensors = operation.overloadpacket.__name__, rules.tensors_in(args)
    graphs.refuse_in_capture("a collective")
    if any(tensor.is_cpu for tensor in tensors):
        rules.refuse_mixed_devices(name, "tensors")
    if not all(torch._prims_common.is_non_overlapping_and_dense_or_false(tensor) for tensor in tensors):
        raise ValueError("Tensors must be contiguous")

    with torch._C.DisableTorchFunction():
        results = operation(*_on_host(args))
    boxed_work = results[-1] if isinstance(results, tuple) else results
    work = dist.Work.unbox(boxed_work)
    work.wait()

    _stream.wait_stream(streams.current_stream())
    with streams.stream(_stream):
        use = memory.Use.launch(name)
    for place, value in enumerate(args):
        for tensor in rules.tensors_in(value):
            memory.touch(tensor, use, writes=place == 0)
    _unfinished[work] = _stream.record_event(), tensors
    return (args[0], boxed_work) if isinstance(results, tuple) else boxed_work


def _on_host(value):
    if isinstance(value, list | tuple):
        return [_on_host(item) for item in value]
    if isinstance(value, torch.ScriptObject) and value._type().name() == "ProcessGroup":
        return _for_host_tensors(dist.ProcessGroup.unbox(value)).boxed()
    return memory.to_host(value) if isinstance(value, torch.Tensor) else value


def _for_host_tensors(group):
    if memory.CPU in group._device_types:
        return group
    twin, gloo = dist.ProcessGroup(group.rank(), group.size()), dist.ProcessGroup.BackendType.GLOO
    twin._register_backend(memory.CPU, gloo, group._get_backend(torch.device(DEVICE_TYPE)))
    twin._set_default_backend(gloo)
    return twin


def _wait_for_tensor(tensor):
    """How a DTensor waits for its collectives."""
    for work, (_, tensors) in list(_unfinished.items()):
        if any(memory.block_of(used) is memory.block_of(tensor) for used in tensors):
            work.wait()
    return torch.ops._c10d_functional.wait_tensor.default.redispatch(memory.CPU_KEYS, tensor)


def _also_on_the_device(wait):
    def wait_on_both(work, *args, **kwargs):
        if work in _unfinished:
            event, _ = _unfinished.pop(work)
            event.wait()
        return wait(work, *args, **kwargs)

    return wait_on_both
