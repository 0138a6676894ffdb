"""Compares what an algorithm declares with what it does, by running it through a stand-in that notes each access."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

from stretto.access import MODEL_KEYS, Access, covered
from stretto.core.copies import same
from stretto.core.seeding import GlobalGenerators
from stretto.errors import StateAccessError
from stretto.events import Event
from stretto.plugins.audit import changed, fingerprints
from stretto.plugins.listing import declaration_of
from stretto.plugins.views import UndeclaredAccessError, extended
from stretto.state import Algorithm, Logger, State
from stretto.testing.workload import Workload
from stretto.trainer import Trainer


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


_PASSES = ("compute_loss", "compute_sample_losses", "recompute_gradients")
_WHOLE_BATCH = {"batch", "batch_pair", "batch_dict"}
_OTHER_WAYS_TO_READ = {
    "batch": {*_WHOLE_BATCH, "inputs", "targets", "recompute_gradients"},
    "inputs": _WHOLE_BATCH,
    "targets": _WHOLE_BATCH,
    "gradients": {"gradient_norm"},
    "max_duration": {"max_epochs", "elapsed", "clock"},
    "precision": {"precision_context", *_PASSES},
}
_OR_EXERCISE_IT = "or pass check_algorithm the Trainer arguments of a run that needs it."


def declaration_problems(workload: Workload) -> Iterator[str]:
    """A run ends at the first undeclared access, so each is granted in turn and the run is made again."""
    granted: dict[Event, Access] = {}
    while True:
        try:
            with workload.trial() as (algorithm, arguments):
                declaration = declaration_of(algorithm)
                declaration.check()
                access = {event: _joined(own, granted.get(event, Access())) for event, own in algorithm.access.items()}
                probe = (ProbeWithEvalWeights if declaration.has_eval_weights else Probe)(algorithm, access)
                arguments["algorithms"].append(probe)
                Trainer(**arguments).fit()
        except StateAccessError as error:
            yield str(error)
            remedy = error.remedy if isinstance(error, UndeclaredAccessError) else None
            name, event, missing = remedy or (None, Event.INIT, Access())
            if name == probe.name and event in access and _joined(access[event], missing) != access[event]:
                granted[event] = _joined(missing, granted.get(event, Access()))
                continue
        else:  # Only a whole run shows what is never used.
            yield from _unused(probe, declaration.access)
        yield from _global_draws(probe)
        return


def _joined(access: Access, extra: Access) -> Access:
    return Access(
        access.reads | extra.reads, access.writes | extra.writes, access.requires, access.establishes, access.preserves
    )


def _unused(probe: Probe, declared: Mapping[Event, Access]) -> Iterator[str]:
    for event, access in declared.items():
        usage, at = probe.usage(event), f"at {event.name}"
        if not usage.applied:
            yield (
                f"{probe.name} declares Event.{event.name}, but was never applied there.\n"
                f"Remove the event from its access, {_OR_EXERCISE_IT}"
            )
            continue
        for key in sorted(access.reads - access.writes):
            if not _was_read(probe, event, key):
                yield (
                    f"{probe.name} declares that it reads {key!r} {at}, but never read it.\n"
                    f"Remove {key!r} from reads, {_OR_EXERCISE_IT}"
                )
        for key in sorted(access.writes):
            if usage.changed.isdisjoint(covered({key}, writing=True)):
                yield (
                    f"{probe.name} declares that it writes {key!r} {at}, but never changed it.\n"
                    f"Move {key!r} to reads or remove it, {_OR_EXERCISE_IT}"
                )


def _was_read(probe: Probe, event: Event, key: str) -> bool:
    if not probe.usage(event).attributes.isdisjoint({key, *_OTHER_WAYS_TO_READ.get(key, ())}):
        return True
    # The model and the optimizers outlast an event, so an algorithm may have kept them from an earlier one.
    ever = {attribute for event in Event for attribute in probe.usage(event).attributes}
    if key in MODEL_KEYS:
        return not ever.isdisjoint({"model", "optimizers", *_PASSES})
    return key.startswith("optimizer.") and not ever.isdisjoint({"optimizers", "schedulers"})


def _global_draws(probe: Probe) -> Iterator[str]:
    for event, access in probe.access.items():
        # torch's layers initialise themselves from the global generator, and take no other.
        excused = "architecture" in access.writes
        excused |= "recompute_gradients" in probe.usage(event).attributes  # It rewinds the generators.
        if probe.usage(event).drew_globally and not excused:
            yield (
                f"{probe.name} used a global generator (torch's, NumPy's or Python's) at {event.name}, which shifts "
                "what dropout and other algorithms draw.\nDraw from state.rng: torch.rand(shape, generator=state.rng)"
            )
