"""Ignores the labels that a causal language model would predict from padding."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from stretto.core.trees import children, rebuild


def predicts_next_token(model: Any) -> bool:
    """Whether it is a causal language model of transformers, or a PEFT model around one. These shift their labels."""
    return hasattr(model, "can_generate") and model.can_generate() and not model.config.is_encoder_decoder


def holds_causal_model(module: nn.Module) -> bool:
    """Whether it is a causal language model, with or without its head, or a wrapper around one."""
    if not hasattr(module, "can_generate"):
        return any(map(holds_causal_model, module.children()))
    is_causal = predicts_next_token(module) or any(vars(part).get("is_causal") is True for part in module.modules())
    return is_causal and not getattr(module.config, "is_encoder_decoder", False)


def ignore_labels_after_padding(batch: Any, ignore_index: int, is_models_loss: bool) -> Any:
    """`batch`, less the labels that follow a pad, such as the first of a row that is padded on the left.

    Another loss than the model's may take labels that are shifted already, or mask them itself. So for such a loss a
    row is changed only if its labels have yet to be shifted, being its own tokens, and those of its pads are ignored.
    """
    if not isinstance(batch, Mapping):
        return batch
    labels, mask = batch.get("labels"), batch.get("attention_mask")
    if not (
        isinstance(labels, Tensor) and isinstance(mask, Tensor) and labels.ndim == 2 and labels.shape == mask.shape
    ):
        return batch
    is_padding, is_ignored = mask.to(labels.device) == 0, labels == ignore_index
    follows_padding = is_padding[:, :-1] & ~is_ignored[:, 1:]
    if labels.is_cpu and not follows_padding.any():
        return batch
    if not is_models_loss:
        if not isinstance(tokens := batch.get("input_ids"), Tensor) or tokens.shape != labels.shape:
            return batch
        follows_padding &= (is_ignored | ((labels == tokens.to(labels.device)) & ~is_padding)).all(1, keepdim=True)
    labels = labels.clone()
    labels[:, 1:].masked_fill_(follows_padding, ignore_index)
    return rebuild(batch, {**(children(batch) or {}), "labels": labels})
