"""Puts a run in the state that is evaluated, predicted with and exported, and back again to the bit."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import nn

from stretto.optim.gate import held_by
from stretto.parallel import on_device
from stretto.parallel.shards import local
from stretto.run.optimizers import with_modes
from stretto.run.run import Run
from stretto.seeding import GlobalGenerators, derive_seed


def has_eval_weights(run: Run) -> bool:
    """Whether an algorithm or an optimizer evaluates other weights than it trains."""
    return run.plugins.has_eval_weights or bool(with_modes(run.saved.optimizers))


@contextmanager
def evaluation_mode(run: Run) -> Iterator[None]:
    """The evaluation weights, eval mode, no gradients, and a random stream of its own."""
    saved, parallel = run.saved, run.parallel
    seed = derive_seed(run.settings.seed, "eval", parallel.topology.data_rank)
    with ExitStack() as held:
        held.enter_context(run.snapshots.owned())
        held.enter_context(parallel.reporting_failures())
        held.enter_context(on_device(parallel.device))
        held.enter_context(GlobalGenerators(parallel.device).seeded(seed))
        held.enter_context(torch.no_grad())
        for name in ("batch", "outputs", "loss"):
            held.callback(setattr, run.current, name, getattr(run.current, name))
        if has_eval_weights(run):
            held.callback(setattr, run.snapshots, "unsettled", run.snapshots.unsettled)
            run.snapshots.unsettled = "while the evaluation weights are in the model"
            for optimizer in with_modes(saved.optimizers):
                held.enter_context(_in_eval_mode(optimizer))
        held.enter_context(run.plugins.eval_weights())
        held.callback(parallel.release)
        for root in saved.models.values():
            held.callback(_restore_modes, {module: module.training for module in root.modules()})
            root.eval()
        yield


@contextmanager
def _in_eval_mode(optimizer: Any) -> Iterator[None]:
    """The weights come back to the bit, which the optimizer's own round trip doesn't promise."""
    held = [local(parameter).detach() for parameter in held_by(optimizer)]
    own = [weight.clone() for weight in held]
    optimizer.eval()
    try:
        yield
    finally:
        optimizer.train()
        for weight, before in zip(held, own, strict=True):
            weight.copy_(before)


def _restore_modes(modes: Mapping[nn.Module, bool]) -> None:
    for module, training in modes.items():  # Parents first, and through train(), which a module may override.
        if module.training != training:
            module.train(training)
