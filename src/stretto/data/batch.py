"""Works on one batch: finds its inputs and targets, copies it, and moves it to the device."""

import json
from collections import deque
from collections.abc import Callable, Collection
from copy import copy as shallow_copy
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from stretto import cuda
from stretto.core.trees import (
    PART_NAMES,
    CombinedBatch,
    Part,
    children,
    flatten,
    map_leaves,
    map_tensors,
    part_key,
    rebuild,
    tensors_in,
)
from stretto.data.graphs import graph_targets, is_graph, label_selector
from stretto.data.host_copies import note_copy
from stretto.errors import DataError

IGNORE_INDEX = -100
"""The label that torch's and transformers' losses leave out by default."""


def is_pair(batch: Any) -> bool:
    return isinstance(batch, (tuple, list)) and len(batch) == 2


def is_packed(node: Any) -> bool:
    """Whether `node` is a PackedSequence, which is one piece of data although it is a tuple."""
    return isinstance(node, PackedSequence)


def _fields(batch: Any) -> dict[Any, Any] | None:
    return None if is_packed(batch) else children(batch)


def key_of(batch: Any, part: Part) -> Any:
    """Where `batch` keeps its inputs or targets: an index, a key or a field name. None if it has no such part."""
    return part_key(type(batch), _fields(batch) or (), part)


def find(batch: Any, part: Part) -> Any:
    """The inputs or the targets of `batch`, or None. A batch that is not a container is its own inputs."""
    # This runs several times in every step, so the two usual kinds of batch are answered with no further call.
    if isinstance(batch, (tuple, list)) and len(batch) == 2:
        return batch[1 if part == "targets" else 0]
    fields = batch if type(batch) is dict else _fields(batch)
    if fields is None:
        return batch if part == "inputs" else graph_targets(batch) if is_graph(batch) else None
    if fields is batch:
        for name in PART_NAMES[part]:
            if name in fields:
                return fields[name]
    key = part_key(type(batch), fields, part)
    return None if key is None else fields[key]


def replace(batch: Any, part: Part, value: Any) -> Any:
    """A new batch with `value` as its inputs or targets."""
    fields = _fields(batch)
    if fields is None and part == "inputs":
        return value
    if is_graph(batch) and graph_targets(batch) is not None:
        twin = shallow_copy(batch)
        twin.y = value
        return twin
    if fields is None or (key := part_key(type(batch), fields, part)) is None:
        raise missing(batch, part)
    return rebuild(batch, fields | {key: value})


def missing(batch: Any, part: Part, taken: Collection[str] = ()) -> DataError:
    """The error for a batch that lacks that part. `taken` are fields that the model is known to take."""
    if type(batch) is CombinedBatch:
        return DataError(
            f"The batch comes from Combined, so each of {list(batch)} has its own {part}. Pass objective=fn in place "
            "of a loss: fn(model, batch, state) gets all the parts, and returns the loss. In place of metrics, which "
            "need one set of targets, use evaluators."
        )
    spec = _spec_for_targets(batch, taken) if part == "targets" else ""
    return DataError(
        f"The {part} can't be found in the batch, which is {describe(batch)}. {spec}{'Or load' if spec else 'Load'} "
        f"(inputs, targets) pairs, or name the field one of: {', '.join(PART_NAMES[part])}."
    )


def _spec_for_targets(batch: Any, taken: Collection[str]) -> str:
    """A sentence that shows the BatchSpec for the likeliest targets, if there are any."""
    if is_graph(batch) and (selector := label_selector(batch)) == "train_mask":
        return (
            "It has a train_mask. To take the loss of only those nodes, in evaluation too, pass "
            "batch_spec=BatchSpec(targets=lambda graph: graph.y.where(graph.train_mask, -100)). "
        )
    if is_graph(batch) and selector is not None:
        return f"It has an {selector}, so graph.y may not be what to train on. Take the loss in objective=fn. "
    inputs = key_of(batch, "inputs")
    fields = (_fields(batch) or {}).items()
    others = [key for key, value in fields if key not in (inputs, *taken) and isinstance(value, Tensor)]
    if not others:
        return ""
    likeliest = json.dumps(others[-1 if inputs is None else 0], ensure_ascii=False, default=repr)
    return f"If batch[{likeliest}] holds them, pass batch_spec=BatchSpec(targets={likeliest}). "


def describe(node: Any) -> str:
    """A few words on `node`, for an error message."""
    if isinstance(node, Tensor):
        return f"a tensor of shape {tuple(node.shape)}"
    if isinstance(node, (tuple, list)):
        return f"a {type(node).__name__} of {len(node)} item(s)"
    items = children(node)
    return f"a {type(node).__name__}" + ("" if items is None else f" with the fields {list(items)}")


def own_copy(tree: Any) -> Any:
    """`tree` with a copy of each tensor and array, for when the copy or the original may be written in place."""
    return map_leaves(_copy_leaf, tree)


def _copy_leaf(leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        note_copy(copy := leaf.clone(), leaf)
        return copy
    return leaf.copy(order="K") if isinstance(leaf, np.ndarray) else leaf


def host_copy(tree: Any) -> Any:
    """`tree` with a CPU copy of each tensor. A view would keep its whole base alive, and be sent with it."""
    return map_tensors(lambda tensor: tensor.detach().to("cpu", copy=True), tree)


def is_strided(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and not tensor.is_nested


def compact(tensor: Tensor) -> Tensor:
    """`tensor`, or a copy if it has gaps or overlaps. Pinning takes in a view's whole span, and refuses an overlap."""
    if not is_strided(tensor) or tensor.is_contiguous():
        return tensor
    return tensor if torch.empty_like(tensor, device="meta").stride() == tensor.stride() else tensor.clone()


def move(tree: Any, device: torch.device, copy: Callable[[Tensor], Tensor] | None = None) -> Any:
    """`tree` on `device`. If `copy` is given, it moves each tensor. A copy to a GPU is queued, and not waited for."""
    queued = cuda.is_gpu(device)  # Only CUDA: a queued copy to MPS may read its source after that has been freed.
    leaves, layout = flatten(tree, is_packed)  # A PackedSequence's own `to` keeps its sizes on the host.
    for position, leaf in enumerate(leaves):
        if isinstance(leaf, Tensor):
            leaves[position] = leaf.to(device, non_blocking=queued) if copy is None else copy(leaf)
            note_copy(leaves[position], leaf)
        elif callable(getattr(leaf, "to", None)):  # Such as a batch of graphs.
            leaves[position] = leaf.to(device)
    return layout.unflatten(leaves)


_NEVER_WAITS = 2**16
"""The most bytes that CUDA copies from pageable memory without making the host wait for the stream."""
_WORTH_A_STREAM = 2**20
"""The bytes from which a copy takes longer than it takes to set it on another stream."""
_MOST_IN_FLIGHT = 2**26


class InFlight:
    """Keeps the host from running so far ahead that the batches which wait for the device fill its memory."""

    def __init__(self) -> None:
        self._batches: deque[tuple[Any, int]] = deque()
        self._bytes = 0

    def admit(self, reached: Any, size: int) -> None:
        """Wait until there is room for a batch of `size` bytes. Its step begins at the CUDA event `reached`."""
        self._batches.append((reached, size))
        self._bytes += size
        while self._bytes > _MOST_IN_FLIGHT and len(self._batches) > 2:  # With two queued, the device never idles.
            event, passed = self._batches.popleft()
            event.synchronize()
            self._bytes -= passed


class Upload:
    """Moves training batches to the device. On CUDA it pins them, and copies large ones on a stream of their own.

    The host never waits for a step, so it is ahead of the GPU: the copy runs while the step before is still computing.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._stream = cuda.runtime.Stream(device) if cuda.is_gpu(device) else None
        self._in_flight = InFlight()

    def __call__(self, batch: Any) -> Any:
        device = self.device
        if (
            self._stream is None
            or (size := sum(tensor.nbytes for tensor in tensors_in(batch) if _can_pin(tensor))) <= _NEVER_WAITS
        ):
            return move(batch, device)
        main = cuda.runtime.current_stream(device)
        stream = self._stream if size >= _WORTH_A_STREAM else main
        self._in_flight.admit(main.record_event(), size)

        def copy(tensor: Tensor) -> Tensor:
            if not _can_pin(tensor):
                return tensor.to(device, non_blocking=True)
            with cuda.runtime.stream(stream):
                pinned = compact(tensor).pin_memory()  # This does nothing if it is pinned already.
                copied = pinned.to(device, non_blocking=True)
            copied.record_stream(main)  # Or its memory could go to the next batch while this step still reads it.
            return copied

        batch = move(batch, device, copy)
        if stream is not main:
            main.wait_stream(stream)
        return batch


def _can_pin(tensor: Tensor) -> bool:
    return tensor.is_cpu and is_strided(tensor)
