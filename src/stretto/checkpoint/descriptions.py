"""What a run records of its libraries' models, so that their folders can be written without the script."""

import json
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from torch import nn

from stretto.checkpoint.reader import Checkpoint
from stretto.integrations import exporter_for
from stretto.integrations.adapter import Description, ModelAdapter
from stretto.torch_private.modules import plain_name, uncompiled


def library_models(model: nn.Module) -> Iterator[tuple[str, nn.Module, ModelAdapter]]:
    """Each module that a library would save, with its name. The whole model's name is empty."""
    for name, module in model.named_modules(remove_duplicate=False):
        if uncompiled(module) is module and (adapter := exporter_for(module)) is not None:
            yield plain_name(name), module, adapter


def describe_pretrained(model: nn.Module, trained: Collection[str]) -> dict[str, str]:
    """The part `pretrained` of a checkpoint: by module name, a `Description` as JSON text."""
    found = {}
    for name, module, adapter in library_models(model):
        try:
            description = dict(adapter.describe(module))
            if "adapters" in description:  # Any other folder holds all the weights.
                description["trained"] = within(name, trained)
            found[name] = json.dumps(description, default=sorted)
        except (AttributeError, TypeError, ValueError):
            # A run must not lose its checkpoints over a config that isn't the usual kind, or that JSON can't hold.
            found[name] = json.dumps(ModelAdapter().describe(module))
    return found


def description_in(checkpoint: Checkpoint, module: str, weights: Mapping[str, Any]) -> Description | None:
    """That of the module that `weights` belong to, or None if it is a plain PyTorch module."""
    described = checkpoint.pretrained.get(module)
    if described is None or "library" in described:
        return described and {"trained": (), **described}
    # The first checkpoints of format 2 name no library, and have the frozen parameters in place of the trained ones.
    base = {"library": "transformers", "configs": described.get("configs", {}), "trained": ()}
    if "adapters" not in described:
        return base
    frozen = {id(weights.get(name)) for name in within(module, checkpoint.frozen_names)}  # Tied ones are one object.
    trained = [name for name, tensor in weights.items() if id(tensor) not in frozen]
    return {**described, "library": "peft", "base": base, "trained": trained}


def within(module: str, names: Collection[str]) -> list[str]:
    """Those of a model's tensor names that belong to this submodule, as the submodule knows them."""
    prefix = f"{module}." if module else ""
    return [name.removeprefix(prefix) for name in names if name.startswith(prefix)]
