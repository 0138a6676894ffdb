"""Joins the outputs and targets of all microbatches, on all processes, into those of the global batch."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stretto.core.trees import map_leaves, map_tensors, tensors_in
from stretto.data.rows import RowsError, join_rows
from stretto.data.targets import are_mixed_alike
from stretto.errors import DataError
from stretto.parallel import Strategy


class Piece(NamedTuple):
    """What one microbatch adds to the whole."""

    samples: int
    outputs: Any
    targets: Any


def detached(outputs: Any) -> Any:
    """A copy of the tensors and plain values in `outputs`. Other objects, such as a key-value cache, are let go."""
    return map_leaves(_detached_leaf, outputs)


def _detached_leaf(leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        return leaf.detach().clone()
    return leaf if isinstance(leaf, str | int | float) or hasattr(leaf, "__array__") else None


def everyones(own: list[Piece], parallel: Strategy) -> list[Piece]:
    """The pieces of all processes, in order. This one's are the very objects given. Nothing is read from the device."""
    if parallel.topology.data_size == 1:
        return own
    outlines = parallel.gather_shares(map_tensors(lambda tensor: torch.empty_like(tensor, device="meta"), own))
    outlines[parallel.topology.data_rank] = own
    received: dict[int, Tensor] = {}
    tensors = list(tensors_in(outlines))
    for dtype in dict.fromkeys(each.dtype for each in tensors):
        alike = [each for each in tensors if each.dtype is dtype]
        # Each process sends zeros but for its own, so that one sum serves shares of any size.
        flat = torch.cat(
            [
                torch.zeros(each.numel(), dtype=dtype, device=parallel.device) if each.is_meta else each.flatten()
                for each in alike
            ]
        )
        flat = parallel.total(flat if flat.is_floating_point() or flat.is_complex() else flat.long()).to(dtype)
        parts = flat.split([each.numel() for each in alike])
        received |= {id(each): part.view(each.shape) for each, part in zip(alike, parts, strict=True)}
    shares = [share if share is own else map_tensors(lambda each: received[id(each)], share) for share in outlines]
    return [piece for share in shares for piece in share]


def joined(pieces: Sequence[Piece]) -> Piece:
    sizes, targets = [piece.samples for piece in pieces], [piece.targets for piece in pieces]
    outputs = _join([piece.outputs for piece in pieces], sizes, "outputs")
    if not are_mixed_alike(targets):
        raise DataError(
            'loss_over="batch" takes one loss of all the samples, but their targets were mixed in other shares, '
            "as each process does by itself. Remove MixUp and CutMix, or train in one process."
        )
    return Piece(sum(sizes), outputs, _join(targets, sizes, "targets"))


def _join(trees: Sequence[Any], sizes: Sequence[int], name: str) -> Any:
    try:
        return join_rows(trees, sizes, name)
    except RowsError as error:
        raise DataError(
            f"loss_over=\"batch\" can't join the microbatches' {error.path}, because {error}. Give tensors with a row "
            "for each sample, and the same sizes otherwise, or single numbers with no dimension: squeeze() a "
            "temperature. Compare the samples with each other in the loss."
        ) from None
