"""Spectral normalisation under other weights than those that its power iteration has followed."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.parametrize import ParametrizationList
from torch.nn.utils.spectral_norm import SpectralNorm

from stretto.checksums import checksums
from stretto.parallel.shards import whole
from stretto.torch_private.modules import forward_pre_hooks, spectral_norm_parts

_MOST_ITERATIONS = 100
_TOLERANCE = 1e-5


class _Layer(NamedTuple):
    matrix: Tensor
    left: Tensor
    right: Tensor


class SpectralNorms:
    """Takes note of a model's normalised weights. In eval mode torch divides them by what old singular vectors give."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._before = checksums(layer.matrix for layer in _layers(model))

    @contextmanager
    def refitted(self) -> Iterator[None]:
        """Inside the block, each layer whose weight has changed gets the singular vectors of its new weight."""
        with ExitStack() as held:
            present = checksums(layer.matrix for layer in _layers(self._model))
            for layer, before, now in zip(_layers(self._model), self._before, present, strict=False):
                if now != before:
                    for vector in (layer.left, layer.right):
                        held.callback(vector.copy_, vector.clone())
                    _iterate(layer)
            yield


def _iterate(layer: _Layer) -> None:
    wide = torch.promote_types(layer.matrix.dtype, torch.float32)
    matrix, left, largest = layer.matrix.to(wide), layer.left.to(wide), 0.0
    for _ in range(_MOST_ITERATIONS):
        right = F.normalize(matrix.H @ left, dim=0)
        image = matrix @ right
        left, earlier, largest = F.normalize(image, dim=0), largest, float(image.norm())
        if largest - earlier <= _TOLERANCE * largest:
            break
    layer.left.copy_(left)
    layer.right.copy_(right)


def _layers(model: nn.Module) -> Iterator[_Layer]:
    """Those of both of torch's `spectral_norm`s. Under FSDP every process must go through them."""
    for module in model.modules():
        for hook in forward_pre_hooks(module):
            if isinstance(hook, SpectralNorm):
                weight, left, right = (getattr(module, f"{hook.name}_{part}") for part in ("orig", "u", "v"))
                yield _Layer(hook.reshape_weight_to_matrix(whole(weight)), left, right)
        if isinstance(module, ParametrizationList) and module.is_tensor and module.original.ndim > 1:
            parts = spectral_norm_parts(module[0])
            if parts is not None:
                to_matrix, left, right = parts
                yield _Layer(to_matrix(whole(module.original)), left, right)
