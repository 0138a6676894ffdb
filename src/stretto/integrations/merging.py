"""Folds PEFT adapters into their base, in a copy of the model."""

from collections import Counter
from typing import Any

from torch import nn

from stretto.errors import ConfigError
from stretto.integrations.adapter import UnknownModelError, Weights
from stretto.integrations.peft import Peft, base_of
from stretto.integrations.quantized import dequantized, quantized_names
from stretto.integrations.twin import own_class, twin_of
from stretto.modules import plain_weights
from stretto.torch_private.modules import plain_name

_PEFT = Peft()


def check_mergeable(model: Any) -> None:
    if not _PEFT.accepts(model):
        inside = next((plain_name(name) for name, part in model.named_modules() if _PEFT.accepts(part)), None)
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


def merged(model: nn.Module, weights: Weights) -> tuple[dict[str, Any], nn.Module]:
    """The weights of the base with the active adapters folded in, and that base. It uses `weights` up.

    A quantized base comes back unquantized, because rounding the sum to 4 or 8 bits would lose much of the training.
    """
    check_mergeable(model)
    if is_quantized := bool(quantized_names(weights)):
        try:
            model = _PEFT.rebuilt_for(_PEFT.describe(model), weights, own_class(base_of(model)))
        except UnknownModelError as error:
            raise ConfigError(
                "A quantized base is merged by building it again from its config, which doesn't give this model's "
                "layers. Export the adapter, and merge that into the unquantized base."
            ) from error
        weights = dequantized(weights, model)
    twin = twin_of(model, weights)
    if is_quantized:
        _forget_quantization(base_of(twin))
    _untie_adapted_layers(twin)
    base = twin.merge_and_unload()
    return plain_weights(base), base


def _forget_quantization(base: Any) -> None:
    if isinstance(base.config, dict):  # A diffusers model's is a frozen dict.
        base._internal_dict = type(base.config)({k: v for k, v in base.config.items() if k != "quantization_config"})
    else:
        vars(base.config).pop("quantization_config", None)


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
