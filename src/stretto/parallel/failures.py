"""How ranks learn that another has failed, gone or stalled.

They tell each other through the launcher's store, which still answers while a collective hangs.
"""

import json
import time
import traceback
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist

from stretto.errors import StrettoError, listed, safe_message
from stretto.parallel.groups import STORE_SECONDS, within
from stretto.torch_private.distributed import default_store

T = TypeVar("T")

# torch raises these in the same class as a broken connection, though no process has been lost.
_NCCL_OWN_FAULTS = ("ncclInvalidUsage", "ncclInvalidArgument", "ncclUnhandledCudaError")
_SHARED_GPU = ("Duplicate GPU", "using the same GPU")
_ROLL_CALL_SECONDS, _POLL_SECONDS = 3.0, 0.05
_MOST_NAMED = 8


class FailureReporter:
    """Makes every rank raise the real cause of a failure, in place of a broken connection.

    The first rank to know the cause posts a notice in the store, and the other ranks raise that notice.

    Args:
        groups: The run's gloo groups. They are held weakly, so that they can be closed.
        hosts: The name of each process's machine.
    """

    def __init__(self, groups: Sequence[Any], hosts: Sequence[str], timeout: timedelta) -> None:
        self._groups, self._hosts, self._timeout = weakref.WeakSet(groups), hosts, timeout
        self._rank: int = dist.get_rank(groups[0])
        self._notice, self._present = (f"stretto/{kind}/{groups[0].group_name}" for kind in ("failure", "present"))
        self.pulse = Pulse(groups[0].group_name, self._rank, hosts, _ask)
        self._posted = False
        self._verdict: str | None = None

    def add(self, groups: Sequence[Any]) -> None:
        """Register more gloo groups in which a rank may be waiting when another fails."""
        self._groups.update(groups)

    @contextmanager
    def reported(self) -> Iterator[None]:
        if self._posted:  # The script has caught that error and carried on, so it explains no later one.
            self._posted = False
            with suppress(RuntimeError, TimeoutError):
                _ask(lambda store: store.delete_key(self._notice))
        try:
            yield
        except Exception as error:
            if str(error) == self._verdict:  # The calls nest.
                raise
            if not _is_lost_contact(error):
                self._post_own(error)
                raise
            self._verdict = self._verdict or safe_message(self._find_cause())
            raise StrettoError(self._verdict) from (error if "Traceback" not in self._verdict else None)

    def _post_own(self, error: Exception) -> None:
        if isinstance(error, dist.DistError) and any(words in str(error) for words in _SHARED_GPU):
            error.add_note('Each process needs a GPU of its own. Start one for each, and pass device="auto".')
        text = f"Process {self._rank} failed:\n{''.join(traceback.format_exception(error))}".rstrip()
        with suppress(RuntimeError, TimeoutError):  # The store may be gone too.
            self._posted |= self._post(text) == text

    def _post(self, text: str) -> str:
        """Post `text` unless a notice is there already. Returns the notice that is there afterwards."""
        notice: bytes = _ask(lambda store: store.compare_set(self._notice, "", text))
        return notice.decode()

    def _find_cause(self) -> str:
        for group in self._groups:
            _hang_up(group)
        try:
            return self._find_absent_ranks()
        except (RuntimeError, TimeoutError):
            return self._lost(
                f"the store that the processes met at, so look first at {self._named([0])}, where it usually lives. "
                "A process or its launcher"
            )

    def _find_absent_ranks(self) -> str:
        """Each rank that has lost its connection says so in the store. The ranks that stay silent are the lost ones."""
        _ask(lambda store: store.append(self._present, f"{self._rank} "))
        deadline = time.monotonic() + _ROLL_CALL_SECONDS
        while not _ask(lambda store: store.check([self._notice])):
            present = {int(rank) for rank in _ask(lambda store: store.get(self._present)).split()}
            absent = [rank for rank in range(len(self._hosts)) if rank not in present]
            if not absent:
                return self._post(
                    "The processes have lost touch, though all are running: the network between them failed, or they "
                    "waited for each other in different places. Each must make the same calls in the same order."
                )
            if time.monotonic() > deadline:
                return self._post(self._lost(f"{self._named(absent)}. {'One of them' if absent[1:] else 'It'}"))
            time.sleep(_POLL_SECONDS)
        notice: bytes = _ask(lambda store: store.get(self._notice))
        return notice.decode()

    def _lost(self, whom: str) -> str:
        return (
            f"The job has lost touch with {whom} was killed, failed or was silent for "
            f"{self._timeout.total_seconds():.0f} seconds. Read its output. With a run_dir, starting the job again "
            "resumes it."
        )

    def _named(self, ranks: Sequence[int]) -> str:
        return listed([f"process {rank} on {self._hosts[rank]}" for rank in ranks], _MOST_NAMED)


def _ask(question: Callable[[Any], T]) -> T:
    store = default_store()
    return within(STORE_SECONDS, lambda: question(store))


def _hang_up(group: Any) -> None:
    """Free the processes that are waiting for this one, so that they answer the roll call.

    gloo has no call for it, but closes all of a group's connections when a wait runs out.
    """
    for peer in set(range(group.size())) - {group.rank()}:
        with suppress(RuntimeError):
            group.recv([torch.empty(1, device="cpu")], peer, 0).wait(timedelta(milliseconds=1))


def _is_lost_contact(error: BaseException | None) -> bool:
    if error is None or any(kind in str(error) for kind in _NCCL_OWN_FAULTS):
        return False
    from_transport = type(error) is RuntimeError and "gloo" in str(error).lower()
    return isinstance(error, dist.DistError) or from_transport or _is_lost_contact(error.__cause__)


class Beat(NamedTuple):
    """One rank's heartbeat.

    Attributes:
        stamp: Differs from one beat to the next, for as long as the process runs at all.
        advances: A count that grows whenever the rank makes progress.
        waits_for: What the rank is waiting for, in words. It is empty while the rank makes progress.
    """

    stamp: float
    advances: int
    waits_for: str


class Pulse:
    """Posts this rank's heartbeat and reads the others'. A lost store raises RuntimeError or TimeoutError."""

    def __init__(self, name: str, rank: int, hosts: Sequence[str], ask: Callable[[Callable[[Any], Any]], Any]) -> None:
        self._keys = [f"stretto/pulse/{name}/{peer}" for peer in range(len(hosts))]
        self._rank, self.hosts, self._ask = rank, hosts, ask

    def post(self, advances: int, waits_for: str) -> None:
        text = json.dumps(Beat(time.monotonic(), advances, waits_for))
        self._ask(lambda store: store.set(self._keys[self._rank], text))

    def others(self) -> dict[int, Beat | None]:
        """By rank, each other process's latest beat, if it has posted one."""

        def read(store: Any) -> dict[str, bytes]:
            # Asking for a key that is not there would wait for it.
            keys = self._keys if store.check(self._keys) else [key for key in self._keys if store.check([key])]
            return dict(zip(keys, store.multi_get(keys), strict=True)) if keys else {}

        found = self._ask(read)
        return {
            rank: Beat(*json.loads(found[key])) if key in found else None
            for rank, key in enumerate(self._keys)
            if rank != self._rank
        }
