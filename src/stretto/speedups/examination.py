"""Examines whether a stack's blocks treat each token alone, apart from attention."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from stretto.core.modules import batch_norms
from stretto.core.rewind import Rewind
from stretto.core.trees import tensors_in
from stretto.speedups.stacks import Stack


class Examination(TorchFunctionMode):
    """Stands in for a layout in a trial, and finds out whether attention is the only link between a block's tokens.

    A tolerance could miss a weak link, such as a convolution with small weights. So one token is made NaN, attention
    is replaced by a function of each token alone, and the other tokens must come out finite.

    Attributes:
        is_causal: Whether no token in any block attends to a later one.
    """

    def __init__(self, stack: Stack, shape: Sequence[int]) -> None:
        super().__init__()
        self.stack, self.shape = stack, tuple(shape)
        self.problem: str | None = None
        self.is_causal = True
        self.examined: set[nn.Module] = set()
        self._has_attended = self._counts_places = False

    @property
    def verdict(self) -> str | None:
        """Why the stack can't run on a flat row of tokens, as a clause."""
        is_whole = self.examined >= set(self.stack.blocks)
        return self.problem or (None if is_whole else "the model doesn't hand its arguments on to all of its blocks")

    def pack(self, padded: Tensor) -> Tensor:
        return padded[:1, [column % self.shape[1] for column in range(7)]].detach()

    def examine(self, block: nn.Module, hidden: Tensor, run: Callable[[Tensor], Any]) -> None:
        """`run` calls the block on packed hidden states."""
        if self.problem is None and block not in self.examined:
            problem = self._problem_of(block, self.pack(hidden), run)
            self.problem = problem and f"{type(block).__name__} {problem}"
            self.examined.add(block)

    def _problem_of(self, block: nn.Module, hidden: Tensor, run: Callable[[Tensor], Any]) -> str | None:
        self._has_attended = self._counts_places = False
        is_poisoned = torch.arange(hidden.shape[1], device=hidden.device) == 3
        with Rewind([block], device=hidden.device).undoing() as mark, torch.no_grad():
            try:
                with self:
                    outputs = tensors_in(run(hidden.masked_fill(is_poisoned[:, None], torch.nan)))
            except Exception as error:
                return f"can't take a flat row of tokens ({type(error).__name__})"
            changes = mark.changed_in_modules()
        if not self._has_attended:
            return "doesn't use transformers' attention interface"
        if not outputs or any(output.shape[:2] != hidden.shape[:2] for output in outputs):
            return "returns more than its tokens"
        if list(batch_norms(block)) or not all(output[0, ~is_poisoned].isfinite().all() for output in outputs):
            return "mixes tokens outside attention"
        if self._counts_places:
            return "numbers the tokens itself"
        return f"changes {changes[0]}" if changes else None

    def attend(self, attention: Any, takes_mask_slices: bool, module: nn.Module, *args: Any, **options: Any) -> Any:
        query, key, value = args[:3]
        mask = args[3] if args[3:] else options["attention_mask"]
        if args[4:] or not query.shape[2] == key.shape[2] == value.shape[2]:
            raise ValueError("it is not self-attention")
        if takes_mask_slices and mask is not None:
            mask.expand(self.shape[0], -1, self.shape[1], self.shape[1])
        self._has_attended = True
        self.is_causal &= _is_causal(module, mask, options)
        total = query.sum((1, 3)) + key.sum((1, 3)) + value.sum((1, 3))
        return total.tanh()[..., None, None].repeat(1, 1, query.shape[1], value.shape[3]).to(value.dtype), None

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        self._counts_places |= func is torch.arange and not self._has_attended
        return func(*args, **kwargs or {})


def _is_causal(module: nn.Module, mask: Any, options: Mapping[str, Any]) -> bool:
    """The layer must say that it is, and its mask must agree."""
    if isinstance(mask, Tensor) and mask.ndim == 4:
        allowed = mask if mask.dtype is torch.bool else mask == 0
        sees_itself = allowed.expand(-1, -1, mask.shape[3], -1).diagonal(dim1=2, dim2=3)
        if (allowed.expand(-1, -1, mask.shape[3], -1).triu(1) & sees_itself[..., None]).any():
            return False
    stated = options.get("is_causal")
    return bool(getattr(module, "is_causal", False) if stated is None else stated)
