"""Makes and checks a run's optimizers, and keeps them pointed at the model's parameters as those are placed."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from stretto.checkpoint.attributes import is_optimizer
from stretto.errors import ConfigError, listed, warn
from stretto.optim.closure import needs_closure
from stretto.optim.gate import held_by
from stretto.parallel import Strategy
from stretto.parallel.shards import shard_like
from stretto.run.settings import Settings

Groups = list[tuple[Optimizer, ...]]
"""The optimizers of each phase."""


def ready_optimizers(settings: Settings) -> Groups:
    """For each phase, the optimizers that the script has built itself."""
    return [() if is_factory(given) else as_optimizers(given) for given in _given_optimizers(settings)]


def all_optimizers(settings: Settings, ready: Groups, model: nn.Module) -> Groups:
    """For each phase, its optimizers. Factories are called now, because the model is complete."""
    pairs = zip(_given_optimizers(settings), ready, strict=True)
    return [make_optimizers(given, model) if is_factory(given) else made for given, made in pairs]


def distinct(groups: Groups) -> tuple[Optimizer, ...]:
    return tuple({id(optimizer): optimizer for group in groups for optimizer in group}.values())


def _given_optimizers(settings: Settings) -> list[Any]:
    return [phase.optimizers for phase in settings.phases] or [settings.optimizers]


def check_closures(groups: Groups, parallel: Strategy) -> None:
    for group in groups:
        for kind in (type(optimizer).__name__ for optimizer in group if needs_closure(optimizer)):
            if len(group) > 1:
                raise ConfigError(
                    f"{kind} runs the model again at other weights, which would change the gradients of the optimizers "
                    "beside it. Give it all the parameters, or a Phase of its own."
                )
            if parallel.sharded:
                raise ConfigError(f'{kind} needs whole parameters, which FSDP doesn\'t leave it. Pass parallel="ddp".')


def is_factory(given: Any) -> bool:
    return callable(given) and not is_optimizer(given)


def as_optimizers(given: Any) -> tuple[Optimizer, ...]:
    optimizers = () if given is None else tuple(given) if isinstance(given, (tuple, list)) else (given,)
    for optimizer in optimizers:
        if not is_optimizer(optimizer):
            raise ConfigError(
                f"optimizers takes torch optimizers, or a function that makes them from the model, not {optimizer!r}. "
                "Write, for example, optimizers=torch.optim.AdamW(model.parameters())."
            )
    for optimizer in with_modes(optimizers):
        optimizer.train()
    return optimizers


def with_modes(optimizers: Sequence[Optimizer]) -> list[Any]:
    """The schedule-free optimizers, whose `eval()` moves the weights to those to evaluate, and `train()` back."""
    return [
        optimizer
        for optimizer in optimizers
        if all(callable(getattr(optimizer, mode, None)) for mode in ("train", "eval"))
    ]


def make_optimizers(factory: Any, model: nn.Module) -> tuple[Optimizer, ...]:
    if isinstance(factory, type):
        raise ConfigError(
            f"optimizers={factory.__name__} is a class. "
            f"Write optimizers=lambda model: {factory.__name__}(model.parameters(), lr=...)."
        )
    optimizers = as_optimizers(factory(model))
    if not optimizers:
        raise ConfigError("The function given as optimizers returned none. Return an optimizer, or a list of them.")
    return optimizers


def check_coverage(phases: Sequence[Sequence[Optimizer]], names: Mapping[Tensor, str], may_change: bool) -> None:
    """Refuse optimizers that overlap in a phase, are stale or would train nothing, and warn of needless gradients.

    Args:
        may_change: Whether an algorithm may unfreeze parameters, or give them to an optimizer, during the run.
    """
    held = {parameter for optimizers in phases for parameter in _held_once(optimizers, names)}
    idle = [name for parameter, name in names.items() if parameter.requires_grad and parameter not in held]
    if idle and not held <= names.keys():
        raise ConfigError(
            f"No optimizer holds {', '.join(idle)}, while one holds parameters that are not the model's, as when a "
            "layer is replaced after the optimizer is built. Pass optimizers=lambda model: ..., or call "
            "requires_grad_(False) on what is meant to be frozen."
        )
    if not (held and idle):
        return
    if not may_change and not any(parameter.requires_grad for parameter in held):
        raise ConfigError(
            f"The optimizers hold only frozen parameters, and none of {listed(idle)}, so nothing would be learnt. This "
            "happens when adapters are added after the optimizer is built. Pass optimizers=lambda model: ..."
        )
    warn(
        f"No optimizer holds {listed(idle)}, so they stay as they are. Call requires_grad_(False) on them to save the "
        "work of their gradients. To train them too, pass optimizers=lambda model: ... over all the parameters.",
        stacklevel=6,
    )


def _held_once(optimizers: Sequence[Optimizer], names: Mapping[Tensor, str]) -> list[Tensor]:
    owners: dict[Tensor, Optimizer] = {}
    for optimizer in optimizers:
        kind = type(optimizer).__name__
        held = held_by(optimizer)
        if not any(parameter in names for parameter in held):
            raise ConfigError(
                f"{kind} holds none of the model's parameters, so nothing would be learnt. Build it after the model "
                f"is complete, or pass optimizers=lambda model: {kind}(model.parameters(), ...)."
            )
        for parameter in held:
            if parameter in owners:
                raise ConfigError(
                    f"{names.get(parameter, 'A parameter')} is held twice, by {type(owners[parameter]).__name__} and "
                    f"by {kind}, so it would be updated twice. Give each parameter to one optimizer, once."
                )
            owners[parameter] = optimizer
    return list(owners)


def rebind(optimizers: tuple[Optimizer, ...], replaced: Mapping[Tensor, Tensor]) -> None:
    """Point optimizers at the sharded parameters that have taken the place of theirs, and shard their state alike."""
    for optimizer in optimizers if replaced else ():
        for group in optimizer.param_groups:
            group["params"][:] = [replaced.get(parameter, parameter) for parameter in group["params"]]
        for old in [parameter for parameter in optimizer.state if parameter in replaced]:
            optimizer.state[replaced[old]] = {
                key: shard_like(replaced[old], value) if getattr(value, "shape", None) == old.shape else value
                for key, value in optimizer.state.pop(old).items()
            }


def move_state(optimizers: tuple[Optimizer, ...]) -> None:
    """State made before the model moved, such as Adagrad's sums, follows its parameter."""
    for optimizer in optimizers:
        stranded = (
            isinstance(value, Tensor) and value.ndim and value.device != parameter.device
            for parameter, state in optimizer.state.items()
            for value in (state.values() if isinstance(parameter, Tensor) and isinstance(state, dict) else ())
        )
        if any(stranded):
            optimizer.load_state_dict(optimizer.state_dict())


def drop_meta_state(optimizers: Sequence[Optimizer]) -> None:
    for optimizer in optimizers:
        for state in optimizer.state.values():
            for key in [key for key, value in state.items() if isinstance(value, Tensor) and value.is_meta]:
                if type(optimizer) is not torch.optim.Adagrad:
                    kind = type(optimizer).__name__
                    raise ConfigError(
                        f"{kind} made its state {key!r} on the meta device, so it has no values. Pass "
                        f"optimizers=lambda model: {kind}(model.parameters(), ...)."
                    )
                state[key] = None


def remake_adagrad_state(optimizers: Sequence[Optimizer]) -> None:
    """Make Adagrad's state again. It is the only torch optimizer that makes its state in its constructor."""
    for optimizer in (candidate for candidate in optimizers if type(candidate) is torch.optim.Adagrad):
        start = optimizer.defaults["initial_accumulator_value"]
        for parameter, state in optimizer.state.items():
            if state["sum"] is None:
                state["sum"] = torch.full_like(parameter, complex(start, start) if parameter.is_complex() else start)
            if state["step"] is None:
                state["step"] = torch.zeros((), device=parameter.device if optimizer.defaults["fused"] else "cpu")
