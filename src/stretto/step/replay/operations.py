"""Watches the operations of a step: for those that a graph can't hold, and to compare one step with another."""

import weakref
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stretto.callers import users_line
from stretto.torch_private.dispatch import COLLECTIVE_NAMESPACES, INDEX_PUT, TO_COPY, TorchDispatchMode
from stretto.torch_private.tensors import tree_leaves

_aten = torch.ops.aten
_READS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_INDEXING = (_aten.index.Tensor, _aten.index_put.default, _aten.index_put_.default, INDEX_PUT)


class Obstacle(RuntimeError):
    """Why something can't be replayed, as a clause."""


class Operation(NamedTuple):
    name: str
    arguments: str
    line: str


class Trace(NamedTuple):
    """What a step does. It keeps alive the memory from `outside` that it uses, so a graph never reads what is freed."""

    operations: list[Operation]
    outside: list[tuple[torch.UntypedStorage, Operation]]

    def differs_from(self, earlier: "Trace") -> str | None:
        for now, then in zip(self.operations, earlier.operations, strict=False):
            if now[:2] != then[:2]:
                return f"{then.name}({then.arguments}) has become {now.name}({now.arguments}){now.line}"
        if len(self.operations) != len(earlier.operations):
            return f"it has {len(self.operations)} operations in place of {len(earlier.operations)}"
        known = {id(storage) for storage, _ in earlier.outside}
        new = (operation for storage, operation in self.outside if id(storage) not in known)
        return next((f"{each.name} is given another tensor{each.line}" for each in new), None)


class Operations(TorchDispatchMode):
    """Raises an `Obstacle` before an operation that needs the host can run."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._device = device
        self._operations: list[Operation] = []
        self._made: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._found: weakref.WeakKeyDictionary[torch.UntypedStorage, Operation] = weakref.WeakKeyDictionary()
        self.obstacle: Obstacle | None = None  # The model's own code may catch it.

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def trace(self) -> Trace:
        """Call it once the results are dropped. What a compiled kernel made unseen is then gone, too."""
        return Trace(self._operations, list(self._found.items()))

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        options = kwargs or {}
        if func.namespace == "profiler":
            return func(*args, **options)
        leaves = tree_leaves((args, options))
        tensors = [each for each in leaves if isinstance(each, Tensor)]
        if func is _aten.lift_fresh.default:
            self._made.add(args[0].untyped_storage())
        self._refuse(self._needs_the_host(func, args, options, tensors))
        launches = any(each.device == self._device for each in tensors)
        arguments = ", ".join(self._described(each, launches) for each in leaves)
        operation = Operation(func.overloadpacket.__name__, arguments, users_line())
        self._operations.append(operation)
        for storage in map(Tensor.untyped_storage, tensors):
            if launches and storage not in self._made:
                self._found.setdefault(storage, operation)
        results = func(*args, **options)
        for each in tree_leaves(results):
            if isinstance(each, Tensor):
                self._refuse(_of_another_kind([each]))
                if torch.Tag.nondeterministic_seeded in func.tags and each.device != self._device and tensors == []:
                    self._refuse("it draws from the host's generator")
                if (storage := each.untyped_storage()) not in self._found:
                    self._made.add(storage)
        return results

    def _refuse(self, reason: str | None) -> None:
        if reason is not None:
            self.obstacle = self.obstacle or Obstacle(reason + users_line())
            raise self.obstacle

    def _needs_the_host(
        self, func: Any, args: Sequence[Any], options: Mapping[str, Any], tensors: list[Tensor]
    ) -> str | None:
        if func.namespace in COLLECTIVE_NAMESPACES:
            return "it talks to other processes"
        if kind := _of_another_kind(tensors):
            return kind
        if options.get("generator") is not None:
            return "it draws from a generator of its own"
        on_device = [each for each in tensors if each.device == self._device]
        on_host = [each for each in tensors if each.device != self._device and not each.is_meta]
        if on_device and _reads(func, args, options):
            return "the host reads a value from the device"
        copies_a_state = func is _aten.clone.default and args[0].dtype is torch.uint8  # A generator's, to recompute.
        if not copies_a_state and any(each.untyped_storage() not in self._made for each in on_host):
            return "it uses a tensor that is kept on the host"
        if on_host and not on_device and torch.Tag.nondeterministic_seeded in func.tags:
            return "it draws from the host's generator"
        return None if self._device.type == "cpu" else self._transfer(func, args, options, on_device, on_host)

    def _transfer(
        self, func: Any, args: Sequence[Any], options: Mapping[str, Any], on_device: list[Tensor], on_host: list[Tensor]
    ) -> str | None:
        if not any(tensor.numel() for tensor in on_device + on_host):  # transformers' caches begin as empty tensors.
            return None
        target = None
        if func is TO_COPY:
            target = options.get("device") or args[0].device
        elif func is _aten.copy_.default:
            target = args[0].device
        if target is not None and on_device and target.type == "cpu":
            return "the host reads a value from the device"
        is_upload = bool(on_host) and target is not None and target.type == self._device.type
        # A single number from the host is an argument of the kernel, and no copy.
        is_mixed = bool(on_device) and any(each.numel() > 1 for each in on_host)
        if is_upload or is_mixed or (func is _aten.lift_fresh.default and on_device):
            return "it copies from the host to the device"
        return None

    def _described(self, value: Any, launches: bool) -> str:
        if not isinstance(value, Tensor):
            return type(value).__name__ if isinstance(value, torch.ScriptObject) else repr(value)
        if launches and value.is_cpu and value.numel() == 1 and self._device.type != "cpu":
            return repr(value.item())
        return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}"


def _of_another_kind(tensors: list[Tensor]) -> str | None:
    if any(each.layout is not torch.strided or each.is_nested for each in tensors):
        return "it uses a sparse or nested tensor, whose size the host must read"
    if any(type(each).__torch_dispatch__ is not Tensor.__torch_dispatch__ for each in tensors):
        return "it uses a subclass of Tensor, whose operations can't be seen"
    return None


def _reads(func: Any, args: Sequence[Any], options: Mapping[str, Any]) -> bool:
    if func in _INDEXING:  # Only a mask has to be counted.
        masks = [each for each in args[1] if each is not None and each.dtype in (torch.bool, torch.uint8)]
        is_fill = func is not _aten.index.Tensor and len(args[1]) == 1 and args[2].numel() == 1 and args[2].is_cpu
        return bool(masks) and not is_fill
    return not _READS.isdisjoint(func.tags) and options.get("output_size") is None
