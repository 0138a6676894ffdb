"""BatchNorm over small parts of each batch (Hoffer et al., "Train longer, generalize better", 2017)."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn

from stretto import ConfigError, arguments
from stretto.functional.submodules import Selection, inside, report, select
from stretto.functional.wrapping import Level, Wrapper, wrap

_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.LazyBatchNorm1d, nn.LazyBatchNorm2d, nn.LazyBatchNorm3d)


def apply_ghost_batch_norm(model: nn.Module, ghost_batch_size: int = 32, modules: Selection | None = None) -> list[str]:
    """Make each BatchNorm layer normalise parts of its batch separately, in training mode.

    Each part updates the running statistics in turn, as in the paper's Algorithm 1.

    Args:
        model: It is changed in place.
        ghost_batch_size: A batch is cut into the fewest parts of at most this size, as equal as can be.
        modules: The classes or name patterns of the modules to look in. By default, the whole model.

    Returns:
        The names of the layers.
    """
    size = checked_size(ghost_batch_size)
    norms = [each for each in inside(select(model, modules)) if isinstance(each, _NORMS) and _takes_one_input(each)]
    for norm in norms:
        wrap(norm, _GhostNorm(size))
    return report(
        model,
        norms,
        "GhostBatchNorm found nothing to change. It needs an nn.BatchNorm1d, 2d or 3d; SyncBatchNorm is left alone.",
    )


def checked_size(size: Any) -> int:
    if arguments.count(size, "GhostBatchNorm's ghost_batch_size") == 1:
        raise ConfigError("GhostBatchNorm's ghost_batch_size must be at least 2, since one sample has no variance.")
    return int(size)


def _takes_one_input(norm: nn.Module) -> bool:
    """A subclass that takes more, as a conditional BatchNorm does, would need those split too."""
    return len(inspect.signature(type(norm).forward).parameters) == 2


class _GhostNorm(Wrapper):
    level = Level.LAYER

    def __init__(self, size: int) -> None:
        self.size = size

    def __call__(self, input: Tensor) -> Any:
        samples = input.shape[0]
        parts = min((samples + self.size - 1) // self.size, samples // 2)  # No part may be a single sample.
        if parts < 2 or not self.module.training:
            return self.inner(input)
        sizes = [(samples + index) // parts for index in range(parts)]
        return torch.cat([self.inner(part) for part in input.split(sizes)])
