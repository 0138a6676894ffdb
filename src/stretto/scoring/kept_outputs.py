"""Keeps an evaluation's outputs and targets on the host, for the metric functions that must see all of them at once."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from stretto.core.trees import children, map_leaves, map_tensors, rebuild, size_in_bytes, tensors_in
from stretto.data.batch import host_copy
from stretto.data.rows import join_rows, split_rows
from stretto.data.spec import is_integer
from stretto.parallel import Strategy

NOT_KEPT = "(not kept, because it has no row for each sample)"
"""What a metric finds in place of a key-value cache, or of anything else that can't be joined."""


@dataclass(frozen=True)
class _Folded:
    """Outputs that had a row for each target, such as each token, with those of each sample put into one row."""

    tensor: Tensor


class Scored(NamedTuple):
    """Outputs and targets in a form that can be cut and joined by rows."""

    tree: dict[str, Any]
    rows: int

    @classmethod
    def of(cls, outputs: Any, targets: Any, samples: int) -> "Scored":
        shape = targets.shape if isinstance(targets, Tensor) and targets.ndim and not targets.is_nested else (samples,)
        rows = shape[0]
        if rows == 1 and isinstance(outputs, Tensor) and outputs.shape[:1] != (1,) and len(shape) == 1:
            outputs = outputs[None]  # squeeze() has taken the only row's dimension too.

        def lists_rows(node: Any) -> bool:
            return type(node) in (list, tuple) and len(node) == rows

        def with_rows(leaf: Any) -> Any:
            if not isinstance(leaf, Tensor):
                return leaf if leaf is None or isinstance(leaf, str | int | float) or lists_rows(leaf) else NOT_KEPT
            if not leaf.ndim or leaf.shape[0] == rows:
                return leaf
            return _Folded(leaf.unflatten(0, (rows, -1))) if leaf.shape[0] == math.prod(shape) else NOT_KEPT

        return cls(map_leaves(with_rows, {"outputs": outputs, "targets": targets}, lists_rows), rows)

    @property
    def arguments(self) -> tuple[Any, Any]:
        """The outputs and the targets, as a metric takes them."""
        tree = map_leaves(
            lambda leaf: leaf.tensor.flatten(0, 1) if type(leaf) is _Folded else leaf,
            self.tree,
            lambda node: type(node) is _Folded,
        )
        return tree["outputs"], tree["targets"]

    @property
    def size(self) -> int:
        """In bytes."""
        return size_in_bytes(self.tree)

    def cut(self, rows: slice) -> "Scored":
        return Scored(split_rows(self.tree, [rows], self.rows)[0], rows.stop - rows.start)

    def without_rows(self) -> "Scored":
        """Only the single numbers, such as the loss."""
        return self._replace(tree=map_tensors(lambda tensor: NOT_KEPT if tensor.ndim else tensor, self.tree))

    @property
    def squares(self) -> set[int]:
        """Which of the outputs' tensors have a column for each row, as the similarities of a batch's samples do."""
        tensors = enumerate(tensors_in(self.tree["outputs"]))
        return {index for index, tensor in tensors if tensor.shape == (self.rows, self.rows)}

    def without_outputs(self, indices: set[int]) -> "Scored":
        index = itertools.count()
        outputs = map_tensors(lambda tensor: NOT_KEPT if next(index) in indices else tensor, self.tree["outputs"])
        return self._replace(tree=self.tree | {"outputs": outputs})

    def with_loss(self, loss: float) -> "Scored":
        """With this in place of the loss that the model put among its outputs."""
        outputs = self.tree["outputs"]
        if not isinstance(outputs, Mapping) or not isinstance(outputs.get("loss"), Tensor):
            return self
        return self._replace(tree=self.tree | {"outputs": rebuild(outputs, {**outputs, "loss": torch.tensor(loss)})})

    @property
    def length(self) -> int | None:
        """The length of the rows, if the targets are sequences of class indices."""
        targets = self.tree["targets"]
        return targets.shape[1] if is_integer(targets) and targets.ndim == 2 else None


def padded(batches: Sequence[Scored], length: int, ignore_index: int) -> list[Scored]:
    """With sequences of this length. The added targets are ignored ones, and the added outputs are zeros.

    An output's positions may be in its second dimension, or in its last, where `cross_entropy` takes them.
    """

    def has_positions(tensors: Sequence[Tensor], dim: int) -> bool:
        pairs = zip(tensors, batches, strict=True)
        return all(tensor.ndim > 1 and tensor.shape[dim] == batch.length for tensor, batch in pairs)

    def pad(tensor: Tensor, dim: int | None, value: int = 0) -> Tensor:
        if dim is None:
            return tensor
        shape = list(tensor.shape)
        shape[dim] = length - shape[dim]
        return torch.cat([tensor, tensor.new_full(shape, value)], dim)

    def pad_batch(batch: Scored) -> Scored:
        waiting = iter(dims)
        outputs = map_tensors(lambda tensor: pad(tensor, next(waiting, None)), batch.tree["outputs"])
        return batch._replace(tree={"outputs": outputs, "targets": pad(batch.tree["targets"].long(), 1, ignore_index)})

    columns = zip(*(tensors_in(batch.tree["outputs"]) for batch in batches), strict=False)
    dims = [next((dim for dim in (1, -1) if has_positions(tensors, dim)), None) for tensors in columns]
    return list(map(pad_batch, batches))


def join(batches: Sequence[Scored]) -> Scored:
    """Raises a `RowsError` if they are not slices of one whole. A single number becomes its average over the rows."""
    sizes = [batch.rows for batch in batches]
    tree = {key: join_rows([batch.tree[key] for batch in batches], sizes, key) for key in ("outputs", "targets")}
    return Scored(tree, sum(sizes))


class KeptOutputs:
    """The outputs and targets of this process's batches, on the host.

    Attributes:
        size: In bytes.
        is_complete: Whether none has been dropped.
    """

    def __init__(self) -> None:
        self._batches: list[tuple[int, Scored]] = []
        self.size, self.is_complete = 0, True

    def add(self, turn: int, batch: Scored) -> None:
        """`turn` is the number of the global batch of which this is a share."""
        self._batches.append((turn, batch._replace(tree=host_copy(batch.tree))))
        self.size += batch.size

    def drop(self) -> None:
        self._batches, self.size, self.is_complete = [], 0, False

    def from_all_processes(self, parallel: Strategy) -> list[Scored]:
        """The batches of all the processes, in dataset order."""
        shares = parallel.gather_shares(self._batches)
        batches = [batch for _, batch in sorted(itertools.chain(*shares), key=lambda item: item[0])]
        trees = _kept_alike([batch.tree for batch in batches])
        return [batch._replace(tree=tree) for batch, tree in zip(batches, trees, strict=True)]


def _kept_alike(trees: list[Any]) -> list[Any]:
    """What has no row for each sample in one batch has none in any, though a short batch may be of just its length."""
    if any(isinstance(tree, str) and tree == NOT_KEPT for tree in trees):
        return [NOT_KEPT] * len(trees)
    if all(isinstance(tree, dict) for tree in trees):
        trees = _with_common_fields(trees)
    fields = [children(tree) or {} for tree in trees]
    if not any(fields) or any(own.keys() != fields[0].keys() for own in fields):
        return trees
    columns = {key: _kept_alike([own[key] for own in fields]) for key in fields[0]}
    return [rebuild(tree, {key: column[place] for key, column in columns.items()}) for place, tree in enumerate(trees)]


def _with_common_fields(trees: list[Any]) -> list[Any]:
    """A field that only some batches have is not kept. A model makes no cache for packed rows, for example."""
    keys = dict.fromkeys(key for tree in trees for key in tree)
    missing = {key: NOT_KEPT for key in keys if not all(key in tree for tree in trees)}
    return [rebuild(tree, {**tree, **missing}) for tree in trees] if missing else trees
