"""Models of timm. Their folder is what `timm.create_model("local-dir:...", pretrained=True)` loads.

timm builds a model from its name, so it can't build one whose layers were changed afterwards, as by `BlurPool`. Such a
model gets no config: its folder holds only the weights, as any PyTorch module's does.
"""

import hashlib
import json
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import nn

from stretto.core.modules import plain_weights
from stretto.integrations.adapter import (
    Description,
    ModelAdapter,
    UnknownModelError,
    Weights,
    compare,
    compare_loaded,
    rebuilding,
    saved_files,
    write_files,
)
from stretto.integrations.twin import own_class, twin_of
from stretto.torch_private.modules import plain_name

_CONFIG, _WEIGHTS = "config.json", "model.safetensors"


class Timm(ModelAdapter):
    library = "timm"

    def accepts(self, model: nn.Module) -> bool:
        return own_class(model).__module__.startswith("timm.") and hasattr(model, "pretrained_cfg")

    def export(self, model: nn.Module, weights: Weights, trained: Collection[str], folder: Path) -> None:
        self.export_described(self.describe(model), {}, weights, folder)

    def describe(self, model: Any) -> Description:
        from timm.models._hub import save_config_for_hf

        config = None
        with suppress(AttributeError, KeyError, ValueError):  # It is no classifier that was built from a name and JSON.
            config = saved_files(lambda folder: save_config_for_hf(model, folder / _CONFIG))[_CONFIG].decode()
        return {"library": self.library, "config": config, "layers": _layers(model)}

    def rebuild(self, description: Description, kind: Any = None) -> Any:
        import timm

        config = json.loads(description["config"])
        if not timm.is_model(config["architecture"]):
            raise UnknownModelError(f"timm has no model called {config['architecture']!r}")
        arguments = {"num_classes": config["num_classes"], **config.get("model_args", {})}
        model = timm.model_entrypoint(config["architecture"])(pretrained=False, **arguments)
        if _layers(model) != description["layers"]:
            raise UnknownModelError("its layers are not those that its configuration describes")
        return model

    def export_described(
        self, description: Description, files: Mapping[str, bytes], weights: Weights, folder: Path
    ) -> None:
        with rebuilding():
            import timm

        save_file({name: tensor.contiguous().clone() for name, tensor in weights.items()}, folder / _WEIGHTS)
        try:
            self.rebuilt_for(description, weights)
        except UnknownModelError:
            compare(weights, load_file(folder / _WEIGHTS))
            return
        write_files({_CONFIG: description["config"].encode()}, folder)
        compare_loaded(weights, timm.create_model(f"local-dir:{folder}", pretrained=True))


def _layers(model: nn.Module) -> str:
    """A digest of the kind of each layer, and of which have a wrapped `forward` that predicts something else."""
    empty = {name: torch.empty(0) for name in plain_weights(model)}
    kinds = [f"{name}:{type(module).__name__}" for name, module in twin_of(model, empty).named_modules()]
    for name, module in model.named_modules():
        forward = vars(module).get("forward")
        while forward is not None:
            if getattr(forward, "changes_predictions", False):
                kinds.append(f"{plain_name(name)}:{type(forward).__name__}")
            forward = getattr(forward, "__wrapped__", None)
    return hashlib.sha256(" ".join(kinds).encode()).hexdigest()
