"""Seeds the generators that a dataset, a transform or a collate_fn keeps for itself, for one batch at a time."""

import random
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from stretto.core.seeding import derive_seed, generator_state, set_generator_state

_KINDS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
_NOT_SEARCHED = (str, int, float, type, ModuleType, torch.Tensor, random.SystemRandom)
_GLOBAL: tuple[object, ...] = (
    torch.default_generator,
    np.random.random.__self__,  # type: ignore[attr-defined]
    random.random.__self__,  # type: ignore[attr-defined]
)
_DEPTH = 10
_MOST_ITEMS = 64  # A longer container holds samples, unless it holds datasets.
_MOST_OBJECTS = 20_000


class OwnGenerators:
    """The generators among the attributes of `holders`, and of the objects that those wrap."""

    def __init__(self, *holders: object) -> None:
        self._generators = dict(_find(holders))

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


def _find(holders: Iterable[object]) -> Iterator[tuple[str, Any]]:
    """Each with its shortest path, which is the same in a worker's copy. The global generators are left out."""
    seen = {id(generator): generator for generator in _GLOBAL}
    level = [(str(index), holder) for index, holder in enumerate(holders)]
    for _ in range(_DEPTH):
        inner: list[tuple[str, object]] = []
        for path, value in level:
            if id(value) in seen or issubclass(type(value), _NOT_SEARCHED):
                continue
            seen[id(value)] = value
            if issubclass(type(value), _KINDS):
                yield path, value
            elif len(seen) < _MOST_OBJECTS:
                inner += [(f"{path}.{name}", held) for name, held in _held_by(value)]
        level = inner


def _held_by(value: object) -> Iterable[tuple[int | str, object]]:
    if isinstance(value, list | tuple | dict):
        items = value.values() if isinstance(value, dict) else value
        return enumerate(items) if len(items) <= _MOST_ITEMS or isinstance(next(iter(items)), Dataset) else ()
    if isinstance(value, partial):
        return enumerate((value.func, value.args, value.keywords))
    if isinstance(value, MethodType):
        return [("self", value.__self__)]
    if isinstance(value, FunctionType):
        return enumerate(map(_content, value.__closure__ or ()))
    try:
        return list(object.__getattribute__(value, "__dict__").items())  # A wrapper's __getattr__ is not run.
    except AttributeError:
        return ()


def _content(cell: Any) -> object:
    try:
        return cell.cell_contents
    except ValueError:  # The variable has no value yet.
        return None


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
