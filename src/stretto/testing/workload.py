"""The run that an algorithm is checked on, made afresh for each trial."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

from stretto.data import Loader
from stretto.errors import ConfigError
from stretto.run.trial import listed_plugins, trial_arguments
from stretto.state import Algorithm

_CLASSES = 4


@dataclass(frozen=True)
class Workload:
    """The caller's algorithm and Trainer arguments. Only copies of them are ever run."""

    algorithm: Algorithm | Callable[[], Algorithm]
    arguments: Mapping[str, Any]

    @contextmanager
    def trial(self) -> Iterator[tuple[Algorithm, dict[str, Any]]]:
        """A new algorithm, and Trainer arguments in which `algorithms` lists the others. Every trial starts alike."""
        checked = [self.algorithm] if isinstance(self.algorithm, Algorithm) else []
        given = {"device": "cpu", **self.arguments}
        given["algorithms"] = [*listed_plugins(given, "algorithms"), *checked]
        if "train_dataloader" in given:  # The default images would not suit a model made for other data.
            given.setdefault("eval_dataloader", given["train_dataloader"])
        fix = "Pass a function that makes the algorithm, or give the object at fault a __deepcopy__ method."
        with trial_arguments(given, copy_batches=True, fix=fix) as arguments:
            algorithm = arguments["algorithms"].pop() if checked else None
            if algorithm is None and callable(self.algorithm):
                algorithm = self.algorithm()
            if not isinstance(algorithm, Algorithm):
                raise ConfigError(
                    f"check_algorithm takes an Algorithm, or a function that makes one, but got {self.algorithm!r}. "
                    "Pass any others that it needs in algorithms=[...]."
                )
            defaults = _defaults()
            if arguments.get("phases") or arguments.get("objective"):
                del defaults["loss"]
            if arguments.get("phases"):
                del defaults["optimizers"]
            yield algorithm, defaults | arguments


def _defaults() -> dict[str, Any]:
    """Twelve steps that fire every event."""
    targets = torch.arange(96) % _CLASSES
    images = torch.randn(_CLASSES, 3, 8, 8)[targets] + torch.randn(len(targets), 3, 8, 8)
    model = nn.Sequential(
        *(nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU()),
        *(nn.Conv2d(8, 8, 3, padding=1, stride=2), nn.BatchNorm2d(8), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(8 * 4 * 4, 16), nn.ReLU(), nn.Linear(16, _CLASSES)),
    )
    return {
        "model": model,
        "loss": F.cross_entropy,
        "optimizers": lambda model: torch.optim.AdamW(model.parameters(), lr=0.01),
        "train_dataloader": Loader(TensorDataset(images[:64], targets[:64]), batch_size=16, shuffle=True),
        "eval_dataloader": Loader(TensorDataset(images[64:], targets[64:]), batch_size=16),
        "max_duration": "3ep",
        "iteration_length": "1ep",
        "audit": "strict",
        "progress": False,
    }
