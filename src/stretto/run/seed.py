"""The seed of a run that was given none: that of the run which it carries on, or else the script's."""

from contextlib import suppress

from stretto.checkpoint.manifest import MANIFEST, DamagedError
from stretto.checkpoint.owner import Owner
from stretto.checkpoint.reader import locate, read_settings
from stretto.checkpoint.store import CheckpointStore
from stretto.run.settings import Settings
from stretto.storage import Place


def choose_seed(settings: Settings, owner: Owner | None) -> int:
    """Call it on the first process. The data is opened under the seed, so it is needed before anything is restored."""
    seed = None
    if owner is not None:
        seed = stored_seed(owner.folder)
        if seed is None:  # A requeued job may follow one that had yet to save.
            seed = owner.latest_settings().get("seed")
    if seed is None and settings.checkpoints.start_from is not None:
        seed = _seed_of_branch(Place.of(settings.checkpoints.start_from, "start_from"))
    return settings.seed if seed is None else seed


def stored_seed(run_dir: Place) -> int | None:
    """The seed of the run's newest checkpoint, if it has any."""
    with run_dir.explaining(f"The checkpoints in '{run_dir / 'checkpoints'}' can't be listed or read"):
        return _newest_seed(CheckpointStore(run_dir / "checkpoints"))


def _seed_of_branch(start_from: Place) -> int | None:
    if (place := locate(start_from)) is None:
        return None
    with place.explaining(f"The run at start_from='{start_from}' can't be read"):
        return _seed_in(place) if (start_from / MANIFEST).is_file() else _newest_seed(CheckpointStore(place.parent))


def _newest_seed(store: CheckpointStore) -> int | None:
    seeds = (_seed_in(store.folder / name) for name in reversed(store.names()))
    return next((seed for seed in seeds if seed is not None), None)


def _seed_in(checkpoint: Place) -> int | None:
    with suppress(DamagedError, FileNotFoundError):  # Restoring the run reports these.
        return read_settings(checkpoint).get("seed")
    return None
