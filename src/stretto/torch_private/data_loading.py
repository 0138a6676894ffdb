"""What torch keeps private about the DataLoader: its worker processes, their exceptions, and pinning."""

import pickle
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from torch._utils import ExceptionWrapper
from torch.utils.data import DataLoader
from torch.utils.data._utils import pin_memory as pinning
from torch.utils.data._utils import signal_handling, worker

pin_memory: Callable[[Any], Any] = pinning.pin_memory
"""Copies every tensor in a batch to pinned memory, as `DataLoader(pin_memory=True)` does."""


def is_stock(loader: object) -> bool:
    """Whether `loader` is a DataLoader that iterates as torch's own does."""
    return isinstance(loader, DataLoader) and all(
        getattr(type(loader), method) is getattr(DataLoader, method) for method in ("__iter__", "_get_iterator")
    )


def persistent_iterator(loader: DataLoader[Any]) -> object:
    """The iterator that a DataLoader with persistent workers keeps between epochs, or None."""
    return loader._iterator


def drop_persistent_iterator(loader: DataLoader[Any]) -> None:
    """For a shallow copy of a DataLoader, so that it doesn't share the original's workers."""
    loader._iterator = None


def worker_processes(iterator: Any) -> list[Any]:
    return list(iterator._workers)


def shut_down_workers(iterator: Any) -> None:
    """Ask the workers to end, and join them. A worker that is killed from now on is not reported as a crash."""
    if iterator._worker_pids_set:
        signal_handling._remove_worker_pids(id(iterator))  # type: ignore[attr-defined]
        iterator._worker_pids_set = False
    iterator._shutdown_workers()


def send_errors_whole() -> None:
    """Make this worker send its exceptions as they were raised. It changes nothing in any other process.

    torch sends only an exception's class and text, and builds another from those. That one lacks the attributes, and
    is a RuntimeError if the class takes other arguments, as UnicodeDecodeError and JSONDecodeError do.
    """
    vars(worker)["ExceptionWrapper"] = _WholeError


class _WholeError(ExceptionWrapper):
    def __init__(self, exc_info: Any = None, where: str = "in background") -> None:
        super().__init__(exc_info, where)  # type: ignore[no-untyped-call]
        self._pickled = _pickled((exc_info or sys.exc_info())[1])
        try:
            pickle.dumps(self.exc_type)
        except Exception:  # A local class. The queue would drop this message, and the reader would wait for ever.
            self.exc_type = RuntimeError

    def reraise(self) -> None:
        if self._pickled is None:
            super().reraise()  # type: ignore[no-untyped-call]
            return
        error = pickle.loads(self._pickled)
        error.add_note(f"Raised {self.where}. {self.exc_msg.rstrip()}")
        raise error


class _WithoutInit:
    """Unpickles to a copy of an exception whose constructor does not take its `args`."""

    def __init__(self, error: BaseException) -> None:
        self._error = error

    def __reduce__(self) -> tuple[Any, ...]:
        return _blank, (type(self._error), self._error.args), vars(self._error)


def _blank(kind: type[BaseException], arguments: tuple[Any, ...]) -> BaseException:
    return kind.__new__(kind, *arguments)


def _pickled(error: BaseException | None) -> bytes | None:
    """None if it can't be copied faithfully."""
    for form in () if error is None else (error, _WithoutInit(error)):
        with suppress(Exception):  # Pickling runs the user's code, and fails with many types of error.
            twin = pickle.loads(data := pickle.dumps(form))
            if type(twin) is type(error) and str(twin) == str(error):
                return data
    return None
