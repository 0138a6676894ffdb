"""The planner's rules by brute force: try every order of every event, and run the facts forwards around the loop."""

from itertools import combinations, permutations, product

from stretto.events import Event, between

LOADED = {"targets:indices", "inputs:floats"}
RANK = {"select": 0, "augment": 1, "mix": 2, "smooth": 3}


def spread(keys):
    return set(keys) | ({"inputs", "targets"} if "batch" in keys else set())


def key(fact):
    return fact.split(":")[0]


def without(held, *keys):
    return frozenset(fact for fact in held if key(fact) not in keys)


def of_batch(held):
    return held - without(held, "inputs", "targets")


def after(access, held):
    return without(held, *spread(access.writes)) | held & access.preserves | access.establishes


def facts_hold(algorithms, orders, ignored=None):
    """Whether every requirement holds on every path. `ignored` names facts that don't count on entering an event."""
    failures = []

    def fire(held, *events):
        for event in events:
            if event in orders:
                held -= (ignored or {}).get(event, set())
                for name in orders[event]:
                    access = algorithms[name].access[event]
                    failures.extend(access.requires - held)
                    held = after(access, held)
        return held

    def step(held):
        held = fire(without(fire(held, Event.BATCH_START), "inputs", "targets") | LOADED, Event.AFTER_DATALOADER)
        whole = of_batch(held)
        for _ in range(2):
            held = without(fire(held, Event.BEFORE_FORWARD), "buffers")
            held = fire(held, *between(Event.AFTER_FORWARD, Event.AFTER_BACKWARD))
            held = held - of_batch(held) | whole
            yield fire(without(fire(held, Event.BEFORE_STEP), "parameters"), Event.AFTER_STEP, Event.BATCH_END)

    pending, seen = {fire(frozenset(), *between(Event.INIT, Event.EPOCH_START))}, set()
    while pending and not failures:
        seen.add(start := pending.pop())
        for held, epoch, iteration, evaluation in product(set(step(start)), (0, 1), (0, 1), (0, 1)):
            held = fire(held, *[Event.EPOCH_END] * epoch, *[Event.ITERATION_END] * iteration)
            held = fire(held, *[Event.EVAL_START, Event.EVAL_END] * evaluation)
            fire(held, Event.FIT_END)
            pending |= {fire(held, *[Event.ITERATION_START] * iteration, *[Event.EPOCH_START] * epoch)} - seen
    return not failures


def chained_pairs(chains):
    pairs = {pair for chain in chains for pair in combinations(chain, 2)}
    while more := {(a, d) for a, b in pairs for c, d in pairs if b == c} - pairs:
        pairs |= more
    return pairs


def has(order, first, second):
    return first not in order or second not in order or order.index(first) < order.index(second)


def made_on_the_spot(accesses, chained):
    """Facts for which each algorithm that requires them can, and so must, wait for one that establishes them."""
    return {
        fact
        for fact in set().union(*(access.requires for access in accesses.values()))
        if all(
            any(fact in b.establishes - b.requires and (name, other) not in chained for other, b in accesses.items())
            for name, a in accesses.items()
            if fact in a.requires
        )
    }


def solve(declarations, chains):
    """The order of each event, or the kind of reason why the rules give none."""
    algorithms, chained = {each.name: each for each in declarations}, chained_pairs(chains)
    if any(first == second for first, second in chained):
        return "chains"
    events = [event for event in Event if any(event in each.access for each in declarations)]
    accesses = {event: {d.name: d.access[event] for d in declarations if event in d.access} for event in events}
    ignored = {event: made_on_the_spot(accesses[event], chained) for event in events}
    options = [[o for o in permutations(accesses[e]) if all(has(o, *pair) for pair in chained)] for e in events]
    plans = [dict(zip(events, orders, strict=True)) for orders in product(*options)]
    if not (plans := [plan for plan in plans if facts_hold(algorithms, plan, ignored)]):
        return "facts"
    roles = {name: each.role for name, each in algorithms.items()}
    orders = {event: choose({plan[event] for plan in plans}, accesses[event], roles) for event in events}
    return next((order for order in orders.values() if isinstance(order, str)), orders)


def choose(orders, accesses, roles):
    def is_open(a, b):
        return len({has(order, a, b) for order in orders}) == 2

    def shared(a, b):
        return spread(accesses[a].writes) & spread(accesses[b].writes)

    def goes_first(a, b):
        by_role = shared(a, b) and roles[a] and roles[b] and RANK[roles[a]] < RANK[roles[b]]
        return by_role or spread(accesses[a].writes) & (spread(accesses[b].reads) - spread(accesses[b].writes))

    def commute(a, b):
        facts = accesses[a].establishes | accesses[b].establishes
        kept = after(accesses[a], facts) >= facts and after(accesses[b], facts) >= facts
        return (roles[a] and roles[a] == roles[b]) or (kept and shared(a, b) <= set(map(key, facts)))

    wishes = [pair for pair in permutations(accesses, 2) if is_open(*pair) and goes_first(*pair)]
    if not (orders := [order for order in orders if all(has(order, *pair) for pair in wishes)]):
        return "cycle"
    pairs = list(combinations(sorted(accesses), 2))
    writers = [pair for pair in pairs if shared(*pair) and is_open(*pair)]
    if not all(commute(*pair) for pair in writers):
        return "unordered"
    return max(orders, key=lambda order: [has(order, *pair) for pair in writers + pairs])
