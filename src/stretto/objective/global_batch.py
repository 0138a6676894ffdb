"""Gives every process the whole global batch, as one process would have loaded it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from stretto.core.seeding import GlobalGenerators
from stretto.core.trees import tensors_in
from stretto.data import Feed
from stretto.data import batch as batches
from stretto.data.own_generators import OwnGenerators
from stretto.data.rows import RowsError, join_rows
from stretto.data.targets import mixed_alike, weighted_targets
from stretto.errors import DataError
from stretto.objective.joining import REMEDIES, from_all_processes
from stretto.objective.splitting import Portion
from stretto.parallel import Strategy


def global_batch(share: Portion | None, feed: Feed, parallel: Strategy, seed: int, as_loaded: bool = True) -> Any:
    """The batch that `share` is this process's part of, on the device. It is None if no process has a share.

    Every process must call it, before the feed draws again. A `collate_fn` may pad to its longest sample, or stack
    rows as [chosen; rejected], so the samples are gathered and collated once. Other shares are joined by rows.

    Args:
        seed: For whatever the `collate_fn` draws.
        as_loaded: False if algorithms may have changed the shares, which collating again would undo.
    """
    if parallel.topology.data_size == 1:
        return None if share is None else share.batch
    if as_loaded and (collate := own_collator(feed)) is not None:
        return batches.move(_collated_once(share, feed, collate, parallel, seed), parallel.device)
    shares = from_all_processes([] if share is None else [(share.samples, share.batch)], parallel)
    return _joined([batch for _, batch in shares], [samples for samples, _ in shares]) if shares else None


def own_collator(feed: Feed) -> Callable[[list[Any]], Any] | None:
    """The user's `collate_fn`, if there is one and the feed can give the samples for it."""
    return None if feed.collates_in_order else feed.collator


def _collated_once(
    share: Portion | None, feed: Feed, collate: Callable[[list[Any]], Any], parallel: Strategy, seed: int
) -> Any:
    own = [] if share is None else feed.drawn_again() if share.collated is None else share.collated.samples
    samples = [sample for sent in parallel.gather_shares(list(map(batches.host_copy, own))) for sample in sent]

    def collate_all() -> Any:
        with GlobalGenerators(parallel.device).seeded(seed), OwnGenerators(collate).seeded(seed):
            return batches.host_copy(collate(samples))

    # On one process, because a collator with a generator of its own would give each another batch.
    return parallel.channel.on_first(collate_all) if samples else None


def _joined(shares: Sequence[Any], sizes: Sequence[int]) -> Any:
    if any(weighted_targets(share) is not None for share in shares):
        alike = mixed_alike([batches.find(share, "targets") for share in shares])
        shares = [batches.replace(share, "targets", targets) for share, targets in zip(shares, alike, strict=True)]
    try:
        whole = join_rows(shares, sizes, "batch")
        for first, *others in zip(*map(_single_numbers, shares), strict=False):
            if not all(torch.equal(first, other) for other in others):
                raise RowsError("it holds a single number that differs between them", first, "batch")
    except RowsError as error:
        raise DataError(
            f"The loss must see the whole global batch, but the processes' shares of {error.path} can't be joined, "
            f"because {error}. Pad every batch to one length, or let the Trainer collate all the samples at once: "
            'load them with a Loader or with BatchSpec(split="samples"), and with no algorithm that changes the batch. '
            f"{REMEDIES}"
        ) from None
    return whole


def _single_numbers(share: Any) -> list[Tensor]:
    return [tensor for tensor in tensors_in(share) if not tensor.ndim]
