"""`torch.cuda.CUDAGraph` behind two methods, record and replay, so that tests can put a stand-in in its place."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, Protocol

import torch
from torch import Tensor

from stretto import cuda
from stretto.step.replay.capturing import generator_checked, undisturbed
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
