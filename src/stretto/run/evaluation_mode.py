"""Puts a run's modules in eval mode, with their evaluation weights."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.parametrize import ParametrizationList
from torch.nn.utils.spectral_norm import SpectralNorm

from stretto.checkpoint.manifest import DamagedError
from stretto.checkpoint.reader import Checkpoint, open_checkpoint
from stretto.checkpoint.weights import check_weights, weights_replaced
from stretto.core.checksums import checksums
from stretto.core.copies import Fields, TensorValues
from stretto.core.modules import plain_weights
from stretto.core.rewind import Mark, Rewind
from stretto.core.seeding import GlobalGenerators, derive_seed
from stretto.errors import CheckpointError
from stretto.events import IN_EVALUATION
from stretto.integrations.packing import documents_apart
from stretto.models import Models
from stretto.optim.gate import held_by
from stretto.parallel import Channel, autocast, on_device
from stretto.parallel.shards import local, whole
from stretto.run.optimizers import with_modes
from stretto.run.run import Run
from stretto.storage import Place
from stretto.torch_private.modules import forward_pre_hooks, spectral_norm_parts

Weights = Place | Literal["raw"] | None
"""Those of the checkpoint at this place, the model's as they are, or the run's evaluation weights."""


def has_eval_weights(run: Run) -> bool:
    """Whether an algorithm or an optimizer evaluates other weights than it trains."""
    return run.plugins.has_eval_weights or bool(with_modes(run.saved.optimizers))


@contextmanager
def evaluation_mode(run: Run, weights: Weights = None, seed: int | None = None) -> Iterator[Mark]:
    """The evaluation weights, eval mode, no gradients, a random stream of its own, and no trace in the model.

    It gives the mark that the model is restored to afterwards.
    """
    saved, parallel = run.saved, run.parallel
    seed = derive_seed(run.settings.seed if seed is None else seed, "eval", parallel.topology.data_rank)
    with ExitStack() as held:
        held.enter_context(run.snapshots.owned())
        held.enter_context(parallel.reporting_failures())
        held.enter_context(on_device(parallel.device))
        held.enter_context(GlobalGenerators(parallel.device).seeded(seed))
        held.enter_context(torch.no_grad())
        held.callback(Fields(run.current, "batch", "outputs", "loss").restore)
        if isinstance(weights, Place) or (weights is None and has_eval_weights(run)):
            held.callback(setattr, run.snapshots, "unsettled", run.snapshots.unsettled)
            run.snapshots.unsettled = "while the evaluation weights are in the model"
            parallel.release()
            held.enter_context(
                _swapped(run) if weights is None else best_weights(weights, saved.models, parallel.channel)
            )
        held.callback(parallel.release)
        # What an algorithm has declared that it writes there is meant to last.
        keeps = bool(run.plugins.plan.writers(IN_EVALUATION, "buffers"))
        mark = Rewind(saved.models.values(), buffers="keep" if keeps else "in place", attributes=not keeps).mark()
        held.callback(mark.restore)
        with autocast(saved.precision, parallel.device):
            held.enter_context(documents_apart(saved.models.values()))
        for root in saved.models.values():
            root.eval()
        yield mark


@contextmanager
def _swapped(run: Run) -> Iterator[None]:
    # Both look at the weights, so they are made before anything moves them.
    norms, swap = SpectralNorms(run.saved.models.main), run.plugins.eval_weights()
    with ExitStack() as held:
        for optimizer in with_modes(run.saved.optimizers):
            held.enter_context(_in_eval_mode(optimizer))
        held.enter_context(swap)
        held.enter_context(norms.refitted())
        yield


@contextmanager
def _in_eval_mode(optimizer: Any) -> Iterator[None]:
    """The weights come back to the bit, which the optimizer's own round trip doesn't promise."""
    weights = TensorValues([local(parameter).detach() for parameter in held_by(optimizer)])
    weights.save()
    optimizer.eval()
    try:
        yield
    finally:
        optimizer.train()
        weights.restore(resized=False)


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


_MOST_ITERATIONS = 100
_TOLERANCE = 1e-5


class _Layer(NamedTuple):
    matrix: Tensor
    left: Tensor
    right: Tensor


class SpectralNorms:
    """Takes note of a model's normalised weights. In eval mode torch divides them by what old singular vectors give."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._before = checksums(layer.matrix for layer in _layers(model))

    @contextmanager
    def refitted(self) -> Iterator[None]:
        """Inside the block, each layer whose weight has changed gets the singular vectors of its new weight."""
        with ExitStack() as held:
            present = checksums(layer.matrix for layer in _layers(self._model))
            for layer, before, now in zip(_layers(self._model), self._before, present, strict=False):
                if now != before:
                    for vector in (layer.left, layer.right):
                        held.callback(vector.copy_, vector.clone())
                    _iterate(layer)
            yield


def _iterate(layer: _Layer) -> None:
    wide = torch.promote_types(layer.matrix.dtype, torch.float32)
    matrix, left, largest = layer.matrix.to(wide), layer.left.to(wide), 0.0
    for _ in range(_MOST_ITERATIONS):
        right = F.normalize(matrix.H @ left, dim=0)
        image = matrix @ right
        left, earlier, largest = F.normalize(image, dim=0), largest, float(image.norm())
        if largest - earlier <= _TOLERANCE * largest:
            break
    layer.left.copy_(left)
    layer.right.copy_(right)


def _layers(model: nn.Module) -> Iterator[_Layer]:
    """Those of both of torch's `spectral_norm`s. Under FSDP every process must go through them."""
    for module in model.modules():
        for hook in forward_pre_hooks(module):
            if isinstance(hook, SpectralNorm):
                weight, left, right = (getattr(module, f"{hook.name}_{part}") for part in ("orig", "u", "v"))
                yield _Layer(hook.reshape_weight_to_matrix(whole(weight)), left, right)
        if isinstance(module, ParametrizationList) and module.is_tensor and module.original.ndim > 1:
            parts = spectral_norm_parts(module[0])
            if parts is not None:
                to_matrix, left, right = parts
                yield _Layer(to_matrix(whole(module.original)), left, right)
