"""Divides a batch into microbatches."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from stretto.data.batch import move
from stretto.data.rows import even_slices
from stretto.data.samples import Collated
from stretto.objective.objective import Objective


class Portion(NamedTuple):
    """Some samples of a batch, or all of them.

    Attributes:
        batch: On the device.
        host: The same, or a copy on the host that gives the same counts with no kernel launched.
        collated: The samples themselves, under `BatchSpec(split="samples")`.
    """

    batch: Any
    host: Any
    samples: int
    collated: Collated | None = None


@dataclass(frozen=True)
class Splitter:
    """Cuts a batch by rows or, under `BatchSpec(split="samples")`, collates each part's samples by themselves."""

    objective: Objective
    collate: Callable[[list[Any]], Any] | None
    device: torch.device

    def __call__(self, whole: Portion, parts: int) -> list[Portion]:
        """At most `parts` portions, none empty."""
        if parts == 1:
            return [whole]
        if whole.collated is not None and self.collate is not None:
            shares = [self.collated(whole.collated, rows) for rows in even_slices(whole.samples, parts)]
            shares = [share for share in shares if share.batch is not None] or [whole.collated]
            return [Portion(move(share.batch, self.device), share.batch, len(share.samples), share) for share in shares]
        cut = self.objective.split(whole.batch, parts)
        on_host = cut if whole.host is whole.batch else self.objective.split(whole.host, parts)
        return [
            Portion(batch, host, self.objective.count_samples(host)) for batch, host in zip(cut, on_host, strict=True)
        ]

    def collated(self, whole: Collated, rows: slice = slice(0, None)) -> Collated:
        """Some of a batch's samples, collated by themselves."""
        assert self.collate is not None
        part: Collated = self.objective.scorable(whole.rows(rows, self.collate, self.device))
        return part

    def cuts_other_rows(self, whole: Portion, drawn: int | None) -> bool:
        """Whether slicing would cut rows that are not the `drawn` samples, since the collator made more of them."""
        spec = self.objective.spec
        return spec.split is None and spec.count_samples is None and drawn is not None and whole.samples > drawn
