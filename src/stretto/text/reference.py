"""The frozen reference model that an objective keeps a policy close to."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from stretto.errors import ConfigError
from stretto.integrations.peft_layers import adapter_children

_NAME = "reference"
_FIX = f'Pass companions={{"{_NAME}": copy.deepcopy(model)}} to the Trainer'


def check_reference(model: nn.Module, companions: Mapping[str, nn.Module], objective: str) -> None:
    """Refuse a run that has no reference, or one whose reference would move with the model."""
    if _NAME in companions:
        return
    if not (layers := _adapter_layers(model)):
        raise ConfigError(f"{objective} needs a reference model. {_FIX}, or train an adapter: load_model(..., lora=8).")
    adapted = {
        weight
        for layer in layers
        for name in adapter_children(layer)
        for part, weight in layer.named_parameters()
        if part.startswith(f"{name}.")
    }
    for name, weight in model.named_parameters():
        if weight.requires_grad and weight not in adapted:
            raise ConfigError(
                f"{objective}'s reference is the model with its adapter off, but {name} is trained outside the "
                f"adapter, so the reference would change too. {_FIX}, or freeze that weight."
            )


@contextmanager
def reference_model(model: nn.Module, companions: Mapping[str, nn.Module]) -> Iterator[nn.Module]:
    """Gives the companion "reference" if there is one, and else the model with its adapter off, under `no_grad`."""
    layers = [] if _NAME in companions else _adapter_layers(model)
    if not layers:
        check_reference(model, companions, "The objective")
    # PEFT's own `disable_adapter` also rewrites `requires_grad`, which would unfreeze what the script has frozen.
    enabled = [layer for layer in layers if not layer.disable_adapters]
    try:
        for layer in enabled:
            layer._disable_adapters = True
        with torch.no_grad():
            yield companions.get(_NAME, model)
    finally:
        for layer in enabled:
            layer._disable_adapters = False


def _adapter_layers(model: nn.Module) -> list[Any]:
    return [module for module in model.modules() if adapter_children(module)]
