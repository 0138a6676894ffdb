"""Random numbers for the methods. They are drawn on the host, so that no device is ever waited for."""

import numpy as np
import torch
from torch import Tensor

from stretto import cuda


def beta(alpha: float, generator: torch.Generator | None) -> float:
    """A draw from Beta(alpha, alpha), by way of NumPy, since torch's Beta takes no generator."""
    seed = int(torch.randint(2**62, (), generator=generator, device="cpu"))
    return float(np.random.default_rng(seed).beta(alpha, alpha))


def uniform(*shape: int, generator: torch.Generator | None) -> Tensor:
    return torch.rand(shape, generator=generator, device="cpu", dtype=torch.float64)


def integers(high: int, *shape: int, generator: torch.Generator | None) -> Tensor:
    return torch.randint(high, shape, generator=generator, device="cpu")


def sent(drawn: Tensor, beside: Tensor) -> Tensor:
    """`drawn` on the device of `beside`. The copy is queued, not waited for."""
    return drawn.to(beside.device, non_blocking=cuda.is_gpu(beside.device))
