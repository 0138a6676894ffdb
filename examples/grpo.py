"""Teach a small chat model, with GRPO, to begin its answer to a sum with the right number.

No answer is ever shown to the model. It samples eight completions for each question, and a function checks them.
"""

import argparse
import random
import re

import torch

from stretto import Loader, Trainer
from stretto.algorithms import GradientClipping
from stretto.evaluators import Generate
from stretto.text import GRPO, Rollouts, load_model


def sums():
    """The hundred sums of two digits, in a fixed random order."""
    rows = [{"prompt": f"Q: {a} + {b}\nA:", "answer": str(a + b)} for a in range(10) for b in range(10)]
    return random.Random(0).sample(rows, len(rows))


def correct(completions, answer, **_):
    return [re.findall(r"^\s*(\d+)", text) == [right] for text, right in zip(completions, answer, strict=True)]


def greedy_correct(texts, samples):
    return correct(texts, [sample["answer"] for sample in samples])


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or a folder")
    parser.add_argument("--run-dir", help="where to keep the log and the checkpoints")
    parser.add_argument("--duration", default="20ba")
    parser.add_argument("--lr", type=float, default=1e-3)
    options = parser.parse_args(arguments)

    held_out, train = sums()[:30], sums()[30:]
    torch.manual_seed(0)
    model, tokenizer = load_model(options.model, lora=8)
    trainer = Trainer(
        model=model,
        tokenizer=tokenizer,
        objective=GRPO(),
        optimizers=torch.optim.AdamW(model.parameters(), lr=options.lr),
        train_dataloader=Rollouts(model, tokenizer, train, correct, batch_size=4, max_new_tokens=3),
        eval_dataloader=Rollouts(model, tokenizer, held_out, correct, batch_size=30, generations=4, max_new_tokens=3),
        evaluators={"greedy": Generate(Loader(held_out, 30), tokenizer, greedy_correct, max_new_tokens=3)},
        max_duration=options.duration,
        eval_interval="1dur",
        log_interval="2ba",
        algorithms=[GradientClipping(1.0)],
        run_dir=options.run_dir,
    )
    before = trainer.evaluate()
    trainer.fit()
    for kind, name in {"sampled": "eval/reward", "greedy": "eval/greedy"}.items():
        after = trainer.state.eval_metrics[name]
        print(f"Right {kind} answers to {len(held_out)} held-out sums: {before[name]:.0%} before, {after:.0%} after")


if __name__ == "__main__":
    main()
