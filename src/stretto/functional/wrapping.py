"""Changing what a module computes while it keeps its class, attributes, hooks and names in the state dict."""

from collections.abc import Callable
from enum import IntEnum, auto
from typing import Any, ClassVar

from torch import nn


class Level(IntEnum):
    """The order of the wrappers on one module, innermost first, whatever the order in which they were added."""

    SEGMENTS = auto()
    VIEWS = auto()
    LAYER = auto()
    DEFER = auto()
    GATE = auto()
    DROP = auto()
    CHECKPOINT = auto()
    MODEL = auto()


class Wrapper:
    """Stands in for one module's `forward`. Not a closure, so that a copy of the model gets its own."""

    level: ClassVar[Level]
    changes_predictions: ClassVar[bool] = False
    """Whether the module computes something else in eval mode too, so that its weights alone are not the model."""
    module: Any
    inner: Callable[..., Any]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """For `inspect.signature`, by which Hugging Face decides what to pass."""
        return self.inner


def wrap(module: nn.Module, wrapper: Wrapper) -> None:
    """Put `wrapper` around `module.forward`, in place of any earlier one of its level."""
    forward, wrappers = module.forward, {}
    while isinstance(forward, Wrapper):
        wrappers[forward.level], forward = forward, forward.inner
    wrappers[wrapper.level] = wrapper
    for level in sorted(wrappers):
        wrappers[level].module, wrappers[level].inner = module, forward
        forward = wrappers[level]
    module.forward = forward


def runs(module: nn.Module, kind: type[nn.Module]) -> bool:
    """Whether the module's forward pass, under any wrappers, is the one that `kind` defines."""
    forward = getattr(module, "forward", None)
    while isinstance(forward, Wrapper):
        forward = forward.inner
    return isinstance(module, kind) and getattr(forward, "__func__", None) is kind.forward
