"""Keeps a filler batch out of the statistics that SyncBatchNorm shares between processes."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F


@contextmanager
def adding_no_samples(roots: Iterable[nn.Module]) -> Iterator[None]:
    """Inside it, each SyncBatchNorm joins its collectives with an empty batch, and returns a stand-in."""
    withheld: list[Tensor] = []

    def withhold(_norm: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        withheld.append(inputs[0])
        return inputs[0][:0], *inputs[1:]

    def stand_in(norm: nn.Module, _inputs: Any, empty: Tensor) -> Tensor:
        rows = withheld.pop()
        # The sums are 0, but they lead the backward pass through the layer's collectives and to its parameters.
        zero = empty.sum() + sum(parameter[:0].sum() for parameter in norm.parameters(recurse=False))
        return (F.layer_norm(rows, rows.shape[1:]) + zero).to(empty.dtype)  # Normalised, so that nothing overflows.

    with ExitStack() as hooks:
        for module in nn.ModuleList(roots).modules():
            if isinstance(module, nn.SyncBatchNorm) and module.training:
                hooks.enter_context(module.register_forward_pre_hook(withhold))
                hooks.enter_context(module.register_forward_hook(stand_in, prepend=True))
        yield
