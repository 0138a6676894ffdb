"""Storing images with the channels of each pixel side by side."""

import inspect
import threading
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.overrides import TorchFunctionMode

from stretto.core.trees import map_tensors, tensors_in
from stretto.functional.wrapping import Level, Wrapper, report, wrap
from stretto.torch_private.modules import own_parameters

_CONVOLUTIONS = (nn.Conv2d, nn.ConvTranspose2d, nn.Conv3d, nn.ConvTranspose3d)
_FORMATS = {4: torch.channels_last, 5: torch.channels_last_3d}


def apply_channels_last(model: nn.Module, optimizers: Optimizer | Iterable[Optimizer] = ()) -> list[str]:
    """Converts the weights of 2D and 3D convolutions to channels-last memory format, and so their outputs too.

    A call of `.view` in the model that would fail in this format makes a copy instead. The model's final outputs are
    made contiguous.

    Args:
        model: The model, which is changed in place. Its parameters stay the same objects, with the same shapes and
            values.
        optimizers: Optimizers that already have state for these weights. That state is converted too.

    Returns:
        The names of the convolutions.
    """
    optimizers = (optimizers,) if isinstance(optimizers, Optimizer) else tuple(optimizers)
    layers = [module for module in model.modules() if isinstance(module, _CONVOLUTIONS) and _has_plain_weight(module)]
    for layer in layers:
        _lay_out(layer.weight, optimizers)
    if layers:
        for module in filter(_runs_own_code, model.modules()):
            wrap(module, _LenientViews())
        wrap(model, _Boundary())
    return report(model, layers, "ChannelsLast found nothing to change. It needs a 2D or 3D convolution.")


def _has_plain_weight(layer: nn.Module) -> bool:
    return type(own_parameters(layer).get("weight")) is nn.Parameter


def _lay_out(weight: Tensor, optimizers: Iterable[Optimizer]) -> None:
    def converted(tensor: Tensor) -> Tensor:
        # With one input channel, `contiguous(memory_format=...)` changes no stride, and the slow kernels are chosen.
        return torch.empty_like(tensor, memory_format=_FORMATS[tensor.ndim]).copy_(tensor)

    weight.data = converted(weight.data)
    if weight.grad is not None:
        weight.grad = converted(weight.grad)
    for optimizer in optimizers:
        state = optimizer.state.get(weight, {})
        for key, value in state.items():
            if isinstance(value, Tensor) and value.shape == weight.shape:
                state[key] = converted(value)


def _runs_own_code(module: nn.Module) -> bool:
    """Whether its forward pass may call `.view`. That of torch's own layers suits any layout."""
    forward = inspect.unwrap(module.forward)
    if getattr(forward, "__func__", None) in (nn.Module.forward, nn.Sequential.forward):
        return False
    return any(not str(getattr(code, "__module__", "")).startswith("torch.") for code in (type(module), forward))


class _Views(threading.local):
    """Whether an outer module has entered `_ViewAsReshape`. Entering it again would slow every operation further."""

    are_lenient = False


_views = _Views()


class _ViewAsReshape(TorchFunctionMode):
    """`reshape` gives the same view wherever there is one."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.view and not kwargs and not isinstance(args[-1], torch.dtype):
            return args[0].reshape(*args[1:])
        if func is Tensor.view_as and not kwargs:
            return args[0].reshape_as(args[1])
        return func(*args, **(kwargs or {}))


class _LenientViews(Wrapper):
    level = Level.VIEWS

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():  # The mode costs nothing in a graph, which may later be called on its own.
            with _ViewAsReshape():
                return self.inner(*args, **kwargs)
        if _views.are_lenient:
            return self.inner(*args, **kwargs)
        _views.are_lenient = True
        try:
            with _ViewAsReshape():
                return self.inner(*args, **kwargs)
        finally:
            _views.are_lenient = False


class _Boundary(Wrapper):
    """Keeps the layout from losses and metrics, which may call `.view` too, and explains a call that was missed."""

    level = Level.MODEL

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        try:
            outputs = self.inner(*args, **kwargs)
        except RuntimeError as error:
            if "view size is not compatible" in str(error):
                error.add_note("ChannelsLast has changed this tensor's layout. Write .reshape(...) for .view(...).")
            raise
        return map_tensors(_contiguous, outputs) if any(map(_is_permuted, tensors_in(outputs))) else outputs


def _contiguous(tensor: Tensor) -> Tensor:
    return tensor.contiguous() if _is_permuted(tensor) else tensor


def _is_permuted(tensor: Tensor) -> bool:
    return tensor.ndim in _FORMATS and tensor.layout is torch.strided and not tensor.is_contiguous()
