"""Runs a function on each slice of a batch, and gives every process all the outputs, with their gradients.

Every process then takes the same loss, and backpropagates `loss / data_size`. Gathering is a sum over the processes
of tensors that are zero outside each one's own rows, so its backward pass is a sum too. That gives each process the
full gradient of its own rows, and the usual reduction adds up the parameters' gradients.
"""

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from stretto.core.rewind import Rewind
from stretto.core.trees import flatten, map_tensors, size_in_bytes
from stretto.data.batch import own_copy
from stretto.errors import ConfigError
from stretto.parallel import Strategy
from stretto.parallel.sync_batch_norm import adding_no_samples

T = TypeVar("T")

MAX_GATHERED_BYTES = 2 * 2**30


def run_and_gather(
    function: Callable[[Any], Any],
    batches: Sequence[Any],
    join: Callable[[Sequence[T]], T],
    rewind: Rewind,
    parallel: Strategy,
    fillers: Sequence[Any] = (),
    around: Callable[[Callable[[Any], Any], Any], T] = operator.call,
) -> T:
    """`join` of `function(batch)` for the batches of all processes, in order. All processes must call it.

        rewind = Rewind(models.values(), device=parallel.device)
        outputs = run_and_gather(model, microbatches, torch.cat, rewind, parallel)
        (loss(outputs) * parallel.gradient_factor / parallel.topology.data_size).backward()

    Only the last pass keeps its activations, because the backward pass begins there. For each other one, `function` is
    called again in the backward pass, on a fresh copy of its batch and with the same draws. That second call may be
    cut short by an exception of torch's.

    Args:
        function: Returns a tree of tensors and of other values that can be pickled.
        batches: This process's slices. It may have none, if another process has some.
        join: Makes one result of several. It joins this process's, and then those of the processes.
        rewind: Covers what `function` changes, and the global generators.
        fillers: Batches to run only for their collectives. Where `parallel.lockstep` is set, they must give every
            process equally many passes. They stay out of the statistics of SyncBatchNorm in `rewind`'s modules.
        around: Takes a function that runs one pass, and a batch, and returns the result to join. It is not repeated.

    Raises:
        ConfigError: If the outputs take more than `MAX_GATHERED_BYTES`.
    """
    passes, function = len(batches) + len(fillers), partial(_as_slice, function)
    to_follow = iter(range(passes - 1, -1, -1))

    def fill(batch: Any) -> Any:
        with adding_no_samples(rewind.roots):
            return function(batch)

    def run(function: Callable[[Any], Any], batch: Any) -> Any:
        if passes > 1:  # Slices that shared a weight's cast would add up its gradient in half precision.
            torch.clear_autocast_cache()
        repeats = next(to_follow) and torch.is_grad_enabled()
        return _checkpointed(function, batch, rewind, parallel) if repeats else function(batch)

    results = []
    for batch in batches:
        results.append(around(partial(run, function), batch))
        if parallel.topology.data_size == 1:  # Early, before the memory is taken. Several must refuse together.
            _check_size(results[-1], times=len(batches) * (len(batches) > 1))
    if parallel.topology.data_size == 1:
        return join(results)
    dropped = []
    for batch in fillers:
        with rewind.undoing():
            dropped.append(around(partial(run, fill), batch))
    shares = _gather([join(results)] if results else [], dropped, parallel)
    return join([result for share in shares for result in share])


def is_in_slice() -> bool:
    """Whether the result of the present call will be joined with those of other slices."""
    return bool(_running)


_running: list[object] = []  # Not for each thread, since a GPU's backward pass runs in another.


def _as_slice(function: Callable[[Any], T], batch: Any) -> T:
    _running.append(function)
    try:
        return function(batch)
    finally:
        _running.pop()


def _checkpointed(function: Callable[[Any], T], batch: Any, rewind: Rewind, parallel: Strategy) -> T:
    mark, is_first = rewind.mark(), True

    def run() -> T:
        nonlocal is_first
        if is_first:
            is_first = False
            return function(own_copy(batch))
        with mark.revisited(), parallel.recomputing():
            return function(own_copy(batch))

    # The empty tensor tells torch which device's autocast to repeat.
    anchor = torch.empty(0, device=parallel.device)
    result: T = checkpoint(lambda _: run(), anchor, use_reentrant=False, preserve_rng_state=False)
    return result


def _gather(own: list[T], dropped: Sequence[T], parallel: Strategy) -> list[list[T]]:
    """Every share's `own`, which is one result or none. Nothing is read from the device.

    Each field has a collective to itself, so that a field which the loss doesn't use gets no gradient.
    """
    outlines = parallel.gather_shares(map_tensors(_outline, own))
    _check_size(outlines)
    fields, mine, unused = list(map(_fields, outlines)), _fields(own), [_fields([result]) for result in dropped]
    for key in dict.fromkeys(key for share in fields for key in share):
        holders = {rank: share[key] for rank, share in enumerate(fields) if key in share}
        zeros = torch.zeros((), dtype=key[1], device=parallel.device)
        parts = [
            mine[key].flatten().to(parallel.device) if rank == parallel.topology.data_rank else zeros.expand(t.numel())
            for rank, t in holders.items()
        ]
        flat = torch.cat(parts)
        for filler in unused:  # It gives no values, but the backward pass must go through it.
            if key in filler and filler[key].requires_grad:
                flat = flat + filler[key].flatten()[:0].sum()
        if not flat.requires_grad and any(outline.requires_grad for outline in holders.values()):
            flat.requires_grad_()  # This process must join the sum in the backward pass too.
        received = _sum(flat, parallel).split([outline.numel() for outline in holders.values()])
        for (rank, outline), part in zip(holders.items(), received, strict=True):
            fields[rank][key] = part.view(outline.shape).clone()
    return [_refilled(outline, share) for outline, share in zip(outlines, fields, strict=True)]


def _outline(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta", requires_grad=tensor.requires_grad)


def _fields(tree: Any) -> dict[tuple[Any, torch.dtype], Tensor]:
    leaves, layout = flatten(tree)
    placed = zip(layout.paths(), leaves, strict=True)
    return {(path, leaf.dtype): leaf for path, leaf in placed if isinstance(leaf, Tensor)}


def _refilled(outline: Any, fields: dict[Any, Tensor]) -> Any:
    tensors = iter(fields.values())
    return map_tensors(lambda _: next(tensors), outline)


def _check_size(outputs: Any, times: int = 1) -> None:
    if (size := times * size_in_bytes(outputs)) > MAX_GATHERED_BYTES:
        raise ConfigError(
            f"The loss needs the whole batch at once, but the outputs for it take {size / 2**30:.1f} GiB, and at most "
            f"{MAX_GATHERED_BYTES / 2**30:.0f} GiB are gathered. If the loss is a mean of independent terms, return a "
            'stretto.Mean with their count. Or pass loss_over="microbatch" to take the loss of each microbatch '
            "separately, or use a smaller batch. ChunkedLoss keeps a language model's logits from being gathered."
        )


def shared_input(tensor: Tensor, parallel: Strategy) -> Tensor:
    """Marks a tensor that all processes hold, and of which each uses a part. Each then gets all of its gradient.

    The parameters' gradients don't need this. A loss that takes the gradient itself does, as a gradient penalty does.
    """
    return _mark_shared(tensor, parallel) if tensor.requires_grad and parallel.topology.data_size > 1 else tensor


class _Sum(torch.autograd.Function):
    """The sum over the shares of the data. It can be differentiated any number of times."""

    @staticmethod
    def forward(context: Any, tensor: Tensor, parallel: Strategy) -> Tensor:
        context.parallel = parallel
        sent = tensor if tensor.is_floating_point() or tensor.is_complex() else tensor.long()
        return parallel.total_over_shares(sent.contiguous()).to(tensor)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return _sum(gradients[0], context.parallel), None


class _SharedInput(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, tensor: Tensor, parallel: Strategy) -> Tensor:
        context.parallel = parallel
        return tensor.view_as(tensor)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return _sum(gradients[0], context.parallel) / context.parallel.topology.data_size, None


_sum: Callable[[Tensor, Strategy], Tensor] = _Sum.apply
_mark_shared: Callable[[Tensor, Strategy], Tensor] = _SharedInput.apply
