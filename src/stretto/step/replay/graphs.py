"""Captures and replays CUDA graphs, and keeps from a capture whatever would make CUDA fail it.

A graph has just two methods, `record` and `replay`, so that tests can put a stand-in in its place.
"""

import gc
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, Protocol

import torch
from torch import Tensor

from stretto import cuda
from stretto.core.seeding import GlobalGenerators
from stretto.errors import StrettoError
from stretto.torch_private.compiler import is_compiler_at_work
from stretto.torch_private.cuda_graphs import stale_streams_overridden, swap_capture_query
from stretto.torch_private.tensors import unowned_storage


class Graph(Protocol):
    def record(self, work: Callable[[], Any]) -> Any:
        """Call `work` and note its operations, without running them. Its tensors get their values from `replay`."""

    def replay(self) -> None: ...


class Graphs:
    """Makes the graphs of one device."""

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def pool(self) -> Callable[[], Graph]:
        """Makes graphs that share their memory: what one has written is good until any of them is replayed."""
        raise NotImplementedError

    def warming_up(self) -> AbstractContextManager[None]:
        """For the eager runs of what may be recorded later."""
        return nullcontext()


def graphs_on(device: torch.device) -> Graphs | None:
    return _CudaGraphs(device) if cuda.is_gpu(device) else None


class _CudaGraphs(Graphs):
    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._stream = cuda.runtime.Stream(device)

    def pool(self) -> Callable[[], Graph]:
        handle, latest = cuda.runtime.graph_pool_handle(), list[cuda.runtime.CUDAGraph]()
        return lambda: _CudaGraph(self.device, self._stream, handle, latest)

    @contextmanager
    def warming_up(self) -> Iterator[None]:
        """A capture needs a stream other than the default. Autograd and cuBLAS remember which they ran on."""
        usual = cuda.runtime.current_stream(self.device)
        self._stream.wait_stream(usual)
        try:
            with cuda.runtime.stream(self._stream):
                yield
        finally:
            usual.wait_stream(self._stream)


class _CudaGraph:
    def __init__(
        self, device: torch.device, stream: cuda.runtime.Stream, pool: Any, latest: list[cuda.runtime.CUDAGraph]
    ) -> None:
        self._device, self._stream, self._pool, self._latest = device, stream, pool, latest
        self._graph = cuda.runtime.CUDAGraph()
        self.replay = self._graph.replay

    def record(self, work: Callable[[], Any]) -> Any:
        # Other threads may go on pinning batches and writing checkpoints.
        capture = cuda.runtime.graph(self._graph, self._pool, self._stream, capture_error_mode="thread_local")
        try:
            with undisturbed(), generator_checked(self._device), warnings.catch_warnings():
                warnings.filterwarnings("ignore", "Synchronization debug mode|The CUDA Graph is empty")
                # torch stays on the capture's stream if CUDA fails the capture.
                with cuda.runtime.stream(self._stream), capture, _reads_refused():
                    return work()
        finally:
            self._latest[:] = [self._graph]  # A pool can't be used again once it has been without a graph.


@contextmanager
def _reads_refused() -> Iterator[None]:
    """A read must raise before CUDA sees it. After a capture that CUDA itself has failed, no random draw works."""
    earlier = cuda.runtime.get_sync_debug_mode()
    cuda.runtime.set_sync_debug_mode("error")
    try:
        yield
    finally:
        cuda.runtime.set_sync_debug_mode(earlier)


def borrowed(tensor: Tensor, graph: Graph) -> Tensor:
    """A view of what `graph` writes that leaves its memory to the pool. Else each shape would keep its gradients."""
    storage = unowned_storage(tensor)
    storage.graph = graph  # type: ignore[attr-defined]
    view = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
    return view.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


_one_capture = threading.RLock()


class GeneratorStuckError(StrettoError):
    """A failed capture has left the device unable to draw random numbers, so the step can't run eagerly either."""


@contextmanager
def undisturbed() -> Iterator[None]:
    """Keeps from a capture what makes CUDA fail it. These settings are the whole process's, so captures take turns."""
    with _one_capture, ExitStack() as held:
        if gc.isenabled():  # A collection could destroy an old graph.
            gc.disable()
            held.callback(gc.enable)
        held.enter_context(stale_streams_overridden())
        yield


@contextmanager
def generator_checked(device: torch.device) -> Iterator[None]:
    """If the capture inside it fails, raise `GeneratorStuckError` unless the device can still draw random numbers.

    In torch 2.11, ending a capture that CUDA has failed raises before the generator is taken out of capture mode.
    """
    try:
        yield
    except Exception as error:
        try:
            with GlobalGenerators(device).seeded(0):
                torch.rand(1, device=device)
        except RuntimeError:
            raise GeneratorStuckError(
                f"replay=True could not record the step, and torch {torch.__version__} can't draw random numbers on "
                f"{device} after a failed capture, so the step can't run eagerly either. The usual causes are an "
                "output of the model that was kept from before fit(), and a call of torch.cuda.synchronize() in the "
                "step. Remove the cause, pass replay=False or upgrade torch, and run again in a new process."
            ) from error
        raise


class _CaptureQuery:
    """Answers `torch.cuda.is_current_stream_capturing()` with True in the threads that ask for that."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._threads: list[int] = []
        self._real: Callable[[], bool] = bool

    def __call__(self) -> bool:
        # From torch 2.14 on, the compiler refuses to work during a capture.
        return (threading.get_ident() in self._threads and not is_compiler_at_work()) or self._real()

    @contextmanager
    def affirmed(self) -> Iterator[None]:
        with self._lock:
            if not self._threads:
                self._real = swap_capture_query(self)
            self._threads.append(threading.get_ident())
        try:
            yield
        finally:
            with self._lock:
                self._threads.remove(threading.get_ident())
                if not self._threads:
                    swap_capture_query(self._real)


_query = _CaptureQuery()


@contextmanager
def as_if_capturing() -> Iterator[None]:
    """Inside it, a model that takes another path under capture takes that path, as those of transformers do.

    Eager passes then round as replayed ones do, so the bits don't depend on when a recording was made.

    The backward pass stays on this thread too, where a recording watches it. On a device it would have a thread of
    autograd's, which all Trainers share. The eager passes do the same, since cuBLAS and cuDNN warm up for each thread.
    """
    with _query.affirmed(), torch.autograd.set_multithreading_enabled(False):
        yield
