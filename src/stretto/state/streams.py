"""Each plug-in's own random stream."""

from collections.abc import Mapping

import torch
from torch import Tensor

from stretto.core.copies import Generators
from stretto.events import IN_EVALUATION, ON_OWN_DATA, Event
from stretto.seeding import derive_seed


class Streams:
    """Generators by plug-in, in three lanes.

    Where a process works on its own share of the data it has its own lane. Elsewhere all processes draw the same
    numbers, so a random change to the weights keeps them equal. Evaluation has a lane apart, so that evaluating more
    often shifts nothing.
    """

    def __init__(self, seed: int, rank: int) -> None:
        self._seed, self._rank = seed, rank
        self._generators: dict[tuple[str, str], torch.Generator] = {}

    def generator(self, owner: str, event: Event) -> torch.Generator:
        lane = "data" if event in ON_OWN_DATA else "eval" if event in IN_EVALUATION else "shared"
        if (owner, lane) not in self._generators:
            self._generators[owner, lane] = torch.Generator().manual_seed(self._seed_of(owner, lane, step=0))
        return self._generators[owner, lane]

    def reseed(self, step: int) -> None:
        for (owner, lane), generator in self._generators.items():
            generator.manual_seed(self._seed_of(owner, lane, step))

    def copy(self) -> Generators:
        """The states of all the streams, for a `Rewind`."""
        return Generators((self, f"{owner}:{lane}", stream) for (owner, lane), stream in self._generators.items())

    def state_dict(self, own: bool) -> dict[str, Tensor]:
        """The states of the lanes that are this process's own, or of those that all processes share."""
        lanes = self._generators.items()
        return {f"{owner}:{lane}": each.get_state() for (owner, lane), each in lanes if (lane == "data") == own}

    def load_state_dict(self, states: Mapping[str, Tensor]) -> None:
        for (owner, lane), generator in self._generators.items():
            if (state := states.get(f"{owner}:{lane}")) is not None:
                generator.set_state(state)

    def _seed_of(self, owner: str, lane: str, step: int) -> int:
        return derive_seed(self._seed, owner, lane, self._rank if lane == "data" else 0, step)
