"""Makes the phases of a run's step and their objectives, and prepares the models that those call."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from stretto.core.modules import entry_points
from stretto.errors import ConfigError
from stretto.models import Models
from stretto.objective.function_objective import FunctionObjective
from stretto.objective.objective import Objective
from stretto.optim.gate import held_by
from stretto.parallel import Strategy, shards
from stretto.phase import Phase
from stretto.plugins.views import read_only_view
from stretto.run.optimizers import Groups, distinct
from stretto.run.settings import Settings
from stretto.state import State
from stretto.step.calls import Calls
from stretto.step.phases import StepPhase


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
        if settings.checkpoints.weights_from is not None and hasattr(objective, "_check_before_loading"):
            objective._check_before_loading(settings.model, settings.companions)


def callable_modules(models: Models) -> list[nn.Module]:
    return [module for root in models.values() for module in entry_points(root)]
