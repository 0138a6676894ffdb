"""Objectives that learn from pairs of a chosen and a rejected answer."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, Literal, get_args

from torch import Tensor, nn
from torch.nn import functional as F

from stretto import arguments
from stretto.data.batch import describe
from stretto.data.host_copies import on_host
from stretto.errors import ConfigError, DataError
from stretto.integrations.packing import is_in_graph
from stretto.mean import Mean
from stretto.state import State
from stretto.text.log_probs import model_inputs, score_labels, token_log_probs
from stretto.text.models import disable_dropout
from stretto.text.reference import check_reference, reference_model, refuse_stale_reference

LossType = Literal["sigmoid", "robust", "hinge", "ipo", "apo_zero"]


@dataclass(frozen=True)
class DPO:
    """The objective of direct preference optimization (Rafailov et al., 2023), for batches from `Preferences`.

    An answer's reward is `beta * (log p(answer) - log p_reference(answer))`. By default a pair's loss is
    `-log sigmoid(chosen reward - rejected reward)`.

    The reference model is the Trainer's companion named `"reference"` if there is one, and otherwise the model with its
    adapter turned off. The model's dropout is turned off.

    It logs `accuracy`, `margin`, `chosen_reward`, `rejected_reward`, `chosen_log_prob` and `rejected_log_prob`.

    Args:
        beta: The scale of the rewards. A higher value keeps the model closer to the reference.
        loss_type: The form of the loss: `"sigmoid"`, `"robust"`, `"hinge"`, `"ipo"` or `"apo_zero"`. Each is the loss
            of that name in TRL.
        label_smoothing: The fraction of the pairs that are assumed to be labelled the wrong way round. It must be below
            0.5, and applies only to `"sigmoid"` and `"robust"`.
        sft_weight: The weight of an extra loss, the cross-entropy of the chosen answers.
    """

    beta: float = 0.1
    _: KW_ONLY
    loss_type: LossType = "sigmoid"
    label_smoothing: float = 0.0
    sft_weight: float = 0.0

    def __post_init__(self) -> None:
        arguments.positive(self.beta, "DPO's beta")
        arguments.not_negative(self.sft_weight, "DPO's sft_weight")
        if self.loss_type not in (known := get_args(LossType)):
            raise ConfigError(f"DPO's loss_type must be one of {', '.join(known)}, but got {self.loss_type!r}.")
        if arguments.not_negative(self.label_smoothing, "DPO's label_smoothing") >= 0.5:
            raise ConfigError(f"DPO's label_smoothing must be below 0.5, but got {self.label_smoothing!r}.")
        if self.label_smoothing and self.loss_type not in ("sigmoid", "robust"):
            raise ConfigError(f'The loss {self.loss_type!r} has no label_smoothing. Use "sigmoid" or "robust".')

    def prepare_models(self, model: nn.Module, companions: Mapping[str, nn.Module]) -> None:
        """Turns the dropout of `model` off, and checks that it or `companions` gives a reference model.

        The Trainer calls this once, while it is being built.
        """
        check_reference(model, companions, "DPO")
        disable_dropout(model)

    def _check_before_loading(self, model: nn.Module, companions: Mapping[str, nn.Module]) -> None:
        refuse_stale_reference(model, companions, "DPO")

    def __call__(self, model: nn.Module, batch: Mapping[str, Any], state: State) -> dict[str, Tensor]:
        _check_pairs(batch, "DPO")
        with reference_model(model, state.companions) as reference:
            reference_log_probs = token_log_probs(reference, batch).sum(2)
        scores = score_labels(model, batch)
        log_probs = scores.log_probs.sum(2)
        log_ratios = log_probs - reference_log_probs
        parts = {"dpo": Mean(self._losses(log_ratios, scores.is_label.sum(2)).mean()), **scores.model_losses}
        if self.sft_weight:
            parts["sft"] = Mean.over(-scores.log_probs[:, 0], scores.is_label[:, 0], self.sft_weight)
        return parts | _ranking(self.beta * log_ratios) | _by_side("log_prob", log_probs)

    def _losses(self, log_ratios: Tensor, lengths: Tensor) -> Tensor:
        if self.loss_type == "ipo":
            chosen, rejected = (log_ratios / lengths.clamp(min=1)).unbind(1)
            return (chosen - rejected - 1 / (2 * self.beta)).square()
        chosen, rejected = (self.beta * log_ratios).unbind(1)
        if self.loss_type == "hinge":
            return F.relu(1 - (chosen - rejected))
        if self.loss_type == "apo_zero":
            return 1 - chosen.sigmoid() + rejected.sigmoid()
        as_labelled, flipped = -F.logsigmoid(chosen - rejected), -F.logsigmoid(rejected - chosen)
        noise = self.label_smoothing
        if self.loss_type == "robust":
            return ((1 - noise) * as_labelled - noise * flipped) / (1 - 2 * noise)
        return (1 - noise) * as_labelled + noise * flipped


@dataclass(frozen=True, kw_only=True)
class RewardLoss:
    """The objective that trains a reward model from `load_model(task="reward")`, on batches from `Preferences`.

    A pair's loss is `-log sigmoid(chosen reward - rejected reward)`. The model's dropout is turned off.

    It logs `accuracy`, `margin`, `chosen_reward` and `rejected_reward`.

    Args:
        center: The weight of an extra loss, `(chosen reward + rejected reward) ** 2`, which keeps the rewards near 0.
    """

    center: float = 0.0

    def __post_init__(self) -> None:
        arguments.not_negative(self.center, "RewardLoss's center")

    def prepare_models(self, model: nn.Module, companions: Mapping[str, nn.Module]) -> None:
        """Turns the dropout of `model` off, and leaves `companions` as they are.

        The Trainer calls this once, while it is being built.
        """
        disable_dropout(model)

    def __call__(self, model: nn.Module, batch: Mapping[str, Any], state: State) -> dict[str, Tensor]:
        _check_pairs(batch, "RewardLoss")
        logits = model(**model_inputs(model, batch)).logits
        if logits.shape[1:] != (1,):
            raise ConfigError(
                f"RewardLoss needs one number for each text, but the model gives {tuple(logits.shape[1:])}. Load it "
                'with load_model(..., task="reward").'
            )
        _check_padding(model, batch)
        rewards = logits.float().view(-1, 2)
        parts: dict[str, Tensor] = {"ranking": Mean(-F.logsigmoid(rewards[:, 0] - rewards[:, 1]).mean())}
        if self.center:
            parts["center"] = Mean(rewards.sum(1).square().mean(), weight=self.center)
        return parts | _ranking(rewards)


def _check_pairs(batch: Any, objective: str) -> None:
    ids = batch.get("input_ids") if isinstance(batch, Mapping) else None
    if not isinstance(ids, Tensor) or ids.ndim != 3 or ids.shape[1] != 2:
        raise DataError(
            f"{objective} needs input_ids of shape (pairs, 2, tokens), with the chosen answer first, but got "
            f"{describe(batch if ids is None else ids)}. Load the data with Preferences."
        )


def _check_padding(model: Any, batch: Mapping[str, Any]) -> None:
    """A decoder of transformers finds the end of a text by its own pad token, and not by the attention mask."""
    if not hasattr(model, "config") or "attention_mask" not in batch or is_in_graph():
        return
    expected = model.config.get_text_config().pad_token_id
    ids, mask = on_host(batch["input_ids"]), on_host(batch["attention_mask"])
    if ids is not None and mask is not None and (others := set(ids[mask == 0].tolist()) - {expected}):
        raise ConfigError(
            f"The batch is padded with token {others.pop()}, but the model's pad token is {expected}, so it would read "
            "its rewards from padding. Set model.config.pad_token_id = tokenizer.pad_token_id, as load_model does."
        )


def _ranking(rewards: Tensor) -> dict[str, Mean]:
    margins = (rewards[:, 0] - rewards[:, 1]).detach()
    logged = {"accuracy": Mean((margins > 0).float().mean(), weight=0), "margin": Mean(margins.mean(), weight=0)}
    return logged | _by_side("reward", rewards)


def _by_side(name: str, values: Tensor) -> dict[str, Mean]:
    chosen, rejected = values.detach().mean(0)
    return {f"chosen_{name}": Mean(chosen, weight=0), f"rejected_{name}": Mean(rejected, weight=0)}
