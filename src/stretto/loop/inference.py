"""Runs the model once over a loader, together with the other processes. Evaluation and prediction use it."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import Any

from stretto.data import Feed
from stretto.data.batch import describe, move
from stretto.data.samples import Collated
from stretto.errors import DataError
from stretto.loop.eval_speedups import SpedUp, Work
from stretto.objective.splitting import Portion
from stretto.parallel import autocast
from stretto.run.run import Run
from stretto.step.batches import Filler, check_peers_drew_alike
from stretto.time import Time, TimeUnit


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
    limit: Time | None = None,
) -> Iterator[SpedUp]:
    """Gives this process's batches, each while it is in the State. Samples are 0 unless the loader has told them.

    It gives None where this process has no share of a batch. With `together`, all processes get equally many. Under
    FSDP a process with no share calls `idle` with a spare batch, to run the model just as the others will. The
    speed-ups are tried on `work`, and `reader` names whatever reads the model's outputs. The last batch is the one
    that reaches the `limit`, which counts the batches, samples or tokens of all the processes together.
    """
    done = 0

    def counted() -> Iterator[Portion | None]:
        nonlocal done
        for portion in _batches(run, feed, together, idle, interruptible, limit):
            yield portion
            done += 1

    try:
        with closing(SpedUp(run, feed, counted(), work, reader)) as portions:
            yield portions
    except Exception as error:
        error.add_note(f"Raised after {done} batch(es) of {feed.name}.")
        raise


def _batches(
    run: Run, feed: Feed, together: bool, idle: Callable[[Any], object], interruptible: bool, limit: Time | None
) -> Iterator[Portion | None]:
    current, parallel, channel, filler = run.current, run.parallel, run.parallel.channel, Filler(run.parallel)
    feed.autocast = lambda: autocast(run.saved.precision, parallel.device)
    feed.logger = run.logger
    feed.start_epoch(0)  # The same order and the same augmentation every time, so that scores compare.
    if all(channel.exchange([feed.exhausted])[0]):
        raise DataError(feed.why_empty())
    over, had_data, done = False, False, 0.0
    while not over:
        batch, over = run.objective.scorable(feed.draw()), feed.exhausted
        collated, batch = (batch, batch.batch) if type(batch) is Collated else (None, batch)
        check_peers_drew_alike(batch, parallel)
        run.step.source.vocabulary.see(batch, feed)
        had_data |= batch is not None
        run.stall.advance()
        if together or parallel.sharded or interruptible or limit is not None:
            amount = 0 if limit is None or batch is None else _amount(run, batch, collated, limit)
            own = [over, batch is not None, filler.batch is None, run.context.requests.signal, amount]
            ended, has_data, lacks_filler, signals, amounts = channel.exchange(own)
            if interruptible and any(signals):
                raise Interrupted
            over = all(ended)
            if limit is not None:
                done += max(amounts) if limit.unit is TimeUnit.BATCH else sum(parallel.topology.per_share(amounts))
                over |= done >= limit.value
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


def _amount(run: Run, batch: Any, collated: Collated | None, limit: Time) -> int:
    """The size of this process's share of a batch, in the limit's unit."""
    if limit.unit is TimeUnit.BATCH:
        return 1
    if limit.unit is TimeUnit.SAMPLE:
        return run.objective.loaded_samples(batch) if collated is None else len(collated.samples)
    if (tokens := run.objective.count_tokens(batch)) is None:
        raise DataError(
            f"eval_limit counts tokens, but the batch, {describe(batch)}, has no attention_mask, input_ids or integer "
            "inputs. Use another unit, or pass batch_spec=BatchSpec(count_tokens=lambda batch: ...)."
        )
    return tokens
