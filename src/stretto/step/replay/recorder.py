"""Records a segment, and finds what a CUDA graph can't hold: host reads, host draws and side effects.

It also lists the segment's operations, so that a later recording can be compared with this one.
"""

import sys
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stretto.core.callers import call_users, is_users, line_of, users_line
from stretto.core.copies import Generators, same
from stretto.core.seeding import GlobalGenerators
from stretto.core.varying import DeviceScalars, HostNumbers, depend_on
from stretto.step.replay.dependencies import Dependencies
from stretto.step.replay.graphs import GeneratorStuckError, Graph
from stretto.time.timer import Counts
from stretto.torch_private.compiler import is_compiler_loaded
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
        return next((f"{operation.name} is given another tensor{operation.line}" for operation in new), None)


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
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        if func is _aten.lift_fresh.default:
            self._made.add(args[0].untyped_storage())
        self._refuse(self._needs_the_host(func, args, options, tensors))
        launches = any(tensor.device == self._device for tensor in tensors)
        arguments = ", ".join(self._described(leaf, launches) for leaf in leaves)
        operation = Operation(func.overloadpacket.__name__, arguments, users_line())
        self._operations.append(operation)
        for storage in map(Tensor.untyped_storage, tensors):
            if launches and storage not in self._made:
                self._found.setdefault(storage, operation)
        results = func(*args, **options)
        for tensor in tree_leaves(results):
            if isinstance(tensor, Tensor):
                self._refuse(_of_another_kind([tensor]))
                if torch.Tag.nondeterministic_seeded in func.tags and tensor.device != self._device and tensors == []:
                    self._refuse("it draws from the host's generator")
                if (storage := tensor.untyped_storage()) not in self._found:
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
        on_device = [tensor for tensor in tensors if tensor.device == self._device]
        on_host = [tensor for tensor in tensors if tensor.device != self._device and not tensor.is_meta]
        if on_device and _reads(func, args, options):
            return "the host reads a value from the device"
        copies_a_state = func is _aten.clone.default and args[0].dtype is torch.uint8  # A generator's, to recompute.
        if not copies_a_state and any(tensor.untyped_storage() not in self._made for tensor in on_host):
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
        is_mixed = bool(on_device) and any(tensor.numel() > 1 for tensor in on_host)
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
    if any(tensor.layout is not torch.strided or tensor.is_nested for tensor in tensors):
        return "it uses a sparse or nested tensor, whose size the host must read"
    if any(type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__ for tensor in tensors):
        return "it uses a subclass of Tensor, whose operations can't be seen"
    return None


def _reads(func: Any, args: Sequence[Any], options: Mapping[str, Any]) -> bool:
    if func in _INDEXING:  # Only a mask has to be counted.
        masks = [index for index in args[1] if index is not None and index.dtype in (torch.bool, torch.uint8)]
        is_fill = func is not _aten.index.Tensor and len(args[1]) == 1 and args[2].numel() == 1 and args[2].is_cpu
        return bool(masks) and not is_fill
    return not _READS.isdisjoint(func.tags) and options.get("output_size") is None


@dataclass(frozen=True)
class Recorder:
    """Nothing runs on the device while it is recorded, and what happens on the host is taken back."""

    work: Callable[[], Any]
    new_graph: Callable[[], Graph]
    dependencies: Dependencies
    scalars: DeviceScalars
    counts: Counts
    earlier_numbers: Sequence[Any] = ()

    def inspect(self) -> Trace:
        """Watch the work being recorded. That graph is not kept: under a watch, a few of torch's formulas differ."""
        operations = Operations(self.scalars.device)
        self._record(operations)
        if operations.obstacle is not None:
            raise operations.obstacle
        return operations.trace()

    def record(self) -> tuple[Graph, HostNumbers, Any]:
        return self._record(nullcontext())

    def _record(self, watch: Any) -> tuple[Graph, HostNumbers, Any]:
        graph, host = self.new_graph(), GlobalGenerators()
        states, own = host.capture(), Generators(self.dependencies.generators)

        def has_drawn() -> bool:
            """From Python or NumPy. A draw from torch's generator on the host is an operation, and is seen as one."""
            now = host.capture()
            return now.python != states.python or not same(now.numpy, states.numpy) or any(own.changed())

        def restore() -> None:
            self.dependencies.restore()
            host.restore(states)
            own.restore()

        numbers = HostNumbers(self.scalars, self.earlier_numbers)
        try:
            result = graph.record(partial(self._run, numbers, watch))
        except Exception as error:
            restore()
            if isinstance(error, GeneratorStuckError):  # An eager step would fail too.
                raise
            failure = f"recording failed with {type(error).__name__}: {str(error).partition(chr(10))[0]}"
            raise Obstacle(str(error) if isinstance(error, Obstacle) else failure + _raised_at(error)) from None
        name, drew = self.dependencies.changed(), has_drawn()
        if name is None and not drew:
            return graph, numbers, result
        restore()
        line = self._line_where(has_drawn if drew else self.dependencies.changed)
        restore()
        raise Obstacle(("it draws from the host's generator" if drew else f"it changes {name}") + line)

    def _run(self, numbers: HostNumbers, watch: Any) -> Any:
        with ExitStack() as held:
            if is_compiler_loaded():  # The compiler reads the device.
                held.enter_context(torch.compiler.set_stance("fail_on_recompile"))
            held.enter_context(numbers.in_force())
            held.enter_context(_time_noted(self.counts))
            held.enter_context(watch)
            return call_users(self.work)

    def _line_where(self, happened: Callable[[], object]) -> str:
        """Record once more, looking after each line of the user's."""
        found, latest = list[str](), [""]

        def follow(frame: FrameType, event: str, _: object) -> Any:
            if found or not is_users(frame.f_code.co_filename):
                return None
            if happened():
                found.append(latest[0])
            latest[0] = line_of(frame.f_back if event == "return" else frame)
            return follow

        @contextmanager
        def following() -> Iterator[None]:
            earlier = sys.gettrace()
            sys.settrace(follow)
            try:
                yield
            finally:
                sys.settrace(earlier)

        with suppress(RuntimeError):  # If this capture fails, the warning only lacks its line number.
            self.new_graph().record(partial(self._run, HostNumbers(self.scalars), following()))
        return found[0] if found else ""


class _NotedCounts(Counts):
    __slots__ = ()

    def __getattribute__(self, name: str) -> Any:
        read = partial(object.__getattribute__, self, name)
        return depend_on(read, "it reads the time") if name in Counts.__slots__ else read()


@contextmanager
def _time_noted(counts: Counts) -> Iterator[None]:
    counts.__class__ = _NotedCounts
    try:
        yield
    finally:
        counts.__class__ = Counts


def _raised_at(error: Exception) -> str:
    line, traceback = "", error.__traceback__
    while traceback is not None:
        if is_users(file := traceback.tb_frame.f_code.co_filename):
            line = f", at {file}:{traceback.tb_lineno}"
        traceback = traceback.tb_next
    return line
