"""Notices when a loss gains a term, as one does that adds a penalty after a warm-up.

A watch would slow each step down. The autograd graph is there anyway, and its last few nodes show how the loss has
reduced tensors to single numbers.
"""

from collections import Counter
from typing import Any

from torch import Tensor
from torch.autograd.function import BackwardCFunction

from stretto.torch_private.autograd import has_no_dimensions


def reductions_in(loss: Tensor) -> Counter[str]:
    """The reductions behind a single number, by kind. Empty if a compiled graph or a custom function hides them."""
    reductions, seen = Counter[str](), set[Any]()
    waiting: list[Any] = [loss.grad_fn] if loss.grad_fn else []
    while waiting:
        if (node := waiting.pop()) not in seen:
            if isinstance(node, BackwardCFunction):
                return Counter()
            seen.add(node)
            sources = [source for source, _ in node.next_functions if source]
            numbers = list(filter(has_no_dimensions, sources))
            if len(numbers) < len(sources):
                reductions[node.name()] += 1
            waiting += numbers
    return reductions
