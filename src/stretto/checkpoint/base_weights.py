"""Fits the weights of a base model to the same model under PEFT's adapters, which rename its tensors and add some."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor, nn

from stretto.core.modules import plain_weights
from stretto.errors import CheckpointError
from stretto.integrations.peft_layers import LOAD_BASE_FIRST, adapter_configs, base_names, is_copy, needs_no_base


def under_both_names(model: nn.Module) -> dict[str, Any]:
    """The model's weights, under their own names and under those that they have in a base without adapters."""
    tensors = plain_weights(model)
    return {base: tensors[name] for name, base in base_names(model, tensors).items() if not is_copy(name)} | tensors


def is_only_base(model: nn.Module, saved: Mapping[str, Any]) -> bool:
    """Whether `saved` are the weights of the base under the model's adapters, and not those of the whole model."""
    tensors = plain_weights(model)
    names = base_names(model, tensors)
    renamed = {name for name in tensors if names.get(name) != name}
    return bool(renamed) and renamed.isdisjoint(saved) and not saved.keys().isdisjoint(names.values())


def check_adapters_need_no_base(model: nn.Module, empty: Iterable[Tensor], source: object) -> None:
    """For adapters that keep their values. The copies that `modules_to_save` made must be `empty`."""
    tensors = plain_weights(model)
    configs = [adapter_configs(module) for module in model.modules()]
    filled_copies = {id(tensors[name]) for name in base_names(model, tensors) if is_copy(name)} - set(map(id, empty))
    if filled_copies or not all(needs_no_base(config) for held in configs for config in held.values()):
        raise CheckpointError(
            f"'{source}' holds only the base, but the model's adapter was made from the base's earlier weights, or "
            f"from none. {LOAD_BASE_FIRST}"
        )


def with_adapters(model: nn.Module, saved: dict[str, Any]) -> dict[str, Any]:
    """Weights for the whole model, from those of its base.

    The adapters keep their values. The copies that `modules_to_save` made get their originals'.
    """
    tensors = plain_weights(model)
    names = base_names(model, tensors)
    # A file may have only one name of a tied weight, and the layer that was copied may be the other.
    found = {id(tensors[name]): saved[base] for name, base in names.items() if base in saved}
    values = {base: found[id(tensors[name])] for name, base in names.items() if id(tensors[name]) in found} | saved
    unknown = {name: saved[name] for name in saved.keys() - set(names.values())}
    return {name: values[base] for name, base in names.items() if base in values} | adapter_weights(model) | unknown


def adapter_weights(model: nn.Module) -> dict[str, Any]:
    """The entries of the model's `state_dict` for which its base has no values."""
    tensors = plain_weights(model)
    of_base = {id(tensors[name]) for name in base_names(model, tensors)}
    return {name: tensor for name, tensor in tensors.items() if id(tensor) not in of_base}
