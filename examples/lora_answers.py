"""Teach a small chat model, with LoRA, to answer a banking question with its intent.

The data is banking77, as for banking77.py. The best checkpoint is the one whose generated answers are most often right
on held-out training questions. `stretto export` writes it twice: as an adapter, and merged into its base.
"""

import argparse
import random
import subprocess
import sys
from pathlib import Path

import banking77
import torch
from peft import AutoPeftModelForCausalLM, LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer, DataCollatorForSeq2Seq

from stretto import Checkpoints, Loader, Trainer
from stretto.algorithms import GradientClipping
from stretto.evaluators import Generate
from stretto.schedules import Linear


def read(path):
    return [{"prompt": f"{text}\nIntent:", "answer": intent.replace("_", " ")} for text, intent in banking77.read(path)]


def exact_match(texts, samples):
    return [text.strip() == sample["answer"] for text, sample in zip(texts, samples, strict=True)]


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of train.csv and test.csv")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or a folder")
    parser.add_argument("--run-dir", type=Path, default=Path("runs/lora"))
    parser.add_argument("--intents", type=int, default=10, help="how many to draw at random, of the 77")
    parser.add_argument("--duration", default="60ba")
    parser.add_argument("--lr", type=float, default=2e-3)
    options = parser.parse_args(arguments)

    rows, draw = read(options.data / "train.csv"), random.Random(0)
    intents = draw.sample(sorted({row["answer"] for row in rows}), options.intents)
    rows, test = ([row for row in each if row["answer"] in intents] for each in (rows, read(options.data / "test.csv")))
    draw.shuffle(rows)
    held_out, train = rows[:50], rows[50:]
    tokenizer = AutoTokenizer.from_pretrained(options.model)

    def encoded(row):  # Only the answer is learnt.
        prompt = tokenizer.encode(row["prompt"])
        answer = [*tokenizer.encode(" " + row["answer"], add_special_tokens=False), tokenizer.eos_token_id]
        return {"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer}

    def evaluators(rows):  # Prompts of like length need little padding.
        prompts = Loader(sorted(rows, key=lambda row: len(row["prompt"])), 25)
        return {"exact_match": Generate(prompts, tokenizer, exact_match, max_new_tokens=12)}

    torch.manual_seed(0)  # For the adapters.
    base = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    model = get_peft_model(base, LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM"))
    Trainer(
        model=model,
        tokenizer=tokenizer,
        optimizers=torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], lr=options.lr),
        schedulers=Linear(warmup="0.1dur"),
        train_dataloader=Loader(train, 6, True, transform=encoded, collate_fn=DataCollatorForSeq2Seq(tokenizer)),
        evaluators=evaluators(held_out),
        max_duration=options.duration,
        eval_interval="0.25dur",
        algorithms=[GradientClipping(1.0)],
        run_dir=options.run_dir,
        checkpoints=Checkpoints(keep=1, best="eval/exact_match", mode="max"),
    ).fit()

    def report(name, loader, flags, split, rows):
        folder = options.run_dir / name
        subprocess.run([sys.executable, "-m", "stretto", "export", options.run_dir, folder, *flags], check=True)
        trainer = Trainer(model=loader.from_pretrained(folder, dtype=torch.float32), evaluators=evaluators(rows))
        print(f"{name}: {trainer.evaluate()['eval/exact_match']:.2%} of {len(rows)} {split} answers are right")

    report("adapter", AutoPeftModelForCausalLM, ["--best"], "held-out", held_out)
    report("merged", AutoModelForCausalLM, ["--best", "--merge"], "test", test)


if __name__ == "__main__":
    main()
