"""Runs the model once over a loader, together with the other processes. Evaluation and `predict` use it."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from typing import Any

from stretto.data import BatchSpec, Feed
from stretto.data.batch import host_copy, move
from stretto.data.rows import RowsError, join_rows
from stretto.data.samples import Collated
from stretto.errors import DataError
from stretto.integrations.transformers import is_cache
from stretto.loop.eval_speedups import Work, sped_up
from stretto.objective.splitting import Portion
from stretto.parallel import autocast
from stretto.run.feeds import open_eval_feed
from stretto.run.modes import Weights, evaluation_mode
from stretto.run.run import Run
from stretto.step.batches import Filler, check_peers_drew_alike


class Interrupted(BaseException):
    """A signal has come to some process, and all leave at the same batch. It is no failure, so it is no Exception."""


@contextmanager
def own_batches(
    run: Run,
    feed: Feed,
    together: bool,
    idle: Callable[[Any], object],
    work: Work,
    reader: str | None,
    interruptible: bool = False,
) -> Iterator[Iterator[Portion | None]]:
    """Gives this process's batches, each while it is in the State. Samples are 0 unless the loader has told them.

    It gives None where this process has no share of a batch. With `together`, all processes get equally many. Under
    FSDP a process with no share calls `idle` with a spare batch, to run the model just as the others will. The
    speed-ups are tried on `work`, and `reader` names whatever reads the model's outputs.
    """
    done = 0

    def counted() -> Iterator[Portion | None]:
        nonlocal done
        for portion in _batches(run, feed, together, idle, interruptible):
            yield portion
            done += 1

    try:
        with ExitStack() as held:
            yield sped_up(run, feed, counted(), work, reader, held)
    except Exception as error:
        error.add_note(f"Raised after {done} batch(es) of {feed.name}.")
        raise


def _batches(
    run: Run, feed: Feed, together: bool, idle: Callable[[Any], object], interruptible: bool
) -> Iterator[Portion | None]:
    current, parallel, channel, filler = run.current, run.parallel, run.parallel.channel, Filler(run.parallel)
    feed.autocast = lambda: autocast(run.saved.precision, parallel.device)
    feed.logger = run.logger
    feed.start_epoch(0)  # The same order and the same augmentation every time, so that scores compare.
    if all(channel.exchange([feed.exhausted])[0]):
        raise DataError(feed.why_empty())
    over = had_data = False
    while not over:
        batch, over = run.objective.scorable(feed.draw()), feed.exhausted
        collated, batch = (batch, batch.batch) if type(batch) is Collated else (None, batch)
        check_peers_drew_alike(batch, parallel)
        run.step.source.vocabulary.see(batch, feed)
        had_data |= batch is not None
        run.stall.advance()
        if together or parallel.sharded or interruptible:
            own = [over, batch is not None, filler.batch is None, run.context.requests.signal]
            ended, has_data, lacks_filler, signals = channel.exchange(own)
            if interruptible and any(signals):
                raise Interrupted
            over = all(ended)
            if not any(has_data):
                continue
            if parallel.sharded:
                filler.borrow(batch, has_data, lacks_filler)
        current.batch = current.outputs = current.loss = None
        if batch is not None:
            current.batch = filler.batch = move(batch, parallel.device)
            yield Portion(current.batch, batch, 0 if collated is None else len(collated.samples), collated)
            continue
        if parallel.sharded:
            idle(filler.batch)
        yield None
    # Under FSDP this also finds out whether all ran the same blocks for the last batch.
    if not any(channel.exchange([had_data])[0]):
        raise feed.all_dropped()


def predict(run: Run, loader: Any, weights: Weights, seed: int) -> list[Any]:
    """Each batch's outputs in dataset order, on every process, and on the host so that they don't fill the device."""
    results, outputs_of = [], partial(run.objective.outputs, precision=run.saved.precision)
    feed = open_eval_feed(loader, "dataloader", seed, BatchSpec(), run.parallel)
    with (
        run.step.source.vocabulary.explaining(),
        closing(feed),
        evaluation_mode(run, weights, seed),
        own_batches(run, feed, True, outputs_of, lambda batch: (outputs_of(batch), None), "predict") as portions,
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
