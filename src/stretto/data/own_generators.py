"""Seeds the generators that a dataset, a transform or a collate_fn keeps for itself, for one batch at a time."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from stretto.core.seeding import GENERATOR_CLASSES, derive_seed, generator_state, set_generator_state
from stretto.data.reachable import held_values

_GLOBAL: tuple[object, ...] = (
    torch.default_generator,
    np.random.random.__self__,  # type: ignore[attr-defined]
    random.random.__self__,  # type: ignore[attr-defined]
)


class OwnGenerators:
    """The generators that `holders` can reach, apart from the global ones of torch, NumPy and Python."""

    def __init__(self, *holders: object) -> None:
        self._generators = {
            path: value
            for path, value in held_values(holders)
            if issubclass(type(value), GENERATOR_CLASSES) and not any(value is shared for shared in _GLOBAL)
            if not issubclass(type(value), random.SystemRandom)
        }

    def states(self) -> dict[str, Any]:
        return {path: generator_state(generator) for path, generator in self._generators.items()}

    def seed(self, seed: int) -> None:
        for path, generator in self._generators.items():
            _seed(generator, derive_seed(seed, path))

    @contextmanager
    def seeded(self, seed: int) -> Iterator[None]:
        """Run a block from `seed`, and put back what they held, since a sampler or the model may share one."""
        states = [generator_state(generator) for generator in self._generators.values()]
        self.seed(seed)
        try:
            yield
        finally:
            for generator, state in zip(self._generators.values(), states, strict=True):
                set_generator_state(generator, state)


def _seed(generator: Any, seed: int) -> None:
    if isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    elif isinstance(generator, np.random.RandomState):
        kind = getattr(np.random, generator.get_state(legacy=False)["bit_generator"])
        generator.set_state(np.random.RandomState(kind(seed)).get_state(legacy=False))
    else:
        generator.seed(seed)
