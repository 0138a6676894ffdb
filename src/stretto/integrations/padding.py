"""Ignores the labels that a causal language model would predict from padding."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from stretto.core.trees import children, rebuild

_IGNORED = -100


def predicts_next_token(model: Any) -> bool:
    """Whether it is a causal language model of transformers, or a PEFT model around one. These shift their labels."""
    return hasattr(model, "can_generate") and model.can_generate() and not model.config.is_encoder_decoder


def ignore_labels_after_padding(batch: Any) -> Any:
    """`batch`, less the labels that follow a pad, such as the first of a row that is padded on the left."""
    if not isinstance(batch, Mapping):
        return batch
    labels, mask = batch.get("labels"), batch.get("attention_mask")
    if not (
        isinstance(labels, Tensor) and isinstance(mask, Tensor) and labels.ndim == 2 and labels.shape == mask.shape
    ):
        return batch
    follows_padding = mask[:, :-1].to(labels.device) == 0
    if labels.is_cpu and not (follows_padding & (labels[:, 1:] != _IGNORED)).any():
        return batch
    labels = labels.clone()
    labels[:, 1:].masked_fill_(follows_padding, _IGNORED)
    return rebuild(batch, {**(children(batch) or {}), "labels": labels})
