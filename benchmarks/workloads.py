"""The models, data and optimizers that every contender trains."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from stretto.cli import gpt

sys.path.append(str(Path(__file__).parent.parent / "examples"))
import fashion_data
import fashion_mnist  # noqa: F401 (for the other benchmarks)


@dataclass(frozen=True)
class Workload:
    """
    Attributes:
        data: Ready batches or a DataLoader, of `(inputs, targets)`.
        clip: The norm that gradients are clipped to, if they are.
    """

    make_model: Callable[[], nn.Module]
    data: Any
    epochs: int
    loss: Callable[[Tensor, Tensor], Tensor] = F.cross_entropy
    make_optimizer: Callable[[nn.Module], torch.optim.Optimizer] = lambda m: torch.optim.AdamW(m.parameters(), lr=1e-3)
    clip: float | None = None

    @property
    def steps(self) -> int:
        return self.epochs * len(self.data)

    def fresh(self, device: str) -> tuple[nn.Module, torch.optim.Optimizer]:
        torch.manual_seed(0)
        model = self.make_model().to(device)
        return model, self.make_optimizer(model)

    @torch.no_grad()
    def final_loss(self, model: nn.Module) -> float:
        device = next(model.eval().parameters()).device
        losses = [self.loss(model(inputs.to(device)), targets.to(device)) for inputs, targets in self.data]
        return float(torch.stack(losses).mean())


def mlp() -> nn.Module:
    return nn.Sequential(nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10))


def cnn() -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(1, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(32, 64, 3, padding=1), nn.BatchNorm2d(64), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(64 * 7 * 7, 128), nn.ReLU(), nn.Linear(128, 10)),
    )


def mlp_ready(folder: Path = fashion_data.FOLDER) -> Workload:
    images, classes = _first(folder, 200 * 64)
    return Workload(mlp, list(zip(images.flatten(1).split(64), classes.split(64), strict=True)), epochs=4)


def mlp_shuffled(folder: Path) -> Workload:
    images, classes = _first(folder, 200 * 64)
    return Workload(mlp, DataLoader(TensorDataset(images.flatten(1), classes), 64, shuffle=True), epochs=4)


def cnn_ready(folder: Path = fashion_data.FOLDER) -> Workload:
    images, classes = _first(folder, 16 * 128)
    return Workload(cnn, list(zip(images.split(128), classes.split(128), strict=True)), epochs=1)


def gpt_ready(_: Path | None = None) -> Workload:
    """The demo's model and optimizer, on Python's help pages. The text makes no difference to the time."""
    corpus = gpt.Corpus.from_text("".join(filter(str.isascii, "\n".join(topics.values()))))
    inputs, targets = gpt.consecutive_windows(corpus.train)[: 16 * gpt.BATCH_SIZE]
    data = list(zip(inputs.split(gpt.BATCH_SIZE), targets.split(gpt.BATCH_SIZE), strict=True))
    return Workload(lambda: gpt.GPT(len(corpus.alphabet)), data, 1, gpt.next_token_loss, gpt.make_optimizer, clip=1.0)


def _first(folder: Path, count: int) -> tuple[Tensor, Tensor]:
    images, classes = fashion_data.load(folder)[0][:count]
    return images.clone(), classes.clone()
