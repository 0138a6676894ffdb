"""Names a model's head, so that its logits are never held whole."""

from typing import Any

import torch
from torch import Tensor, nn

from stretto.errors import ConfigError, warn
from stretto.functional.wrapping import Level, Wrapper, wrap
from stretto.integrations import adapter_for
from stretto.integrations.peft import base_layer
from stretto.speedups.deferred_logits import deferred
from stretto.speedups.head import Head
from stretto.torch_private.modules import uncompiled


def apply_chunked_loss(model: nn.Module, head: str | None = None, chunks: int = 8) -> None:
    """In training mode, put off the last linear layer until the cross-entropy. The arguments are `ChunkedLoss`'s."""
    wrap(_find_head(uncompiled(model), head), _Deferring(chunks))


def _find_head(model: nn.Module, name: str | None) -> nn.Module:
    head = adapter_for(model).head(model) if name is None else dict(model.named_modules()).get(name)
    if head is not None and isinstance(base_layer(head), nn.Linear):
        return head
    last = [name for name, module in model.named_modules() if isinstance(module, nn.Linear)][-1:]
    problem = "can't tell which layer gives the logits" if name is None else f"found no nn.Linear called {name!r}"
    fix = f'Name it, as in ChunkedLoss(head="{last[0]}").' if last else "The model has no nn.Linear, so remove it."
    raise ConfigError(f"ChunkedLoss {problem}. {fix}")


class _Deferring(Wrapper):
    """The speed-ups know a named head by its `logit_chunks`."""

    level = Level.DEFER

    def __init__(self, chunks: int) -> None:
        self.logit_chunks = chunks

    def __call__(self, hidden: Tensor) -> Any:
        if not self.module.training:
            return self.inner(hidden)
        return deferred(Head(self.module, self.inner, _warn_of_whole, self.logit_chunks), hidden)


def _warn_of_whole(use: str) -> None:
    if torch.is_grad_enabled() and not torch.compiler.is_compiling():
        warn(
            f"ChunkedLoss had to compute the whole logits, for `{use}`, so it saves no memory there. It can put "
            "off casts, reshapes, slices, arithmetic by a number or a row, tanh, argmax, and cross_entropy on "
            "class indices. Keep to those in training, and call model.eval() for anything else.",
            stacklevel=4,
        )
