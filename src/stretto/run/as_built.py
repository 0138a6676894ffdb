"""What the script gave the run, noted before training or a checkpoint changes it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from stretto.checkpoint.attributes import Attributes
from stretto.checkpoint.portable import Portable
from stretto.modules import plain_name
from stretto.optim.gate import parameter_names
from stretto.state import RunState


@dataclass(frozen=True)
class AsBuilt:
    """
    Attributes:
        experiment: The settings whose change a resume warns of.
        optimizers, schedulers: The attributes of each optimizer, and of each scheduler that is stepped.
    """

    experiment: Mapping[str, Any]
    optimizers: list[Attributes]
    schedulers: list[Attributes]


def note_as_built(experiment: Mapping[str, Any], saved: RunState, device: torch.device) -> AsBuilt:
    portable = Portable(plain_names(saved), device)
    optimizers = [Attributes(each, saved.optimizers, portable) for each in saved.optimizers]
    everyone = [*saved.optimizers, *(inner for each in optimizers for inner in each.inner_optimizers)]
    stepped = [each.scheduler for each in saved.schedulers if each.interval is not None]
    return AsBuilt(experiment, optimizers, [Attributes(each, everyone, portable) for each in stepped])


def plain_names(saved: RunState) -> dict[Tensor, str]:
    """The name under which each trained tensor is stored."""
    return {each: plain_name(name) for each, name in parameter_names(saved.models, saved.optimizers).items()}
