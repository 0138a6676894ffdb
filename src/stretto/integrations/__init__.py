"""What Stretto needs to know of other libraries' models. A library is imported only when one of its models is met."""

from torch import nn

from stretto.integrations.adapter import ModelAdapter
from stretto.integrations.libraries import WHOLE_MODELS
from stretto.integrations.peft import Peft
from stretto.integrations.sentence_transformers import SentenceTransformers

ADAPTERS: dict[str, ModelAdapter] = {
    adapter.library: adapter for adapter in (SentenceTransformers(), Peft(), *WHOLE_MODELS)
}
"""By library. Those whose models hold another library's come first."""


def adapter_for(model: nn.Module) -> ModelAdapter | None:
    """None for a plain PyTorch module."""
    return next((adapter for adapter in ADAPTERS.values() if adapter.accepts(model)), None)
