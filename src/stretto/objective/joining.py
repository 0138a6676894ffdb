"""Joins the outputs of microbatches, and of processes, for a loss that must see the whole batch."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from stretto.core.trees import map_leaves, map_tensors, tensors_in
from stretto.data.rows import RowsError, join_rows
from stretto.data.targets import mixed_alike
from stretto.errors import DataError
from stretto.parallel import Strategy

T = TypeVar("T")

REMEDIES = (
    "If the loss is a mean of independent terms, return it as a Mean, and nothing needs to be gathered. To take the "
    'loss of each microbatch separately, as other trainers do, pass loss_over="microbatch".'
)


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


def from_all_processes(own: list[T], parallel: Strategy) -> list[T]:
    """The items of all processes, in order. This one's are the very objects given, and the others have no gradients.

    Nothing is read from the device. To gather outputs with their gradients, use `slices.run_and_gather`.
    """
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
    return [item for share in shares for item in share]


def joined(microbatches: Sequence[MicrobatchOutputs]) -> MicrobatchOutputs:
    """The outputs and targets as one pass over all these samples would have given them."""
    sizes = [microbatch.samples for microbatch in microbatches]
    targets = mixed_alike([microbatch.targets for microbatch in microbatches])
    outputs = _join([microbatch.outputs for microbatch in microbatches], sizes, "outputs")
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
