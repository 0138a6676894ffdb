"""Small pretrained folders, batches of pairs, and the three jobs of fine-tuning, for the tests of the objectives."""

import copy

import torch
import transformers as hf
from tokenizers import Tokenizer, models, pre_tokenizers

from stretto.text import DPO, SFT, RewardLoss, load_model
from tests.speedups.jobs import VOCABULARY, chat_batch, sgd
from tests.support import make_trainer

WORDS = ["<unk>", "<pad>", "</s>", *"abcdefghijklmnopqrstu"]
SIZES = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
JOBS = ["sft", "sft lora", "dpo", "dpo lora", "reward", "reward lora"]


def save_pretrained(folder, name="LlamaForCausalLM", pad_token="<pad>", **settings):
    backend = Tokenizer(models.WordLevel({word: index for index, word in enumerate(WORDS)}, "<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    hf.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>", pad_token=pad_token).save_pretrained(folder)
    kind = getattr(hf, name)
    own = {"vocab_size": VOCABULARY, "num_key_value_heads": 2, "initializer_range": 0.1, "eos_token_id": 2}
    torch.manual_seed(0)
    kind(kind.config_class(**SIZES | own | settings)).save_pretrained(folder)
    return str(folder)


def load(folder, job, **options):
    """The job's model and tokenizer. An adapter has already moved from its start, where it would change nothing."""
    torch.manual_seed(0)
    task = "reward" if "reward" in job else "causal"
    model, tokenizer = load_model(folder, **{"lora": 4 if "lora" in job else None, "task": task} | options)
    with torch.no_grad():
        for name, weight in model.named_parameters():
            if "lora_B" in name:
                weight.normal_(std=0.02)
    return model, tokenizer


def other_weights(model):
    reference = copy.deepcopy(model)
    with torch.no_grad():
        for weight in reference.parameters():
            weight.mul_(0.95)
    return reference


def batches_for(job, count=3):
    batches = [chat_batch(seed, lengths=(12, 5, 9, 7, 6, 11, 8, 10)) for seed in range(count)]
    for batch in batches:
        batch["input_ids"].masked_fill_(batch["attention_mask"] == 0, WORDS.index("<pad>"))
    return batches if "sft" in job else [{name: rows.view(4, 2, -1) for name, rows in b.items()} for b in batches]


def trainer_for(job, model, **arguments):
    objective = {"sft": SFT, "dpo": DPO, "reward": RewardLoss}[job.split()[0]]()
    defaults = {"loss": None, "objective": objective, "optimizers": sgd, "train_dataloader": batches_for(job)}
    if job == "dpo":
        defaults["companions"] = {"reference": other_weights(model)}
    return make_trainer(model, **defaults | arguments)
