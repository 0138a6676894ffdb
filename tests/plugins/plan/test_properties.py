import random
import re
from collections import Counter
from itertools import permutations

import pytest

from stretto.access import Access
from stretto.errors import ConflictError
from stretto.events import Event, between
from stretto.plugins.plan import ROLES, Declaration, make_plan
from stretto.plugins.plan.search import Search
from tests.plugins.plan import oracle

FACTS = ("targets:indices", "inputs:floats", "inputs:unit", "parameters:sparse", "parameters:small", "trainable:few")
WITH_A_BATCH = between(Event.AFTER_DATALOADER, Event.AFTER_BACKWARD)
EVENTS = [event for event in Event if event is not Event.EVAL_BATCH_END] + [Event.AFTER_DATALOADER, Event.INIT] * 3


def some(rng, items, chance):
    return {item for item in items if rng.random() < chance}


def random_case(seed):
    rng = random.Random(seed)
    events, facts = rng.sample(EVENTS, rng.randint(1, 3)), rng.sample(FACTS, 3)
    needy, roles = rng.choice((0, 0.1, 0.25)), rng.choice((ROLES, (None, *ROLES), (None,)))

    def access(event):
        keys = ["parameters", "trainable", *["inputs", "targets"] * (event in WITH_A_BATCH)]
        usable = [fact for fact in facts if oracle.key(fact) in keys]
        whole = ["batch"] * (event in WITH_A_BATCH)
        reads, writes = some(rng, keys, 0.4) | some(rng, whole, 0.1), some(rng, keys, 0.35) | some(rng, whole, 0.1)
        return Access(reads, writes, some(rng, usable, needy), some(rng, usable, 0.35), some(rng, facts, 0.5))

    names = rng.sample("ABCDE", rng.randint(2, 4))
    declarations = [
        Declaration(name, {e: access(e) for e in rng.choices(events, k=rng.randint(1, 2))}, rng.choice(roles))
        for name in names
    ]
    return declarations, [rng.sample(names, rng.randint(2, len(names))) for _ in range(rng.choice((0, 0, 0, 1, 1, 2)))]


def outcome(declarations, chains):
    """The orders and their explanation, or None and the refusal."""
    try:
        plan = make_plan(declarations, chains)
    except ConflictError as error:
        return None, str(error)
    return {event: plan.order(event) for event in Event if plan.order(event)}, plan.explain({})


@pytest.fixture(scope="module")
def cases():
    return [(*case, *outcome(*case)) for case in map(random_case, range(2000))]


def test_every_plan_keeps_its_facts_and_chains(cases):
    for declarations, chains, orders, text in cases:
        if orders:
            assert oracle.facts_hold({each.name: each for each in declarations}, orders), text
            assert all(oracle.has(order, *pair) for order in orders.values() for pair in oracle.chained_pairs(chains))


def test_plans_and_refusals_are_those_of_brute_force(cases):
    kinds = Counter()
    for declarations, chains, orders, text in cases:
        expected = oracle.solve(declarations, chains)
        assert orders == (None if isinstance(expected, str) else expected), (declarations, chains, expected, text)
        kinds["accepted" if orders else expected] += 1
    assert kinds["accepted"] >= 600, kinds
    assert min(kinds[kind] for kind in ("chains", "facts", "cycle", "unordered")) >= 40, kinds


def test_any_permutation_gives_the_same_plan_or_the_same_error(cases):
    rng = random.Random(0)
    for declarations, chains, orders, text in cases:
        shuffled = [Declaration(d.name, dict(reversed(d.access.items())), d.role) for d in declarations]
        assert outcome(rng.sample(shuffled, len(shuffled)), chains[::-1]) == (orders, text)


def test_the_suggested_chain_removes_the_conflict(cases):
    tried = Counter()
    for declarations, chains, _, text in cases:
        if found := re.search(r"Choose (one|an order): algorithms=\[Chain\((\w)\(...\), (\w)\(", text):
            kind, first, second = found.groups()
            orders, then = outcome(declarations, [*chains, (first, second)])
            assert then != text and "contradict" not in then
            if len({event for each in declarations for event in each.access}) == 1:
                assert "Change the Chain" not in then
                assert not re.search(f"Chain\\([{first}{second}]\\(...\\), [{first}{second}]\\(", then)
            tried[kind] += orders is not None
    assert min(tried["one"], tried["an order"]) >= 20, tried


def test_the_search_finds_an_order_exactly_when_one_exists():
    rng, facts, found = random.Random(0), [f"parameters:{word}" for word in "xyz"], Counter()
    for _ in range(600):
        accesses = {
            name: Access((), some(rng, ["parameters"], 0.7), *(some(rng, facts, p) for p in (0.25, 0.35, 0.4)))
            for name in "ABCDE"
        }
        entering, leaving = some(rng, facts, 0.4), some(rng, facts, 0.3)
        edges = [tuple(rng.sample("ABCDE", 2)) for _ in range(rng.randint(0, 3))]
        sound = []
        for order in permutations(accesses):
            held, lacking = frozenset(entering), set()
            for name in order:
                lacking |= accesses[name].requires - held
                held = oracle.after(accesses[name], held)
            if not lacking and leaving <= held and all(oracle.has(order, *edge) for edge in edges):
                sound.append(order)
        assert Search(accesses, entering, leaving).find(edges) in (sound or [None])
        found[bool(sound)] += 1
    assert min(found[True], found[False]) >= 100, found
