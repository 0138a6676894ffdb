"""Counts the samples in a batch, splits a batch by rows, and joins the rows of several batches or outputs."""

from collections.abc import Iterable, Mapping, Sequence, Sized
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pack_sequence, unpack_sequence

from stretto.core.trees import CombinedBatch, children, flatten, rebuild
from stretto.data.batch import describe, find, is_packed, is_pair
from stretto.data.graphs import is_graph
from stretto.errors import DataError

Rows = slice | Tensor
"""Some of a batch's rows: a range of them, or a vector of their indices."""


class RowsError(Exception):
    """A value can't be split or joined by rows. The caller knows the remedy, so it turns this into its own error.

    Attributes:
        value: What is in the way.
        path: The keys that lead to it, written as subscripts. Only a join sets it.
    """

    def __init__(self, reason: str, value: Any, path: str = "") -> None:
        super().__init__(reason)
        self.value, self.path = value, path


def count_samples(batch: Any) -> int:
    """The length of the batch dimension. It is taken from the inputs, or else from the first tensor.

    A combined batch has as many rows as its smallest part. In the other parts, a row stands for a group of samples.
    """
    inputs = find(batch, "inputs")
    if type(inputs) is Tensor and inputs.ndim:
        return inputs.shape[0]
    if type(batch) is CombinedBatch:
        return min(map(count_samples, batch.values()))
    if is_graph(batch):
        return int(getattr(batch, "num_graphs", 1))
    if _is_plain_list(batch):
        return len(batch)
    if _pairs_records(batch):
        return len(inputs)
    targets = find(batch, "targets")
    if type(inputs) in (tuple, list) and isinstance(targets, (tuple, list, Tensor)):
        # Samples of different sizes that were collated as a list, rather than several batched inputs.
        size = len(targets) if not isinstance(targets, Tensor) or targets.ndim else None
        if size == len(inputs) and len({_first_length(item) for item in (*inputs, targets)}) > 1:
            return len(inputs)
    if (size := _first_length(batch, prefer_inputs=True)) is not None:
        return size
    if isinstance(inputs, Sized) and not isinstance(inputs, (Tensor, np.ndarray)) and children(inputs) is None:
        return len(inputs)  # A class of the user's own, such as a batch of graphs.
    raise DataError(
        f"The samples can't be counted in the batch, which is {describe(batch)} with no batched tensor. "
        "Pass batch_spec=BatchSpec(count_samples=lambda batch: ...)."
    )


def samples_of_parts(batch: Any) -> int:
    """The samples in all the parts of a combined batch, which is what the clock counts."""
    return sum(map(samples_of_parts, batch.values())) if type(batch) is CombinedBatch else count_samples(batch)


def _pairs_records(batch: Any) -> bool:
    """Whether `batch` is a list of samples and a list with one dict for each, as detection models take."""
    if not is_pair(batch) or not all(type(part) in (list, tuple) for part in batch):
        return False
    return len(batch[0]) == len(batch[1]) and all(isinstance(target, Mapping) for target in batch[1])


def _is_plain_list(node: Any) -> bool:
    """Whether `node` is a list of texts or numbers, which are taken to be one for each sample."""
    return type(node) in (list, tuple) and bool(node) and all(isinstance(item, (str, int, float)) for item in node)


def _lists_samples(node: Any, samples: int) -> bool:
    """Whether `node` has an item for each sample, such as a list of file names, and not batched fields."""
    if type(node) not in (list, tuple) or len(node) != samples:
        return False
    return any(_first_length(item) != samples for item in node)


def _first_length(tree: Any, prefer_inputs: bool = False) -> int | None:
    """The number of rows in the first leaf that has rows."""
    leaves, layout = flatten(tree, lambda node: is_packed(node) or _is_plain_list(node))
    inputs = [leaves[position] for position in layout.positions("inputs")] if prefer_inputs else []
    for leaf in (*inputs, *leaves):
        if isinstance(leaf, PackedSequence):
            return int(leaf.batch_sizes[0])
        if isinstance(leaf, (Tensor, np.ndarray)) and leaf.ndim:
            return int(leaf.shape[0])
        if isinstance(leaf, (list, tuple)):
            return len(leaf)
    return None


def even_slices(samples: int, parts: int) -> list[slice]:
    """At most `parts` slices of nearly equal size, with none empty and the larger ones first."""
    size, larger = divmod(samples, parts := min(parts, samples))
    edges = [index * size + min(index, larger) for index in range(parts + 1)]
    return [slice(start, stop) for start, stop in pairwise(edges)]


def split_batch(batch: Any, parts: int, samples: int) -> list[Any]:
    """The microbatches that `even_slices` describes."""
    if min(parts, samples) <= 1:
        return [batch]
    try:
        return split_rows(batch, even_slices(samples, parts), samples)
    except RowsError as error:
        raise DataError(
            f"The batch can't be split for grad_accum, because {error}. "
            'Pass batch_spec=BatchSpec(split="samples"), or BatchSpec(split=lambda batch, parts: [...]).'
        ) from None


def split_rows(tree: Any, selections: Iterable[Rows], samples: int) -> list[Any]:
    """For each selection, a tree like `tree` with only those rows. What all the samples share is kept whole.

    Raises:
        RowsError: If a leaf neither has a row for each sample nor is shared by them.
    """
    if type(tree) is CombinedBatch:
        chosen = list(selections)
        columns = [_split_groups(part, chosen, samples) for part in tree.values()]
        return [CombinedBatch(zip(tree, parts, strict=True)) for parts in zip(*columns, strict=True)]
    has_records = _pairs_records(tree)

    def has_rows(node: Any) -> bool:
        if node is tree:  # A pair with two samples in it is still a pair of inputs and targets.
            return is_packed(node) or _is_plain_list(node)
        return has_records or is_packed(node) or _lists_samples(node, samples)

    if not isinstance(tree, (Tensor, np.ndarray)) and children(tree) is None:
        raise RowsError(f"it holds {describe(tree)}", tree)
    leaves, layout = flatten(tree, has_rows)
    return [layout.unflatten([leaf_rows(leaf, rows, samples) for leaf in leaves]) for rows in selections]


def _split_groups(part: Any, selections: list[Rows], groups: int) -> list[Any]:
    """Select from one part of a combined batch, whose samples make that many groups of nearly equal size."""
    if (samples := count_samples(part)) < groups:
        raise RowsError(f"it has {groups} samples but holds a part with {samples}", part)
    edges = [group * samples // groups for group in range(groups + 1)]

    def members(rows: Rows) -> Rows:
        if isinstance(rows, slice):
            return slice(edges[rows.start], edges[rows.stop])
        return torch.tensor([row for group in rows.tolist() for row in range(*edges[group : group + 2])], device="cpu")

    return split_rows(part, map(members, selections), samples)


def leaf_rows(leaf: Any, rows: Rows, samples: int) -> Any:
    """Those rows of a leaf that has one for each sample, or the whole of a leaf that the samples share."""
    if isinstance(leaf, (Tensor, np.ndarray)):
        if leaf.ndim and leaf.shape[0] == samples:
            if isinstance(leaf, Tensor):
                return _tensor_rows(leaf, rows)
            return leaf[rows if isinstance(rows, slice) else rows.tolist()]
        if not leaf.ndim or leaf.shape[0] == 1:
            return leaf  # It is broadcast over the batch.
        raise RowsError(f"it has {samples} samples but holds a tensor of shape {tuple(leaf.shape)}", leaf)
    if isinstance(leaf, PackedSequence):
        return pack_sequence(_listed_rows(unpack_sequence(leaf), rows), enforce_sorted=False)
    if isinstance(leaf, (list, tuple)):
        return _listed_rows(leaf, rows)
    if callable(getattr(leaf, "to", None)):  # It moves to a device, so it has tensors that can't be seen from here.
        raise RowsError(f"it holds {describe(leaf)}", leaf)
    return leaf


def _listed_rows(items: Any, rows: Rows) -> Any:
    return items[rows] if isinstance(rows, slice) else type(items)(items[row] for row in rows.tolist())


def _tensor_rows(tensor: Tensor, rows: Rows) -> Tensor:
    if tensor.layout is torch.strided:
        return tensor[rows if isinstance(rows, slice) else rows.to(tensor.device)]
    if tensor.layout is torch.jagged:
        return torch.nested.as_nested_tensor(_listed_rows(list(tensor.unbind()), rows), layout=torch.jagged)
    if tensor.layout not in (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc):
        raise RowsError(f"it holds a {tensor.layout} tensor", tensor)
    if isinstance(rows, slice):
        part = tensor.to_sparse().narrow_copy(0, rows.start, rows.stop - rows.start)
    else:
        part = tensor.to_sparse().index_select(0, rows.to(tensor.device))
    return part.to_sparse(layout=tensor.layout)


def join_rows(trees: Sequence[Any], sizes: Sequence[int] | None = None, path: str = "") -> Any:
    """One tree with the rows of all the `trees`, in order. This undoes `split_rows`.

    The trees are walked side by side, because only all of them together show whether a list holds samples or fields.

    Args:
        trees: Batches or outputs with the same fields.
        sizes: The number of samples in each tree. With them, a list of samples is joined too, a scalar is averaged
            over the samples, and any other value must be the same in every tree. Without them there is no telling
            what those stand for, so only tensors with rows can be joined.
        path: Where the trees lie in larger ones, for an error.

    Raises:
        RowsError: If the trees are not slices of one whole.
    """
    first = trees[0]
    if len(trees) == 1 or all(tree is None for tree in trees):
        return first
    if all(isinstance(tree, Tensor) for tree in trees):
        return _join_tensors(trees, sizes, path)
    if sizes is not None and type(first) is CombinedBatch:
        columns = {name: [tree[name] for tree in trees] for name in first}
        return CombinedBatch(
            (name, join_rows(parts, list(map(count_samples, parts)), f"{path}[{name!r}]"))
            for name, parts in columns.items()
        )
    if sizes is not None and all(map(_lists_samples, trees, sizes)):
        return type(first)(item for tree in trees for item in tree)
    items = children(first)
    if sizes is None and (items is None or isinstance(first, list)):
        raise RowsError(f"they hold {describe(first)}, which may not have a row for each sample", first, path)
    if items is None:
        if any(hasattr(tree, "__array__") or tree != first for tree in trees):
            raise RowsError(f"they hold {describe(first)} that differs between microbatches", first, path)
        return first
    fields = [children(tree) or {} for tree in trees]
    if any(own.keys() != items.keys() for own in fields):
        raise RowsError("their fields differ between microbatches", first, path)
    return rebuild(first, {key: join_rows([own[key] for own in fields], sizes, f"{path}[{key!r}]") for key in items})


def _join_tensors(tensors: Sequence[Tensor], sizes: Sequence[int] | None, path: str) -> Any:
    first = tensors[0]
    if sizes is None:
        if not all(tensor.ndim and tensor.shape[1:] == first.shape[1:] for tensor in tensors):
            raise RowsError("they have no rows, or rows of different shapes", first, path)
        return torch.cat(list(tensors))
    sized = list(zip(tensors, sizes, strict=True))
    if not first.ndim:  # It is the same in all, as a temperature is, or else it is a mean over each one's samples.
        if not first.is_floating_point() or all(tensor is first for tensor in tensors):
            return first
        return sum(tensor * (size / sum(sizes)) for tensor, size in sized)
    if any(tensor.shape != (size, *first.shape[1:]) for tensor, size in sized):
        shapes = " and ".join(f"{tuple(tensor.shape)} for {size}" for tensor, size in sized[:4])
        raise RowsError(f"their shapes are {shapes} samples", first, path)
    return torch.cat(list(tensors))
