"""Going once through a loader to evaluate or predict, together with the other processes."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from stretto.data import Feed
from stretto.data.batch import move
from stretto.errors import DataError
from stretto.parallel import autocast
from stretto.run.run import Run
from stretto.step.batches import Filler


@contextmanager
def forward_passes(run: Run, feed: Feed, together: bool) -> Iterator[Iterator[Any]]:
    """Gives this process's batches as they were loaded, each while it and its outputs are in the State.

    With `together`, all processes get equally many: None, where one has no batch.
    """
    done = 0

    def counted() -> Iterator[Any]:
        nonlocal done
        for loaded in _passes(run, feed, together):
            yield loaded
            done += 1

    try:
        yield counted()
    except Exception as error:
        error.add_note(f"Raised after {done} batch(es) of {feed.name}.")
        raise


def _passes(run: Run, feed: Feed, together: bool) -> Iterator[Any]:
    current, parallel, channel, filler = run.current, run.parallel, run.parallel.channel, Filler(run.parallel)
    feed.start_epoch(0)  # The same order and the same augmentation every time, so that scores compare.
    if all(channel.exchange([feed.exhausted])[0]):
        raise DataError(feed.why_empty())
    over = False
    while not over:
        loaded = feed.draw()
        over = feed.exhausted
        if together or parallel.sharded:
            ended, has_data, lacks_filler = channel.exchange([over, loaded is not None, filler.batch is None])
            over = all(ended)
            if parallel.sharded:
                filler.borrow(loaded, has_data, lacks_filler)
        current.batch = current.outputs = current.loss = None
        with autocast(run.saved.precision, parallel.device):
            if loaded is not None:
                current.batch = filler.batch = move(loaded, parallel.device)
                current.outputs = run.objective.forward(current.batch)
            elif parallel.sharded:
                run.objective.forward(filler.batch)
        if loaded is not None or together:
            yield loaded
    if parallel.sharded:
        channel.exchange([])  # It finds out whether all ran the same blocks for the last batch.
