"""The log-probabilities that a causal language model gives to a batch's labels, and the objective that raises them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from stretto import arguments
from stretto.core.intercepting import intercepting
from stretto.data.batch import IGNORE_INDEX, describe
from stretto.data.host_copies import on_host
from stretto.errors import ConfigError, DataError
from stretto.integrations.packing import is_in_graph
from stretto.integrations.packing_check import EDGE_ARGUMENTS
from stretto.integrations.peft import base_of
from stretto.mean import Mean
from stretto.models import Models
from stretto.parallel.shards import is_sharded
from stretto.speedups.deferred_logits import DeferredLogits, deferred
from stretto.speedups.head import Head
from stretto.speedups.passes import is_deferred
from stretto.speedups.stacks import argument_names, find_heads
from stretto.state import State
from stretto.text.models import balancing_weight

_INPUTS = ("input_ids", "attention_mask", "position_ids")


class LabelScores(NamedTuple):
    """What one pass says of the labels. The first three are shaped like `labels[..., 1:]`, and 0 where one is ignored.

    Attributes:
        is_right: 1 where the label is the model's likeliest token. None unless it was asked for.
        model_losses: The loss parts that the model itself adds: the balancing term of a mixture of experts.
    """

    log_probs: Tensor
    is_label: Tensor
    is_right: Tensor | None
    model_losses: dict[str, Tensor]


def token_log_probs(model: nn.Module, batch: Mapping[str, Any], *, temperature: float = 1.0) -> Tensor:
    """Computes the log-probability that a causal language model gives to each label of a batch.

    The output layer runs only at labelled positions, a chunk at a time, so the full logits are never held in memory.
    You can use it in your own objective, and outside the Trainer.

    Args:
        model: A causal language model from transformers, with or without PEFT.
        batch: A dict with `input_ids` and `labels`. The labels are not shifted. Other fields are passed to the model if
            it takes them.
        temperature: What the logits are divided by, as in sampling.

    Returns:
        An fp32 tensor with the shape of `labels[..., 1:]`. It is 0 where the label is -100.
    """
    return score_labels(model, batch, temperature=temperature).log_probs


@dataclass(frozen=True)
class SFT:
    """The objective of supervised fine-tuning, for batches from `Chats`.

    The loss is the mean cross-entropy over the labelled tokens, which is the model's own loss. It also logs
    `token_accuracy`, the fraction of those tokens that the model predicts.
    """

    def __call__(self, model: nn.Module, batch: Mapping[str, Any], state: State) -> dict[str, Tensor]:
        scores = score_labels(model, batch, with_accuracy=True, is_summed=True)
        assert scores.is_right is not None
        count = scores.is_label.sum()
        return {
            "cross_entropy": Mean(-scores.log_probs.sum() / count.clamp(min=1), count),
            **scores.model_losses,
            "token_accuracy": Mean.over(scores.is_right, scores.is_label, weight=0),
        }


def score_labels(
    model: nn.Module,
    batch: Mapping[str, Any],
    *,
    temperature: float = 1.0,
    with_accuracy: bool = False,
    is_summed: bool = False,
) -> LabelScores:
    """`token_log_probs`, with all else that the pass gives.

    Args:
        is_summed: A promise that the log-probabilities are only added up, with no mask. A head that is trained then
            doesn't run again in the backward pass.
    """
    temperature = arguments.positive(temperature, "temperature")
    inputs, labels = model_inputs(model, batch), _field(batch, "labels")
    run_head = partial(_run_head, partial(_most_needed, labels))
    with intercepting("forward", [(head, partial(run_head, head)) for head in find_heads(Models(model))]):
        outputs = model(**inputs)
    if outputs.logits.ndim != 3:
        raise ConfigError(f'{type(model).__name__} gives no logits for each token. Load it with task="causal".')

    def score(logits: Tensor, targets: Tensor) -> Tensor:
        logits = logits.float() if temperature == 1 else logits.float() / temperature
        columns = [-F.cross_entropy(logits, targets, reduction="none", ignore_index=IGNORE_INDEX)]
        return torch.stack(columns + ([(logits.argmax(1) == targets).float()] if with_accuracy else []), 1)

    targets = F.pad(labels[..., 1:], (0, 1), value=IGNORE_INDEX).flatten()
    rows = outputs.logits[:, -labels.shape[-1] :].flatten(0, 1)  # Prompt tuning puts its own tokens first.
    scores = (
        rows.scores(score, targets, IGNORE_INDEX, is_summed)
        if isinstance(rows, DeferredLogits)
        else score(rows, targets)
    )
    scores, balancing = scores.view(*labels.shape, -1)[..., :-1, :], getattr(outputs, "aux_loss", None)
    return LabelScores(
        scores[..., 0],
        labels[..., 1:] != IGNORE_INDEX,
        scores[..., 1].detach() if with_accuracy else None,
        {"balancing": balancing_weight(model) * balancing} if isinstance(balancing, Tensor) else {},
    )


def model_inputs(model: nn.Module, batch: Mapping[str, Any]) -> dict[str, Any]:
    """The fields that the model takes, without the labels. Pairs become two rows each, as views of the batch."""
    ids, base = _field(batch, "input_ids"), base_of(model)
    names = {*_INPUTS, *EDGE_ARGUMENTS, *argument_names(base)} - {"labels"}
    return {
        name: value.flatten(0, -2) if getattr(value, "shape", None) == ids.shape else value
        for name, value in batch.items()
        if name in names
    }


def _field(batch: Any, name: str) -> Tensor:
    value = batch.get(name) if isinstance(batch, Mapping) else None
    if not isinstance(value, Tensor) or value.ndim < 2:
        raise DataError(f"The batch is {describe(batch)}, with no rows of {name}. Load it from Chats or Preferences.")
    return value


def _run_head(
    most_needed: Callable[[Tensor], int | None], head: nn.Module, forward: Callable[..., Any], hidden: Tensor
) -> Any:
    """Defers the logits, unless the speed-ups or ChunkedLoss will, or tensor parallelism has split the head."""
    is_chunked = hasattr(forward, "logit_chunks") and head.training
    if is_deferred(head) or is_chunked or any(map(is_sharded, head.parameters())):
        return forward(hidden)
    return deferred(Head(head, forward, on_whole=lambda use: None, most_needed=most_needed), hidden)


def _most_needed(labels: Tensor, is_needed: Tensor) -> int | None:
    if is_in_graph():  # A graph must serve batches with other labels too.
        return None
    known = on_host(labels)
    return None if known is None else int((known[..., 1:] != IGNORE_INDEX).sum())
