"""`Trainer.export`."""

import os
from typing import Any, Literal

from stretto.checkpoint.export import exportable_weights, write_export
from stretto.checkpoint.merging import check_mergeable
from stretto.checkpoint.policy import no_best
from stretto.errors import ConfigError
from stretto.models import whole_weights
from stretto.modules import submodule
from stretto.parallel import Channel
from stretto.run.best_weights import open_best
from stretto.run.checkpointer import Checkpointer
from stretto.run.eval_mode import evaluation_mode
from stretto.run.run import Run
from stretto.storage import Place


def chosen_weights(weights: Any, checkpointer: Checkpointer | None) -> Place | Literal["raw"] | None:
    """What `weights=` asks for, as `evaluation_mode` takes it."""
    if weights is None:
        return None
    if not isinstance(weights, str) or weights not in ("best", "raw"):
        raise ConfigError(f'weights takes "best", "raw", or None for the evaluation weights, not {weights!r:.60}.')
    return "raw" if weights == "raw" else _best(checkpointer)


def export(
    run: Run,
    checkpointer: Checkpointer | None,
    path: str | os.PathLike[str],
    best: bool,
    module: str | None,
    merge: bool,
) -> None:
    channel, target = run.parallel.channel, Place.of(path, "export's path")
    model = submodule(run.saved.models.main, module)
    if merge:
        check_mergeable(model)
    if best:
        source = _best(checkpointer)
        channel.on_first(lambda: write_export(target, _weights_in(source, module), model, merge=merge))
        return
    run.finite.begin_once()
    with evaluation_mode(run):
        run.finite.check("weights to export")
        weights = whole_weights(model, keep=channel.rank == 0)
    channel.on_first(lambda: write_export(target, weights, model, merge=merge))


def _best(checkpointer: Checkpointer | None) -> Place:
    if checkpointer is None:
        raise no_best()
    return checkpointer.best()


def _weights_in(source: Place, module: str | None) -> Any:
    with open_best(source, Channel()) as checkpoint:
        return exportable_weights(checkpoint, module)
