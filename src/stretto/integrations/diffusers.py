"""Models of diffusers, such as a UNet or an autoencoder."""

import json
from copy import deepcopy
from pathlib import Path
from typing import Any

from torch import nn

from stretto.integrations.adapter import Description, ModelAdapter, UnknownModelError, derives_from
from stretto.integrations.twin import own_class


class Diffusers(ModelAdapter):
    library = "diffusers"

    def accepts(self, model: nn.Module) -> bool:
        return derives_from(model, "diffusers", "ModelMixin")

    def describe(self, model: Any) -> Description:
        kind = own_class(model)
        holder = object.__new__(kind)  # Writing a config as JSON adds to it.
        vars(holder)["_internal_dict"] = deepcopy(model.config)
        is_own = not kind.__module__.startswith("diffusers.")
        return {"library": self.library, "config": json.loads(holder.to_json_string()), "own_class": is_own}

    def rebuild(self, description: Description, kind: Any = None) -> Any:
        import diffusers

        if kind is None and not description["own_class"]:
            kind = getattr(diffusers, description["config"]["_class_name"], None)
        if not isinstance(kind, type) or not issubclass(kind, diffusers.ModelMixin):
            raise UnknownModelError("it is of a class that diffusers doesn't have")
        return kind.from_config(dict(description["config"]))


def save_lora(twin: Any, adapter: str, folder: Path) -> Path:
    """Write an adapter that the model holds itself, as `load_lora_adapter` reads it. Returns the file."""
    twin.save_lora_adapter(str(folder), adapter_name=adapter)
    return folder / "pytorch_lora_weights.safetensors"
