"""Closes the process groups that Stretto has made, when their Trainer is collected or Python exits."""

import atexit
import gc
import os
import sys
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from stretto.torch_private.distributed import groups_of_mesh, open_groups

_own_groups: weakref.WeakSet[Any] = weakref.WeakSet()


def close_at_exit(group: Any) -> None:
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
