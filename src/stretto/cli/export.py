"""`stretto export`: writes a checkpoint's evaluation weights, without running any of the user's code."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Annotated

import typer

from stretto.checkpoint.manifest import DamagedError, Manifest
from stretto.checkpoint.store import best_of
from stretto.cli.run_folder import RunDir, RunFolder
from stretto.errors import CheckpointError, safe_message
from stretto.storage import Place


def export(
    run_dir: RunDir,
    path: Annotated[str, typer.Argument(metavar="PATH", help="Where to save: a .safetensors file, or a folder.")],
    best: Annotated[bool, typer.Option("--best", help="Use the best checkpoint in place of the newest.")] = False,
    module: Annotated[str | None, typer.Option(metavar="NAME", help="Save only this submodule.")] = None,
    merge: Annotated[bool, typer.Option("--merge", help="Merge a PEFT model's adapters into its base model.")] = False,
    companion: Annotated[
        str | None, typer.Option(metavar="NAME", help="Save this companion, such as a teacher, in place of the model.")
    ] = None,
) -> None:
    """Save a run's model from its newest or best checkpoint.

    It writes the weights that evaluation uses, such as the averaged ones under EMA. If the newest checkpoint is
    damaged, it takes the one before. None of your own code is run.
    """
    folder, target = RunFolder(run_dir), Place.of(path, "PATH")
    write = partial(_export, run_dir=folder.place, target=target, module=module or "", companion=companion, merge=merge)
    from stretto.checkpoint.export import refuse_runs_own_folder
    from stretto.checkpoint.reader import ATTEMPTS, PrunedError

    refuse_runs_own_folder(target, folder.place)
    for _ in range(ATTEMPTS):
        with suppress(PrunedError):
            name = _export_first_intact(folder, write, best)
            typer.echo(safe_message(f"Exported {name} to '{target}'."))
            return
    raise CheckpointError("The run deletes its checkpoints faster than they can be read. Raise Checkpoints(keep=...).")


def _export_first_intact(folder: RunFolder, write: Callable[[Place], None], best: bool) -> str:
    """Tries the checkpoints from the newest to the oldest, or only the best. Returns the name of the one exported."""
    from stretto.checkpoint.reader import PrunedError

    with folder.reading():
        names = [best_name(folder)] if best else folder.store.names()[::-1]
    if not names:
        raise CheckpointError(f"'{folder.place}' has no checkpoint yet. Wait for one, or stop the run: it then saves.")
    for name in names:
        try:
            write(folder.store.folder / name)
        except PrunedError:
            raise
        except DamagedError as error:
            _warn(name, error)
        else:
            return name
    which = "The best checkpoint does not verify" if best else "No checkpoint verifies"
    raise CheckpointError(f"{which}, so nothing was exported. `stretto inspect` lists them all.")


def best_name(folder: RunFolder) -> str:
    if (goal := folder.goal()) is None:
        raise CheckpointError('This run keeps no best checkpoint. Leave out --best, or train with best="eval/loss".')
    metric, mode = goal
    for name in folder.store.names():  # Warn of unreadable checkpoints, since one of them may have been the best.
        try:
            Manifest.read(folder.store.folder / name)
        except (DamagedError, FileNotFoundError) as error:
            if not folder.store.is_leftover(name):
                _warn(name, error)
    if (best := best_of(folder.store.scores(metric), mode)) is None:
        raise CheckpointError(f"No checkpoint has a score for {metric} yet. Leave out --best for the newest.")
    return best


def _export(source: Place, run_dir: Place, target: Place, module: str, companion: str | None, merge: bool) -> None:
    from stretto.checkpoint.export import export_described, exportable_weights
    from stretto.checkpoint.reader import open_checkpoint
    from stretto.parallel import Channel

    with open_checkpoint(source, Channel()) as checkpoint:
        weights = exportable_weights(checkpoint, module, companion)
    export_described(target, weights, checkpoint.pretrained(companion), run_dir, module, companion, merge)


def _warn(name: str, error: Exception) -> None:
    typer.echo(safe_message(f"Warning: The checkpoint {name} is damaged: {error}."), err=True)
