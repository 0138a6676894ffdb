"""Joins the outputs and targets of all microbatches, on all processes, into those of the global batch."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stretto.data.batch import children, describe, map_tensors, rebuild, tensors_in
from stretto.data.spec import lists_samples
from stretto.data.targets import Share, WeightedTargets
from stretto.errors import DataError
from stretto.parallel import Strategy


class Piece(NamedTuple):
    """What one microbatch adds to the whole."""

    samples: int
    outputs: Any
    targets: Any


def detached(outputs: Any) -> Any:
    """A copy of the tensors and plain values in `outputs`. Other objects, such as a key-value cache, are let go."""
    if isinstance(outputs, Tensor):
        return outputs.detach().clone()
    if (items := children(outputs)) is not None:
        return rebuild(outputs, {key: detached(item) for key, item in items.items()})
    return outputs if isinstance(outputs, str | int | float) or hasattr(outputs, "__array__") else None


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
    sizes = [piece.samples for piece in pieces]
    outputs = _join([piece.outputs for piece in pieces], sizes, "outputs")
    return Piece(sum(sizes), outputs, _join([piece.targets for piece in pieces], sizes, "targets"))


def _join(nodes: Sequence[Any], sizes: Sequence[int], name: str) -> Any:
    first = nodes[0]
    if len(nodes) == 1 or first is None:
        return first
    if isinstance(first, Tensor):
        if not first.ndim:  # The same in all, as a temperature is, or else a mean over each one's samples.
            weighted = (node * (size / sum(sizes)) for node, size in zip(nodes, sizes, strict=True))
            return sum(weighted) if first.is_floating_point() else first
        if any(node.shape != (size, *first.shape[1:]) for node, size in zip(nodes, sizes, strict=True)):
            shapes = " and ".join(
                f"{tuple(node.shape)} for {size}" for node, size in list(zip(nodes, sizes, strict=True))[:4]
            )
            raise _cannot_join(name, f"their shapes are {shapes} samples")
        return torch.cat(list(nodes))
    if type(first) is WeightedTargets:
        if len({(*(share.weight for share in node.shares), node.smoothing) for node in nodes}) > 1:
            raise DataError(
                'loss_over="batch" takes one loss of all the samples, but their targets were mixed in other shares, '
                "as each process does by itself. Remove MixUp and CutMix, or train in one process."
            )
        columns = zip(*(node.shares for node in nodes), strict=True)
        shares = [Share(_join([each.indices for each in column], sizes, name), column[0].weight) for column in columns]
        return WeightedTargets(tuple(shares), first.smoothing)
    if all(lists_samples(node, size) for node, size in zip(nodes, sizes, strict=True)):
        return type(first)(item for node in nodes for item in node)
    if (items := children(first)) is None:
        if hasattr(first, "__array__") or any(node != first for node in nodes):
            raise _cannot_join(name, f"they hold {describe(first)} that differs between microbatches")
        return first
    others = [children(node) or {} for node in nodes]
    if any(each.keys() != items.keys() for each in others):
        raise _cannot_join(name, "their fields differ between microbatches")
    return rebuild(first, {key: _join([each[key] for each in others], sizes, f"{name}[{key!r}]") for key in items})


def _cannot_join(name: str, reason: str) -> DataError:
    return DataError(
        f"loss_over=\"batch\" can't join the microbatches' {name}, because {reason}. Give tensors with a row for each "
        "sample, and the same sizes otherwise, or single numbers with no dimension: squeeze() a temperature. "
        "Compare the samples with each other in the loss."
    )
