"""Keeps two live runs out of one local `run_dir`, and notices when that folder is taken away."""

import errno
import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress

from stretto.errors import CheckpointError
from stretto.storage import Place

if sys.platform != "win32":
    import fcntl

_ATTEMPTS, _SECONDS_BETWEEN_ATTEMPTS = 25, 0.02
_descriptors: set[int] = set()


class FolderLock:
    """An `flock` on the folder's `.lock` file. The system releases it if the process is killed."""

    def __init__(self, folder: Place) -> None:
        self._folder, self._path = folder, (folder / ".lock").path
        self._descriptor: int | None = None
        self._status: os.stat_result
        self._changing = threading.Lock()

    @contextmanager
    def held(self) -> Iterator[None]:
        if self._folder.remote is None and sys.platform != "win32":
            self._status = os.stat(self._folder.path)
            self._descriptor = self._acquire()
        try:
            yield
        finally:
            with self._changing:
                _release(self._descriptor)
                self._descriptor = None

    def confirm(self) -> None:
        """Raise unless the path still leads to the folder that was locked. Any thread may call it."""
        with self._changing:
            if self._descriptor is None or _leads_to(self._path, os.fstat(self._descriptor)):
                return
            if not _leads_to(self._folder.path, self._status):
                raise MovedError(
                    f"run_dir '{self._folder}' was moved or deleted during the run, so nothing more can be saved. Move "
                    "it back, or give its new place as run_dir, and run again to resume from its last checkpoint."
                )
            lost, self._descriptor = self._descriptor, self._acquire()  # Only the lock's file was deleted.
            _release(lost)

    def _acquire(self) -> int | None:
        try:
            descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o666)
        except OSError as error:
            if error.errno in (errno.EROFS, errno.EACCES):
                return None  # The run can be read, and an attempt to write will say what is wrong.
            raise
        _descriptors.add(descriptor)
        for _ in range(_ATTEMPTS):
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:  # `stretto inspect` holds the lock for a moment, to see whether it is free.
                time.sleep(_SECONDS_BETWEEN_ATTEMPTS)
                continue
            except OSError:  # The file system has no locks.
                pass
            return descriptor
        _release(descriptor)
        raise CheckpointError(
            f"run_dir '{self._folder}' is in use by another live run. Wait for it to end, or choose another run_dir. "
            "To use its weights meanwhile, pass Checkpoints(weights_from=...)."
        )


class MovedError(CheckpointError):
    """The run's folder was moved or taken over, so this run must not write to its path any more."""


def locked(folder: Place) -> AbstractContextManager[None]:
    return FolderLock(folder).held()


def _release(descriptor: int | None) -> None:
    if descriptor is not None and descriptor in _descriptors:
        with suppress(OSError):
            fcntl.flock(descriptor, fcntl.LOCK_UN)  # Closing isn't enough while a new fork still has a copy.
        _descriptors.remove(descriptor)
        os.close(descriptor)


def _leads_to(path: str, status: os.stat_result) -> bool:
    try:
        return os.path.samestat(os.stat(path), status)
    except (FileNotFoundError, NotADirectoryError):
        return False


def _leave_to_parent() -> None:
    """Loader workers outlive a killed run for a moment, and must not keep its lock alive."""
    while _descriptors:
        os.close(_descriptors.pop())


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_leave_to_parent)
