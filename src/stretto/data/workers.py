"""Runs torch's DataLoader workers so that they ignore signals and end quickly.

Ctrl-C and a scheduler's SIGTERM go to the whole process group. The main process answers by finishing its step and
saving, which it cannot do if its workers die first. So workers ignore both, and are ended in other ways: by `close`,
when their owner is collected, at exit, and by themselves if the main process is killed.
"""

import copy
import faulthandler
import gc
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache, partial
from multiprocessing import resource_tracker
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from multiprocessing.util import Finalize
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, get_worker_info

from stretto.core.seeding import GlobalGenerators
from stretto.core.trees import map_tensors, tensors_in
from stretto.data.batch import compact
from stretto.data.order import Indices
from stretto.data.own_generators import OwnGenerators
from stretto.data.reading import SampleReader
from stretto.torch_private.data_loading import (
    drop_persistent_iterator,
    pin_memory,
    send_errors_whole,
    shut_down_workers,
    worker_processes,
)
from stretto.waiting import waits_for

_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_PRINT_STACKS = getattr(signal, "SIGURG", None)  # It does no harm to a worker that is not yet listening.
_GRACE_SECONDS = 0.25

Task = tuple[Indices, int]
"""The indices of a share of a batch, and the seed to read them under."""


@dataclass(frozen=True)
class WorkerOptions:
    """The arguments of a DataLoader that concern its workers."""

    num_workers: int = 0
    persistent_workers: bool = True
    worker_init_fn: Callable[[int], None] | None = None
    prefetch_factor: int | None = None
    timeout: float = 0
    multiprocessing_context: Any = None


class Workers:
    """An iterator over a DataLoader that has workers. It changes `loader`, so pass one that nothing else uses."""

    def __init__(self, loader: DataLoader[Any]) -> None:
        loader.worker_init_fn = partial(_start_worker, loader.worker_init_fn)
        self._loader = loader
        with _signals_held(loader.multiprocessing_context):
            self._iterator = iter(loader)
            # Not atexit: this must come before multiprocessing sends SIGTERM to its children and waits for them.
            self._end = Finalize(self, _end_workers, args=(self._iterator,), exitpriority=20)

    def __iter__(self) -> "Workers":
        return self

    @waits_for("a loader's workers")
    def __next__(self) -> Any:
        return next(self._iterator)

    def close(self) -> None:
        self._end()

    def print_stacks(self) -> None:
        """Have each worker in turn print its stack. Any thread may call this."""
        for worker in worker_processes(self._iterator):
            if _PRINT_STACKS is not None and self._end.still_active():
                with suppress(ProcessLookupError):
                    os.kill(worker.pid, _PRINT_STACKS)
                time.sleep(0.05)


class ReadingWorkers(Workers):
    """Workers that carry out tasks in order, and can be given new ones without being started again."""

    def __init__(self, reader: SampleReader, tasks: Iterator[Task], options: WorkerOptions, seed: int, pin: bool):
        self._tasks = _Tasks(tasks)
        loader = DataLoader(
            _TaskDataset(reader),
            batch_size=None,
            sampler=self._tasks,
            collate_fn=partial(_pinnable, _unchanged) if pin else _unchanged,
            generator=torch.Generator().manual_seed(seed),
            pin_memory=pin,
            **{**vars(options), "persistent_workers": True},
        )
        super().__init__(loader)

    @waits_for("a loader's workers")
    def assign(self, tasks: Iterator[Task]) -> None:
        """Throw away whatever was prefetched, and start on `tasks`."""
        self._tasks.tasks = tasks
        iter(self._loader)


def iterate_afresh(loader: DataLoader[Any], pin: bool) -> Iterator[Any]:
    """One pass over a stock loader that depends only on the dataset and on torch's global generator."""
    own = copy.copy(loader)
    # Workers that persisted would carry their generators from one epoch into the next, which no replay could repeat.
    drop_persistent_iterator(own)
    vars(own).update(persistent_workers=False, generator=None, in_order=True, pin_memory=pin)
    if pin:
        own.collate_fn = partial(_pinnable, own.collate_fn)
    return Workers(own) if own.num_workers else iter(own)


def can_pin() -> bool:
    accelerator = torch.accelerator.current_accelerator() if torch.accelerator.is_available() else None
    return accelerator is not None and accelerator.type != "mps"


def pinned(batch: Any) -> Any:
    """A copy of `batch` in pinned memory. Raises a RuntimeError if some of it is already on the device."""
    return pin_memory(_compacted(batch))


@dataclass
class _Tasks:
    tasks: Iterator[Task]

    def __iter__(self) -> Iterator[Task]:
        return self.tasks


class _TaskDataset(Dataset[Any]):
    def __init__(self, reader: SampleReader) -> None:
        self.reader = reader
        self._generators: tuple[GlobalGenerators, OwnGenerators] | None = None

    def __getitem__(self, task: Task) -> Any:
        indices, seed = task
        if not len(indices):
            return None
        if self._generators is None:  # Made in the worker, after its worker_init_fn.
            self._generators = GlobalGenerators(), self.reader.own_generators()
        for generators in self._generators:
            generators.seed(seed)
        return self.reader.read(indices)


def _unchanged(batch: Any) -> Any:
    return batch


def _pinnable(collate: Callable[[Any], Any], samples: Any) -> Any:
    return _compacted(collate(samples))


def _compacted(batch: Any) -> Any:
    copies = {id(tensor): dense for tensor in tensors_in(batch) if (dense := compact(tensor)) is not tensor}
    return map_tensors(lambda tensor: copies.get(id(tensor), tensor), batch) if copies else batch


@cache
def keep_garbage_from_forks() -> None:
    """From now on, a forked process collects none of the objects that it inherits.

    Among them may be a dropped Trainer with a pinned batch. Freeing that calls CUDA, which aborts a forked process.
    """
    were_collecting: list[bool] = []

    def pause() -> None:
        were_collecting.append(gc.isenabled())
        gc.disable()

    def resume() -> None:
        if were_collecting.pop():
            gc.enable()

    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=pause, after_in_parent=resume, after_in_child=gc.freeze)
        os.register_at_fork(after_in_child=resume)


@contextmanager
def _signals_held(context: Any) -> Iterator[None]:
    """Start workers with the signals blocked, so that none is lost to a signal before it can ignore them."""
    method = (context or multiprocessing).get_start_method()
    # A fork server would pass the mask on to every process that it ever starts, the user's included.
    if method == "forkserver" or not hasattr(signal, "pthread_sigmask"):
        yield
        return
    if method == "spawn":
        resource_tracker.ensure_running()  # Starting it unblocks these very signals.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _start_worker(user_init: Callable[[int], None] | None, worker_id: int) -> None:
    for number in _SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    if hasattr(signal, "pthread_sigmask"):
        signal.pthread_sigmask(signal.SIG_UNBLOCK, _SIGNALS)
    if _PRINT_STACKS is not None:
        faulthandler.register(_PRINT_STACKS, file=2)
    threading.Thread(target=_exit_with_parent, args=(os.getppid(),), daemon=True).start()
    send_errors_whole()
    info = get_worker_info()
    if info is not None and isinstance(info.dataset, _TaskDataset):
        # A worker_init_fn expects to find the user's dataset here, and the record is frozen.
        object.__setattr__(info, "dataset", info.dataset.reader.dataset)
    if user_init is not None:
        user_init(worker_id)


def _exit_with_parent(parent_id: int) -> None:
    """torch's own watch runs only between batches, and then the worker can block for ever on its full queue."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    # The sentinel answers at once, but stays open while any process forked later from the same parent lives.
    while not wait([parent.sentinel], timeout=0.5) and os.getppid() == parent_id:
        pass
    os._exit(0)


def _end_workers(iterator: Any) -> None:
    # torch's shutdown must come first, as it takes locks that a killed worker might hold. But it waits five seconds
    # for each busy worker and then relies on SIGTERM, so its waits are cut short.
    deadline = time.monotonic() + _GRACE_SECONDS
    for worker in worker_processes(iterator):
        worker.join = partial(_reap, worker, deadline)
    try:
        shut_down_workers(iterator)
    finally:
        for worker in worker_processes(iterator):
            del worker.join
            _reap(worker, 0)


def _reap(worker: BaseProcess, deadline: float, timeout: float | None = None) -> None:
    BaseProcess.join(worker, max(deadline - time.monotonic(), 0))
    if worker.is_alive():
        worker.kill()
        BaseProcess.join(worker)
