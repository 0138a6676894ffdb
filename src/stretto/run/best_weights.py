"""The best checkpoint's weights, for evaluation, prediction and export, which leave the training weights alone."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from stretto.checkpoint.manifest import DamagedError
from stretto.checkpoint.reader import Checkpoint, open_checkpoint
from stretto.checkpoint.weights import check_weights, weights_replaced
from stretto.errors import CheckpointError
from stretto.models import Models
from stretto.modules import plain_weights
from stretto.parallel import Channel
from stretto.storage import Place


@contextmanager
def open_best(source: Place, channel: Channel) -> Iterator[Checkpoint]:
    try:
        with open_checkpoint(source, channel) as checkpoint:
            yield checkpoint
    except DamagedError as error:
        raise CheckpointError(
            f"The best checkpoint, '{source}', is damaged: {error}. Restore it from a backup, or do without the best."
        ) from None


@contextmanager
def best_weights(source: Place, models: Models, channel: Channel) -> Iterator[None]:
    """Load a checkpoint's evaluation weights inside the block, into the model, the loss and the companions."""
    with ExitStack() as held:
        with open_best(source, channel) as checkpoint:
            tensors = {name: plain_weights(module) for name, module in models.items()}
            stored = {"": checkpoint.read(checkpoint.evaluation_part, tensors.pop(""))}
            for name in tensors:
                stored[name] = checkpoint.read_module(name, tensors[name])
        for name, module in models.items():
            if (weights := stored.pop(name)) is not None:
                held.enter_context(weights_replaced(module, check_weights(module, weights, source)))
        del weights
        yield
