"""Notices when a loss that is not watched gains a term, as one does that adds a penalty after a warm-up.

A watch would slow each step down. The autograd graph is there anyway, and its last few nodes show how many tensors the
loss has reduced to single numbers.
"""

from typing import Any

from torch import Tensor
from torch.autograd.function import BackwardCFunction

from stretto.torch_private.dispatch import has_no_dimensions


def reductions_in(loss: Tensor) -> int:
    """How many reductions a single number was computed from. 0 if a compiled graph or a custom function hides that."""
    reductions, seen = 0, set[Any]()
    waiting: list[Any] = [loss.grad_fn] if loss.grad_fn else []
    while waiting:
        if (node := waiting.pop()) not in seen:
            if isinstance(node, BackwardCFunction):
                return 0
            seen.add(node)
            sources = [source for source, _ in node.next_functions if source]
            numbers = list(filter(has_no_dimensions, sources))
            reductions += len(numbers) < len(sources)
            waiting += numbers
    return reductions
