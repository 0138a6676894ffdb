"""What Stretto needs to know of other libraries' models. A library is imported only when one of its models is met."""

from torch import nn

from stretto.integrations.adapter import ModelAdapter
from stretto.integrations.peft import WHOLE_MODELS, Peft
from stretto.integrations.sentence_transformers import SentenceTransformers

ADAPTERS: dict[str, ModelAdapter] = {
    adapter.library: adapter for adapter in (SentenceTransformers(), Peft(), *WHOLE_MODELS)
}
"""The adapters, by library. A library whose models contain another library's comes first."""

_DEFAULT = ModelAdapter()


def adapter_for(module: nn.Module) -> ModelAdapter:
    """The adapter that answers questions about `module`. A plain PyTorch module gets the defaults."""
    return exporter_for(module) or _DEFAULT


def exporter_for(model: nn.Module) -> ModelAdapter | None:
    """The adapter of the library that saves `model` as a folder, or None for a plain PyTorch module."""
    return next((adapter for adapter in ADAPTERS.values() if adapter.accepts(model)), None)
