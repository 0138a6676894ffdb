"""Finds an order of one event's algorithms that keeps its facts, or the fewest reasons why there is none."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import TypeVar

from stretto.access import Access, key_of
from stretto.errors import ConflictError
from stretto.events import Event
from stretto.plugins.plan.facts import Need, drops, remove_or_preserve

Edge = tuple[str, str]


class Search:
    """The orders in which every requirement holds, starting from the facts `entering` and ending with `leaving`.

    The problem is NP-hard, so this backtracks, but only over algorithms that compete for a fact. Sets of algorithms
    and of facts are bit masks, because a plan asks about every pair.
    """

    def __init__(self, accesses: Mapping[str, Access], entering: Collection[str], leaving: Collection[str]) -> None:
        self.facts = sorted(set(leaving).union(*(access.requires for access in accesses.values())))
        self._names = sorted(accesses)
        self._index = {name: index for index, name in enumerate(self._names)}
        ordered = [accesses[name] for name in self._names]
        self._entering, self._leaving = self._mask(entering), self._mask(leaving)
        self._needs = [self._mask(access.requires) for access in ordered]
        self._makes = [self._mask(access.establishes) for access in ordered]
        self._drops = [self._mask([fact for fact in self.facts if drops(access, fact)]) for access in ordered]
        self._needers, self._makers, self._droppers = (
            [sum((mask >> fact & 1) << index for index, mask in enumerate(masks)) for fact in range(len(self.facts))]
            for masks in (self._needs, self._makes, self._drops)
        )

    def find(self, edges: Iterable[Edge], facts: Collection[str] | None = None) -> tuple[str, ...] | None:
        """An order that has these edges and keeps these facts (by default, all), or None."""
        wanted = self._mask(self.facts if facts is None else facts)
        earlier = self._evidently_earlier(wanted)
        for first, second in edges:
            earlier[self._index[second]] |= 1 << self._index[first]
        order = self._attempt(earlier, wanted, backtrack=False)
        # A fact that fails alone is found at once, where the full search would try every order of the rest first.
        if order is None and all(self._attempt(earlier, 1 << fact) is not None for fact in _bits(wanted)):
            order = self._attempt(earlier, wanted)
        return None if order is None else tuple(self._names[index] for index in order)

    def _mask(self, facts: Collection[str]) -> int:
        return sum(1 << index for index, fact in enumerate(self.facts) if fact in facts)

    def _evidently_earlier(self, wanted: int) -> list[int]:
        """Who must precede each algorithm, on account of facts with one source. Most refusals are a cycle in this."""
        earlier = [0] * len(self._names)
        for fact in _bits(wanted):
            makers, needers, droppers = self._makers[fact], self._needers[fact], self._droppers[fact]
            if not makers:
                for index in _bits(droppers):
                    earlier[index] |= needers & ~(1 << index)
            elif makers.bit_count() == 1:
                if self._leaving >> fact & 1:
                    earlier[makers.bit_length() - 1] |= droppers
                if not self._entering >> fact & 1:
                    for index in _bits(needers):
                        earlier[index] |= makers
        return earlier

    def _attempt(self, earlier: list[int], wanted: int, backtrack: bool = True) -> list[int] | None:
        dead_ends: set[tuple[int, int]] = set()

        def complete(left: int, held: int) -> list[int] | None:
            if not left:
                return None if self._leaving & wanted & ~held else []
            if (left, held) not in dead_ends:
                for index in self._moves(left, held, earlier, wanted)[: None if backtrack else 1]:
                    rest = complete(left ^ 1 << index, (held & ~self._drops[index] | self._makes[index]) & wanted)
                    if rest is not None:
                        return [index, *rest]
                dead_ends.add((left, held))
            return None

        return complete((1 << len(self._names)) - 1, self._entering & wanted)

    def _moves(self, left: int, held: int, earlier: list[int], wanted: int) -> list[int]:
        """The algorithms worth trying next: only one, if it can lose nothing by going now."""
        moves = []
        for index in _bits(left):
            if earlier[index] & left or self._needs[index] & wanted & ~held:
                continue
            others = left ^ 1 << index
            lost = [fact for fact in _bits(self._drops[index] & held) if self._needers[fact] & others]
            exposed = [fact for fact in _bits(self._makes[index] & wanted) if self._droppers[fact] & others]
            if not lost and not exposed:
                return [index]
            for_good = lost + [fact for fact in exposed if self._leaving >> fact & 1]
            if all(self._makers[fact] & others for fact in for_good):
                moves.append(index)
        return moves


def _bits(mask: int) -> Iterator[int]:
    while mask:
        lowest = mask & -mask
        yield lowest.bit_length() - 1
        mask ^= lowest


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
