"""Picks the samples on which the gradient check runs, and cuts them in two. Every process gets the same ones."""

import pickle
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from stretto.core.copies import same
from stretto.core.trees import tensors_in
from stretto.data.batch import host_copy, move
from stretto.data.comparing import spread
from stretto.data.rows import RowsError, join_rows, split_rows
from stretto.data.samples import Collated
from stretto.objective.noise import held_still
from stretto.objective.splitting import Portion, Splitter
from stretto.parallel import Strategy
from stretto.step.trials import attempt

_MOST_SAMPLES = 16
_ENOUGH_SAMPLES = 5
"""Parts of two and three samples differ in size, and each has a pair and a standard deviation."""
_MOST_LENDERS = 4


class Probe(NamedTuple):
    """Some samples together, and the same samples in parts."""

    whole: Portion
    parts: list[Portion]


@dataclass(frozen=True)
class Probes:
    """The probes that one step's batch offers. All processes must call the same methods.

    Attributes:
        share: This process's share of the batch, if it has one.
        microbatches: What the step cuts that share into.
        size: The samples in the largest microbatch of any process.
        lenders: The ranks whose samples are used.
        may_be_stacked: Whether each share is used as it was collated, and no one collator can be given all the samples.
            A loss that pairs the halves of a share is then right if it is a mean over those pairs.
    """

    split: Splitter
    parallel: Strategy
    share: Portion | None
    microbatches: list[Portion]
    size: int
    lenders: list[int]
    may_be_stacked: bool = False

    @classmethod
    def of(cls, split: Splitter, parallel: Strategy, share: Portion | None, microbatches: list[Portion]) -> "Probes":
        (sizes,) = parallel.channel.exchange([max((portion.samples for portion in microbatches), default=0)])
        ranks = [rank for rank, size in enumerate(sizes) if size and not rank % parallel.topology.peers]
        return cls(split, parallel, share, microbatches, int(max(sizes)), _spread(ranks, _MOST_LENDERS))

    def small(self, most: int) -> list[Probe]:
        """Up to `most` probes, none larger than a microbatch of two samples or more. One large enough is enough."""
        if callable(self.split.objective.spec.split):
            lent = self._lent(lambda: [own.batch for own in self.microbatches[:1]])
            cut = [Probe(whole, self.split(whole, 3)) for whole in map(self._portion, lent[:1])]
            return [probe for probe in cut if len(probe.parts) > 1]
        size = max(2, min(self.size, _MOST_SAMPLES))
        wanted = size * (most if size < _ENOUGH_SAMPLES else 1)
        if (pool := self._pool(wanted)) is None:
            return []
        rows = _spread(range(pool.samples), wanted) * (2 if pool.samples == 1 else 1)
        count = max(1, len(rows) // size)
        return [self._cut(pool, rows[first::count][:size]) for first in range(count)]

    def large(self, is_entire: bool) -> list[Probe]:
        """Two of the step's own microbatches, or an entire share, for a loss that crashes on any other rows."""

        def own() -> list[list[Any]]:
            share, parts = self.share, self.microbatches
            if share is None or len(parts) < 2 + is_entire:
                return [] if is_entire else [[portion.batch] for portion in parts]
            if not is_entire and len(parts) > 2:
                if callable(self.split.objective.spec.split):
                    parts = self.split(share := self.split(share, -(-len(parts) // 2))[0], 2)
                else:
                    parts = parts[:2]
                    share = self._take(share, range(parts[0].samples + parts[1].samples))
            return [[portion.batch for portion in (share, *parts)]]

        lent = [list(map(self._portion, batches)) for batches in self._lent(own)]
        if cut := [Probe(whole, parts) for whole, *parts in lent if len(parts) > 1]:
            return cut[:1]
        parts = [portions[0] for portions in lent[:2]]
        return [Probe(whole, parts)] if len(parts) > 1 and (whole := self._joined(parts)) else []

    def of_stacked_pairs(self) -> list[Probe]:
        """A probe that keeps row i of each share with row i of its second half, as [chosen; rejected] needs."""

        def own() -> list[Any]:
            if self.share is None or self.share.samples % 2:
                return []
            half = self.share.samples // 2
            return [self._take(self.share, [row, half + row]).batch for row in _spread(range(half), _MOST_LENDERS)]

        pairs = list(map(self._portion, self._lent(own)))[: max(2, self.size // 2)]
        pairs = [pair for pair in pairs if _shapes(pair) == _shapes(pairs[0])]  # Each process pads to its own length.
        pairs *= 2 if len(pairs) == 1 else 1
        if not pairs or (pool := self._joined(pairs)) is None:
            return []

        def stacked(firsts: Sequence[int]) -> Portion:
            return self._take(pool, [*firsts, *(row + 1 for row in firsts)])

        firsts, cut = range(0, pool.samples, 2), max(1, len(pairs) // 3)
        return [Probe(stacked(firsts), [stacked(firsts[:cut]), stacked(firsts[cut:])])]

    def shortest_and_longest(self) -> list[Portion]:
        """Two samples of the first lender's, so that one is padded if any is."""

        def own() -> list[Any]:
            share = self.share
            if share is None or share.samples <= 2 or callable(self.split.objective.spec.split):
                return []
            mask = share.host.get("attention_mask") if isinstance(share.host, Mapping) else None
            rows = [0, share.samples - 1]
            if isinstance(mask, torch.Tensor) and mask.ndim == 2 and len(mask) == share.samples:
                order = (mask != 0).sum(1).argsort(stable=True).tolist()
                rows = sorted([order[0], order[-1]])
            return [self._take(share, rows).batch]

        return list(map(self._portion, self._lent(own)[:1]))

    def one_microbatch(self, parts: int) -> list[Portion]:
        lent = self._lent(lambda: [] if self.share is None else [self.split(self.share, parts)[0].batch])
        return list(map(self._portion, lent[:1]))

    def own_or_borrowed(self) -> list[Portion]:
        """This process's microbatches, or one of another's if it has none."""
        lent = self._lent(lambda: [portion.batch for portion in self.microbatches[:1]])
        return self.microbatches or list(map(self._portion, lent[:1]))

    def _pool(self, wanted: int) -> Portion | None:
        """Some rows of each lender, as one batch. If those can't be joined, the rows of the one that has the most."""

        def own() -> list[Any]:
            if self.share is None:
                return []
            rows, collated = self._telling(self.share, wanted), self.share.collated
            return [self._take(self.share, rows).batch] if collated is None else [collated.samples[row] for row in rows]

        if not (lent := self._lent(own)):
            return None
        if self.split.collate is not None:
            return self._collated(lent)
        shares = list(map(self._portion, lent))
        return self._joined(shares) or max(shares, key=lambda share: share.samples)

    def _telling(self, share: Portion, wanted: int) -> list[int]:
        """Rows from all over the share. If samples differ in their terms, they go from the fewest to the most."""
        count_terms = self.split.objective.count_terms
        if count_terms(share.host, share.samples) % share.samples == 0:
            return _spread(range(share.samples), wanted)
        terms = {row: float(count_terms(self._take(share, [row]).host, 1)) for row in _spread(range(share.samples), 32)}
        return _spread(sorted(terms, key=terms.__getitem__), wanted)

    def _cut(self, pool: Portion, rows: list[int]) -> Probe:
        """The parts differ in size. If there are rows enough, the first has an odd number, which separates a pair."""
        first = len(rows) // 3 | 1 if len(rows) > 6 else max(1, (len(rows) - 1) // 2)
        return Probe(self._take(pool, rows), [self._take(pool, rows[:first]), self._take(pool, rows[first:])])

    def _take(self, source: Portion, rows: Sequence[int]) -> Portion:
        if source.collated is None:
            (batch,) = split_rows(source.batch, [torch.tensor(rows, device="cpu")], source.samples)
            return Portion(batch, batch, len(rows))
        return self._collated([source.collated.samples[row] for row in rows])

    def _collated(self, samples: list[Any]) -> Portion:
        with held_still([]):  # A collator may draw, as for masking.
            made, again = (self.split.collated(Collated(None, samples, seed)) for seed in (0, 1))
        if made.batch is None or not same(tensors_in(made.batch), tensors_in(again.batch)):
            raise RowsError("the collator gives another batch each time", made.batch)
        return Portion(move(made.batch, self.parallel.device), made.batch, len(samples), made)

    def _joined(self, shares: list[Portion]) -> Portion | None:
        try:
            return self._portion(join_rows([share.batch for share in shares], [share.samples for share in shares]))
        except RowsError:
            return None

    def _portion(self, batch: Any) -> Portion:
        batch = move(batch, self.parallel.device)
        return Portion(batch, batch, self.split.objective.count_samples(batch))

    def _lent(self, own: Callable[[], list[Any]]) -> list[Any]:
        """What `own` gives on all the lenders. One on which it fails lends nothing, and keeps nobody waiting."""
        channel = self.parallel.channel
        if channel.size == 1:
            return own()
        sent = attempt(lambda: pickle.dumps(host_copy(own()))) if channel.rank in self.lenders else None
        received = [channel.broadcast(sent if isinstance(sent, bytes) else b"", lender) for lender in self.lenders]
        return [item for message in received if message for item in pickle.loads(message)]


def _shapes(portion: Portion) -> list[torch.Size]:
    return [tensor.shape for tensor in tensors_in(portion.batch)]


def _spread(items: Sequence[int], most: int) -> list[int]:
    """Up to `most` of the items, at even intervals from the first to the last."""
    return [items[place] for place in spread(len(items), most)]
