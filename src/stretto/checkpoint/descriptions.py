"""What a run records of its libraries' models, so that their folders can be written without the script."""

import json
from collections.abc import Collection, Iterator

from torch import nn

from stretto.integrations import exporter_for
from stretto.integrations.adapter import ModelAdapter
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


def within(module: str, names: Collection[str]) -> list[str]:
    """The tensor names that belong to this submodule, without the submodule's prefix."""
    prefix = f"{module}." if module else ""
    return [name.removeprefix(prefix) for name in names if name.startswith(prefix)]
