"""A stand-in for an algorithm, which passes every call on and notes what the algorithm did with it."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from stretto.access import Access
from stretto.core.copies import same
from stretto.events import Event
from stretto.plugins.audit import changed, fingerprints
from stretto.plugins.views import extended
from stretto.seeding import GlobalGenerators
from stretto.state import Algorithm, Logger, State


@dataclass
class Usage:
    """What an algorithm did at one event, over a whole run."""

    applied: bool = False
    attributes: set[str] = field(default_factory=set)
    changed: set[str] = field(default_factory=set)
    drew_globally: bool = False


class Probe(Algorithm):
    """Runs `algorithm` under the declaration `access`."""

    def __init__(self, algorithm: Algorithm, access: Mapping[Event, Access]) -> None:
        self._algorithm, self.access = algorithm, access
        self.name, self.role = algorithm.name, algorithm.role
        self._usage: defaultdict[Event, Usage] = defaultdict(Usage)

    def usage(self, event: Event) -> Usage:
        return self._usage[event]

    def match(self, event: Event, state: State) -> bool:
        with self._observed(event, state) as view:
            return self._algorithm.match(event, view)

    def apply(self, event: Event, state: State, logger: Logger) -> None:
        self._usage[event].applied = True
        with self._observed(event, state) as view:
            self._algorithm.apply(event, view, logger)

    @contextmanager
    def _observed(self, event: Event, state: State) -> Iterator[State]:
        current, usage = state._current, self._usage[event]
        before, objects = fingerprints(state, event), {"outputs": current.outputs, "loss": current.loss}
        with _noting_draws(state._saved.models.main, state.device, usage):
            yield _noting_reads(state, usage.attributes)
        usage.changed.update(changed(before, fingerprints(state, event)))
        # Equal values with another graph behind them still change the gradients.
        usage.changed.update(key for key, old in objects.items() if getattr(current, key) is not old)


class ProbeWithEvalWeights(Probe):
    def eval_weights(self, state: State) -> AbstractContextManager[Any]:
        return self._algorithm.eval_weights(state)


def _noting_reads(view: State, attributes: set[str]) -> State:
    def note(self: State, name: str) -> Any:
        attributes.add(name)
        return object.__getattribute__(self, name)

    return extended(view, {"__getattribute__": note})


@contextmanager
def _noting_draws(model: nn.Module, device: torch.device, usage: Usage) -> Iterator[None]:
    """Note any draw from the global generators but the model's own, such as dropout's in a second forward pass."""
    generators = GlobalGenerators(device)
    contents = generators.capture()

    def before_forward(module: nn.Module, *_: object) -> None:
        if module is model:
            usage.drew_globally |= not same(generators.capture(), contents)

    def after_forward(module: nn.Module, *_: object) -> None:
        nonlocal contents
        if module is model:
            contents = generators.capture()

    # Not hooks on the model itself, which an algorithm that copies the model would take along.
    with register_module_forward_pre_hook(before_forward), register_module_forward_hook(after_forward):
        yield
    usage.drew_globally |= not same(generators.capture(), contents)
