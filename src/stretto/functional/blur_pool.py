"""Low-pass filtering before subsampling (Zhang, "Making Convolutional Networks Shift-Invariant Again", 2019)."""

import math
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from stretto import arguments
from stretto.functional.submodules import Selection, inside, report, select
from stretto.functional.wrapping import Level, Wrapper, runs, wrap


def apply_blur_pool(model: nn.Module, min_channels: int = 4, modules: Selection | None = None) -> list[str]:
    """Blur with the filter [1, 2, 1] / 4 wherever a `MaxPool2d` or a `Conv2d` has a stride. No shape changes.

    Args:
        model: It is changed in place.
        min_channels: A convolution with fewer input channels is left alone, so that the image itself stays sharp.
        modules: The classes or name patterns of the modules to look in. By default, the whole model.

    Returns:
        The names of the layers that now blur.
    """
    arguments.count(min_channels, "BlurPool's min_channels")
    layers: list[Any] = inside(select(model, modules))
    pools = [each for each in layers if runs(each, nn.MaxPool2d) and _is_strided(each) and not each.return_indices]
    convolutions = [e for e in layers if isinstance(e, nn.Conv2d) and _is_strided(e) and e.in_channels >= min_channels]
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
            _pair(each)[axis] for each in (pool.kernel_size, pool.stride, pool.padding, pool.dilation)
        )
        last_inside = size + 2 * padding - dilation * (kernel - 1) - 1
        overhang = -last_inside % stride
        return overhang if last_inside + overhang < size + padding else 0
