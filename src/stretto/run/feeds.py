"""Opens a run's loaders, and checks the run's length and intervals against them."""

from collections.abc import Mapping
from typing import Any

from stretto import cuda
from stretto.checkpoint.policy import Checkpoints, best_mode, unknown_best
from stretto.core.seeding import derive_seed
from stretto.data import BatchSpec, Feed, open_feed
from stretto.data.comparing import Sharers
from stretto.data.samples import collator_of, keeping_samples
from stretto.errors import ConfigError, DataError
from stretto.events import IN_EVALUATION
from stretto.parallel import Channel, Strategy
from stretto.parallel.strategy import Topology
from stretto.run.settings import Settings
from stretto.time import Clock, TimeUnit, parse_time


def open_share(loader: Any, name: str, seed: int, spec: BatchSpec, parallel: Strategy) -> Feed:
    place, pin = parallel.topology, cuda.is_gpu(parallel.device)
    source = keeping_samples(loader) if spec.split == "samples" else loader
    feed = open_feed(
        source,
        seed=seed,
        name=name,
        rank=place.data_rank,
        world_size=place.data_size,
        pin_memory=pin,
        device=parallel.device,
    )
    feed.collate = None if source is loader else collator_of(loader)
    compare_shares(feed, place, parallel.channel)
    return feed


def compare_shares(feed: Feed, place: Topology, channel: Channel) -> None:
    """Have the feed find out which processes hold the same data. All of them must call it."""
    if place.data_size > 1:
        feed.compare(Sharers(place.data_rank, place.data_size, lambda work: place.per_share(channel.on_each(work))))


def open_train_feed(loader: Any, seed: int, spec: BatchSpec, parallel: Strategy) -> Feed:
    feed = open_share(loader, "train_dataloader", seed, spec, parallel)
    if spec.split == "samples" and feed.collate is None:
        raise ConfigError(
            f'BatchSpec(split="samples") collates each microbatch, but train_dataloader is a {type(loader).__name__} '
            "whose batches come ready made. Pass Loader(dataset, batch_size, collate_fn=...), or a DataLoader."
        )
    return feed


def open_eval_feed(loader: Any, name: str, seed: int, spec: BatchSpec, parallel: Strategy) -> Feed:
    feed = open_share(loader, name, derive_seed(seed, "eval"), spec, parallel)
    if feed.endless:
        raise ConfigError(
            f"{name} is endless, so a pass over it would never finish. Give each source of the Mixture a Loader of its "
            'own, as in eval_dataloader={"web": Loader(...), "code": Loader(...)}.'
        )
    return feed


def open_eval_feeds(loaders: Any, seed: int, spec: BatchSpec, parallel: Strategy) -> dict[str, Feed]:
    """The feeds of one loader or of a dict of named ones, by the prefix of their results."""
    if loaders is None:
        return {}
    if not isinstance(loaders, Mapping):
        return {"eval": open_eval_feed(loaders, "eval_dataloader", seed, spec, parallel)}
    named = loaders.items()
    return {
        f"eval/{name}": open_eval_feed(given, f"eval_dataloader[{name!r}]", seed, spec, parallel)
        for name, given in named
    }


def check_times(settings: Settings, clock: Clock, feed: Feed, eval_feeds: Mapping[str, Feed], processes: int) -> None:
    """Refuse now what would otherwise fail, or silently never happen, hours into the run."""
    assert clock.max_duration is not None
    if clock.steps_per_epoch == 0:
        raise DataError(feed.why_empty())
    for eval_feed in eval_feeds.values():
        if eval_feed.steps_per_epoch == 0 and (eval_feed.shared or processes == 1):
            raise DataError(eval_feed.why_empty())
    if feed.one_shot and clock.max_duration.unit is TimeUnit.EPOCH and clock.max_duration > 1:
        raise DataError(
            f'max_duration="{clock.max_duration}" needs a second epoch, but train_dataloader is a one-shot iterator. '
            "Pass something that can be iterated again: a list, a DataLoader, or an object with __iter__."
        )
    clock.check(clock.max_duration, "max_duration", continuous=False)
    clock.check(settings.log_interval, "log_interval", continuous=False)
    feed.follow(clock)
    # With endless data, the default interval leaves the evaluation at the end of the run.
    if settings.evaluates and not (feed.endless and str(settings.eval_interval) == "1ep"):
        clock.check(settings.eval_interval, "eval_interval", continuous=False)
    if settings.run_dir is not None:
        check_saving(settings.checkpoints, clock, feed)
        losses = [f"{phase.name}/loss" for phase in settings.phases] or ["loss"]
        results = [
            f"{prefix}/{name}" for prefix in eval_feeds for name in (*losses * settings.eval_loss, *settings.metrics)
        ]
        results += [f"eval/{name}" for name in settings.evaluators]
        best = settings.checkpoints.best
        is_known = any(best == name or str(best).startswith(f"{name}/") for name in results)
        if best is not None and not is_known and not (settings.evaluates and _may_name_results(settings)):
            raise unknown_best(best, results)
        best_mode(settings.checkpoints)


def check_saving(policy: Checkpoints, clock: Clock, feed: Feed) -> None:
    for name in ("every", "keep_every"):
        if (period := getattr(policy, name)) is not None:
            clock.check(parse_time(period, f"Checkpoints.{name}"), f"Checkpoints.{name}", continuous=False)
    if policy.rollback is None:
        return
    for name, time in policy.rollback._times().items():
        clock.check(time, f"Rollback.{name}", continuous=True)
    if not feed.can_rewind:
        raise ConfigError(
            "A Rollback goes back in the data, but train_dataloader is an iterator, which can be read only once. Pass "
            "an object whose __iter__ starts again each time, or give it state_dict and load_state_dict."
        )


def _may_name_results(settings: Settings) -> bool:
    """Whether evaluation may give results that only running it will show: a loss's metrics, or what plug-ins log."""
    listed = settings.plugins
    logs = any(hasattr(callback, event.value) for callback in listed.callbacks.values() for event in IN_EVALUATION)
    logs |= any(event in algorithm.access for algorithm in listed.algorithms.values() for event in IN_EVALUATION)
    is_plain = getattr(settings.loss, "__module__", "").startswith("torch.")
    return logs or (settings.eval_dataloader is not None and settings.eval_loss and not is_plain)
