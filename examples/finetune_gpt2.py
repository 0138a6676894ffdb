"""Fine-tune distilgpt2 on a text file to a token budget, and export the best average of its weights."""

import argparse
import json
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from stretto import Checkpoints, Loader, Time, Trainer
from stretto.algorithms import EMA, GradientClipping
from stretto.schedules import Cosine


def windows(tokenizer, text, length):
    ids = torch.tensor(tokenizer(text, verbose=False)["input_ids"])
    # The model shifts the labels itself.
    return [{"input_ids": window, "labels": window} for window in ids.unfold(0, length, length)]


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="a UTF-8 text file")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a folder")
    parser.add_argument("--run-dir", type=Path, default=Path("runs/gpt2"))
    parser.add_argument("--tokens", type=int, default=40_960, help="the budget")
    parser.add_argument("--context", type=int, default=128, help="tokens in a window")
    parser.add_argument("--held-out", type=float, default=0.02, help="the share at the text's end to evaluate on")
    parser.add_argument("--precision", default="amp")
    options = parser.parse_args(arguments)

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    data = windows(tokenizer, options.text.read_text("utf-8-sig"), options.context)
    split = int(len(data) * (1 - options.held_out))
    held_out, budget = Loader(data[split:], 4), Time.from_token(options.tokens)

    def loss_of(source):
        trainer = Trainer(model=AutoModelForCausalLM.from_pretrained(source), precision=options.precision)
        return trainer.evaluate(held_out)["eval/loss"]

    print(f"Loss before fine-tuning: {loss_of(options.model):.6f}")
    model = AutoModelForCausalLM.from_pretrained(options.model)
    trainer = Trainer(
        model=model,
        tokenizer=tokenizer,
        optimizers=torch.optim.AdamW(model.parameters(), lr=2e-4),
        schedulers=Cosine(final=0.1, warmup=budget * 0.1),
        train_dataloader=Loader(data[:split], 4, shuffle=True),
        eval_dataloader=held_out,
        max_duration=budget,
        eval_interval=budget * 0.25,
        precision=options.precision,
        algorithms=[GradientClipping(1.0), EMA(0.9)],
        run_dir=options.run_dir,
        checkpoints=Checkpoints(keep=1, best="eval/loss"),
    )
    trainer.fit()
    export = options.run_dir / "best"
    trainer.export(export, best=True)

    lines = map(json.loads, (options.run_dir / "metrics.jsonl").read_text().splitlines())
    best = min((line for line in lines if line.get("eval/loss") is not None), key=lambda line: line["eval/loss"])
    print(f"Best loss in the log:    {best['eval/loss']:.6f}, after {best['token']:,} tokens")
    print(f"Loss of the export:      {loss_of(export):.6f}, in {export}")


if __name__ == "__main__":
    main()
