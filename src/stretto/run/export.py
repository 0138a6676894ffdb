"""`Trainer.export`."""

import os
from typing import Any

from stretto.checkpoint.export import exportable_weights, write_export
from stretto.checkpoint.manifest import DamagedError
from stretto.checkpoint.policy import no_best
from stretto.checkpoint.reader import open_checkpoint
from stretto.errors import CheckpointError
from stretto.models import whole_weights
from stretto.parallel import Channel
from stretto.run.checkpointer import Checkpointer
from stretto.run.eval_mode import evaluation_mode
from stretto.run.run import Run
from stretto.storage import Place


def export(run: Run, checkpointer: Checkpointer | None, path: str | os.PathLike[str], best: bool) -> None:
    model, channel, target = run.saved.models.main, run.parallel.channel, Place.of(path, "export's path")
    if best:
        if checkpointer is None:
            raise no_best()
        source = checkpointer.best()
        channel.on_first(lambda: write_export(target, _weights_in(source), model))
        return
    run.finite.begin_once()
    with evaluation_mode(run):
        run.finite.check("weights to export")
        weights = whole_weights(model, keep=channel.rank == 0)
    channel.on_first(lambda: write_export(target, weights, model))


def _weights_in(source: Place) -> Any:
    try:
        with open_checkpoint(source, Channel()) as checkpoint:
            return exportable_weights(checkpoint)
    except DamagedError as error:
        raise CheckpointError(
            f"The best checkpoint, '{source}', is damaged: {error}. Restore it from a backup, or leave out best=True."
        ) from None
