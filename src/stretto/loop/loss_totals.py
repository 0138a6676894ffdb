"""Adds up the losses of an evaluation's batches, by their counts or batch by batch."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from stretto.core.device_queue import DeviceQueue
from stretto.mean import Mean
from stretto.objective.counting import Piece
from stretto.objective.objective import Method
from stretto.objective.parts import name_of, weight_of
from stretto.objective.weighting import trained_pieces
from stretto.parallel import Strategy
from stretto.state.logger import MeanSums
from stretto.time import Clock


class _Call(NamedTuple):
    """One call of the loss. `sums` has the sum of each piece's terms, and their number, by its name and key."""

    turn: int
    samples: int
    sums: dict[tuple[str, str], tuple[float, float]]


class LossTotals:
    """Keeps a few numbers for each call, so that the method can still change after some batches have been scored."""

    def __init__(self, parallel: Strategy, clock: Clock) -> None:
        self._parallel, self._clock, self._queue = parallel, clock, DeviceQueue(parallel.device)
        self._calls: list[_Call] = []
        self._weights: dict[str, float] = {}
        self._with_own_counts: set[str] = set()

    def add(self, turn: int, samples: int, pieces: Mapping[str, Piece]) -> list[str]:
        """Add the loss of global batch number `turn`, or of a share of it. Returns the names of its parts."""
        trained, names = trained_pieces(pieces), []
        for key, piece in pieces.items():
            part = piece.source if isinstance(piece.source, Mean) else piece.value
            names.append(name := name_of(piece.part, part))
            if key in trained:
                self._weights[name] = weight_of(part, self._clock)
            if isinstance(part, Mean):
                self._with_own_counts.add(name)
        keys = list(zip(names, pieces, strict=True))

        def receive(numbers: list[float]) -> None:
            rows = zip(keys, numbers[::3], numbers[1::3], numbers[2::3], strict=True)
            sums = {key: (value * divisor if divisor else 0.0, terms) for key, value, divisor, terms in rows}
            self._calls.append(_Call(turn, samples, sums))

        numbers = [number for piece in pieces.values() for number in (piece.value.detach(), piece.divisor, piece.terms)]
        self._queue.put(numbers, receive)
        return names

    def results(self, method: Method) -> dict[str, float]:
        """The "loss", and then each of its parts. One with no terms is NaN. All processes must call it."""
        self._queue.read()
        shares = self._parallel.gather_shares((self._calls, self._weights, self._with_own_counts))
        weights = {name: weight for _, own, _ in shares for name, weight in own.items()}
        with_own_counts = {name for *_, own in shares for name in own}
        groups = defaultdict[int, list[_Call]](list)
        for index, call in enumerate(call for own, *_ in shares for call in own):
            groups[{"terms": 0, "batch": call.turn, "microbatch": index}[method]].append(call)
        sums = MeanSums()
        for _, calls in sorted(groups.items()):
            samples = sum(call.samples for call in calls)
            for name, (value, terms) in _parts(calls).items():
                count = 1 if method == "terms" else terms if name in with_own_counts else samples
                sums.add(name, value, count if terms else 0)
        means = sums.means()
        trained = [weight * means[name] for name, weight in weights.items() if sums[name][1]]
        return {"loss": math.nan} | means | {"loss": sum(trained) if trained else math.nan}


def _parts(calls: Iterable[_Call]) -> dict[str, tuple[float, float]]:
    """Each part's value on these calls' samples together, and its terms. A piece with no terms adds nothing."""
    pieces = defaultdict[tuple[str, str], tuple[float, float]](lambda: (0.0, 0.0))
    for call in calls:
        for key, (total, terms) in call.sums.items():
            pieces[key] = pieces[key][0] + total, pieces[key][1] + terms
    parts: dict[str, tuple[float, float]] = {}
    for (name, _), (total, terms) in pieces.items():
        value, most = parts.get(name, (0.0, 0.0))
        parts[name] = value + (total / terms if terms else 0), max(most, terms)
    return parts
