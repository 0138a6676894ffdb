"""Rewrites the tables of docs/reference/algorithms.md from the algorithms' declarations and the planner's answers."""

import re
from collections.abc import Iterable
from itertools import combinations
from pathlib import Path

from stretto import Algorithm, ConflictError, Event, algorithms
from stretto.plugins.listing import list_plugins
from stretto.plugins.plan import make_plan
from stretto.run.agreement import check_algorithms_can_share

PAGE = Path(__file__).parent.parent / "docs/reference/algorithms.md"
NAMES = sorted(algorithms.__all__, key=str.lower)
# For the arguments that have no default. These values don't affect a declaration.
ARGUMENTS = {"AdversarialTraining": (0.1,), "MagnitudePruning": (0.5,), "WeightClipping": (1.0,)}


def make(name: str) -> Algorithm:
    return getattr(algorithms, name)(*ARGUMENTS.get(name, ()))


def refusal(*names: str, sharded: bool = False) -> str | None:
    """The reason that a Trainer would give for refusing these algorithms, without its remedy."""
    roster = list_plugins(map(make, names), ())
    try:
        plan = make_plan(roster.declarations)
        if sharded:
            check_algorithms_can_share(roster, plan, sharded)
    except ConflictError as error:
        return str(error).splitlines()[0]
    return None


def overview() -> str:
    header = ("Algorithm", "Writes", "At", "Also reads", "Needs", "FSDP")
    return table(header, [(name, *declared(name)) for name in NAMES])


def declared(name: str) -> tuple[str, ...]:
    access = make(name).access
    writes = {key for declaration in access.values() for key in declaration.writes}
    reads = {key for declaration in access.values() for key in declaration.reads} - writes
    events = [event.name for event in Event if event in access and access[event].writes]
    needs = make_plan(list_plugins(make(name), ()).declarations).assumed
    cells = [code(sorted(writes)), code(events), code(sorted(reads)), code(sorted(needs))]
    if type(make(name)).eval_weights is not Algorithm.eval_weights:
        cells[0] = ", ".join(filter(None, [cells[0], "The evaluation weights"]))
    return *cells, "No" if refusal(name, sharded=True) else "Yes"


def compatibility() -> str:
    """Algorithms that are refused with the same other one, for the same reason, share a row."""
    pairs = list(combinations(NAMES, 2))
    refused = {pair: why for pair in pairs if (why := refusal(*pair))}
    groups: dict[tuple[str, str], list[str]] = {}
    for (first, second), why in refused.items():
        pattern = re.sub(r" at [A-Z_]{4,}", "", why).replace("'", "`").replace(first, "{}")
        groups.setdefault((second, pattern), []).append(first)
    rows = [
        (", ".join(names), other, pattern.replace("{}", "Each" if len(names) > 1 else names[0]))
        for (other, pattern), names in groups.items()
    ]
    count = f"Of the {len(pairs)} pairs, {len(pairs) - len(refused)} train as they are listed, with no `Chain`."
    return f"{count} `Trainer(...)` refuses the others:\n\n{table(('Algorithm', 'With', 'Why'), rows)}"


def code(words: Iterable[str]) -> str:
    return ", ".join(f"`{word}`" for word in words)


def table(header: tuple[str, ...], rows: Iterable[tuple[str, ...]]) -> str:
    first, *rest = (f"| {' | '.join(row)} |" for row in (header, *rows))
    return "\n".join([first, "|---" * len(header) + "|", *rest])


def updated(text: str) -> str:
    """`text` with what lies between each pair of markers made anew."""
    for section in (overview, compatibility):
        start, end = f"<!-- {section.__name__}: written by scripts/compatibility_table.py -->", "<!-- end -->"
        before, rest = text.split(start)
        text = f"{before}{start}\n\n{section()}\n\n{rest[rest.index(end) :]}"
    return text


if __name__ == "__main__":
    PAGE.write_text(updated(PAGE.read_text("utf-8")), "utf-8")
