"""`Trainer.export`, and the files that a run stores for `stretto export`."""

import os
from typing import Any, Literal

from stretto.checkpoint.export import (
    check_companion,
    export_model,
    exportable_weights,
    library_models,
    model_files_folder,
    refuse_runs_own_folder,
    tokenizer_folder,
    within,
)
from stretto.checkpoint.policy import no_best
from stretto.checkpoint.saved_folder import store_files, stored_files
from stretto.core.modules import submodule
from stretto.errors import ConfigError, warn
from stretto.integrations.peft import check_mergeable
from stretto.integrations.transformers import tokenizer_files
from stretto.models import whole_weights
from stretto.parallel import Channel
from stretto.run.checkpointer import Checkpointer
from stretto.run.evaluation_mode import evaluation_mode, open_best
from stretto.run.run import Run
from stretto.run.saving import trained_names
from stretto.storage import Place, is_read_only
from stretto.torch_private.modules import plain_name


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
    companion: str | None,
    merge: bool,
) -> None:
    channel, target = run.parallel.channel, Place.of(path, "export's path")
    refuse_runs_own_folder(target, run.settings.run_dir)
    models = run.saved.models
    if companion is not None:
        check_companion(companion, models.companions)
    model = submodule(models.main if companion is None else models.companions[companion], module)
    if merge:
        check_mergeable(model)
    trained = within(plain_name(module or ""), trained_names(run, companion))

    def write(weights: Any) -> None:
        export_model(target, weights, model, trained, _tokenizer_files(run), merge)

    if best:
        source = _best(checkpointer)
        channel.on_first(lambda: write(_weights_in(source, module, companion)))
        return
    run.finite.begin_once()
    with evaluation_mode(run):
        run.finite.check("weights to export")
        weights = whole_weights(model, keep=channel.rank == 0)
    channel.on_first(lambda: write(weights))


def store_export_files(run: Run, run_dir: Place) -> None:
    """Store once what every export needs beside a checkpoint. A resumed run with no tokenizer keeps the stored one."""

    def store() -> None:
        tokenizer, models = _given_tokenizer(run), run.saved.models
        stored = {
            model_files_folder(run_dir, name, companion): files
            for companion, root in ((None, models.main), *models.companions.items())
            for name, module, adapter in library_models(root)
            if (files := adapter.lasting_files(module))
        }
        if tokenizer is not None or run.state.step == 0:
            stored[tokenizer_folder(run_dir)] = tokenizer or {}
        with run_dir.explaining(f"The files for exports can't be stored in '{run_dir}'"):
            try:
                for folder, files in stored.items():
                    store_files(folder, files)
            except OSError as error:
                if not (run.finished and is_read_only(error)):  # A finished run has nothing else to write.
                    raise
                warn(
                    f"The finished run in '{run_dir}' is read-only, so the script's tokenizer and model files were not "
                    "stored. Trainer.export uses the script's, but stretto export has only those that the folder holds."
                )

    run.parallel.channel.on_first(store)


def _given_tokenizer(run: Run) -> dict[str, bytes] | None:
    """The files of the script's tokenizer, or else of the one that came with `start_from`."""
    return run.inherited_tokenizer if run.settings.tokenizer is None else tokenizer_files(run.settings.tokenizer)


def _tokenizer_files(run: Run) -> dict[str, bytes]:
    tokenizer, run_dir = _given_tokenizer(run), run.settings.run_dir
    if tokenizer is not None:
        return tokenizer
    if run_dir is None:
        return {}
    with run_dir.explaining(f"'{run_dir}' can't be read"):
        return stored_files(tokenizer_folder(run_dir))


def _best(checkpointer: Checkpointer | None) -> Place:
    if checkpointer is None:
        raise no_best()
    return checkpointer.best()


def _weights_in(source: Place, module: str | None, companion: str | None) -> Any:
    with open_best(source, Channel()) as checkpoint:
        return exportable_weights(checkpoint, module, companion)
