"""Fits an adapter that PEFT saved to a model that has an adapter of the same configuration."""

import json
from collections.abc import Mapping
from dataclasses import MISSING, fields
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from stretto.core.modules import plain_weights
from stretto.errors import CheckpointError, listed
from stretto.integrations.adapter import defining_settings
from stretto.integrations.peft import PREFIX, is_wrapped
from stretto.integrations.peft_layers import DRAWN_INITS, adapter_configs, base_names, is_copy
from stretto.integrations.twin import twin_of
from stretto.torch_private.modules import uncompiled

# These choose the layers, which the names of the tensors show, or they don't change what the saved values compute.
_MAY_DIFFER = {
    *("target_modules", "target_parameters", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("modules_to_save", "task_type", "fan_in_fan_out", "init_weights", "prompt_tuning_init"),
}


def adapter_under_model_names(
    model: nn.Module, saved: Mapping[str, Tensor], config: Mapping[str, Any], source: object
) -> dict[str, Tensor]:
    """The `saved` tensors under every name that they have in `model`. PEFT's own loader matches them, on a twin."""
    holder, adapter = _only_adapter(model, source)
    own_config = adapter_configs(holder)[adapter]
    # An older PEFT saved fewer settings, and computed what the defaults of the others do.
    defaults = {field.name: field.default for field in fields(own_config) if field.default is not MISSING}
    _check_settings({**defaults, **config}, own_config.to_dict(), source)
    tensors = plain_weights(holder)
    of_base = {id(tensors[name]) for name in base_names(holder, tensors) if not is_copy(name)}
    own = [name for name in tensors if id(tensors[name]) not in of_base and adapter in name.split(".")]
    found = {id(tensors[name]): value for name, value in _loaded(holder, adapter, own, saved, source).items()}
    if missing := [name for name in own if id(tensors[name]) not in found]:
        raise _misfit(source, f"it lacks {listed(missing, 3)}")
    return {name: found[id(tensor)] for name, tensor in plain_weights(model).items() if id(tensor) in found}


def _only_adapter(model: nn.Module, source: object) -> tuple[nn.Module, str]:
    """The outermost module that holds the model's one adapter, and that adapter's name."""
    found: dict[tuple[int, str], nn.Module] = {}
    for module in model.modules():
        for name, config in adapter_configs(module).items():
            found.setdefault((id(config), name), uncompiled(module))
    if not found:
        raise CheckpointError(
            f"'{source}' is a PEFT adapter, and the model has none. Add one with "
            "get_peft_model(base, LoraConfig(...)), with the settings in its adapter_config.json."
        )
    if len(found) > 1:
        raise CheckpointError(
            f"'{source}' is one PEFT adapter, and the model has several. Load it with model.load_adapter(path, name), "
            "and leave weights_from out."
        )
    (((_, name), holder),) = found.items()
    return holder, name


def _check_settings(saved: Mapping[str, Any], present: Mapping[str, Any], source: object) -> None:
    """The same tensors compute something else under another `lora_alpha`, or on a base that PiSSA has changed."""
    saved, present = (defining_settings(json.loads(json.dumps(side, default=sorted))) for side in (saved, present))
    keys = {key for key in saved.keys() & present.keys() - _MAY_DIFFER if "dropout" not in key}
    if all(str(side.get("init_lora_weights")).lower() in DRAWN_INITS for side in (saved, present)):
        keys.discard("init_lora_weights")
    if changed := [key for key in sorted(keys) if (saved[key] or None) != (present[key] or None)]:
        raise _misfit(source, listed([f"{key} was {saved[key]!r}, and is {present[key]!r} here" for key in changed]))


def _loaded(
    holder: nn.Module, adapter: str, own: list[str], saved: Mapping[str, Tensor], source: object
) -> dict[str, Tensor]:
    """The entries of the `state_dict` that PEFT fills from `saved`."""
    from peft import set_peft_model_state_dict

    tensors = {name: value for name, value in plain_weights(holder).items() if isinstance(value, Tensor)}
    blanks = {name: torch.empty(tensor.shape, dtype=tensor.dtype, device="meta") for name, tensor in tensors.items()}
    # A learnt prompt is copied in place, and not assigned.
    prompts = {name for name in own if name.startswith("prompt_encoder.")}
    blanks |= {name: torch.full_like(blanks[name], torch.nan, device="cpu") for name in prompts}
    twin = twin_of(holder, blanks)
    twin.load_state_dict = partial(twin.load_state_dict, assign=True)
    given = {name if is_wrapped(holder) else name.removeprefix(PREFIX): tensor for name, tensor in saved.items()}
    try:
        result: Any = set_peft_model_state_dict(twin, given, adapter)
    except KeyError as error:
        raise _misfit(source, f"it lacks {error}") from None
    except RuntimeError as error:
        raise _misfit(source, " ".join(str(error).split())[:400].rstrip(".")) from None
    if unknown := [name for name in result.unexpected_keys if not (prompts and name.startswith("prompt_"))]:
        raise _misfit(source, f"the model lacks {listed(unknown, 3)}")
    filled = {name: value for name, value in twin.state_dict().items() if name in tensors and not value.is_meta}
    return {name: value for name, value in filled.items() if not (name in prompts and value.isnan().all())}


def _misfit(source: object, problem: str) -> CheckpointError:
    return CheckpointError(
        f"The adapter in '{source}' doesn't fit the model's: {problem}. Build the model on the same base, with the "
        "settings in its adapter_config.json."
    )
