"""Running averages of a model's weights, kept in a plain dict by name."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from stretto.core.modules import submodule
from stretto.parallel.shards import local
from stretto.torch_private.modules import plain_name
from stretto.torch_private.tensors import foreach_lerp_

_STATISTICS = ("running_mean", "running_var")


@torch.no_grad()
def update_average(
    average: dict[str, Tensor], model: nn.Module, share: float | Tensor, *, module: str | None = None
) -> None:
    """Updates a running average of a model's weights in place, by `average += share * (weights - average)`.

    A parameter is averaged from the first call at which it is trainable. The running statistics of normalisation layers
    are averaged too, because they must match the weights. Other buffers, such as counters, masks and caches, are left
    out.

    Args:
        average: The average, as a dict of tensors by name. Start with an empty dict. A tensor that is missing from it
            is added as a copy, in at least float32, so that small updates are not lost to rounding.
        model: The model whose weights are averaged.
        share: How far to move towards the current weights. `1 - decay` gives an exponential moving average, and `1 / n`
            at call number `n` gives the plain mean.
        module: The name of one submodule to average. By default it is the whole model.
    """
    averages: dict[tuple[torch.dtype, torch.device], list[Tensor]] = {}
    weights: dict[tuple[torch.dtype, torch.device], list[Tensor]] = {}
    for name, tensor in _averageable(model, module):
        if (kept := average.get(name)) is None:
            if tensor.requires_grad or not isinstance(tensor, nn.Parameter):
                average[name] = _laid_out_like(tensor)
                local(average[name]).copy_(local(tensor))
            continue
        if kept.device != tensor.device or kept.stride() != tensor.stride():  # As after loading.
            kept = average[name] = _laid_out_like(tensor).copy_(kept)
        kind = tensor.dtype, tensor.device
        averages.setdefault(kind, []).append(local(kept))
        weights.setdefault(kind, []).append(local(tensor))
    for kind, group in averages.items():
        _move(group, weights[kind], share)


@contextmanager
def averaged_weights(model: nn.Module, average: Mapping[str, Tensor], *, keep_zeros: bool = False) -> Iterator[None]:
    """A context manager inside which the model holds the averaged weights. Its own are restored exactly on exit.

    Args:
        model: The model.
        average: The dict that `update_average` has filled.
        keep_zeros: Whether weights that are zero now, such as pruned ones, stay zero.
    """
    # Under every name, since a tied weight may have been averaged under its name in one submodule.
    named = _averageable(model, remove_duplicate=False)
    tensors = {name: tensor for name, tensor in named if name in average}
    own = {name: local(tensor).detach().clone() for name, tensor in tensors.items()}
    try:
        with torch.no_grad():
            for name, tensor in tensors.items():
                keep = ~own[name].isfinite()  # A -inf that rules something out has no average.
                if keep_zeros and isinstance(tensor, nn.Parameter):
                    keep |= own[name] == 0
                local(tensor).copy_(torch.where(keep, own[name], local(average[name]).to(own[name])))
        yield
    finally:
        with torch.no_grad():
            for name, tensor in tensors.items():
                local(tensor).copy_(own[name])


def _averageable(
    model: nn.Module, module: str | None = None, remove_duplicate: bool = True
) -> Iterator[tuple[str, Tensor]]:
    part, options = submodule(model, module), (module or "", True, remove_duplicate)
    statistics = [(name, buffer) for name, buffer in part.named_buffers(*options) if name.endswith(_STATISTICS)]
    for name, tensor in (*part.named_parameters(*options), *statistics):
        if not is_lazy(tensor):
            yield plain_name(name), tensor


def _laid_out_like(tensor: Tensor) -> Tensor:
    return torch.empty_like(tensor, dtype=torch.promote_types(tensor.dtype, torch.float32))


def _move(averages: list[Tensor], weights: list[Tensor], share: float | Tensor) -> None:
    first = averages[0]
    share = share.to(first) if isinstance(share, Tensor) else first.new_full((), share)
    if weights[0].dtype is first.dtype:
        foreach_lerp_(averages, weights, [share] * len(averages) if first.is_cpu else _spread(share, averages))
        return
    for average, weight in zip(averages, weights, strict=True):  # Widened one at a time, to spare memory.
        average.lerp_(weight.to(average.dtype), share)


def _spread(share: Tensor, like: list[Tensor]) -> list[Tensor]:
    """Views of one buffer filled with `share`, laid out as `like` are. A foreach call then needs only one launch."""
    filled = share.expand(max(map(Tensor.numel, like))).contiguous()
    return [filled.as_strided(average.shape, average.stride()) for average in like]
