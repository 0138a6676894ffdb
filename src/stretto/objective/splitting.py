"""Divides a batch into microbatches, and joins their outputs again for a loss of the whole batch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from stretto.core.trees import map_leaves, map_tensors, tensors_in
from stretto.data.batch import move
from stretto.data.rows import RowsError, even_slices, join_rows
from stretto.data.samples import Collated
from stretto.data.targets import mixed_alike
from stretto.errors import DataError
from stretto.objective.objective import Objective
from stretto.parallel import Strategy

T = TypeVar("T")

REMEDIES = (
    "If the loss is a mean of independent terms, return it as a Mean, and nothing needs to be gathered. To take the "
    'loss of each microbatch separately, as other trainers do, pass loss_over="microbatch".'
)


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


class MicrobatchOutputs(NamedTuple):
    """What one microbatch adds to the whole."""

    samples: int
    outputs: Any
    targets: Any


def joinable(outputs: Any) -> Any:
    """The tensors and plain values in `outputs`, with None in place of any other object."""
    return map_leaves(
        lambda leaf: leaf if isinstance(leaf, str | int | float) or hasattr(leaf, "__array__") else None, outputs
    )


def stands_for_tensor(node: Any) -> bool:
    """Such as the logits that `ChunkedLoss` has put off, which only the process that made them can compute."""
    return hasattr(node, "__torch_function__") and not isinstance(node, Tensor)


def everyones(own: list[T], parallel: Strategy) -> list[T]:
    """The pieces of all processes, in order. This one's are the very objects given. Nothing is read from the device."""
    if parallel.topology.data_size == 1:
        return own
    outlines = parallel.gather_shares(map_tensors(lambda tensor: torch.empty_like(tensor, device="meta"), own))
    outlines[parallel.topology.data_rank] = own
    received: dict[int, Tensor] = {}
    tensors = list(tensors_in(outlines))
    for dtype in dict.fromkeys(tensor.dtype for tensor in tensors):
        alike = [tensor for tensor in tensors if tensor.dtype is dtype]
        # Each process sends zeros but for its own, so that one sum serves shares of any size.
        flat = torch.cat(
            [
                torch.zeros(tensor.numel(), dtype=dtype, device=parallel.device) if tensor.is_meta else tensor.flatten()
                for tensor in alike
            ]
        )
        flat = parallel.total(flat if flat.is_floating_point() or flat.is_complex() else flat.long()).to(dtype)
        parts = flat.split([tensor.numel() for tensor in alike])
        received |= {id(tensor): part.view(tensor.shape) for tensor, part in zip(alike, parts, strict=True)}
    shares = [
        share if share is own else map_tensors(lambda outline: received[id(outline)], share) for share in outlines
    ]
    return [piece for share in shares for piece in share]


def joined(pieces: Sequence[MicrobatchOutputs]) -> MicrobatchOutputs:
    sizes, targets = [piece.samples for piece in pieces], mixed_alike([piece.targets for piece in pieces])
    outputs = _join([piece.outputs for piece in pieces], sizes, "outputs")
    return MicrobatchOutputs(sum(sizes), outputs, _join(targets, sizes, "targets"))


def _join(trees: Sequence[Any], sizes: Sequence[int], name: str) -> Any:
    try:
        return join_rows(trees, sizes, name)
    except RowsError as error:
        raise DataError(
            f"The loss must see the whole batch, but the microbatches' {error.path} can't be joined, because {error}. "
            "Give tensors with a row for each sample, and the same sizes otherwise, or single numbers with no "
            f"dimension: squeeze() a temperature. Compare the samples with each other in the loss. {REMEDIES}"
        ) from None
