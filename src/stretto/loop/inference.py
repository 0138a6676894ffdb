"""Going once through a loader to evaluate or predict, together with the other processes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from stretto.data import Feed
from stretto.data.batch import move
from stretto.data.samples import Collated
from stretto.errors import DataError
from stretto.objective.splitting import Portion
from stretto.objective.watching import Watch, watching
from stretto.parallel import autocast
from stretto.run.run import Run
from stretto.step.batches import Filler


class Interrupted(BaseException):
    """A signal has come to some process, and all leave at the same batch. It is no failure, so it is no Exception."""


class Loaded(NamedTuple):
    """A batch that the model has taken, and what was seen of that pass if it was watched.

    Its samples are left at 0 unless the loader has told them, since a prediction needs no count.
    """

    portion: Portion
    watch: Watch | None


@contextmanager
def forward_passes(
    run: Run, feed: Feed, together: bool, is_watched: Callable[[], bool] = lambda: False, interruptible: bool = False
) -> Iterator[Iterator[Loaded | None]]:
    """Gives this process's batches, each while it and its outputs are in the State.

    With `together`, all processes get equally many: None, where one has no batch.
    """
    done = 0

    def counted() -> Iterator[Loaded | None]:
        nonlocal done
        for loaded in _passes(run, feed, together, is_watched, interruptible):
            yield loaded
            done += 1

    try:
        yield counted()
    except Exception as error:
        error.add_note(f"Raised after {done} batch(es) of {feed.name}.")
        raise


def _passes(
    run: Run, feed: Feed, together: bool, is_watched: Callable[[], bool], interruptible: bool
) -> Iterator[Loaded | None]:
    current, parallel, channel, filler = run.current, run.parallel, run.parallel.channel, Filler(run.parallel)
    feed.start_epoch(0)  # The same order and the same augmentation every time, so that scores compare.
    if all(channel.exchange([feed.exhausted])[0]):
        raise DataError(feed.why_empty())
    over = had_data = False
    while not over:
        batch, over, loaded = feed.draw(), feed.exhausted, None
        collated, batch = (batch, batch.batch) if type(batch) is Collated else (None, batch)
        had_data |= batch is not None
        if together or parallel.sharded or interruptible:
            own = [over, batch is not None, filler.batch is None, run.around.requests.signal]
            ended, has_data, lacks_filler, signals = channel.exchange(own)
            if interruptible and any(signals):
                raise Interrupted
            over = all(ended)
            if not any(has_data):
                continue
            if parallel.sharded:
                filler.borrow(batch, has_data, lacks_filler)
        current.batch = current.outputs = current.loss = None
        with autocast(run.saved.precision, parallel.device):
            if batch is not None:
                current.batch = filler.batch = move(batch, parallel.device)
                watch = Watch(current.batch) if is_watched() else None
                with watching(watch if run.objective.in_forward else None):
                    current.outputs = run.objective.forward(current.batch)
                loaded = Loaded(
                    Portion(current.batch, batch, 0 if collated is None else len(collated.samples), collated), watch
                )
            elif parallel.sharded:
                run.objective.forward(filler.batch)
        if loaded is not None or together:
            yield loaded
    # Under FSDP this also finds out whether all ran the same blocks for the last batch.
    if not any(channel.exchange([had_data])[0]):
        raise feed.all_dropped()
