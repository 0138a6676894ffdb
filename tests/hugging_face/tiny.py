"""Tiny Hugging Face models with random weights, ragged data for each, and the loss that they should give."""

import tokenizers
import torch
import transformers as hf
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from stretto import Loader
from tests.support import make_trainer

VOCABULARY, LENGTHS = 11, [6, 2, 3, 5, 4, 7, 2]
_LAYERS = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
_TOKENS = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1}
_T5 = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2, "decoder_start_token_id": 0}
_MODELS = {
    "causal": (hf.GPT2LMHeadModel, {"n_embd": 8, "n_layer": 1, "n_head": 2}),
    "masked": (hf.BertForMaskedLM, _LAYERS),
    "seq2seq": (hf.T5ForConditionalGeneration, _T5),
    "classification": (hf.BertForSequenceClassification, _LAYERS | {"num_labels": 3}),
    "renamed": (hf.MixtralForCausalLM, _LAYERS | {"num_key_value_heads": 2, "num_local_experts": 2}),
}
TASKS = ["causal", "masked", "seq2seq", "classification"]


def build(task, seed=0, dropout=0.0, **changes):
    kind, settings = _MODELS[task]
    config = kind.config_class(**_TOKENS | settings | changes)
    for name, value in vars(config).items():
        if "drop" in name and isinstance(value, float):
            setattr(config, name, dropout)
    torch.manual_seed(seed)
    return kind(config)


def tokenizer():
    words = {word: index for index, word in enumerate(["[PAD]", "[UNK]", *"abcdefghi"])}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "[UNK]"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    return hf.PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="[PAD]", unk_token="[UNK]")


def examples(task):
    draw, found = torch.Generator().manual_seed(0), []
    for row, length in enumerate(LENGTHS):
        ids = torch.randint(2, VOCABULARY, (length,), generator=draw)
        labels = {
            "masked": ids.masked_fill(torch.arange(length) >= row, -100),  # The first has no masked token.
            "seq2seq": torch.randint(2, VOCABULARY, (8 - length,), generator=draw),
            "classification": ids[0] % 3,
        }.get(task, ids)
        found.append({"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": labels})
    return found


def collate(rows):
    def padded(key):
        column = [row[key] for row in rows]
        return pad_sequence(column, True, -100 * (key == "labels")) if column[0].ndim else torch.stack(column)

    return hf.BatchEncoding({key: padded(key) for key in rows[0]})


def loader(task, size=3, shuffle=False):
    return Loader(examples(task), size, shuffle, collate_fn=collate)


def loss_by_hand(model, task):
    """The mean over all labels, from the logits of one unpadded example at a time."""
    losses = []
    for example in examples(task):
        logits, labels = model(**{key: each[None] for key, each in example.items()}).logits, example["labels"].view(-1)
        logits = logits.view(-1, logits.shape[-1])
        if task in ("causal", "renamed"):  # A learnt prompt adds positions, the last of which predicts the first token.
            logits = logits[:-1][-len(labels) :]
            labels = labels[-len(logits) :]
        losses.append(F.cross_entropy(logits, labels, reduction="none")[labels != -100])
    return torch.cat(losses).mean()


def sgd(model):
    return torch.optim.SGD([each for each in model.parameters() if each.requires_grad], lr=0.5)


def trainer_for(model, task, **arguments):
    """One shuffled epoch is three steps."""
    defaults = {"loss": None, "train_dataloader": loader(task, shuffle=True), "eval_dataloader": loader(task)}
    return make_trainer(model, **defaults | arguments)
