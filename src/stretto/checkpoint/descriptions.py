"""What a checkpoint records of a run's Hugging Face models, so that their folders can be written without the script."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, cast

import torch
from torch import Tensor, nn

from stretto.checkpoint.pretrained import configs_of, has_adapter, is_pretrained, model_configs
from stretto.errors import CheckpointError
from stretto.modules import plain_name

Description = Mapping[str, Any]
"""`configs` has the files of a transformers model. One with `adapters` also says which are `active`."""


class UnknownModelError(CheckpointError):
    """The description is not enough to rebuild the model."""


def describe_pretrained(model: nn.Module) -> dict[str, str]:
    """By name, a `Description` in JSON of each such module. A whole model with no adapter needs only its configs."""
    found: dict[str, str] = {}
    inside_adapters: set[nn.Module] = set()
    for name, module in model.named_modules(remove_duplicate=False):
        if module in inside_adapters or not is_pretrained(module):
            continue
        if has_adapter(module):
            inside_adapters.update(part for part in module.modules() if part is not module)
            with suppress(AttributeError, TypeError, ValueError):  # As in `model_configs`.
                found[plain_name(name)] = json.dumps(_with_adapters(module), default=sorted)
        elif plain_name(name) and (configs := configs_of(module)):
            found[plain_name(name)] = json.dumps({"configs": configs})
    return found


def _with_adapters(model: Any) -> Description:
    is_wrapped = hasattr(model, "get_base_model")  # Else transformers holds the adapters itself.
    return {
        "configs": model_configs(model.get_base_model() if is_wrapped else model),
        "adapters": {name: config.to_dict() for name, config in model.peft_config.items()},
        "active": model.active_adapters if is_wrapped else model.active_adapters(),
        "wrapped": is_wrapped,
    }


def rebuild_adapted(description: Description, weights: Mapping[str, Any]) -> nn.Module:
    """The PEFT model that `weights` belong to, on the meta device. Only transformers' own classes are built."""
    try:
        with torch.device("meta"), torch.random.fork_rng(devices=[]):
            model = _adapted(_base(description["configs"]), description)
    except ImportError as error:
        raise CheckpointError(f"This is a PEFT run, and {error}. Run: pip install peft transformers") from None
    except (LookupError, RuntimeError, TypeError, ValueError) as error:
        raise UnknownModelError(f"rebuilding it gave {type(error).__name__}: {error}") from error
    if _shapes(model.state_dict()) != _shapes(weights):
        raise UnknownModelError("its layers are not those that its configuration describes")
    for name, tokens in vars(model).get("prompt_tokens", {}).items():  # They are no weights, and saving reads them.
        model.prompt_tokens[name] = torch.arange(len(tokens))
    return cast(nn.Module, model)


def _base(configs: Mapping[str, str]) -> Any:
    import transformers

    settings = json.loads(configs.get("config.json", "{}"))
    kind = getattr(transformers, settings.get("architectures", ["None"])[0], None)
    if not isinstance(kind, type) or not issubclass(kind, transformers.PreTrainedModel):
        raise UnknownModelError("its base is of a class that transformers doesn't have")
    model: Any = kind(kind.config_class.from_dict(settings))  # type: ignore[union-attr]
    if "generation_config.json" in configs:
        model.generation_config = transformers.GenerationConfig.from_dict(json.loads(configs["generation_config.json"]))
    return model


def _adapted(model: Any, description: Description) -> Any:
    import peft

    for index, (name, settings) in enumerate(description["adapters"].items()):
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
        vars(model.peft_config[name]).update({key: settings[key] for key in (*replaced, "base_model_name_or_path")})
    if not model.peft_config[name].is_prompt_learning:
        (model.base_model if description["wrapped"] else model).set_adapter(description["active"])
    return model


def _shapes(weights: Mapping[str, Any]) -> dict[str, object]:
    return {name: each.shape if isinstance(each, Tensor) else None for name, each in weights.items()}
