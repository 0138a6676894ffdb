"""Pretrain a small GPT on a moving mixture of two texts, then branch a cool-down on unseen data from a milestone.

python examples/pretrain.py tinyshakespeare.txt banking77/train.csv     # or: torchrun --nproc-per-node 2 ...
"""

import argparse
import os
import random
from pathlib import Path

import banking77
import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

from stretto import Checkpoints, Loader, Trainer
from stretto.algorithms import GradientClipping
from stretto.data import Mixture, TokenFiles
from stretto.schedules import Constant, Linear

LENGTH = 64


class GPT(nn.Module):
    """Its tokens are bytes."""

    def __init__(self, width=96):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(256, width), nn.Parameter(torch.randn(LENGTH, width))
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 4, 4 * width, dropout=0, batch_first=True, norm_first=True)
            for _ in range(2)
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 256))

    def forward(self, tokens):
        stream = 0.1 * (self.tokens(tokens) + self.positions)
        mask = nn.Transformer.generate_square_subsequent_mask(LENGTH, tokens.device)
        for block in self.blocks:
            stream = block(stream, mask, is_causal=True)
        return self.head(stream)


def next_token_loss(logits, targets):
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten())


def token_files(text, stem):
    """The first 80% of `text` to pretrain on, 15% to cool down on, and 5% to evaluate on."""
    tokens, parts = np.frombuffer(text.encode(), np.uint8), {}
    for part, (start, end) in {"main": (0, 0.8), "cool-down": (0.8, 0.95), "held-out": (0.95, 1)}.items():
        path, draft = Path(f"{stem}-{part}.bin"), Path(f"{stem}.{os.getpid()}")
        tokens[int(start * len(tokens)) : int(end * len(tokens))].tofile(draft)
        draft.replace(path)  # Every process writes it, and none may see it half written.
        parts[part] = TokenFiles(path, LENGTH, dtype="uint8")
    return parts


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("plays", type=Path, help="a text file")
    parser.add_argument("questions", type=Path, help="a CSV file with a column called text")
    parser.add_argument("--run-dir", type=Path, default=Path("runs/pretrain"), help="the folder of the two runs")
    parser.add_argument("--milestone", type=int, default=300, help="steps between milestones; a run has three")
    options = parser.parse_args(arguments)
    root, milestone = options.run_dir, options.milestone

    questions = [text for (text,) in banking77.read(options.questions, ["text"])]
    random.Random(0).shuffle(questions)
    root.mkdir(parents=True, exist_ok=True)
    texts = {"plays": options.plays.read_text("utf-8-sig"), "questions": "\n".join(questions)}
    data = {name: token_files(text, root / name) for name, text in texts.items()}

    def train(name, part, weights, schedule, checkpoints):
        torch.manual_seed(0)
        trainer = Trainer(
            model=GPT(),
            loss=next_token_loss,
            optimizers=lambda model: torch.optim.AdamW(model.parameters(), lr=5e-3, betas=(0.9, 0.95)),
            schedulers=schedule,
            algorithms=[GradientClipping(1.0)],
            train_dataloader=Loader(Mixture({key: each[part] for key, each in data.items()}, weights), batch_size=16),
            eval_dataloader={key: Loader(each["held-out"], batch_size=64) for key, each in data.items()},
            max_duration=f"{3 * milestone}ba",
            eval_interval=f"{milestone}ba",
            run_dir=root / name,
            checkpoints=checkpoints,
        )
        trainer.fit()
        if trainer.state.rank == 0:
            print(name, *(f"{key} {loss:.3f}" for key, loss in trainer.state.eval_metrics.items()), sep="  ")

    moving = {"plays": 3, "questions": Linear(1, 4)}
    train("main", "main", moving, Constant(warmup="30ba"), Checkpoints(keep=1, keep_every=f"{milestone}ba"))
    second = root / "main" / "checkpoints" / f"ba{2 * milestone:012}"
    branch = Checkpoints(keep=1, start_from=second, reset={"data", "schedule"})
    train("cool-down", "cool-down", {"plays": 1, "questions": 1}, Linear(1, 0), branch)


if __name__ == "__main__":
    main()
