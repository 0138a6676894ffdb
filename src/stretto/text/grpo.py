"""`GRPO`: the objective that learns from `Rollouts`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from stretto import arguments
from stretto.data.batch import describe
from stretto.errors import DataError
from stretto.mean import Mean
from stretto.state import State
from stretto.text.log_probs import score_labels, token_log_probs
from stretto.text.models import disable_dropout
from stretto.text.reference import check_reference, reference_model, refuse_stale_reference


@dataclass(frozen=True)
class GRPO:
    """The objective of group relative policy optimization (Shao et al., 2024), for batches from `Rollouts`.

    A token's loss is `-min(ratio * advantage, clamp(ratio, 1 - clip, 1 + clip) * advantage) + beta * KL`. Here `ratio`
    is the token's current probability divided by its probability when it was sampled. The loss is the mean over the
    completions' tokens in the whole global batch, as in TRL by default. The model's dropout is turned off.

    It logs `reward`, `reward_std`, `length`, `truncated` and `clipped`. If `beta` is not 0, it also logs `kl`.

    Args:
        clip: How far the ratio may move from 1. It has an effect only if `Rollouts` has `updates` above 1.
        beta: The weight of the KL divergence from a reference model. The reference is the Trainer's companion named
            `"reference"` if there is one, and otherwise the model with its adapter turned off. With 0, no reference is
            needed.
    """

    clip: float = 0.2
    beta: float = 0.0

    def __post_init__(self) -> None:
        arguments.positive(self.clip, "GRPO's clip")
        arguments.not_negative(self.beta, "GRPO's beta")

    def prepare_models(self, model: nn.Module, companions: Mapping[str, nn.Module]) -> None:
        """Turns the dropout of `model` off, and checks that it or `companions` gives any reference that is needed.

        The Trainer calls this once, while it is being built.
        """
        if self.beta:
            check_reference(model, companions, "GRPO")
        disable_dropout(model)

    def _check_before_loading(self, model: nn.Module, companions: Mapping[str, nn.Module]) -> None:
        if self.beta:
            refuse_stale_reference(model, companions, "GRPO")

    def __call__(self, model: nn.Module, batch: Mapping[str, Any], state: State) -> dict[str, Tensor]:
        if not isinstance(batch, Mapping) or "advantages" not in batch:
            raise DataError(f"GRPO needs advantages, but the batch is {describe(batch)}. Load it from Rollouts.")
        temperature, reference_log_probs = batch.get("temperature", 1.0), None
        if self.beta:
            with reference_model(model, state.companions) as reference:
                reference_log_probs = token_log_probs(reference, batch, temperature=temperature)
        scores = score_labels(model, batch, temperature=temperature)
        log_probs, mask, advantages = scores.log_probs, scores.is_label, batch["advantages"][:, None]
        # In a batch's only update, the model is still the one that sampled it.
        ratio = (log_probs - batch.get("old_log_probs", log_probs.detach())).exp()
        gain, clipped_gain = ratio * advantages, ratio.clamp(1 - self.clip, 1 + self.clip) * advantages
        losses, logged = -torch.minimum(gain, clipped_gain), {"clipped": Mean.over(clipped_gain < gain, mask, weight=0)}
        if reference_log_probs is not None:
            gap = reference_log_probs - log_probs
            divergence = ratio * (gap.exp() - gap - 1)  # The ratio makes its gradient unbiased.
            losses, logged["kl"] = losses + self.beta * divergence, Mean.over(divergence.detach(), mask, weight=0)
        for name, values in batch.get("logged", {}).items():
            logged[name] = Mean.over(values, ~values.isnan(), weight=0)
        return {"grpo": Mean.over(losses, mask), **scores.model_losses, **logged}
