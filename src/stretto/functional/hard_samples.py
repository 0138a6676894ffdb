"""Choosing the samples that are worth a backward pass."""

from typing import Any

import torch
from torch import Tensor

from stretto import DataError, arguments
from stretto.data.batch import describe
from stretto.data.rows import RowsError, split_rows
from stretto.functional import draws


def select_by_loss(batch: Any, losses: Tensor, keep: float = 0.5, *, generator: torch.Generator | None = None) -> Any:
    """`keep` of the samples of `batch`, but at least two, in their order, favouring high losses (Jiang et al., 2019).

    A sample is kept with the probability `percentile ** (1 / keep - 1)`, averaged over its share of the percentiles.

    Args:
        batch: Any nesting of tensors. A list with an item for each sample is cut too, which waits for the device.
        losses: One for each sample.
        keep: The share of the samples to keep.
        generator: On the CPU.
    """
    keep = arguments.portion(keep, "The keep of select_by_loss")
    if not isinstance(losses, Tensor) or losses.ndim != 1:
        raise DataError(f'select_by_loss takes a loss for each sample, not {describe(losses)}. Use reduction="none".')
    count = len(losses)
    kept = max(round(count * keep), 2)  # BatchNorm needs two.
    if kept >= count:
        return batch
    # Evenly spaced points through the inverse of the cumulative probability: exactly `kept` ranks, and none twice.
    points = (torch.arange(kept, device="cpu") + draws.uniform(1, generator=generator)) / kept
    ranks = (count * points ** (kept / count)).long().clamp(max=count - 1)
    rows = losses.argsort(stable=True)[draws.sent(ranks, losses)].sort().values
    try:
        return split_rows(batch, [rows], count)[0]
    except RowsError as error:
        raise DataError(
            f"Samples can't be chosen from a batch of {count} that holds {describe(error.value)}. "
            "Load tensors that have the samples along their first dimension."
        ) from None
