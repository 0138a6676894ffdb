"""Makes and closes process groups.

Making one works however often the job has been restarted, and never waits without a limit. A group is closed when its
Trainer is collected, or when Python exits.
"""

import atexit
import gc
import os
import sys
import threading
import time
import uuid
import weakref
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.rendezvous import rendezvous

from stretto import cuda
from stretto.errors import ConfigError
from stretto.parallel.devices import on_device
from stretto.torch_private.distributed import groups_of_mesh, open_groups

T = TypeVar("T")

STORE_SECONDS = 5.0
_POLL_SECONDS = 0.01

_own_groups: weakref.WeakSet[Any] = weakref.WeakSet()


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


def process_count() -> int:
    """The size of the process group that exists, or of the one that the launcher has asked for."""
    if dist.is_available() and dist.is_initialized():
        return int(dist.get_world_size())
    return int(os.environ.get("WORLD_SIZE", "1"))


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


def device_group(device: torch.device, timeout: timedelta, teams: list[list[int]] | None = None) -> Any:
    """The process group of all ranks or, if they are divided into `teams`, of this rank's team.

    All ranks must call it. A script's Trainers share these groups, because an NCCL group holds GPU memory and a sharded
    model outlives its Trainer.
    """
    teams = teams if teams and teams[1:] else None
    purpose = f"stretto:{device.type}:{timeout.total_seconds():.0f}" + (f":{teams[0]}" if teams else "")
    group = next((known for known in open_groups() if known.group_desc == purpose), None)
    if group is None:
        for ranks in teams or [list(range(dist.get_world_size()))]:
            made = make_group(device, timeout, "gloo" if device.type == "cpu" else None, purpose, ranks)
            group = made if dist.get_rank() in ranks else group
        close_at_exit(group)
    return group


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


def close_at_exit(group: Any) -> None:
    """Close `group` when Python exits, unless it has been closed by then."""
    _own_groups.add(group)


def close_with(owner: object, groups: Iterable[Any]) -> None:
    """Close `groups` when `owner` is collected. Otherwise a sweep of many Trainers would run out of sockets."""
    for group in groups:
        close_at_exit(group)
        weakref.finalize(owner, _close, weakref.ref(group)).atexit = False


def _close(reference: weakref.ref[Any]) -> None:
    if (group := reference()) in _own_groups and group in open_groups():
        dist.destroy_process_group(group)


def _close_all_at_exit() -> None:
    """Join gloo's threads while Python still runs.

    Such a thread lets go of a collective's tensors just after it has answered, and needs the GIL for that. If it gets
    the GIL once Python is shutting down, it is ended inside a C++ destructor, and the process aborts. Only a group's
    own destructor joins the threads, and `destroy_process_group` doesn't run it while a Trainer or a sharded model
    refers to the group. So those references are cut.
    """
    if not _own_groups or hasattr(sys, "last_value"):  # After an uncaught error, some collectives will never finish.
        return
    groups = list(_own_groups)
    for group in reversed(open_groups()):  # The default group is the first, and takes all others with it.
        _close(weakref.ref(group))
    for fields in _fields_with(groups):
        for name in [name for name, value in fields.items() if any(value is group for group in groups)]:
            del fields[name]


def _fields_with(groups: list[Any]) -> Iterator[dict[str, Any]]:
    # The collector doesn't track a dict of nothing but groups, so a mesh's is found through the mesh's class.
    for holder in gc.get_referrers(*groups, DeviceMesh):
        if type(holder) is DeviceMesh:
            yield groups_of_mesh(holder)
        yield holder if type(holder) is dict else getattr(holder, "__dict__", {})


# It is registered on import, so that it runs after the script's own handlers, which may use a Trainer.
atexit.register(_close_all_at_exit)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_own_groups.clear)  # A loader's forked worker collects garbage too.
