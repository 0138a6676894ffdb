"""The layers that PEFT puts into a base model: what the base calls their tensors, and how they get their values."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import fields
from typing import Any
from weakref import WeakSet

from torch import nn

from stretto.integrations.adapter import derives_from
from stretto.integrations.twin import own_class
from stretto.torch_private.modules import own_children, own_parameters, unwrapped
from stretto.torch_private.tensors import version

LOAD_BASE_FIRST = (
    "Only a new LoRA whose initial values don't depend on the base can be added before the base has its weights. For "
    "any other adapter, such as DoRA, PiSSA or a saved one, load the base on the CPU with from_pretrained, add the "
    "adapter, and leave weights_from out. The Trainer still shards that model. To go on training a saved LoRA on a "
    "meta base, name the adapter's folder in weights_from."
)
DRAWN_INITS = ("true", "false", "gaussian", "orthogonal")
"""The values of `init_lora_weights` that neither read nor change the base."""

_WRAPPERS = ("PeftModel", "PeftMixedModel", "BaseTuner", "BaseTunerLayer", "AuxiliaryTrainingWrapper")
_WRAPPED = {"base_model", "model", "base_layer", "original_module", "token_adapter"}
"""The names under which PEFT's wrappers hold a part of the base."""
_COPIES = "modules_to_save"

_loaded_on_meta: WeakSet[nn.Module] = WeakSet()
"""Filling a tensor changes its count, and a model may be given to a second Trainer after the first has refused it."""


def is_wrapper(module: nn.Module) -> bool:
    """Whether PEFT has put it around the base model, or around one of the base's layers."""
    return any(derives_from(module, "peft", kind) for kind in _WRAPPERS)


def base_names(model: nn.Module, names: Iterable[str]) -> dict[str, str]:
    """What the base calls each of these entries of the `state_dict`. An adapter's own entries are left out.

    A copy that `modules_to_save` made has the name of its original.
    """
    wrappers = set(filter(is_wrapper, model.modules()))

    def in_base(name: str) -> str | None:
        module: nn.Module | None = model
        kept, parts = [], iter(name.split("."))
        for part in parts:
            children = {} if module is None else own_children(module := unwrapped(module))
            if module not in wrappers:
                kept.append(part)
            elif part == _COPIES:
                children, part = own_children(module.get_submodule(part)), next(parts)
            elif part not in _WRAPPED:
                return None
            module = children.get(part)
        return ".".join(kept)

    return {name: found for name in names if (found := in_base(name)) is not None}


def is_copy(name: str) -> bool:
    """Whether `modules_to_save` made the tensor of this name."""
    return _COPIES in name.split(".")


def copies_in(module: nn.Module) -> dict[str, nn.Module]:
    """The copies that `modules_to_save` made of the layer that `module` wraps, by their names within `module`."""
    if not derives_from(module, "peft", "ModulesToSaveWrapper"):
        return {}
    return {f"{_COPIES}.{name}": copy for name, copy in module.get_submodule(_COPIES).named_children()}


def adapter_children(module: nn.Module) -> Collection[str]:
    """The names of the children in which one of PEFT's layers keeps its adapters."""
    return getattr(type(module), "adapter_layer_names", ())


def filled_by_peft(module: nn.Module) -> Collection[str]:
    """The names of the children that PEFT fills in another way than their own classes would."""
    if derives_from(module, "peft", "PeftModel") and not all(map(_can_be_drawn, adapter_configs(module).values())):
        return ("prompt_encoder",)
    return adapter_children(module)


def adapter_configs(module: nn.Module) -> Mapping[str, Any]:
    """By adapter name, the configs that `module` holds for the layers inside it."""
    configs = getattr(module, "peft_config", None)
    return configs if isinstance(configs, dict) else {}


def needs_no_base(config: Any) -> bool:
    """Whether an adapter's initial values are known to be independent of the base's weights."""
    if config.is_prompt_learning:
        return getattr(config, "prompt_tuning_init", "RANDOM") == "RANDOM"
    variants = [field.name for field in fields(config) if field.metadata.get("is_lora_variant")]
    extras = (getattr(config, name, None) for name in ("use_dora", "trainable_token_indices", *variants))
    if config.peft_type != "LORA" or any(extras):
        return False
    return str(config.init_lora_weights).lower() in DRAWN_INITS


def _can_be_drawn(config: Any) -> bool:
    """A config that PEFT read from a folder stands for saved values, and loading those may leave no other trace."""
    return needs_no_base(config) and not hasattr(config, "_peft_version_missing")


def is_plain_lora(module: Any) -> bool:
    """Whether it adds `lora_B(lora_A(dropout(x)))` to the output of an unquantized linear layer, and nothing else."""
    kind = own_class(module)
    return (kind.__module__, kind.__name__) == ("peft.tuners.lora.layer", "Linear") and not module.lora_variant


def note_loaded_adapters(root: nn.Module, configs: Mapping[str, Any]) -> None:
    """Find the LoRA layers on the meta device that a saved adapter was loaded into, so that none is drawn in its place.

    Those values are lost, but torch has counted the write. A new layer has either no writes, because PEFT moved it to
    the meta device, or one from its constructor and one from `init_lora_weights`.
    """
    configs = adapter_configs(root) or configs
    for name, down in root.get_submodule("lora_A").named_children() if _is_lora(root) else ():
        weight = own_parameters(down).get("weight")
        usual = (0, 1 + bool(getattr(configs.get(name), "init_lora_weights", True)))
        if weight is not None and weight.is_meta and version(weight) not in usual:
            _loaded_on_meta.add(root)
    for child in root.children():
        note_loaded_adapters(child, configs)


def fill_adapters(module: Any, configs: Mapping[str, Any]) -> None:
    """Give the adapters of one of PEFT's layers the values that PEFT gives them. Any that it can't fill, it leaves."""
    for copy in copies_in(module).values():
        original = dict((*module.original_module.named_parameters(), *module.original_module.named_buffers()))
        for name, tensor in (*copy.named_parameters(), *copy.named_buffers()):
            tensor.copy_(original[name])
    if not _is_lora(module) or module in _loaded_on_meta:
        return
    for name, config in configs.items():
        if name not in module.r or not _can_be_drawn(config):
            continue
        if name in module.lora_A:
            module.lora_A[name].reset_parameters()
            module.lora_B[name].reset_parameters()
        elif name in module.lora_embedding_A:
            module.lora_embedding_A[name].normal_()
            module.lora_embedding_B[name].normal_()
        if config.init_lora_weights == "orthogonal":
            module.orthogonal_init(name)
        else:
            module.reset_lora_parameters(name, config.init_lora_weights)


def _is_lora(module: nn.Module) -> bool:
    return derives_from(module, "peft", "LoraLayer")
