"""What must hold in the process round a capture of a CUDA graph, and round the eager passes that go before it."""

import gc
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import torch

from stretto.errors import StrettoError
from stretto.seeding import GlobalGenerators
from stretto.torch_private.compiler import is_compiler_at_work
from stretto.torch_private.cuda_graphs import stale_streams_overridden, swap_capture_query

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
