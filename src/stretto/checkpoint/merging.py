"""Folds PEFT adapters into their base, in a copy of the model."""

from collections import Counter
from typing import Any

from torch import Tensor, nn

from stretto.checkpoint.pretrained import has_adapter, twin_of
from stretto.errors import ConfigError
from stretto.models import plain_weights
from stretto.modules import plain_name, uncompiled


def check_mergeable(model: Any) -> None:
    if not has_adapter(model):
        inside = next((plain_name(name) for name, part in model.named_modules() if has_adapter(part)), None)
        raise no_adapter(inside)
    if any(config.is_prompt_learning for config in model.peft_config.values()):
        raise ConfigError("A learnt prompt is no change to the base's weights, so it can't be merged. Export it as is.")
    if not hasattr(model, "merge_and_unload"):
        raise ConfigError(
            "Only a PeftModel can be merged. Wrap the model with get_peft_model, in place of add_adapter."
        )


def no_adapter(inside: str | None) -> ConfigError:
    fix = "Export it without merging" if inside is None else f"Choose the module {inside!r}, which has one"
    return ConfigError(f"There is no adapter to merge: this is no PEFT model. {fix}.")


def merged(model: nn.Module, weights: dict[str, Tensor]) -> tuple[dict[str, Any], nn.Module]:
    """The weights of the base with the active adapters folded in, and that base. It uses `weights` up."""
    check_mergeable(model)
    twin: Any = twin_of(uncompiled(model), weights)
    _untie_adapted_layers(twin)
    base = twin.merge_and_unload()
    return plain_weights(base), base


def _untie_adapted_layers(model: Any) -> None:
    """Merging into an output layer would otherwise change the embeddings that it is tied to as well."""
    from peft.tuners.tuners_utils import BaseTunerLayer

    holders = Counter(each for module in model.modules() for each in module.parameters(recurse=False))
    for layer in [module.get_base_layer() for module in model.modules() if isinstance(module, BaseTunerLayer)]:
        for name, parameter in list(layer.named_parameters(recurse=False)):
            if holders[parameter] > 1:
                setattr(layer, name, nn.Parameter(parameter.clone(), requires_grad=False))
                if name == "weight" and _is_embedding(model, layer):
                    model.config.tie_word_embeddings = False


def _is_embedding(model: Any, layer: nn.Module) -> bool:
    if not getattr(getattr(model, "config", None), "tie_word_embeddings", False):
        return False
    ends = model.get_input_embeddings(), model.get_output_embeddings()
    return any(end is not None and layer in end.modules() for end in ends)
