"""Makes the phases of a run's step, each with its objective and its optimizers, from what the script gives."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from stretto.checkpoint.attributes import is_optimizer
from stretto.core.modules import entry_points
from stretto.errors import ConfigError, listed, warn
from stretto.models import Models
from stretto.objective.objective import FunctionObjective, Objective
from stretto.optim.closure import needs_closure
from stretto.optim.gate import held_by
from stretto.parallel import Strategy, shards
from stretto.parallel.shards import shard_like
from stretto.phase import Phase
from stretto.plugins.views import read_only_view
from stretto.run.settings import Settings
from stretto.state import State
from stretto.step.compiled import Calls
from stretto.step.phases import StepPhase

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


def make_objectives(settings: Settings, plain: Objective, state: State, parallel: Strategy) -> list[Objective]:
    """Make each phase's objective. `plain` calls the model on the inputs, and takes the `loss`."""
    view = read_only_view(state, parallel, "An objective")
    return [FunctionObjective(function, plain, view) for function in settings.objectives] or [plain]


def make_phases(
    given: Sequence[Phase], objectives: Sequence[Objective], groups: Groups, calls: Callable[[Objective], Calls]
) -> list[StepPhase]:
    turns: list[tuple[Any, ...]] = [(phase.name, phase.every, phase.start) for phase in given] or [(None, None, None)]
    return [
        StepPhase(objective, calls(objective), optimizers, *turn)
        for objective, optimizers, turn in zip(objectives, groups, turns, strict=True)
    ]


def describe_phases(given: Sequence[Phase], groups: Groups) -> list[dict[str, Any]]:
    places = {id(optimizer): place for place, optimizer in enumerate(distinct(groups))}
    return [
        {
            "name": phase.name,
            "every": str(phase.every),
            "start": None if phase.start is None else str(phase.start),
            "optimizers": [places[id(optimizer)] for optimizer in group],
        }
        for phase, group in zip(given, groups, strict=False)
    ]


def settle_companions(
    companions: Mapping[str, nn.Module], model: nn.Module, optimizers: Sequence[Optimizer], are_written: bool
) -> None:
    """Freeze the companions. One that takes part in training is refused, unchanged.

    They are put in eval mode unless an algorithm writes them, because a momentum teacher may need batch statistics.
    """
    own = {id(tensor) for tensor in (*model.parameters(), *model.buffers())}
    own |= {id(module) for module in model.modules()}
    trained = set(map(id, held_by(*optimizers)))
    moving = {
        shards.identity(parameter)
        for parameter in model.parameters()
        if parameter.requires_grad and not parameter.is_meta
    }
    for name, companion in companions.items():
        for part, member in (*companion.named_modules(), *companion.named_parameters(), *companion.named_buffers()):
            if id(member) in own:
                shared = f"its part {part!r}" if part else "all its weights"
                raise ConfigError(
                    f"The companion {name!r} shares {shared} with the model, which would be frozen with it. Pass a "
                    "copy.deepcopy of it."
                )
            if isinstance(member, Tensor) and shards.identity(member) in moving:
                raise ConfigError(
                    f"The companion {name!r} has {part!r} in the same memory as a parameter that is trained, so it "
                    "would follow the model. load_state_dict(assign=True) and setting .data don't copy. Pass a "
                    "copy.deepcopy of it."
                )
            if id(member) in trained:
                raise ConfigError(
                    f"An optimizer holds {part} of the companion {name!r}, but nothing trains a companion. Make it a "
                    "part of the model, or leave it out of the optimizer."
                )
    for companion in companions.values():
        companion.requires_grad_(False)
        if not are_written:
            companion.eval()


def prepare_models(settings: Settings) -> None:
    """Let each objective check and change the models once, as DPO does to turn dropout off."""
    for objective in settings.objectives:
        if hasattr(objective, "prepare_models"):
            objective.prepare_models(settings.model, settings.companions)


def callable_modules(models: Models) -> list[nn.Module]:
    return [module for root in models.values() for module in entry_points(root)]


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
