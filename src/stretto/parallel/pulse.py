"""What each process is doing, told through the launcher's store, which still answers while a collective hangs."""

import json
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple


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
