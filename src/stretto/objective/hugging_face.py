"""Which labels a Hugging Face model's own loss counts. Its classes are known by name, so nothing is imported."""

from torch import nn


def hugging_face_model(model: nn.Module) -> nn.Module | None:
    """`model` if it is a Hugging Face model, or the one that it wraps, as PEFT does."""
    return next((module for module in model.modules() if "PreTrainedModel" in _class_names(module)), None)


def skips_first_label(model: nn.Module) -> bool:
    """Whether the loss of `model`, which may be a wrapper, has no term for the first label of a sequence."""
    pretrained = hugging_face_model(model)
    return pretrained is not None and _shifts_labels(pretrained) and not _prepends_prompt(model)


def _shifts_labels(model: nn.Module) -> bool:
    """Whether a Hugging Face model scores each position against the next one's label."""
    names = _class_names(model)
    if getattr(model.config, "is_encoder_decoder", False) or any(
        name.startswith(("XLNet", "XLMWith")) for name in names
    ):
        return False
    # The decoders of BART and its kin, used alone, are called causal but take labels that are already shifted.
    if any(type(child).__name__.endswith("DecoderWrapper") for child in model.children()):
        return False
    endings = ("ForCausalLM", "LMHeadModel", "DoubleHeadsModel", "ForConditionalGeneration")
    return any(name.endswith(endings) for name in names)


def _prepends_prompt(model: nn.Module) -> bool:
    """Whether PEFT puts learnt tokens before the labels, so that the first label is scored after all."""
    config = getattr(model, "active_peft_config", None)
    in_the_cache = getattr(config, "peft_type", None) in ("PREFIX_TUNING", "CARTRIDGE")
    return getattr(config, "is_prompt_learning", False) and not in_the_cache


def _class_names(module: nn.Module) -> list[str]:
    return [kind.__name__ for kind in type(module).__mro__]
