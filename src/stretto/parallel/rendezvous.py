"""Makes process groups, however often the job has been restarted, and never waits for them without a limit."""

import threading
import time
import uuid
from collections.abc import Callable
from concurrent.futures import Future
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.rendezvous import rendezvous

from stretto import cuda
from stretto.errors import ConfigError
from stretto.parallel.devices import on_device
from stretto.parallel.leaving import close_at_exit

T = TypeVar("T")

STORE_SECONDS = 5.0
_POLL_SECONDS = 0.01


def within(seconds: float, work: Callable[[], T]) -> T:
    """Run `work` in a thread, and raise TimeoutError after `seconds`.

    Use it for requests to the store. If the store's host goes silent, torch waits for ever and no signal handler runs.
    """
    outcome: Future[T] = Future()

    def attempt() -> None:
        try:
            outcome.set_result(work())
        except Exception as error:
            outcome.set_exception(error)

    thread = threading.Thread(target=attempt, name="stretto-store", daemon=True)
    thread.start()
    thread.join(seconds)
    if not outcome.done():
        raise TimeoutError("the store doesn't answer")
    return outcome.result()


def make_default_group(device: torch.device, timeout: timedelta) -> None:
    """Make torch's default process group from the launcher's environment variables."""
    try:
        store, rank, size = _meet(device, timeout, lambda: next(rendezvous("env://", timeout=timeout)))
    except ValueError as error:
        raise ConfigError(f"WORLD_SIZE asks for several processes, but: {error}. Launch with torchrun.") from error
    # torchrun's store outlives a restart, and would hand out the addresses of the processes that have died. Its
    # restart count can't tell the attempts apart, since each host keeps its own.
    attempt = _meet(
        device, timeout, lambda: _ask_for_name(store, rank, timeout) if rank else _hand_out_name(store, size, timeout)
    )
    own = dist.PrefixStore(f"stretto/{attempt}", store)  # type: ignore[attr-defined]
    backend = cuda.COLLECTIVES if cuda.is_gpu(device) else "gloo"
    _meet(
        device,
        timeout,
        lambda: dist.init_process_group(backend, store=own, rank=rank, world_size=size, timeout=timeout),
    )
    close_at_exit(dist.group.WORLD)  # Not sooner: later Trainers join it, and a sharded model needs it.


def make_group(
    device: torch.device,
    timeout: timedelta,
    backend: str | None,
    purpose: str | None = None,
    ranks: list[int] | None = None,
) -> Any:
    return _meet(device, timeout, lambda: dist.new_group(ranks, timeout=timeout, backend=backend, group_desc=purpose))


def _meet(device: torch.device, timeout: timedelta, step: Callable[[], T]) -> T:
    def on_own_device() -> T:
        with on_device(device):  # Each thread has a current device of its own.
            return step()

    try:
        return within(timeout.total_seconds() + STORE_SECONDS, on_own_device)
    except (dist.DistStoreError, dist.DistNetworkError, TimeoutError) as error:
        raise ConfigError(
            f"The processes did not all meet within {timeout.total_seconds():.0f} seconds ({error}). Check that each "
            "has started and builds a Trainer, and that every host can reach MASTER_ADDR and MASTER_PORT."
        ) from error


def _ask_for_name(store: Any, rank: int, timeout: timedelta) -> str:
    """Ask rank 0 for the name of this start of the job. The key is new, so no earlier start can have answered it."""
    question = uuid.uuid4().hex
    store.set(f"stretto/question/{rank}", question)
    store.wait([f"stretto/answer/{question}"], timeout)
    name: str = store.get(f"stretto/answer/{question}").decode()
    store.add(f"stretto/{name}/heard", 1)
    return name


def _hand_out_name(store: Any, size: int, timeout: timedelta) -> str:
    """On rank 0, name this start of the job, and answer the other ranks until all have the name."""
    name, deadline = uuid.uuid4().hex, time.monotonic() + timeout.total_seconds()
    answered: set[bytes] = set()
    while (heard := store.add(f"stretto/{name}/heard", 0)) < size - 1:
        if time.monotonic() > deadline:
            raise TimeoutError(f"{heard + 1} of {size} came")
        for question in set(store.multi_get([f"stretto/question/{rank}" for rank in range(1, size)])) - answered:
            store.set(f"stretto/answer/{question.decode()}", name)
            answered.add(question)
        time.sleep(_POLL_SECONDS)
    return name
