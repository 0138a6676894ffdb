"""The rules that order the algorithms of one event."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import combinations, permutations

from stretto.access import Access, covered, key_of
from stretto.errors import ConflictError
from stretto.events import Event
from stretto.plugins.plan.declaration import ROLES
from stretto.plugins.plan.facts import Demands, Need, drops
from stretto.plugins.plan.search import Edge, Search, chain_line, no_order


@dataclass(frozen=True)
class Ordering:
    """One event's algorithms in order, and why, for each pair whose order matters."""

    names: tuple[str, ...]
    reasons: Mapping[Edge, str]


def order_event(
    event: Event,
    accesses: Mapping[str, Access],
    roles: Mapping[str, str | None],
    demands: Demands,
    chained: Collection[Edge],
) -> Ordering:
    """The rules ask about every pair, so each group of algorithms that bear on each other is ordered by itself."""
    runs: list[tuple[str, ...]] = []
    reasons: dict[Edge, str] = {}
    leaving = demands.leaving[event]
    chains = [edge for edge in chained if all(name in accesses for name in edge)]
    for names in _groups(accesses, leaving, chains):
        own = {name: accesses[name] for name in names}
        at_stake = {
            fact: need for fact, need in leaving.items() if any(_changes(access, fact) for access in own.values())
        }
        ordering = _EventRules(event, own, roles, demands.entering[event], at_stake).order(chains)
        runs += _runs(ordering.names)
        reasons |= ordering.reasons
    return Ordering(tuple(name for run in sorted(runs, key=min) for name in run), reasons)


def _changes(access: Access, fact: str) -> bool:
    return fact in access.establishes or (bool(access.writes) and drops(access, fact))


def _groups(accesses: Mapping[str, Access], leaving: Collection[str], chains: Iterable[Edge]) -> list[list[str]]:
    """Algorithms belong together if a Chain orders them, or if one changes a key or a fact that the other uses."""
    facts = set(leaving).union(*(access.requires for access in accesses.values()))
    users, changed = defaultdict[str, list[str]](list), set[str]()
    for name, access in accesses.items():
        changes = covered(access.writes, writing=True) | access.establishes
        changes |= {fact for fact in facts if drops(access, fact)} if access.writes else set()
        changed |= changes
        for word in changes | covered(access.reads) | access.requires:
            users[word].append(name)
    groups = {name: [name] for name in accesses}
    for first, second in (*chains, *((users[word][0], name) for word in changed for name in users[word])):
        smaller, larger = sorted((groups[first], groups[second]), key=len)
        if smaller is not larger:
            larger += smaller
            groups.update(dict.fromkeys(smaller, larger))
    return sorted(map(sorted, {id(group): group for group in groups.values()}.values()))


def _runs(order: tuple[str, ...]) -> Iterator[tuple[str, ...]]:
    """The first name goes as early as it can, behind only those that must precede it. So on with the rest."""
    while order:
        end = order.index(min(order)) + 1
        yield order[:end]
        order = order[end:]


class _Orders:
    """The sound orders that have certain edges. Each one found answers for all the pairs that it orders."""

    def __init__(self, search: Search, edges: Iterable[Edge], example: tuple[str, ...]) -> None:
        self._search, self._edges = search, set(edges)
        self._examples = [example]
        self._possible = set(combinations(example, 2))

    @property
    def example(self) -> tuple[str, ...]:
        return self._examples[-1]

    def allow(self, first: str, second: str) -> bool:
        unknown = (first, second) not in self._possible and (second, first) not in self._edges
        if unknown and (order := self._search.find([*self._edges, (first, second)])):
            self._examples.append(order)
            self._possible.update(combinations(order, 2))
        return (first, second) in self._possible

    def insist(self, first: str, second: str) -> bool:
        """Keep only the orders with this edge, if there are any."""
        if not self.allow(first, second):
            return False
        self._edges.add((first, second))
        if (second, first) in self._possible:
            self._examples = [order for order in self._examples if order.index(first) < order.index(second)][-1:]
            self._possible = set(combinations(self.example, 2))
        return True


class _EventRules:
    """Facts and chains come first. Roles and writers-before-readers order what they leave open, and names the rest."""

    def __init__(
        self,
        event: Event,
        accesses: Mapping[str, Access],
        roles: Mapping[str, str | None],
        entering: Collection[str],
        leaving: Mapping[str, Need],
    ) -> None:
        self._event, self._accesses, self._roles = event, accesses, roles
        self._writes = {name: covered(access.writes, writing=True) for name, access in accesses.items()}
        self._leaving = leaving
        self._search = Search(accesses, entering, leaving)

    def order(self, chained: Collection[Edge]) -> Ordering:
        names = sorted(self._accesses)
        chains = {edge: "Chain says so" for edge in chained if all(name in self._accesses for name in edge)}
        orders = self._orders(chains, {})
        forced = [(first, second) for first, second in permutations(names, 2) if not orders.allow(second, first)]
        reasons = {edge: self._fact_between(*edge) for edge in forced} | chains

        undecided = [edge for edge in permutations(names, 2) if edge not in reasons and edge[::-1] not in reasons]
        rules = (self._by_reading, self._by_role)
        preferences = {edge: why for rule in rules for edge in undecided if (why := rule(*edge))}
        orders = self._orders(chains, preferences)
        reasons |= preferences

        free = self._free_writers(names, orders)
        for first, second in free:
            if orders.insist(first, second):
                reasons[first, second] = f"{free[first, second]}, so names decide"
            else:
                reasons[second, first] = f"{free[first, second]}, but other algorithms rule out the order of names"
        for first, second in combinations(names, 2):
            orders.insist(first, second)
        return Ordering(orders.example, reasons)

    def _orders(self, chains: Mapping[Edge, str], preferences: Mapping[Edge, str]) -> _Orders:
        reasons = {**chains, **preferences}
        if (example := self._search.find(reasons)) is None:
            raise no_order(self._event, self._accesses, self._leaving, self._search, reasons, preferences)
        return _Orders(self._search, reasons, example)

    def _free_writers(self, names: list[str], orders: _Orders) -> dict[Edge, str]:
        """The writers of one key whose order is still open, and why that is sound. Raises if it isn't."""
        free = {}
        for first, second in combinations(names, 2):
            keys = self._both_write(first, second)
            if keys and orders.allow(first, second) and orders.allow(second, first):
                if not (why := self._either_order(first, second)):
                    raise ConflictError(
                        f"{first} and {second} both write {_quoted(keys)} at {self._event.name}, so the result "
                        f"depends on their order.\nChoose one: {chain_line(first, second)}"
                    )
                free[first, second] = f"both write {_quoted(keys)}, and {why}"
        return free

    def _by_reading(self, first: str, second: str) -> str | None:
        keys = self._writes[first] & covered(self._accesses[second].reads) - self._writes[second]
        return f"{first} writes {_quoted(keys)}, which {second} reads" if keys else None

    def _by_role(self, first: str, second: str) -> str | None:
        one, other, keys = self._roles[first], self._roles[second], self._both_write(first, second)
        if keys and one and other and ROLES.index(one) < ROLES.index(other):
            return f"both write {_quoted(keys)}, and the role {one!r} precedes {other!r}"
        return None

    def _either_order(self, first: str, second: str) -> str | None:
        """Why two writers of one key may run in either order, if they may."""
        if self._roles[first] is not None and self._roles[first] == self._roles[second]:
            return f"both have the role {self._roles[first]!r}"
        one, other = self._accesses[first], self._accesses[second]
        facts = one.establishes | other.establishes
        # A fact vouches only for its own key, and two writers that establish nothing have promised nothing.
        vouched = self._both_write(first, second) <= covered(map(key_of, facts))
        if vouched and not any(drops(access, fact) for access in (one, other) for fact in facts):
            return "each preserves what the other establishes"
        return None

    def _both_write(self, first: str, second: str) -> frozenset[str]:
        """The keys that both write, less those that another of them includes. A step is discarded in any order."""
        shared = self._writes[first] & self._writes[second] - {"step"}
        return shared.difference(*(covered({key}, writing=True) - {key} for key in shared))

    def _fact_between(self, first: str, second: str) -> str:
        one, other = self._accesses[first], self._accesses[second]
        if facts := one.establishes & other.requires:
            return f"{first} establishes {_quoted(facts)}, which {second} requires"
        if facts := frozenset(fact for fact in one.requires if drops(other, fact)):
            return f"{first} requires {_quoted(facts)}, which {second} breaks"
        if facts := frozenset(fact for fact in other.establishes if fact in self._search.facts and drops(one, fact)):
            return f"{first} breaks {_quoted(facts)}, which {second} establishes and is required later"
        return "no other order keeps every required fact"


def _quoted(words: Collection[str]) -> str:
    return " and ".join(map(repr, sorted(words)))
