"""The run that an algorithm is checked on, made afresh for each trial."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

from stretto.data import Loader
from stretto.errors import ConfigError
from stretto.seeding import GlobalGenerators
from stretto.state import Algorithm, Chain

_CLASSES = 4


@dataclass(frozen=True)
class Workload:
    """The caller's algorithm and Trainer arguments. Only copies of them are ever run."""

    algorithm: Algorithm | Callable[[], Algorithm]
    arguments: Mapping[str, Any]

    def fresh(self) -> tuple[Algorithm, dict[str, Any]]:
        """A new algorithm, and Trainer arguments in which `algorithms` lists the others. Each pair is the same."""
        with GlobalGenerators().seeded(0):
            return self._make()

    def _make(self) -> tuple[Algorithm, dict[str, Any]]:
        # Copied in one go, so that an optimizer's copy holds the parameters of the model's.
        given = self.algorithm if isinstance(self.algorithm, Algorithm) else None
        try:
            algorithm, arguments = copy.deepcopy((given, dict(self.arguments)), self._datasets())
        except (TypeError, RuntimeError) as error:
            raise ConfigError(
                f"check_algorithm runs copies of its arguments, but one can't be copied: {error}. Pass a function "
                "that makes the algorithm, and data that can be iterated again, such as a Loader or a list."
            ) from error
        if algorithm is None and callable(self.algorithm):
            algorithm = self.algorithm()
        if not isinstance(algorithm, Algorithm):
            raise ConfigError(
                f"check_algorithm takes an Algorithm, or a function that makes one, but got {self.algorithm!r}. "
                "Pass any others that it needs in algorithms=[...]."
            )
        others = arguments.get("algorithms") or []
        arguments["algorithms"] = [others] if isinstance(others, (Algorithm, Chain)) else list(others)
        defaults = _defaults()
        if "train_dataloader" in arguments:  # The default images would not suit a model made for other data.
            defaults["eval_dataloader"] = copy.deepcopy(arguments["train_dataloader"], self._datasets())
        if arguments.get("phases") or arguments.get("objective"):
            del defaults["loss"]
        if arguments.get("phases"):
            del defaults["optimizers"]
        return algorithm, defaults | arguments

    def _datasets(self) -> dict[int, Any]:
        """A memo that keeps `deepcopy` off the datasets, which may be large."""
        return {id(each.dataset): each.dataset for each in self.arguments.values() if hasattr(each, "dataset")}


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
        "device": "cpu",
        "progress": False,
    }
