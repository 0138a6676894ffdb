"""Four everyday ways to fine-tune a language model with LoRA: their samples, their batches and their losses."""

import json
import random
from functools import cache
from pathlib import Path
from typing import Any

import pandas as pd
import peft
import torch
import transformers
from torch import Tensor
from torch.nn import functional as F

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ROWS, RATE = 8, 1e-4

Sample = dict[str, list[dict[str, str]]]


def _turns(**texts: str) -> list[dict[str, str]]:
    return [{"role": role, "content": text} for role, text in texts.items()]


def _exchange(question: str, answer: str, **before: str) -> Sample:
    return {"prompt": _turns(**before, user=question), "completion": _turns(assistant=answer)}


def answers(data: Path) -> list[Sample]:
    """GSM8K's worked answers."""
    rows = pd.read_json(data / "gsm8k/train.jsonl", lines=True)
    return list(map(_exchange, rows.question, rows.answer))


def instructions(data: Path) -> list[Sample]:
    """Self-Instruct's tasks, whose lengths are very uneven."""
    tasks = pd.read_json(data / "instructions/tasks.jsonl", lines=True)
    texts = [(task.instruction, task.instances[0]["input"], task.instances[0]["output"]) for task in tasks.itertuples()]
    return [
        _exchange(f"{what}\n\n{on}".strip(), answer) for what, on, answer in texts if len(what + on + answer) < 1800
    ]


def intents(data: Path) -> list[Sample]:
    """banking77's questions, under a system prompt that lists a third of its intents."""
    names = json.loads((data / "banking77/categories.json").read_text())[::3]
    system = f"Answer with the customer's intent, one of: {', '.join(names)}"
    rows = pd.read_csv(data / "banking77/train.csv")
    return [_exchange(row.text, row.category, system=system) for row in rows.itertuples() if row.category in names]


def pairs(data: Path) -> list[Sample]:
    """A right and a wrong answer to each of GSM8K's questions, for DPO."""
    rows = pd.read_json(data / "gsm8k/preferences.jsonl", lines=True).itertuples()
    return [
        {
            "prompt": _turns(user=row.prompt),
            "chosen": _turns(assistant=row.chosen),
            "rejected": _turns(assistant=row.rejected),
        }
        for row in rows
    ]


JOBS = {job.__name__: job for job in (answers, instructions, intents, pairs)}


def draw_steps(job: str, data: Path, steps: int, seed: int) -> list[list[Sample]]:
    """The samples of each step. A pair takes two of a batch's rows."""
    size = ROWS // 2 if job == "pairs" else ROWS
    drawn = random.Random(seed).sample(JOBS[job](data), size * steps)
    return [drawn[step * size : (step + 1) * size] for step in range(steps)]


@cache
def tokenizer() -> Any:
    return transformers.AutoTokenizer.from_pretrained(MODEL)


def batch_of(samples: list[Sample]) -> dict[str, Tensor]:
    """Padded on the right, with labels on the answers. All the chosen answers come before the rejected ones."""
    sides = [side for side in ("completion", "chosen", "rejected") if side in samples[0]]
    chats = [sample["prompt"] + sample[side] for side in sides for sample in samples]
    batch = dict(tokenizer().apply_chat_template(chats, padding=True, return_tensors="pt"))
    labels = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    for row, chat in zip(labels, chats, strict=True):
        row[: len(tokenizer().apply_chat_template(chat[:-1], add_generation_prompt=True)["input_ids"])] = -100
    return batch | {"labels": labels}


def lora_model(name: str) -> Any:
    torch.manual_seed(0)
    base = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    return peft.get_peft_model(base, peft.LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM")).train()


def adamw(model: Any) -> torch.optim.Optimizer:
    return torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], RATE, weight_decay=0)


def dpo_loss(model: Any, batch: dict[str, Tensor], state: object = None) -> Tensor:
    """As a user would write it, with no thought of speed."""

    def log_likelihoods() -> Tensor:
        logits = model(input_ids=batch["input_ids"], attention_mask=batch["attention_mask"], use_cache=False).logits
        labels = batch["labels"][:, 1:]
        return -F.cross_entropy(logits[:, :-1].flatten(0, 1), labels.flatten(), reduction="none").view_as(labels).sum(1)

    with torch.no_grad(), model.disable_adapter():
        reference = log_likelihoods()
    chosen, rejected = (log_likelihoods() - reference).chunk(2)
    return -F.logsigmoid(0.1 * (chosen - rejected)).mean()
