"""Finding the NaNs and infinities in weights."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from stretto.parallel import shards
from stretto.torch_private.tensors import sparse_values

_CHUNK = 2**22


def inexact_values(weights: Mapping[str, Any]) -> dict[str, Tensor]:
    """This process's shard of each floating-point tensor. A complex tensor is viewed as real."""
    found = {}
    for name, tensor in weights.items():
        if not isinstance(tensor, Tensor) or is_lazy(tensor) or tensor.is_meta:
            continue
        own = shards.local(tensor)
        if type(own).__torch_dispatch__ is not Tensor.__torch_dispatch__:  # A wrapper, such as a quantized weight.
            continue
        own = sparse_values(own.detach()) if own.is_sparse else own.detach()
        own = torch.view_as_real(own.resolve_conj()) if own.is_complex() else own
        if own.is_floating_point() and own.layout is torch.strided and not own.is_nested:
            found[name] = own
    return found


def count_non_finite(values: Tensor) -> tuple[Tensor, Tensor]:
    """The NaNs and the infinities, counted on the device, in pieces so as to need little memory."""
    counts = []
    for chunk in values.reshape(-1).split(_CHUNK):
        chunk = chunk.bfloat16() if chunk.element_size() == 1 else chunk  # float8 has few operations.
        counts.append(torch.stack([chunk.isnan().count_nonzero(), chunk.isinf().count_nonzero()]))
    nans, infinities = torch.stack(counts).sum(0)
    return nans, infinities
