"""Opening a run's loaders, and checking its length and intervals against them."""

from collections.abc import Mapping
from typing import Any

from stretto.checkpoint.policy import unknown_best
from stretto.data import Feed, open_feed
from stretto.errors import DataError
from stretto.parallel import Strategy
from stretto.run.settings import Settings
from stretto.seeding import derive_seed
from stretto.time import Clock, TimeUnit, parse_time


def open_share(loader: Any, name: str, seed: int, parallel: Strategy) -> Feed:
    place, pin = parallel.topology, parallel.device.type == "cuda"
    return open_feed(loader, seed=seed, name=name, rank=place.data_rank, world_size=place.data_size, pin_memory=pin)


def open_eval_feed(loader: Any, name: str, seed: int, parallel: Strategy) -> Feed:
    return open_share(loader, name, derive_seed(seed, "eval"), parallel)


def open_eval_feeds(loaders: Any, seed: int, parallel: Strategy) -> dict[str, Feed]:
    """The feeds of one loader or of a dict of named ones, by the prefix of their results."""
    if loaders is None:
        return {}
    if not isinstance(loaders, Mapping):
        return {"eval": open_eval_feed(loaders, "eval_dataloader", seed, parallel)}
    named = loaders.items()
    return {f"eval/{name}": open_eval_feed(each, f"eval_dataloader[{name!r}]", seed, parallel) for name, each in named}


def check_times(settings: Settings, clock: Clock, feed: Feed, eval_feeds: Mapping[str, Feed], processes: int) -> None:
    """Refuse now what would otherwise fail, or silently never happen, hours into the run."""
    assert clock.max_duration is not None
    if clock.steps_per_epoch == 0:
        raise DataError(feed.why_empty())
    for each in eval_feeds.values():
        if each.steps_per_epoch == 0 and (each.shared or processes == 1):
            raise DataError(each.why_empty())
    if feed.one_shot and clock.max_duration.unit is TimeUnit.EPOCH and clock.max_duration > 1:
        raise DataError(
            f'max_duration="{clock.max_duration}" needs a second epoch, but train_dataloader is a one-shot iterator. '
            "Pass something that can be iterated again: a list, a DataLoader, or an object with __iter__."
        )
    clock.check(clock.max_duration, "max_duration", continuous=False)
    clock.check(settings.log_interval, "log_interval", continuous=False)
    if eval_feeds:
        clock.check(settings.eval_interval, "eval_interval", continuous=False)
    if settings.run_dir is not None:
        clock.check(parse_time(settings.checkpoints.every, "Checkpoints.every"), "Checkpoints.every", continuous=False)
        results = [f"{prefix}/{name}" for prefix in eval_feeds for name in ("loss", *settings.metrics)]
        best = settings.checkpoints.best
        if best is not None and not any(best == name or best.startswith(f"{name}/") for name in results):
            raise unknown_best(best, results)
