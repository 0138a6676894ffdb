"""The frozen reference model that an objective keeps a policy close to."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from stretto.core.modules import plain_weights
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


def refuse_stale_reference(model: nn.Module, companions: Mapping[str, nn.Module], objective: str) -> None:
    """For a run with `weights_from`, which loads only the model and would leave a copy of it behind."""
    if _NAME not in companions:
        return
    own, copied = plain_weights(model), plain_weights(companions[_NAME])
    if own.keys() == copied.keys() and all(_may_be_copy(own[name], copied[name]) for name in own):
        raise ConfigError(
            f"{objective}'s reference is a copy of the model, but Checkpoints(weights_from=...) loads only the model, "
            "so the reference would keep the earlier weights. Load the weights in your script, as with "
            "load_model(an export), and leave weights_from out. Copy the model after that to keep it close to the "
            "loaded weights, or before to keep it close to the earlier ones."
        )


def _may_be_copy(first: Any, second: Any) -> bool:
    """A tensor on the meta device is no copy, since `init` gives a companion its values."""
    if not (isinstance(first, Tensor) and isinstance(second, Tensor)):
        return True
    return not (first.is_meta or second.is_meta) and torch.equal(first.to(second), second)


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
