"""The libraries whose models are saved whole. A PEFT adapter or a sentence transformer is built on one of these."""

from torch import nn

from stretto.integrations.adapter import ModelAdapter
from stretto.integrations.diffusers import Diffusers
from stretto.integrations.timm import Timm
from stretto.integrations.transformers import Transformers

WHOLE_MODELS = (Transformers(), Diffusers(), Timm(), ModelAdapter())


def base_adapter(model: nn.Module) -> ModelAdapter:
    """The adapter for the model's own class, whether or not the model holds PEFT's layers."""
    return next((adapter for adapter in WHOLE_MODELS if adapter.accepts(model)), ModelAdapter())


def base_adapter_named(library: str) -> ModelAdapter:
    return {adapter.library: adapter for adapter in WHOLE_MODELS}[library]
