"""Follows each required fact backwards around the loop, to whatever makes it true."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import pairwise, product
from typing import NamedTuple

from stretto.access import BATCH_KEYS, Access, events_of, key_of, touches
from stretto.errors import ConflictError
from stretto.events import Event, between

Moment = tuple[Event, int]
"""An event, and which way between two steps it lies on. Only 0, the way in, goes through the step itself."""

Handlers = Mapping[Event, Mapping[str, Access]]
"""For each event, its algorithms' declarations by name."""

LOADED_FACTS = ("targets:indices", "targets:classes", "inputs:floats", "inputs:images", "inputs:tokens")
"""The facts that may be assumed of loaded data, because the loop can check them."""

_EXCLUSIVE = (("inputs:images", "inputs:tokens"), ("inputs:floats", "inputs:tokens"))

# What the loop itself writes just before an event.
_LOOP_WRITES: dict[Event, tuple[str, tuple[str, ...]]] = {
    Event.AFTER_FORWARD: ("the forward pass", ("outputs", "buffers")),
    Event.AFTER_LOSS: ("the loss function", ("loss",)),
    Event.AFTER_BACKWARD: ("the backward pass", ("gradients",)),
    Event.AFTER_STEP: ("the optimizer", ("parameters", "optimizer.state")),
    Event.EVAL_BATCH_END: ("evaluation", ("outputs", "loss")),
}


class Need(NamedTuple):
    """Who requires a fact, and where."""

    name: str
    event: Event

    def of(self, fact: str) -> str:
        return f"{self.name} requires {fact!r} at {self.event.name}"


@dataclass
class Demands:
    """The facts that must hold on entering and on leaving each event, and those that loaded batches must have."""

    entering: dict[Event, dict[str, Need]] = field(default_factory=lambda: {event: {} for event in Event})
    leaving: dict[Event, dict[str, Need]] = field(default_factory=lambda: {event: {} for event in Event})
    loaded: dict[str, Need] = field(default_factory=dict)


def drops(access: Access, fact: str) -> bool:
    return touches(access.writes, fact) and fact not in access.preserves and fact not in access.establishes


def follow_facts(handlers: Handlers, chained: Collection[tuple[str, str]], scheduled: Collection[str]) -> Demands:
    """Trace every requirement to its source on every path, or raise a ConflictError that names what breaks it.

    If another algorithm establishes the fact at the same event, that is the source, unless a Chain puts it later.
    """
    tracer = _Tracer(handlers, scheduled)
    for event in Event:
        sources = cache(partial(_sources, handlers[event]))
        for name, access in handlers[event].items():
            for fact in sorted(access.requires):
                if all((name, source) in chained for source in sources(fact)):
                    tracer.trace(fact, Need(name, event))
    _check_can_be_loaded(tracer.demands.loaded)
    return tracer.demands


def _check_can_be_loaded(needs: Mapping[str, Need]) -> None:
    for one, other in _EXCLUSIVE:
        if one in needs and other in needs:
            raise ConflictError(
                f"{needs[one].of(one)} and {needs[other].of(other)}, but no batch has both as it is loaded.\n"
                "Remove the one that doesn't suit your data."
            )


def _sources(accesses: Mapping[str, Access], fact: str) -> list[str]:
    return [name for name, access in accesses.items() if fact in access.establishes - access.requires]


class _Tracer:
    def __init__(self, handlers: Handlers, scheduled: Collection[str]) -> None:
        self.demands = Demands()
        self._handlers = handlers
        self._before = predecessors()
        self._loop_writes = _LOOP_WRITES | {Event.AFTER_DATALOADER: ("the schedule", tuple(scheduled))}
        self._seen: set[tuple[Moment, str]] = set()

    def trace(self, fact: str, need: Need) -> None:
        for moment in self._before:
            if moment[0] is need.event:
                self._on_entering(moment, fact, need)

    def _on_entering(self, moment: Moment, fact: str, need: Need) -> None:
        if (moment, fact) in self._seen:
            return
        self._seen.add((moment, fact))
        event, key, earlier = moment[0], key_of(fact), self._before[moment]
        self.demands.entering[event].setdefault(fact, need)
        if key in BATCH_KEYS and event in (Event.AFTER_DATALOADER, Event.EVAL_BATCH_END):
            if fact not in LOADED_FACTS:
                raise _never_established(need, fact, f" Of loaded data, only {', '.join(LOADED_FACTS)} can be checked.")
            if event is Event.AFTER_DATALOADER:
                self.demands.loaded[fact] = need
            return
        if key in BATCH_KEYS and event in (Event.BEFORE_FORWARD, Event.BEFORE_STEP):
            earlier = [(Event.AFTER_DATALOADER, 0)]  # Each microbatch is cut afresh from the whole batch.
        writer, keys = self._loop_writes.get(event, ("", ()))
        if key in keys:
            raise self._broken_by_loop(need, fact, writer, event)
        if not earlier:
            raise _never_established(need, fact)
        for before in earlier:
            self._on_leaving(before, fact, need)

    def _on_leaving(self, moment: Moment, fact: str, need: Need) -> None:
        event = moment[0]
        self.demands.leaving[event].setdefault(fact, need)
        if any(fact in access.establishes for access in self._handlers[event].values()):
            return
        for name, access in self._handlers[event].items():
            if drops(access, fact):
                raise ConflictError(
                    f"{need.of(fact)}, but {name} breaks it at {event.name} by writing {key_of(fact)!r}.\n"
                    + remove_or_preserve(name, fact)
                )
        self._on_entering(moment, fact, need)

    def _broken_by_loop(self, need: Need, fact: str, writer: str, event: Event) -> ConflictError:
        key = key_of(fact)
        makers = [f"{name} at {at.name}" for at in Event for name in _sources(self._handlers[at], fact)]
        possible = [at for at in between(event, Event.FIT_END) if at in events_of(key, writing=True)]
        addition = f'Access(writes={{"{key}"}}, establishes={{"{fact}"}})'
        return ConflictError(
            f"{need.of(fact)}, but {writer} breaks it just before {event.name} by writing {key!r}"
            + (f", after {' and '.join(makers)} established it" if makers else "")
            + ".\nDrop the requirement"
            + (f", or add an algorithm with {addition} at {possible[0].name}." if possible else ".")
        )


def remove_or_preserve(breaker: str, fact: str) -> str:
    return f'Remove one of them or, if {breaker} keeps it true, add preserves={{"{fact}"}} to its Access.'


def _never_established(need: Need, fact: str, remark: str = "") -> ConflictError:
    return ConflictError(
        f"{need.of(fact)}, but nothing establishes it before the first {need.event.name}.{remark}\n"
        f'Add an algorithm with Access(establishes={{"{fact}"}}) at or before that event, or drop the requirement.'
    )


def predecessors() -> dict[Moment, list[Moment]]:
    """What can come just before each moment. The ways are kept apart, because only a period that ended starts again."""
    evaluation = (Event.EVAL_START, Event.EVAL_BATCH_END, Event.EVAL_BATCH_END, Event.EVAL_END)
    paths = [
        [(event, 0) for event in between(Event.INIT, Event.BATCH_END)],
        [(Event.AFTER_BACKWARD, 0), (Event.BEFORE_FORWARD, 0)],
    ]
    for way, (epoch, iteration, evaluates) in enumerate(product((0, 1), repeat=3), 1):
        ends = (Event.EPOCH_END,) * epoch + (Event.ITERATION_END,) * iteration + evaluation * evaluates
        starts = (Event.ITERATION_START,) * iteration + (Event.EPOCH_START,) * epoch
        ending = [(Event.BATCH_END, 0), *((event, way) for event in ends)]
        paths.append([*ending, *((event, way) for event in starts), (Event.BATCH_START, 0)])
        paths.append([ending[-1], (Event.FIT_END, 0)])
    before = defaultdict[Moment, list[Moment]](list, {(Event.INIT, 0): []})
    for path in paths:
        for earlier, later in pairwise(path):
            before[later].append(earlier)
    return dict(before)
