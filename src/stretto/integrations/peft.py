"""Models with PEFT adapters: a `PeftModel`, or a model of transformers or diffusers that holds adapters itself."""

import re
from collections.abc import Callable, Collection
from contextlib import AbstractContextManager, suppress
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from stretto.errors import CheckpointError, listed
from stretto.integrations.adapter import Description, ModelAdapter, UnknownModelError, Weights, compare, is_pretrained
from stretto.integrations.diffusers import Diffusers, save_lora
from stretto.integrations.libraries import base_adapter, base_adapter_named
from stretto.integrations.twin import twin_of
from stretto.torch_private.modules import uncompiled

ADAPTER_FILE = "adapter_model.safetensors"

_PREFIX = "base_model.model."


class Peft(ModelAdapter):
    library = "peft"

    def accepts(self, model: nn.Module) -> bool:
        return is_pretrained(model) and bool(getattr(model, "peft_config", None))

    def makes_cache(self, model: nn.Module) -> bool:
        base = base_of(model)
        return base_adapter(base).makes_cache(base)

    def has_loss_function(self, model: nn.Module) -> bool:
        """A `PeftModel` has none. Its base has, and is among its modules."""
        return base_adapter(model).has_loss_function(model)

    def wrapping_loss(self, model: Any, wrapper: Callable[..., Any]) -> AbstractContextManager[None]:
        return base_adapter(model).wrapping_loss(model, wrapper)

    def renames_weights(self, model: nn.Module) -> bool:
        return base_adapter(model).renames_weights(model)

    def read_weights(self, model: nn.Module, folder: Path) -> Weights | None:
        return base_adapter(model).read_weights(model, folder)

    def export(self, model: nn.Module, weights: Weights, trained: Collection[str], folder: Path) -> None:
        """The adapters without their base, but with those of its tensors that training can change."""
        from peft import get_peft_model_state_dict

        twin = twin_of(model, weights)
        trained = set(trained)
        outside = _changed_in_base(twin, weights, trained)
        for adapter, file in _save(twin, folder).items():
            stored = load_file(file)
            if file.name == ADAPTER_FILE:
                prefix = "" if is_wrapped(twin) else _PREFIX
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


def adapter_children(module: nn.Module) -> Collection[str]:
    """The names of the children in which one of PEFT's layers keeps its adapters."""
    return getattr(type(module), "adapter_layer_names", ())


def _save(twin: Any, folder: Path) -> dict[str, Path]:
    """Returns the file of each adapter that was saved."""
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
    return {name.removeprefix(_PREFIX): tensor for name, tensor in weights.items()}


def is_blank_card(text: str) -> bool:
    """Whether a model card is as PEFT writes it: the Hub's template, followed only by a list of versions."""
    with suppress(ImportError):
        from huggingface_hub import ModelCard, ModelCardData

        _, template, rest = text.partition(ModelCard.from_template(ModelCardData()).text.strip())
        return bool(template) and re.fullmatch(r"\s*### Framework versions\s+(- PEFT \S+\s*)+", rest) is not None
    return False
