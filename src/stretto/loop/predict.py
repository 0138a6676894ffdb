"""`Trainer.predict`."""

from collections.abc import Mapping
from contextlib import closing
from functools import partial
from typing import Any

import torch
from torch import Tensor

from stretto.data import BatchSpec
from stretto.data.batch import children, host_copy, rebuild
from stretto.loop.inference import own_batches
from stretto.modules import is_cache
from stretto.run.eval_mode import Weights, evaluation_mode
from stretto.run.feeds import open_eval_feed
from stretto.run.run import Run


class _RaggedError(Exception):
    """The processes' outputs are not slices of one batch."""


def predict(run: Run, loader: Any, weights: Weights, seed: int) -> list[Any]:
    """Each batch's outputs in dataset order, on every process, and on the host so that they don't fill the device."""
    results, outputs_of = [], partial(run.objective.outputs, precision=run.saved.precision)
    feed = open_eval_feed(loader, "dataloader", seed, BatchSpec(), run.parallel)
    with (
        run.step.source.vocabulary.explaining(),
        closing(feed),
        evaluation_mode(run, weights, seed),
        own_batches(run, feed, True, outputs_of) as portions,
    ):
        for portion in portions:
            own = [] if portion is None else [_on_host(outputs_of(portion.batch))]
            shares = [outputs for share in run.parallel.gather_shares(own) for outputs in share]
            try:
                results += [_joined(shares)] if feed.shared and len(shares) > 1 else shares
            except _RaggedError:
                results += shares
    return results


def _on_host(outputs: Any) -> Any:
    """Without a key-value cache, which would keep every layer's activations for each batch on the device."""
    if isinstance(outputs, Mapping) and any(map(is_cache, outputs.values())):
        outputs = type(outputs)(**{key: value for key, value in outputs.items() if not is_cache(value)})
    return host_copy(outputs)


def _joined(shares: list[Any]) -> Any:
    """The outputs that one process would have given for the whole batch."""
    first = shares[0]
    if all(share is None for share in shares):
        return None
    if all(isinstance(share, Tensor) and share.ndim and share.shape[1:] == first.shape[1:] for share in shares):
        return torch.cat(shares)
    items = [children(share) or {} for share in shares]
    # A list may hold an item for each sample rather than batched fields.
    if isinstance(first, list) or not items[0] or any(each.keys() != items[0].keys() for each in items):
        raise _RaggedError
    return rebuild(first, {key: _joined([each[key] for each in items]) for key in items[0]})
