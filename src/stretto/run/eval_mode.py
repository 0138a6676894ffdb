"""Puts a run in the state that is evaluated, predicted with and exported, and back again to the bit."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Literal

import torch

from stretto.core.copies import Fields, TensorValues
from stretto.core.rewind import Mark, Rewind
from stretto.events import IN_EVALUATION
from stretto.integrations.packing import documents_apart
from stretto.optim.gate import held_by
from stretto.parallel import on_device
from stretto.parallel.shards import local
from stretto.run.best_weights import best_weights
from stretto.run.optimizers import with_modes
from stretto.run.run import Run
from stretto.run.spectral_norms import SpectralNorms
from stretto.seeding import GlobalGenerators, derive_seed
from stretto.storage import Place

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
