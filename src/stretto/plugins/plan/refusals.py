"""Says why an event has no order, from the fewest facts and edges that already rule out every one."""

from collections.abc import Callable, Collection, Iterable, Mapping
from typing import TypeVar

from stretto.access import Access, key_of
from stretto.errors import ConflictError
from stretto.events import Event
from stretto.plugins.plan.facts import Need, drops, remove_or_preserve
from stretto.plugins.plan.search import Edge, Search

_Item = TypeVar("_Item")


def no_order(
    event: Event,
    accesses: Mapping[str, Access],
    leaving: Mapping[str, Need],
    search: Search,
    reasons: Mapping[Edge, str],
    preferences: Collection[Edge],
) -> ConflictError:
    """The error for edges that `search` can't satisfy. A Chain may overrule `preferences`, the first most readily."""
    facts = _fewest(search.facts, lambda kept: search.find(reasons, kept) is None)
    edges = _fewest(reasons, lambda kept: search.find(kept, facts) is None)
    lines = [f"These algorithms have no order at {event.name} that satisfies all of this:"]
    lines += [f"  {first} before {second}: {reasons[first, second]}" for first, second in edges]
    remedy = "Remove one of them, or one of the requirements."
    for fact in facts:
        needs = [Need(name, event) for name, access in accesses.items() if fact in access.requires]
        parts = [need.of(fact) for need in needs + ([leaving[fact]] if fact in leaving else [])]
        parts += [f"{name} establishes it" for name, access in accesses.items() if fact in access.establishes]
        for name in (name for name, access in accesses.items() if drops(access, fact)):
            parts.append(f"{name} breaks it by writing {key_of(fact)!r}")
            remedy = remove_or_preserve(name, fact)
        lines.append("  " + "; ".join(parts))
    if overruled := next((edge for edge in preferences if edge in edges), None):
        remedy = f"Choose an order: {chain_line(*overruled[::-1])}"
    elif edges:
        remedy = f"Change the Chain that puts {edges[0][0]} before {edges[0][1]}: {chain_line(*edges[0][::-1])}"
    return ConflictError("\n".join([*lines, remedy]))


def chain_line(first: str, second: str) -> str:
    return f"algorithms=[Chain({first}(...), {second}(...))]"


def _fewest(items: Iterable[_Item], fails: Callable[[list[_Item]], bool]) -> list[_Item]:
    kept = list(items)
    for item in kept[::-1]:
        if fails(rest := [other for other in kept if other != item]):
            kept = rest
    return kept
