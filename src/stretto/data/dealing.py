"""Feeds whose batches come ready made. Processes that hold the same batches take turns, as if dealt cards."""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from stretto.data.comparing import EXAMPLES, Digests, Sharers, digests, spread
from stretto.data.feed import Feed


class DealtFeed(Feed):
    """In each step it reads one batch for every process that holds the same data, and keeps this process's."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._turn: list[int] | None = None  # Its place among the holders, and their number, once they are known.
        self._round: list[Any] = []  # The step's batches so far, which outlast a read that fails.
        self._drawn = self._steps = 0

    @abstractmethod
    def _begin(self, epoch: int) -> None:
        """Go to the start of `epoch`."""

    @abstractmethod
    def _next(self) -> Any:
        """The source's next batch, or None."""

    def start_epoch(self, epoch: int) -> None:
        self._round, self._steps = [], 0
        self._begin(epoch)

    def _find_turn(self, sharers: Sharers, preview: Callable[[], tuple[int | None, list[Digests]]]) -> None:
        """Compare what `preview` gives on each process: the source's length, and the digests of a few batches."""
        found, rank = sharers.on_each(preview), sharers.rank
        holders = sharers.holders(found) if any(map(any, found[rank][1])) else [rank]
        self._turn = [holders.index(rank), len(holders)]

    def draw(self) -> Any:
        if self.exhausted and not self._round:
            return None
        place, holders = self._turn or (0, 1)
        while len(self._round) < holders:
            batch = self._next()
            self._round.append(batch if len(self._round) == place else None)
        batch, self._round, self._steps = self._round[place], [], self._steps + 1
        return batch

    def _steps_with(self, batches_left: int) -> int:
        return self._steps - (-(batches_left + len(self._round)) // (self._turn or (0, 1))[1])

    def state_dict(self) -> dict[str, Any]:
        return {"batches": self._drawn, "exhausted": self.exhausted, "steps": self._steps, "turn": self._turn}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._drawn, self.exhausted = state["batches"], state["exhausted"]
        self._steps, self._turn, self._round = state["steps"], state["turn"] or self._turn, []


class ListFeed(DealtFeed):
    """Hands out the items of a list. None of the user's code runs, so it doesn't need to seed any generator."""

    def __init__(self, batches: Sequence[Any], name: str) -> None:
        super().__init__(name)
        self._batches = batches

    def _begin(self, epoch: int) -> None:
        self._drawn, self.exhausted = 0, not self._batches

    def compare(self, sharers: Sharers) -> None:
        length = len(self._batches)
        self._find_turn(sharers, lambda: (length, [digests(self._batches[place]) for place in spread(length)]))

    @property
    def is_repeatable(self) -> bool:
        return True

    def examples(self, times: int) -> list[Any]:
        return [self._batches[place] for place in spread(len(self._batches), EXAMPLES)] * times

    def _next(self) -> Any:
        if self.exhausted:
            return None
        index = self._drawn
        self._drawn = index + 1
        self.exhausted = index + 1 >= len(self._batches)
        return self._batches[index]

    @property
    def steps_per_epoch(self) -> int:
        return self._steps_with(len(self._batches) - self._drawn)

    def why_empty(self) -> str:
        return f"{self.name} is an empty {type(self._batches).__name__}. Give it at least one batch."

    def state_dict(self) -> dict[str, Any]:
        return {"kind": "list", "length": len(self._batches), **super().state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._check_saved("kind", state.get("kind"), "list")
        self._check_saved("number of batches", state["length"], len(self._batches))
        super().load_state_dict(state)
