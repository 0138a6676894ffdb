"""What the script gave the run, noted before training or a checkpoint changes it."""

from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from stretto.checkpoint.attributes import Attributes
from stretto.checkpoint.portable import Portable
from stretto.errors import raised_by
from stretto.optim.gate import parameter_names
from stretto.state import Plugin, RunState
from stretto.torch_private.modules import plain_name


@dataclass(frozen=True)
class AsBuilt:
    """
    Attributes:
        experiment: The settings whose change a resume warns of.
        optimizers, schedulers: The attributes of each optimizer, and of each scheduler that is stepped.
        plugins: Their `plugin_state`, if the run may roll back to a checkpoint from before some were added.
    """

    experiment: Mapping[str, Any]
    optimizers: list[Attributes]
    schedulers: list[Attributes]
    plugins: Mapping[str, Mapping[str, Any]] | None


def note_as_built(experiment: Mapping[str, Any], saved: RunState, device: torch.device, rolls_back: bool) -> AsBuilt:
    portable = Portable(plain_names(saved), device)
    optimizers = [Attributes(each, saved.optimizers, portable) for each in saved.optimizers]
    everyone = [*saved.optimizers, *(inner for each in optimizers for inner in each.inner_optimizers)]
    stepped = [each.scheduler for each in saved.schedulers if each.interval is not None]
    schedulers = [Attributes(each, everyone, portable) for each in stepped]
    return AsBuilt(experiment, optimizers, schedulers, deepcopy(plugin_state(saved)) if rolls_back else None)


def plain_names(saved: RunState) -> dict[Tensor, str]:
    """The name under which each trained tensor is stored."""
    return {each: plain_name(name) for each, name in parameter_names(saved.models, saved.optimizers).items()}


def plugin_state(saved: RunState) -> dict[str, Any]:
    return {
        "algorithms": {name: _state_of(algorithm) for name, algorithm in sorted(saved.algorithms.items())},
        "callbacks": {name: _state_of(callback) for name, callback in sorted(saved.callbacks.items())},
    }


def _state_of(plugin: Plugin) -> Any:
    with raised_by(plugin.name, "state_dict"):
        return plugin.state_dict()
