"""Device memory, and the two kinds of race on it.

- Two streams use the same bytes, one of them writes, and neither has waited for the other.
- A block is freed while another stream than its owner may still use it, and `record_stream` was not called. CUDA's
  allocator could then hand it to the owner's next tensor, so writing that tensor is reported, whatever its size.

A tensor is taken to use every byte from its first element to its last.
"""

import ctypes
import weakref
from typing import NamedTuple

import torch

from tests.simulator import DEVICE_TYPE, faults, streams

CAPACITY = 2**34
CPU = torch.device("cpu")
CPU_KEYS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_set_storage = torch.ops.aten.set_.source_Storage_storage_offset._handle.redispatch_boxed
_blocks = weakref.WeakValueDictionary()  # By address, since a storage may borrow another's memory.


class Use(NamedTuple):
    stream: streams.Stream
    number: int
    operation: str

    @classmethod
    def launch(cls, name):
        stream = streams.current_stream()
        return cls(stream, stream.launch(), f"{name} at {faults.calling_line()}")

    def is_before(self, clock):
        return clock.has_passed(self.stream, self.number)


class Statistics:
    """Bytes, with no rounding and no fragmentation."""

    def __init__(self):
        self.allocated = self.peak = self.reserved = 0
        self._held_back = []

    def allocate(self, size):
        self.allocated += size
        self.peak = max(self.peak, self.allocated)
        self._held_back = [(event, held) for event, held in self._held_back if not event.query()]
        self.reserved = max(self.reserved, self.allocated + sum(held for _, held in self._held_back))

    def free(self, size, recorded_streams):
        self.allocated -= size
        self._held_back += [(stream.record_event(), size) for stream in recorded_streams]

    def empty_cache(self):
        self.reserved, self._held_back = self.allocated, []


statistics = Statistics()


class Block:
    """One allocation, which belongs to the stream that was current when it was made."""

    def __init__(self, size):
        self.size, self.owner = size, streams.current_stream()
        self.is_free, self.recorded_streams, self._uses = False, set(), {}
        self.owner.clock.merge(streams.host)
        self.owner.freed_uses = [use for use in self.owner.freed_uses if not use.is_before(self.owner.clock)]
        self._inherited_uses = list(self.owner.freed_uses)
        statistics.allocate(size)

    def free(self):
        safe = self.recorded_streams | {self.owner}
        self.owner.freed_uses += [use for use in self._uses.values() if use.stream not in safe]
        self.is_free, self._uses = True, {}
        statistics.free(self.size, self.recorded_streams - {self.owner})

    def touch(self, use, writes, start=0, end=CAPACITY):
        clock = use.stream.clock
        for (_, wrote, other_start, other_end), other in list(self._uses.items()):
            if (writes or wrote) and other_start < end and start < other_end and not other.is_before(clock):
                faults.report(f"a race: {use.operation} does not wait for {other.operation}, on another stream")
        while writes and self._inherited_uses:
            if not (other := self._inherited_uses.pop()).is_before(clock):
                faults.report(
                    f"a race: {use.operation} may be given memory that {other.operation} is still using on another "
                    "stream, because it was freed without record_stream"
                )
        self._uses[use.stream, writes, start, end] = use


def is_on_device(tensor):
    return not (tensor.is_cpu or tensor.is_meta)


def block_of(tensor):
    """The block of a device tensor, or of its view on the host. None for a tensor with no memory."""
    return _blocks.get(tensor.untyped_storage().data_ptr())


def touch(tensor, use, writes):
    if tensor.numel() and (block := block_of(tensor)) is not None:
        first = tensor.storage_offset()
        last = first + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        block.touch(use, writes, first * tensor.itemsize, (last + 1) * tensor.itemsize)


def record_stream(tensor, stream):
    if (block := block_of(tensor)) is not None:
        block.recorded_streams.add(stream)


def to_device(host_tensor, into=None):
    """A device tensor that takes over the memory of `host_tensor`, as a new block."""
    host_storage = host_tensor.untyped_storage()
    _own(storage := _over(host_storage), host_storage)
    tensor = torch._C._acc.create_empty_tensor((0,), host_tensor.dtype) if into is None else into
    return view_like(tensor, storage, host_tensor)


def resize_storage(storage, size):
    """Only to or from no bytes, which is how FSDP frees its gathered weights and allocates them again."""
    if storage.device.type != DEVICE_TYPE:
        return torch._C.StorageBase.resize_(storage, size)
    if size != storage.nbytes():
        spoil(host_storage := torch.UntypedStorage(size))
        storage._swap_data_ptr_(_over(host_storage))
        storage.free()
        _own(storage, host_storage)
    return storage


def _over(host_storage):
    device = torch.device(DEVICE_TYPE, 0)
    return torch._C._construct_storage_from_data_pointer(host_storage.data_ptr(), device, host_storage.nbytes())


def _own(storage, host_storage):
    storage.host_storage = host_storage
    host_storage.block = Block(host_storage.nbytes())
    if host_storage.nbytes():
        _blocks[host_storage.data_ptr()] = host_storage.block
    storage.free = weakref.finalize(storage, host_storage.block.free)
    storage.free.atexit = False


def to_host(tensor):
    """A host tensor over the memory of a device tensor. Using it is no use of the device."""
    storage = tensor.untyped_storage()
    host_storage = getattr(storage, "host_storage", None)
    if host_storage is None:
        host_storage = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), CPU, storage.nbytes())
    host_tensor = view_like(torch.empty(0, dtype=tensor.dtype, device=CPU), host_storage, tensor)
    torch._C._set_conj(host_tensor, tensor.is_conj())
    torch._C._set_neg(host_tensor, tensor.is_neg())
    return host_tensor


def view_like(tensor, storage, like):
    _set_storage(CPU_KEYS, tensor, storage, like.storage_offset(), like.shape, like.stride())
    return tensor


def as_bytes(host_storage):
    return torch.empty(0, dtype=torch.uint8, device=CPU).set_(host_storage)


def spoil(host_storage):
    """Fill memory whose contents are undefined, so that a float that is read from it is NaN."""
    ctypes.memset(host_storage.data_ptr(), 255, host_storage.nbytes())
