"""`make_plan`: from declarations to an order for each event, or to an error that says why there is none."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations, product

from stretto.access import Access, covered, is_hyperparameter, key_of
from stretto.errors import ConfigError, ConflictError
from stretto.events import IN_EVALUATION, Event
from stretto.plugins.plan.declaration import Declaration
from stretto.plugins.plan.facts import Demands, Handlers, Need, follow_facts
from stretto.plugins.plan.ordering import Ordering, order_event
from stretto.plugins.plan.search import Edge


@dataclass(frozen=True)
class Plan:
    """The order of each event's algorithms, the facts assumed of loaded batches, and those kept of the weights."""

    handlers: Handlers
    orderings: Mapping[Event, Ordering]
    assumed: Mapping[str, Need]
    weight_facts: Mapping[str, Need]

    def order(self, event: Event) -> tuple[str, ...]:
        return self.orderings[event].names

    def writers(self, events: Event | Iterable[Event], *keys: str) -> list[str]:
        """The algorithms that may write one of `keys` at one of `events`."""
        return [
            name
            for event in ([events] if isinstance(events, Event) else events)
            for name, access in self.handlers[event].items()
            if not covered(access.writes, writing=True).isdisjoint(keys)
        ]

    def explain(self, callbacks: Mapping[Event, Sequence[str]]) -> str:
        lines = []
        for event in Event:
            names, reasons = self.order(event), self.orderings[event].reasons
            if names or callbacks.get(event):
                lines.append(event.name)
            for position, name in enumerate(names, 1):
                lines.append(f"  {position}. {name}: {_summary(self.handlers[event][name])}")
                lines += [
                    f"       after {other}: {reasons[other, name]}" for other in names if (other, name) in reasons
                ]
            if len(names) > 1 and not reasons:
                lines.append("  independent of each other, so ordered by name")
            if callbacks.get(event):
                lines.append(f"  callbacks: {', '.join(callbacks[event])}")
        lines += [f"Checked on the first batch: {need.of(fact)}" for fact, need in self.assumed.items()]
        return "\n".join(lines) or "No algorithms or callbacks."


def make_plan(
    declarations: Iterable[Declaration], chains: Iterable[Sequence[str]] = (), scheduled: Iterable[str] = ()
) -> Plan:
    """The plan for these algorithms, the same however they are listed.

    Args:
        declarations: One for each algorithm.
        chains: Names that the user has put in order.
        scheduled: The hyperparameter keys that the run's schedules own.
    """
    declarations = sorted(declarations, key=lambda declaration: declaration.name)
    _check_names(declarations)
    for declaration in declarations:
        declaration.check()
    handlers = {event: {d.name: d.access[event] for d in declarations if event in d.access} for event in Event}
    scheduled = frozenset(scheduled)
    _check_owners(handlers, scheduled)
    chained = _closure(chains)
    demands = follow_facts(handlers, frozenset(chained), scheduled)
    roles = {declaration.name: declaration.role for declaration in declarations}
    orderings = {event: order_event(event, handlers[event], roles, demands, chained) for event in Event}
    plan = Plan(handlers, orderings, demands.loaded, _weight_facts(handlers, demands))
    _check_eval_weights([declaration for declaration in declarations if declaration.has_eval_weights], plan)
    return plan


def _weight_facts(handlers: Handlers, demands: Demands) -> dict[str, Need]:
    """The facts about parameters and buffers that must hold at `BATCH_END`."""
    at_batch_end = handlers[Event.BATCH_END].items()
    required = {fact: Need(name, Event.BATCH_END) for name, access in at_batch_end for fact in access.requires}
    facts = sorted((demands.leaving[Event.BATCH_END] | required).items())
    return {fact: need for fact, need in facts if key_of(fact) in ("parameters", "buffers")}


def _check_names(declarations: Sequence[Declaration]) -> None:
    for name, count in Counter(declaration.name for declaration in declarations).items():
        if count > 1:
            raise ConfigError(
                f"{count} algorithms are called {name!r}, and a name keys saved state and randomness. "
                f'Remove one, or rename it: algorithm.name = "{name}2"'
            )


def _check_owners(handlers: Handlers, scheduled: Iterable[str]) -> None:
    owners: dict[str, Need | None] = dict.fromkeys(scheduled)
    for event in Event:
        for name, access in handlers[event].items():
            for key in sorted(filter(is_hyperparameter, access.writes)):
                owner = owners.setdefault(key, Need(name, event))
                if owner is None:
                    raise ConflictError(
                        f"{name} writes {key!r} at {event.name}, but the schedulers own it and would overwrite it.\n"
                        f"Remove {name}, or pass schedulers=None."
                    )
                if owner.name != name:
                    raise ConflictError(
                        f"{owner.name} (at {owner.event.name}) and {name} (at {event.name}) both write {key!r}, but a "
                        f"hyperparameter has one owner for the whole run.\nKeep one: algorithms=[{owner.name}(...)], "
                        "or merge the two into one algorithm."
                    )


def _closure(chains: Iterable[Sequence[str]]) -> list[Edge]:
    """Every pair that the chains order, directly or through others."""
    edges = {pair for chain in chains for pair in combinations(chain, 2)}
    for middle in sorted({name for edge in edges for name in edge}):
        edges |= set(product([a for a, b in edges if b == middle], [b for a, b in edges if a == middle]))
    if looped := sorted(first for first, second in edges if first == second):
        raise ConflictError(
            f"The chains contradict each other: they put {' and '.join(looped)} each before itself.\n"
            "Give one order, as a single Chain(...)."
        )
    return sorted(edges)


def _check_eval_weights(providers: Sequence[Declaration], plan: Plan) -> None:
    for one, other in combinations(providers, 2):
        if not (one.averages_a_part and other.averages_a_part):  # Those check that their parts are apart.
            raise ConflictError(
                f"{one.name} and {other.name} both replace 'parameters' from EVAL_START on (eval_weights), and "
                f"only one can.\nKeep one: algorithms=[{one.name}(...)]"
            )
    for provider in providers:
        _check_provider(provider, plan)


def _check_provider(provider: Declaration, plan: Plan) -> None:
    for event in IN_EVALUATION:
        for name in plan.writers(event, "parameters", "buffers"):
            raise ConflictError(
                f"{name} writes 'parameters' or 'buffers' at {event.name}, while {provider.name}'s evaluation weights "
                f"are in the model, so the write would be lost.\nMove {name}'s write to Event.BATCH_START."
            )
    kept = frozenset[str]().union(*(access.preserves | access.establishes for access in provider.access.values()))
    for fact, need in plan.weight_facts.items():
        if fact not in kept:
            raise ConflictError(
                f"{need.of(fact)}, but {provider.name} breaks it from EVAL_START on, with weights of its own "
                f"(eval_weights).\nRemove one of them or, if those weights do keep it true, add "
                f'preserves={{"{fact}"}} to an Access of {provider.name}.'
            )


def _summary(access: Access) -> str:
    verbs = ("reads", "writes", "requires", "establishes", "preserves")
    parts = [f"{verb} {', '.join(sorted(words))}" for verb in verbs if (words := getattr(access, verb))]
    return "; ".join(parts) or "touches nothing"
