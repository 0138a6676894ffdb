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
    """Move `average` a `share` of the way to the model's weights: `average += share * (weights - average)`.

    A share of `1 - decay` gives an exponential average, and `1 / n` at the n-th call the plain mean. Begin with an
    empty dict: a tensor that it lacks joins as a copy, in at least float32, where small moves don't round to nothing.

    It takes in each parameter from when it is first seen to be trainable, and the running statistics of norm layers,
    which must match the weights. Other buffers are counters, masks and caches, and have no meaningful average.
    With `module`, it takes in only those of the submodule of that name.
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
    """A context in which the model holds `average`. Afterwards it has its own weights back, to the bit.

    With `keep_zeros`, a parameter's elements that are zero now, as pruned ones are, stay zero.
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
