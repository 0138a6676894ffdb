"""Teach a small chat model, with GRPO, to answer a sum with nothing but the right number.

No answer is ever shown to the model. It samples eight completions for each question, and a function checks them.
"""

import argparse
import random

import torch

from stretto import Loader, Trainer
from stretto.algorithms import GradientClipping
from stretto.evaluators import Generate
from stretto.text import GRPO, Rollouts, load_model


def sums():
    """The hundred sums of two digits, in a fixed random order."""
    rows = [
        {"prompt": [{"role": "user", "content": f"{a} + {b} = ? Answer with a number."}], "answer": str(a + b)}
        for a in range(10)
        for b in range(10)
    ]
    return random.Random(0).sample(rows, len(rows))


def correct(completions, answer, **_):
    return [reply[0]["content"].strip() == right for reply, right in zip(completions, answer, strict=True)]


def exact_match(texts, samples):
    return [text.strip() == sample["answer"] for text, sample in zip(texts, samples, strict=True)]


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or a folder")
    parser.add_argument("--run-dir", help="where to keep the log and the checkpoints")
    parser.add_argument("--duration", default="20ba")
    parser.add_argument("--lr", type=float, default=5e-4)
    options = parser.parse_args(arguments)

    held_out, train = sums()[:30], sums()[30:]
    torch.manual_seed(0)
    model, tokenizer = load_model(options.model, lora=8)
    trainer = Trainer(
        model=model,
        tokenizer=tokenizer,
        objective=GRPO(),
        optimizers=torch.optim.AdamW(model.parameters(), lr=options.lr),
        train_dataloader=Rollouts(model, tokenizer, train, correct, batch_size=4, max_new_tokens=4),
        evaluators={"exact_match": Generate(Loader(held_out, 30), tokenizer, exact_match, max_new_tokens=4)},
        max_duration=options.duration,
        eval_interval="1dur",
        log_interval="2ba",
        algorithms=[GradientClipping(1.0)],
        run_dir=options.run_dir,
    )
    before = trainer.evaluate()["eval/exact_match"]
    trainer.fit()
    after = trainer.state.eval_metrics["eval/exact_match"]
    print(f"Right answers to {len(held_out)} held-out questions: {before:.0%} before, {after:.0%} after")


if __name__ == "__main__":
    main()
