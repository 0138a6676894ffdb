"""The plug-ins that the user listed: who they are, and what the planner is told of them."""

import inspect
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from stretto.errors import ConfigError
from stretto.events import Event
from stretto.plugins.eval_weights import AverageOfWeights
from stretto.plugins.plan import Declaration
from stretto.plugins.plan.declaration import suggestion
from stretto.state import Algorithm, Callback, Chain

_EVENT_NAMES = [event.value for event in Event]


@dataclass(frozen=True)
class PluginList:
    """A run's plug-ins by name. A callback's name gets a number if several share it."""

    algorithms: dict[str, Algorithm]
    declarations: list[Declaration]
    chains: list[list[str]]
    callbacks: dict[str, Callback]


def list_plugins(algorithms: Any, callbacks: Any) -> PluginList:
    members: list[Algorithm] = []
    chains = []
    entries = _listed(algorithms, (Algorithm, Chain), "algorithms")
    for entry in sorted(entries, key=lambda entry: isinstance(entry, Chain)):
        if isinstance(entry, Chain):  # One algorithm may be in several chains.
            chains.append([algorithm.name for algorithm in entry.algorithms])
            members += [
                algorithm for algorithm in entry.algorithms if all(algorithm is not member for member in members)
            ]
        else:
            members.append(entry)
    numbers: Counter[str] = Counter()
    keyed = {}
    for callback in _listed(callbacks, (Callback,), "callbacks"):
        _check_methods(callback)
        numbers[callback.name] += 1
        keyed[callback.name + (f"#{numbers[callback.name]}" if numbers[callback.name] > 1 else "")] = callback
    return PluginList({member.name: member for member in members}, list(map(declaration_of, members)), chains, keyed)


def declaration_of(algorithm: Algorithm) -> Declaration:
    if algorithm.access and type(algorithm).apply is Algorithm.apply and "apply" not in vars(algorithm):
        raise ConfigError(f"{algorithm.name} has no apply method. Define apply(self, event, state, logger).")
    has_eval_weights = type(algorithm).eval_weights is not Algorithm.eval_weights
    averages_a_part = isinstance(algorithm, AverageOfWeights) and algorithm.module is not None
    return Declaration(algorithm.name, algorithm.access, algorithm.role, has_eval_weights, averages_a_part)


def _listed(given: Any, kinds: tuple[type, ...], argument: str) -> list[Any]:
    several = isinstance(given, Iterable) and not isinstance(given, str)
    entries = [] if given is None else list(given) if several else [given]
    for entry in entries:
        if isinstance(entry, kinds):
            continue
        if isinstance(entry, type) and issubclass(entry, kinds):
            fix = f"Pass an instance: {entry.__name__}(...)."
        elif isinstance(entry, (Algorithm, Callback, Chain)):
            fix = f"Pass it in {'callbacks' if isinstance(entry, Callback) else 'algorithms'}=[...]."
        else:
            fix = f"Subclass stretto.{kinds[0].__name__}."
        raise ConfigError(f"{argument} takes {kinds[0].__name__} instances, but got {entry!r}. {fix}")
    return entries


def _check_methods(callback: Callback) -> None:
    """A method that is nearly named after an event would silently never be called."""
    for name, parameters in _public_methods(callback):
        if name in _EVENT_NAMES or not (name.startswith("on_") or parameters == ["state", "logger"]):
            continue
        if hint := suggestion(name.removeprefix("on_").removeprefix("train_"), _EVENT_NAMES):
            raise ConfigError(
                f"{callback.name}.{name} is not named after an event, so it would never be called. {hint}"
                "If it is a helper, start its name with an underscore."
            )


def _public_methods(callback: Callback) -> Iterator[tuple[str, list[str]]]:
    for name, function in inspect.getmembers(type(callback), inspect.isfunction):
        if not name.startswith("_"):
            yield name, list(inspect.signature(function).parameters)[1:]
