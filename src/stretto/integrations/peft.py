"""Exports and merges models with PEFT adapters.

Such a model is a `PeftModel`, or a model of transformers or diffusers that holds adapters itself.
"""

import re
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from stretto.core.modules import plain_weights
from stretto.core.trees import HALF_TYPES
from stretto.errors import CheckpointError, ConfigError, listed
from stretto.integrations.adapter import Description, ModelAdapter, UnknownModelError, Weights, compare, is_pretrained
from stretto.integrations.diffusers import Diffusers, save_lora
from stretto.integrations.peft_layers import is_wrapper
from stretto.integrations.quantized import dequantized, quantized_names
from stretto.integrations.timm import Timm
from stretto.integrations.transformers import Transformers
from stretto.integrations.twin import own_class, twin_of
from stretto.torch_private.modules import plain_name, uncompiled

WHOLE_MODELS = (Transformers(), Diffusers(), Timm(), ModelAdapter())
"""The adapters of the libraries whose models are saved whole. A PEFT model is built on one of these."""


def base_adapter(model: nn.Module) -> ModelAdapter:
    """The adapter for the model's own class, whether or not the model holds PEFT's layers."""
    return next((adapter for adapter in WHOLE_MODELS if adapter.accepts(model)), ModelAdapter())


def base_adapter_named(library: str) -> ModelAdapter:
    return {adapter.library: adapter for adapter in WHOLE_MODELS}[library]


ADAPTER_FILE = "adapter_model.safetensors"

PREFIX = "base_model.model."


class Peft(ModelAdapter):
    library = "peft"

    def accepts(self, model: nn.Module) -> bool:
        return is_pretrained(model) and bool(getattr(model, "peft_config", None))

    def tensor_parallel_plan(self, model: nn.Module) -> Mapping[str, Any]:
        """A wrapper answers with its base's plan, whose names are right only from the base on."""
        return {} if is_wrapper(model) else super().tensor_parallel_plan(model)

    def makes_cache(self, model: nn.Module) -> bool:
        base = base_of(model)
        return base_adapter(base).makes_cache(base)

    def has_loss_function(self, model: nn.Module) -> bool:
        """A `PeftModel` has none. Its base has, and is among its modules."""
        return base_adapter(model).has_loss_function(model)

    def wrapping_loss(self, model: Any, wrapper: Callable[..., Any]) -> AbstractContextManager[None]:
        return base_adapter(model).wrapping_loss(model, wrapper)

    def renames_weights(self, model: nn.Module) -> bool:
        base = base_of(model)
        return base_adapter(base).renames_weights(base)

    def read_weights(self, model: nn.Module, folder: Path) -> Weights | None:
        base = base_of(model)
        return base_adapter(base).read_weights(base, folder)

    def export(self, model: nn.Module, weights: Weights, trained: Collection[str], folder: Path) -> None:
        """Write the adapters, and those tensors of the base model that training can change."""
        from peft import get_peft_model_state_dict

        twin = twin_of(model, weights)
        trained = set(trained)
        outside = _changed_in_base(twin, weights, trained)
        for adapter, file in _save(twin, folder).items():
            stored = load_file(file)
            if file.name == ADAPTER_FILE:
                prefix = "" if is_wrapped(twin) else PREFIX
                if absent := {prefix + name: weights[name] for name in outside if prefix + name not in stored}:
                    copies = {name: tensor.contiguous().clone() for name, tensor in (stored | absent).items()}
                    del stored
                    save_file(copies, file, {"format": "pt"})
                    stored = load_file(file)
                _check_base_is_loaded(model, weights, outside, adapter, stored)
            elif lost := [name for name in outside if name in trained]:
                raise CheckpointError(
                    f"A diffusers adapter can't hold the training of {listed(lost)}. Wrap the model with "
                    "get_peft_model in place of add_adapter, or export all the weights to a .safetensors file."
                )
            meant = _unwrapped(get_peft_model_state_dict(twin, adapter_name=adapter, save_embedding_layers=False))
            compare(meant, {name: tensor for name, tensor in _unwrapped(stored).items() if name in meant})

    def describe(self, model: Any) -> Description:
        base = base_of(model)
        return {
            "library": self.library,
            "base": base_adapter(base).describe(base),
            "adapters": {name: config.to_dict() for name, config in model.peft_config.items()},
            "active": model.active_adapters if is_wrapped(model) else model.active_adapters(),
            "wrapped": is_wrapped(model),
        }

    def rebuild(self, description: Description, kind: type | None = None) -> Any:
        """`kind` is the class of the base."""
        import peft

        model: Any = base_adapter_named(description["base"]["library"]).rebuild(description["base"], kind)
        for index, (name, settings) in enumerate(description["adapters"].items()):
            if settings.get("megatron_config"):
                raise UnknownModelError("its adapter names a Megatron module to import")
            # These ways to initialise read the base's weights or a tokenizer, and the saved weights replace their work.
            plain = {"init_lora_weights": False, "prompt_tuning_init": "RANDOM"}
            replaced = {key: plain[key] for key in plain if isinstance(settings.get(key), str)}
            config = peft.PeftConfig.from_peft_type(**settings | replaced | {"base_model_name_or_path": None})
            if not description["wrapped"]:
                model.add_adapter(config, name)
            elif index:
                model.add_adapter(name, config)
            else:
                model = peft.get_peft_model(model, config, name)
            # Building an adapter may change these, and the export has them as the run did.
            kept = (*replaced, "base_model_name_or_path", "fan_in_fan_out", "modules_to_save")
            vars(model.peft_config[name]).update({key: settings[key] for key in kept if key in settings})
        if not model.peft_config[name].is_prompt_learning:
            (model.base_model if description["wrapped"] else model).set_adapter(description["active"])
        for name, tokens in vars(model).get("prompt_tokens", {}).items():  # They are no weights, and saving reads them.
            model.prompt_tokens[name] = torch.arange(len(tokens), device="cpu")
        return model


def is_wrapped(model: nn.Module) -> bool:
    """Whether it is a `PeftModel`. Otherwise the base holds the adapters itself."""
    return hasattr(model, "get_base_model")


def base_of(model: Any) -> nn.Module:
    return uncompiled(model.get_base_model() if is_wrapped(model) else model)


def base_layer(module: Any) -> Any:
    """The layer that one of PEFT's layers adapts or copies. Any other module is returned as it is."""
    return module.get_base_layer() if hasattr(module, "get_base_layer") else getattr(module, "original_module", module)


def _save(twin: Any, folder: Path) -> dict[str, Path]:
    """Save the adapters with the library's own method, and return the file of each."""
    for config in twin.peft_config.values():  # A set would be written in an order that differs between processes.
        vars(config).update({key: sorted(value) for key, value in vars(config).items() if isinstance(value, set)})
    if not is_wrapped(twin) and Diffusers().accepts(twin):
        several = len(twin.peft_config) > 1
        return {name: save_lora(twin, name, folder / name if several else folder) for name in twin.peft_config}
    twin.save_pretrained(str(folder))
    if not is_wrapped(twin):
        return {twin.active_adapters()[0]: folder / ADAPTER_FILE}
    return {name: (folder if name == "default" else folder / name) / ADAPTER_FILE for name in twin.peft_config}


def _changed_in_base(twin: Any, weights: Weights, trained: Collection[str]) -> list[str]:
    """The base's trained parameters, and its saved buffers, since a pass can change those of a frozen layer too."""
    names = [name for name, _ in twin.named_parameters(remove_duplicate=False) if name in trained]
    names += [name for name, _ in twin.named_buffers(remove_duplicate=False) if name in weights]
    return [name for name in names if twin.peft_config.keys().isdisjoint(name.split("."))]


def _check_base_is_loaded(
    model: nn.Module, weights: Weights, outside: Collection[str], adapter: str, stored: dict[str, Tensor]
) -> None:
    """PEFT's loader must put the base's tensors back into a model that has lost them."""
    from peft import set_peft_model_state_dict

    if not outside:
        return
    lost = {name: torch.zeros_like(weights[name]) for name in outside}
    # The loader writes in place, and `weights` must stay as they are.
    own = {name: tensor.clone() for name, tensor in weights.items() if adapter in name.split(".")}
    twin = twin_of(model, {**weights, **own, **lost})
    set_peft_model_state_dict(twin, stored, adapter)
    loaded = twin.state_dict()
    compare({name: weights[name] for name in outside}, {name: loaded[name] for name in outside})


def _unwrapped(weights: Weights) -> dict[str, Tensor]:
    return {name.removeprefix(PREFIX): tensor for name, tensor in weights.items()}


def is_blank_card(text: str) -> bool:
    """Whether a model card is as PEFT writes it: the Hub's template, followed only by a list of versions."""
    with suppress(ImportError):
        from huggingface_hub import ModelCard, ModelCardData

        _, template, rest = text.partition(ModelCard.from_template(ModelCardData()).text.strip())
        return bool(template) and re.fullmatch(r"\s*### Framework versions\s+(- PEFT \S+\s*)+", rest) is not None
    return False


def check_mergeable(model: Any) -> None:
    if not Peft().accepts(model):
        inside = next((plain_name(name) for name, part in model.named_modules() if Peft().accepts(part)), None)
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

    A quantized or half-precision base comes back in fp32, because rounding the sum to the base's type would lose the
    smaller changes that training made.
    """
    check_mergeable(model)
    if is_quantized := bool(quantized_names(weights)):
        try:
            model = Peft().rebuilt_for(Peft().describe(model), weights, own_class(base_of(model)))
        except UnknownModelError as error:
            raise ConfigError(
                "A quantized base is merged by building it again from its config, which doesn't give this model's "
                "layers. Export the adapter, and merge that into the unquantized base."
            ) from error
        weights = dequantized(weights, model)
    halves = [name for name, value in weights.items() if getattr(value, "dtype", None) in HALF_TYPES]
    weights = {**weights, **{name: weights[name].float() for name in halves}}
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

    holders = Counter(parameter for module in model.modules() for parameter in module.parameters(recurse=False))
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
