"""From the `Phase`s, or the one loss or objective, that a script gives to the phases of its step."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from stretto.errors import ConfigError
from stretto.models import Models
from stretto.modules import entry_points
from stretto.objective.function import FunctionObjective
from stretto.objective.objective import Objective
from stretto.optim.closure import needs_closure
from stretto.optim.gate import held_by
from stretto.parallel import Strategy, shards
from stretto.phase import Phase
from stretto.plugins.views import read_only_view
from stretto.run.optimizers import as_optimizers, is_factory, make_optimizers
from stretto.run.settings import Settings
from stretto.state import State
from stretto.step.compiled import Calls
from stretto.step.inputs import StepPhase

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


def settle_companions(companions: Mapping[str, nn.Module], model: nn.Module, optimizers: Sequence[Optimizer]) -> None:
    """Freeze the companions and put them in eval mode. One that takes part in training is refused, unchanged."""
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
        companion.eval().requires_grad_(False)


def callable_modules(models: Models) -> list[nn.Module]:
    return [module for root in models.values() for module in entry_points(root)]
