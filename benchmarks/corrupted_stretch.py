"""The demo's GPT meets a stretch of corrupted batches: alone, with SkipSpikes and with Rollback.

Clean runs, with both on, show how often either acts for nothing. The corrupted runs branch from the first of those,
shortly before the stretch. Everything is kept in --runs, so a second call carries on.
"""

import argparse
import json
from pathlib import Path

import torch
from torch import Tensor
from torch.utils.data import Dataset

from stretto import Checkpoints, Loader, Rollback, Trainer
from stretto.algorithms import GradientClipping, SkipSpikes
from stretto.cli import gpt
from stretto.schedules import Cosine

STEPS, BRANCH, CORRUPTED = 1000, 800, range(920, 980)
ROLLBACK = Rollback(back="50ba", skip="100ba", patience="10ba")


class Windows(Dataset[tuple[Tensor, Tensor]]):
    """Random windows of the text. In the `corrupted` batches every target is the rarest character."""

    def __init__(self, tokens: Tensor, corrupted: range) -> None:
        self.tokens, self.corrupted, self.rarest = tokens, corrupted, int(tokens.bincount().argmin())

    def __len__(self) -> int:
        return 2 * STEPS * gpt.BATCH_SIZE

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        start = int(torch.randint(len(self.tokens) - gpt.CONTEXT, ()))
        inputs, targets = self.tokens[start : start + gpt.CONTEXT], self.tokens[start + 1 : start + gpt.CONTEXT + 1]
        is_corrupted = index // gpt.BATCH_SIZE in self.corrupted
        return inputs, torch.full_like(targets, self.rarest) if is_corrupted else targets


def train(corpus: gpt.Corpus, run_dir: Path, seed: int, skip: bool, rollback: bool, trunk: Path | None = None) -> None:
    torch.manual_seed(seed)
    model = gpt.GPT(len(corpus.alphabet))
    trainer = Trainer(
        model=model,
        loss=gpt.next_token_loss,
        optimizers=gpt.make_optimizer(model),
        schedulers=Cosine(warmup="0.05dur", final=0.1),
        train_dataloader=Loader(Windows(corpus.train, CORRUPTED if trunk else range(0)), gpt.BATCH_SIZE),
        eval_dataloader=Loader(gpt.consecutive_windows(corpus.validation), batch_size=32),
        max_duration=f"{STEPS}ba",
        eval_interval="1dur",
        algorithms=[GradientClipping(1.0), *[SkipSpikes()] * skip],
        run_dir=run_dir,
        checkpoints=Checkpoints(
            every="50ba",
            keep=1,
            keep_every=f"{BRANCH}ba",
            rollback=ROLLBACK if rollback else None,
            start_from=trunk,
            allow_changes=trunk is not None,
        ),
        seed=seed,
        progress=False,
    )
    trainer.fit()
    last = json.loads((run_dir / "metrics.jsonl").read_text().splitlines()[-1])
    rollbacks = len(json.loads((run_dir / "run.json").read_text())["rollbacks"])
    print(f"| {run_dir.name} | {last['eval/loss']:.3f} | {last['discarded_steps']} | {rollbacks} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="Tiny Shakespeare")
    parser.add_argument("--runs", type=Path, default=Path("runs/corrupted-stretch"))
    arguments = parser.parse_args()
    corpus, runs = gpt.Corpus.from_text(arguments.text.read_text()), arguments.runs

    print("| Run | Validation loss | Steps skipped | Rollbacks |\n|---|---|---|---|")
    train(corpus, runs / "clean-0", 0, skip=True, rollback=True)
    trunk = runs / "clean-0" / "checkpoints" / f"ba{BRANCH:012d}"
    train(corpus, runs / "corrupted", 0, skip=False, rollback=False, trunk=trunk)
    train(corpus, runs / "corrupted-skip-spikes", 0, skip=True, rollback=False, trunk=trunk)
    train(corpus, runs / "corrupted-rollback", 0, skip=False, rollback=True, trunk=trunk)
    for seed in (1, 2):
        train(corpus, runs / f"clean-{seed}", seed, skip=True, rollback=True)


if __name__ == "__main__":
    main()
