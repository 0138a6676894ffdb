"""`stretto export`: a checkpoint's evaluation weights, with none of the user's code."""

from contextlib import suppress
from typing import Annotated, NamedTuple

import typer

from stretto.checkpoint.manifest import DamagedError, Manifest
from stretto.checkpoint.store import best_of
from stretto.cli.inspect import RunDir
from stretto.cli.run_folder import RunFolder
from stretto.errors import CheckpointError, safe_message
from stretto.storage import Place


class _Order(NamedTuple):
    run_dir: Place
    target: Place
    module: str
    merge: bool


def export(
    run_dir: RunDir,
    path: Annotated[str, typer.Argument(metavar="PATH", help="A file that ends in .safetensors, or a folder.")],
    best: Annotated[bool, typer.Option("--best", help="Take the best checkpoint, and not the newest.")] = False,
    module: Annotated[str | None, typer.Option(metavar="NAME", help="Write only this submodule.")] = None,
    merge: Annotated[bool, typer.Option("--merge", help="Fold a PEFT model's adapters into their base.")] = False,
) -> None:
    """Write the evaluation weights of a run's newest checkpoint that verifies."""
    folder = RunFolder(run_dir)
    order = _Order(folder.place, Place.of(path, "PATH"), module or "", merge)
    from stretto.checkpoint.reader import ATTEMPTS, PrunedError

    for _ in range(ATTEMPTS):
        with suppress(PrunedError):
            return _export_first_whole(folder, order, best)
    raise CheckpointError("The run deletes its checkpoints faster than they can be read. Raise Checkpoints(keep=...).")


def _export_first_whole(folder: RunFolder, order: _Order, best: bool) -> None:
    from stretto.checkpoint.reader import PrunedError

    with folder.reading():
        names = [_best_name(folder)] if best else folder.store.names()[::-1]
    if not names:
        raise CheckpointError(f"'{folder.place}' has no checkpoint yet. Wait for one, or stop the run: it then saves.")
    for name in names:
        try:
            _export(folder.store.folder / name, order)
        except PrunedError:
            raise
        except DamagedError as error:
            _warn(name, error)
        else:
            typer.echo(safe_message(f"Exported {name} to '{order.target}'."))
            return
    which = "The best checkpoint does not verify" if best else "No checkpoint verifies"
    raise CheckpointError(f"{which}, so nothing was exported. `stretto inspect` lists them all.")


def _best_name(folder: RunFolder) -> str:
    if (policy := folder.best_policy()) is None:
        raise CheckpointError('This run keeps no best checkpoint. Leave out --best, or train with best="eval/loss".')
    metric, mode = policy
    for name in folder.store.names():  # One with no readable score may have been the best.
        try:
            Manifest.read(folder.store.folder / name)
        except (DamagedError, FileNotFoundError) as error:
            if not folder.store.is_leftover(name):
                _warn(name, error)
    if (best := best_of(folder.store.scores(metric), mode)) is None:
        raise CheckpointError(f"No checkpoint has a score for {metric} yet. Leave out --best for the newest.")
    return best


def _export(source: Place, order: _Order) -> None:
    from stretto.checkpoint.descriptions import description_in
    from stretto.checkpoint.export import export_described, exportable_weights
    from stretto.checkpoint.reader import open_checkpoint
    from stretto.integrations.merging import no_adapter
    from stretto.parallel import Channel

    with open_checkpoint(source, Channel()) as checkpoint:
        weights = exportable_weights(checkpoint, order.module)
    adapted = [name for name, described in checkpoint.pretrained.items() if "adapters" in described]
    if order.merge and order.module not in adapted:
        raise no_adapter(adapted[0] if adapted else None)
    description = description_in(checkpoint, order.module, weights)
    export_described(order.target, weights, description, order.run_dir, order.module, order.merge)


def _warn(name: str, error: Exception) -> None:
    typer.echo(safe_message(f"Warning: The checkpoint {name} is damaged: {error}."), err=True)
