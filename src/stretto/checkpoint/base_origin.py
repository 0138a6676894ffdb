"""Keeps an exported adapter true to its base, when a load has replaced the frozen weights that the script built.

An adapter's folder holds only a name for its base. So a whole base that is loaded gives the adapters its name, and any
single tensors that differ from the named base are exported with the adapter, as trained ones are.
"""

import os
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from stretto.core.modules import plain_weights
from stretto.integrations.peft_layers import adapter_configs
from stretto.parallel import Channel, shards
from stretto.storage import Place
from stretto.torch_private.modules import plain_name


def name_base(model: nn.Module, source: Place) -> None:
    """Note in the adapters' configs that their base was loaded from `source`."""
    for config in (config for module in model.modules() for config in adapter_configs(module).values()):
        if not _is_name_of(config.base_model_name_or_path, source):
            config.base_model_name_or_path = str(source)


def _is_name_of(name: object, source: Place) -> bool:
    """A model's name on the Hugging Face Hub also stands for its folder in the Hub's cache."""
    if not name or source.remote is not None:
        return False
    in_cache = f"models--{str(name).replace('/', '--')}" in source.path.split(os.sep)
    return in_cache or os.path.realpath(str(name)) == os.path.realpath(source.path)


def inherit_base(model: nn.Module, descriptions: Mapping[str, Any]) -> set[str]:
    """Give the adapters the base that a checkpoint describes. Returns the parameters that may differ from that base."""
    changed: set[str] = set()
    for path, module in model.named_modules():
        described = descriptions.get(name := plain_name(path), {})
        changed.update(f"{name}.{trained}".lstrip(".") for trained in described.get("trained", ()))
        for adapter, config in adapter_configs(module).items():
            if base := described.get("adapters", {}).get(adapter, {}).get("base_model_name_or_path"):
                config.base_model_name_or_path = base
    return changed


def changed_by(model: nn.Module, weights: Mapping[str, Any], empty: Collection[Tensor], channel: Channel) -> set[str]:
    """The parameters of a model with adapters that loading `weights` would change. All processes must call it.

    The `empty` ones have no values to compare with, and are left out.
    """
    if not any(map(adapter_configs, model.modules())):
        return set()
    blank = set(map(id, empty))

    def differs(own: Tensor, new: Tensor) -> bool:
        own = shards.local(own).detach()
        return not torch.equal(own, shards.local(new).to(own))

    found = [
        name
        for name, own in plain_weights(model).items()
        if isinstance(own, nn.Parameter) and not is_lazy(own) and id(own) not in blank and weights[name] is not own
        if differs(own, weights[name])
    ]
    return {name for names in channel.gather(found) for name in names}
