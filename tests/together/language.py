"""The tiny transformers, texts and losses of the configurations whose task is one of `LANGUAGE`."""

import copy
import random
import tempfile
from functools import cache, partial
from unittest import mock

import datasets
import peft
import torch
import transformers as hf
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Subset, default_collate

from stretto.data import Packed
from stretto.text import DPO, SFT, Chats, Preferences
from tests.networks import seeded
from tests.text.chat_tokenizers import assistant, make_tokenizer, user

_TEMPLATE = "{% for message in messages %}<|{{ message.role }}|>{{ message.content }}<|end|>{% endfor %}"
_TEMPLATE += "{% if add_generation_prompt %}<|assistant|>{% endif %}"
_WORDS = [" the", " user", " asks", " and", " is", " sky", " blue", " green"]
_SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "initializer_range": 0.2}
_BAD_TOKEN, _BETA, _SFT_WEIGHT = 3, 0.5, 0.2


@cache
def _tokenizer():
    return make_tokenizer(_TEMPLATE)


def model_for(c):
    rate = 0.2 * ("dropout" in c.quirks)
    settings = _SIZES | {"tie_word_embeddings": "tied" in c.quirks, "bos_token_id": 1, "eos_token_id": 2}
    settings["vocab_size"] = 24 if c.task in ("causal", "encoder") else len(_tokenizer())
    if c.task == "encoder":
        rates = {"hidden_dropout_prob": rate, "attention_probs_dropout_prob": rate}
        config = hf.BertConfig(intermediate_size=16, max_position_embeddings=32, **rates, **settings)
        model = seeded(hf.BertForMaskedLM, config)
    elif "learnt positions" in c.quirks:
        config = hf.GPT2Config(n_positions=32, resid_pdrop=rate, embd_pdrop=rate, attn_pdrop=rate, **settings)
        model = seeded(hf.GPT2LMHeadModel, config)
    else:
        model = seeded(hf.LlamaForCausalLM, hf.LlamaConfig(intermediate_size=16, attention_dropout=rate, **settings))
    model.get_input_embeddings().requires_grad_("frozen" not in c.quirks)
    return model


def with_adapter(model):
    """It has already moved from its start, where it would change nothing."""
    config = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
    return seeded(peft.get_peft_model, model, config)


def tensor_plan(c):
    """None leaves it to the model's own."""
    layers = {"intermediate.dense": "colwise", "output.dense": "rowwise"}
    return {f"bert.encoder.layer.0.{name}": how for name, how in layers.items()} if c.task == "encoder" else None


def dataset_for(c, count, bad=()):
    """Returns a dataset and its collator."""
    if c.task in ("causal", "encoder"):
        dice = random.Random(c.seed + count)
        side = "left" if "left padding" in c.quirks else "right"
        return [_token_row(c, dice, index in bad) for index in range(count)], partial(_padded, side)
    if c.task == "packed":
        return Subset(Packed(_texts(Chats, 3 * count), 28), range(count)), default_collate
    dataset = _texts(Preferences if c.task == "preferences" else Chats, count)
    return dataset, dataset.collate


def _token_row(c, dice, is_bad):
    """All rows begin alike, and many go on alike for a while."""
    ids = [4, 5, *(dice.choice([6, 7]) for _ in range(2)), *(dice.randrange(4, 24) for _ in range(dice.randrange(6)))]
    ids = torch.tensor([*ids[:-1], _BAD_TOKEN if is_bad else ids[-1]])
    is_ignored = torch.tensor([place < 2 or dice.random() < c.ignored for place in range(len(ids))])
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": ids.masked_fill(is_ignored, -100)}


def _padded(side, rows):
    return {name: pad_sequence([row[name] for row in rows], True, -100 * (name == "labels"), side) for name in rows[0]}


@cache
def _texts(kind, count):
    dice = random.Random(count)

    def words():
        return "".join(dice.choices(_WORDS, k=dice.randint(1, 3)))

    def row():
        prompt = [user(dice.choice([" the sky is", " the user asks"]))]
        if kind is Preferences:
            return {"prompt": prompt, "chosen": [assistant(words())], "rejected": [assistant(" colour" + words())]}
        return {"messages": [*prompt, assistant(words()), *[user(words()), assistant(words())] * (dice.random() < 0.3)]}

    datasets.disable_progress_bars()
    with tempfile.TemporaryDirectory() as folder, mock.patch.object(datasets.config, "HF_DATASETS_CACHE", folder):
        return kind([row() for _ in range(count)], _tokenizer())  # Its file stays mapped.


def _outputs(model, batch):
    return model(**{name: field for name, field in batch.items() if name != "labels"})


def _lined_up(is_causal, logits, labels):
    return (logits[..., :-1, :].float(), labels[..., 1:]) if is_causal else (logits.float(), labels)


def _cross_entropy(is_causal, outputs, labels):
    logits, labels = _lined_up(is_causal, outputs.logits, labels)
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten())


def _masked_mean(is_causal, model, batch, state):
    logits, labels = _lined_up(is_causal, _outputs(model, batch).logits, batch["labels"])
    losses = F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="none")
    loss = losses.sum() / (labels != -100).sum().clamp(min=1)
    return loss * torch.where(
        (batch["input_ids"] == _BAD_TOKEN).any(), torch.nan, model.factor if model.training else 1
    )


def _contrastive(is_causal, model, batch, state):
    """Half of each row's pooled logits must pick out the other half, among those of all the rows."""
    outputs, mask = _outputs(model, batch), batch.get("attention_mask", torch.ones_like(batch["labels"]))[..., None]
    queries, keys = ((outputs.logits[..., :8].float() * mask).sum(1) / mask.sum(1)).chunk(2, 1)
    return _cross_entropy(is_causal, outputs, batch["labels"]) - (queries @ keys.T).log_softmax(1).diagonal().mean()


def way_of(c, model):
    """The Trainer's arguments that give the loss."""
    is_causal = c.task != "encoder"
    if c.convention == "DPO":
        companions = {} if "adapter" in c.quirks else {"reference": copy.deepcopy(model).requires_grad_(False)}
        for reference in companions.values():
            reference.get_output_embeddings().weight.mul_(0.5)
        return {"objective": DPO(_BETA, sft_weight=_SFT_WEIGHT * (c.seed % 2)), "companions": companions}
    return {
        "forward": {},
        "function": {"loss": partial(_cross_entropy, is_causal)},
        "masked mean": {"objective": partial(_masked_mean, is_causal)},
        "contrastive": {"objective": partial(_contrastive, is_causal)},
        "SFT": {"objective": SFT()},
    }[c.convention]


def _log_probs(model, batch):
    """Of each label, from the whole logits."""
    rows = {name: field.flatten(0, -2) for name, field in batch.items()}
    logits, labels = _lined_up(True, _outputs(model, rows).logits, rows["labels"])
    return -F.cross_entropy(logits.movedim(-1, 1), labels, reduction="none").view_as(batch["labels"][..., 1:])


def sft_by_hand(model, batch, state):
    return -_log_probs(model, batch).sum() / (batch["labels"][..., 1:] != -100).sum()


def dpo_by_hand(sft_weight, model, batch, state):
    with torch.no_grad():
        if state.companions:
            reference = _log_probs(state.companions["reference"], batch)
        else:
            with model.disable_adapter():
                reference = _log_probs(model, batch)
    chosen, rejected = (_log_probs(model, batch) - reference).sum(2).unbind(1)
    on_chosen = sft_by_hand(model, {name: field[:, 0] for name, field in batch.items()}, state)
    return -F.logsigmoid(_BETA * (chosen - rejected)).mean() + sft_weight * on_chosen


def by_hand(objective):
    """In place of one of Stretto's objectives, the same loss in plain torch."""
    if isinstance(objective, DPO):
        return partial(dpo_by_hand, objective.sft_weight)
    return sft_by_hand if isinstance(objective, SFT) else objective
