"""Methods that change what a single layer computes: BlurPool, Ghost BatchNorm, and Linear layers on oneDNN.

BlurPool is from Zhang, "Making Convolutional Networks Shift-Invariant Again", 2019. Ghost BatchNorm is from Hoffer et
al., "Train longer, generalize better", 2017.
"""

import inspect
import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from stretto import ConfigError, arguments
from stretto.functional.wrapping import Level, Selection, Wrapper, inside, report, runs, select, wrap
from stretto.torch_private.tensors import onednn_linear


def apply_blur_pool(model: nn.Module, min_channels: int = 4, modules: Selection | None = None) -> list[str]:
    """Makes each strided `MaxPool2d` and `Conv2d` blur with the filter `[1, 2, 1] / 4` before it subsamples.

    The shapes of the outputs stay the same.

    Args:
        model: The model, which is changed in place.
        min_channels: A convolution with fewer input channels is left alone, so that the input image is not blurred.
        modules: The modules to look for layers in. It is a class, a pattern for module names such as `"blocks.*"`, or a
            list of these. By default it is the whole model.

    Returns:
        The names of the layers that now blur.
    """
    arguments.count(min_channels, "BlurPool's min_channels")
    layers: list[Any] = inside(select(model, modules))
    pools = [layer for layer in layers if runs(layer, nn.MaxPool2d) and _is_strided(layer) and not layer.return_indices]
    convolutions = [
        layer
        for layer in layers
        if isinstance(layer, nn.Conv2d) and _is_strided(layer) and layer.in_channels >= min_channels
    ]
    for pool in pools:
        wrap(pool, _BlurredMaxPool())
    for convolution in convolutions:
        wrap(convolution, _BlurredConvolution())
    return report(
        model,
        pools + convolutions,
        f"BlurPool found nothing to change. It needs a stride above 1 in an nn.MaxPool2d, or in an nn.Conv2d with at "
        f"least {min_channels} input channels. It can't see calls of F.max_pool2d.",
    )


def _is_strided(layer: Any) -> bool:
    return max(_pair(layer.stride)) > 1


def _pair(size: Any) -> tuple[int, int]:
    return (size, size) if isinstance(size, int) else (size[0], size[-1])


def _blur(images: Tensor, stride: Any = 1) -> Tensor:
    """At an edge it is the weighted mean of the pixels there are. Reflection has no deterministic CUDA backward."""
    channels = images.shape[-3]
    # Computed on the device, since a copy from the host would wait for it.
    taps = (2 - torch.arange(-1, 2, device=images.device).abs()).to(images.dtype) / 4
    kernel = taps.outer(taps)[None, None]
    covered = F.conv2d(images.new_ones(1, *images.shape[-2:]), kernel, stride=stride, padding=1)
    return F.conv2d(images, kernel.repeat(channels, 1, 1, 1), stride=stride, padding=1, groups=channels) / covered


class _BlurredConvolution(Wrapper):
    """Blurring commutes with convolving, so it can come first, and the convolution keeps its stride and its cost."""

    level = Level.LAYER
    changes_predictions = True

    def __call__(self, input: Tensor, *args: Any, **kwargs: Any) -> Any:
        return self.inner(_blur(input), *args, **kwargs)


class _BlurredMaxPool(Wrapper):
    """Takes the maximum at every position, blurs, and only then subsamples."""

    level = Level.LAYER
    changes_predictions = True

    def __call__(self, input: Tensor) -> Tensor:
        pool = self.module
        if pool.ceil_mode:
            input = F.pad(input, (0, self._overhang(input, -1), 0, self._overhang(input, -2)), value=-math.inf)
        return _blur(F.max_pool2d(input, pool.kernel_size, 1, pool.padding, pool.dilation), pool.stride)

    def _overhang(self, input: Tensor, axis: int) -> int:
        """How far past the padded input `ceil_mode` lets the last window reach."""
        pool, size = self.module, input.shape[axis]
        kernel, stride, padding, dilation = (
            _pair(setting)[axis] for setting in (pool.kernel_size, pool.stride, pool.padding, pool.dilation)
        )
        last_inside = size + 2 * padding - dilation * (kernel - 1) - 1
        overhang = -last_inside % stride
        return overhang if last_inside + overhang < size + padding else 0


_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.LazyBatchNorm1d, nn.LazyBatchNorm2d, nn.LazyBatchNorm3d)


def apply_ghost_batch_norm(model: nn.Module, ghost_batch_size: int = 32, modules: Selection | None = None) -> list[str]:
    """Makes each BatchNorm layer normalise small groups of samples separately in training mode.

    The groups update the running statistics one after another, as in Algorithm 1 of Hoffer et al., 2017.

    Args:
        model: The model, which is changed in place.
        ghost_batch_size: The largest size of a group. A batch is cut into as few groups as possible, of nearly equal
            size.
        modules: The modules to look for layers in. It is a class, a pattern for module names such as `"blocks.*"`, or a
            list of these. By default it is the whole model.

    Returns:
        The names of the layers that were changed.
    """
    size = checked_size(ghost_batch_size)
    norms = [layer for layer in inside(select(model, modules)) if isinstance(layer, _NORMS) and _takes_one_input(layer)]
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


_SMALLEST = 2**20
"""For a product with fewer multiplications than this, setting up a kernel costs more than it saves."""


def apply_onednn_linear(model: nn.Module, modules: Selection | None = None) -> list[str]:
    """Makes fp32 `Linear` layers on the CPU use oneDNN in place of the BLAS library.

    The results differ only in rounding. Which library is faster depends on the processor.

    Args:
        model: The model, which is changed in place.
        modules: The modules to look for layers in. It is a class, a pattern for module names such as `"blocks.*"`, or a
            list of these. By default it is the whole model.

    Returns:
        The names of the layers that were changed.
    """
    available = torch.backends.mkldnn.is_available()
    layers = [module for module in inside(select(model, modules)) if available and runs(module, nn.Linear)]
    for layer in layers:
        wrap(layer, _OnOneDNN())
    return report(
        model, layers, "OneDNNLinear found nothing to change. It needs an nn.Linear, and a torch with oneDNN."
    )


class _OnOneDNN(Wrapper):
    level = Level.LAYER
    treats_tokens_alone = True

    def __call__(self, input: Tensor) -> Any:
        if torch.compiler.is_compiling():  # Inductor takes oneDNN's operator only with constant weights.
            return self.inner(input)
        weight = self.module.weight
        if not _suits(input) or not _suits(weight) or torch.is_autocast_enabled("cpu"):
            return self.inner(input)
        if input.numel() * len(weight) < _SMALLEST or input.shape[-1] != weight.shape[1]:
            return self.inner(input)
        rows = input.reshape(-1, input.shape[-1])
        rows = _Linear.apply(rows, weight, self.module.bias)  # type: ignore[no-untyped-call]
        return rows.view(*input.shape[:-1], len(weight))


def _suits(tensor: Tensor) -> bool:
    is_dense = type(tensor) in (Tensor, nn.Parameter) and tensor.layout is torch.strided and not tensor.is_nested
    return is_dense and tensor.device.type == "cpu" and tensor.dtype is torch.float32


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.save_for_backward(rows, weight)
        return onednn_linear(rows, weight, bias)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        rows, weight = context.saved_tensors
        for_rows, for_weight, for_bias = context.needs_input_grad
        product = nn.functional.linear if torch.is_grad_enabled() else onednn_linear  # oneDNN's has no derivative.
        return (
            product(gradient, weight.T) if for_rows else None,
            product(gradient.T, rows.T) if for_weight else None,
            gradient.sum(0) if for_bias else None,
        )
