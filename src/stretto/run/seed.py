"""The seed of a run that was given none: that of the run which it carries on, or else the script's."""

from contextlib import suppress
from typing import Any

from stretto.checkpoint.manifest import MANIFEST, DamagedError, read_settings
from stretto.checkpoint.owner import FolderOwner
from stretto.checkpoint.reader import locate
from stretto.checkpoint.store import CheckpointStore
from stretto.run.settings import Settings
from stretto.storage import Place


def choose_seed(settings: Settings, owner: FolderOwner | None) -> tuple[int, bool]:
    """The seed, and whether the script set it.

    Call it on the first process. The data is opened under the seed, so it is needed before anything is restored.
    """
    stored: dict[str, Any] = {}
    if owner is not None:  # A requeued job may follow one that had yet to save.
        stored = _stored_settings(owner.folder) or dict(owner.latest_settings())
    if not stored and settings.checkpoints.start_from is not None:
        stored = _settings_of_branch(Place.of(settings.checkpoints.start_from, "start_from"))
    was_from_script = bool(stored.get("seed_from_script"))
    trains = settings.optimizers is not None or bool(settings.phases)
    # If the script has set another seed than it did then, that is a changed setting, which the resume refuses.
    if "seed" not in stored or (was_from_script and settings.seed_from_script and trains):
        return settings.seed, settings.seed_from_script
    return stored["seed"], was_from_script


def stored_seed(run_dir: Place) -> int | None:
    """The seed of the run's newest checkpoint, if it has any."""
    return _stored_settings(run_dir).get("seed")


def _stored_settings(run_dir: Place) -> dict[str, Any]:
    with run_dir.explaining(f"The checkpoints in '{run_dir / 'checkpoints'}' can't be listed or read"):
        return CheckpointStore(run_dir / "checkpoints").newest_settings()


def _settings_of_branch(start_from: Place) -> dict[str, Any]:
    if (place := locate(start_from)) is None:
        return {}
    with place.explaining(f"The run at start_from='{start_from}' can't be read"):
        is_checkpoint = (start_from / MANIFEST).is_file()
        return _settings_in(place) if is_checkpoint else CheckpointStore(place.parent).newest_settings()


def _settings_in(checkpoint: Place) -> dict[str, Any]:
    with suppress(DamagedError, FileNotFoundError):  # Restoring the run reports these.
        return read_settings(checkpoint)
    return {}
