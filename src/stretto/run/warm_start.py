"""Begins a run from a checkpoint or an export that is not its own."""

from stretto.checkpoint import Checkpoints
from stretto.checkpoint.export import read_export, tokenizer_folder
from stretto.checkpoint.manifest import DamagedError
from stretto.checkpoint.reader import locate, open_newest
from stretto.checkpoint.saved_folder import stored_files
from stretto.checkpoint.store import CheckpointStore
from stretto.checkpoint.weights import check_weights, load_weights
from stretto.errors import CheckpointError
from stretto.modules import plain_weights
from stretto.run.run import Run
from stretto.run.saving import restore
from stretto.storage import Place


def warm_start(run: Run, policy: Checkpoints) -> Place | None:
    """Act on `start_from` or `weights_from`. Returns the checkpoint that the run now continues, if it does."""
    model, channel = run.saved.models.main, run.parallel.channel
    argument = "start_from" if policy.start_from is not None else "weights_from"
    if getattr(policy, argument) is None:
        return None
    given = Place.of(getattr(policy, argument), argument)
    place, tensors = channel.on_first(lambda: locate(given)), plain_weights(model)
    if place is None and argument == "start_from":
        raise CheckpointError(
            f"There is no checkpoint at start_from='{given}'. Name a checkpoint folder or a run_dir; for an export, "
            "use weights_from."
        )
    if place is None:
        load_weights(model, check_weights(model, read_export(given, model, channel, run.meta.tensors), given))
        return None
    try:
        with open_newest(given, place, channel) as checkpoint:
            place = checkpoint.place
            if argument == "weights_from":
                weights = checkpoint.read(checkpoint.evaluation_part, tensors, run.meta.tensors)
                load_weights(model, check_weights(model, weights, place))
                return None
            restore(run, checkpoint, policy.allow_changes, policy.reset)
    except DamagedError as error:
        raise CheckpointError(f"{argument}='{place}' is damaged: {error}. Name another checkpoint.") from None
    store = CheckpointStore(place.parent)
    with place.explaining(f"The run at start_from='{given}' can't be read"):
        if "data" not in policy.reset:
            run.step.source.skips = channel.on_first(store.history).skips
        if run.settings.tokenizer is None and (run_dir := store.run_dir) is not None:
            run.inherited_tokenizer = channel.on_first(lambda: stored_files(tokenizer_folder(run_dir)))
    run.trouble.load_state_dict(None)  # The steps that it could go back to are the other run's.
    if run.files is not None:
        run.files.length = 0
    return place
