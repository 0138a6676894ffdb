"""`Trainer.predict`."""

from collections.abc import Mapping
from contextlib import closing
from functools import partial
from typing import Any

from stretto.data import BatchSpec
from stretto.data.batch import host_copy
from stretto.data.rows import RowsError, join_rows
from stretto.integrations.transformers import is_cache
from stretto.loop.inference import own_batches
from stretto.run.feeds import open_eval_feed
from stretto.run.modes import Weights, evaluation_mode
from stretto.run.run import Run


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
                results += [join_rows(shares)] if feed.shared and len(shares) > 1 else shares
            except RowsError:  # The processes' outputs are not slices of one batch.
                results += shares
    return results


def _on_host(outputs: Any) -> Any:
    """Without a key-value cache, which would keep every layer's activations for each batch on the device."""
    if isinstance(outputs, Mapping) and any(map(is_cache, outputs.values())):
        outputs = type(outputs)(**{key: value for key, value in outputs.items() if not is_cache(value)})
    return host_copy(outputs)
