"""Where the rows lie in one call of a module: how its arguments are cut into slices, and its outputs joined."""

import enum
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from stretto.core.copies import PLAIN
from stretto.core.trees import Layout, flatten

Dims = tuple[int | None, ...]
"""For each leaf, the dimension that holds its rows, or None if all rows share it."""


class Call:
    """The arguments of one call, as a list of leaves. A list of texts or numbers is one leaf."""

    def __init__(self, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self.leaves, self._layout = flatten((tuple(args), kwargs), _is_column)
        self.shapes = [_shape(leaf) for leaf in self.leaves]

    @property
    def form(self) -> Hashable:
        """What two calls must have in common for one `Cut` to serve both."""
        kinds: list[Any] = [
            (len(shape), shape[0] == 1) if shape else leaf if isinstance(leaf, (bool, str)) else type(leaf)
            for leaf, shape in zip(self.leaves, self.shapes, strict=True)
        ]
        structure: Any = self._layout.structure
        return structure, *kinds

    @property
    def is_transparent(self) -> bool:
        """Whether it holds no object, such as a key-value cache, in which rows or state could hide."""
        shared = (*PLAIN, np.ndarray, np.generic, enum.Enum, slice, nn.Module)
        return all(is_dense(leaf) or isinstance(leaf, shared) or _is_column(leaf) for leaf in self.leaves)

    def arguments(self, leaves: Sequence[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The positional and keyword arguments of a call like this one, with other leaves."""
        args, kwargs = self._layout.unflatten(leaves)
        return args, kwargs

    def emptied(self) -> Layout:
        return emptied(self._layout, self.leaves)

    def guesses(self, samples: int) -> Iterator[Dims]:
        """Where the rows may be, if the batch has this many samples. The likeliest comes first."""
        first = next((shape[0] for shape in self.shapes if shape and shape[0] > 1), None)

        def where(fits: Callable[[int, int], bool]) -> Dims:
            found = ((dim for dim, size in enumerate(shape) if size > 1 and fits(dim, size)) for shape in self.shapes)
            return tuple(next(dims, None) for dims in found)

        guesses = (
            where(lambda dim, size: dim == 0 and size % samples == 0),  # Samples, [a; b], or flattened tokens.
            where(lambda _, size: size == samples),
            where(lambda dim, size: dim == 1 and size % samples == 0),  # The sequence comes first.
            where(lambda dim, size: dim == 0 and size == first),  # Some of the samples or of the tokens.
        )
        return (dims for dims in dict.fromkeys(guesses) if any(dim is not None for dim in dims))

    def lengths(self, dims: Dims) -> list[int]:
        return [shape[dim] for shape, dim in zip(self.shapes, dims, strict=True) if dim is not None]

    def rows(self, dims: Dims) -> int:
        """Into how many rows the call can be cut. A leaf may have several entries for each, such as its tokens."""
        return math.gcd(*self.lengths(dims))

    def proportions(self, dims: Dims) -> tuple[int, ...]:
        """How many entries each leaf has for a row. If that varies, as with images in chats, they aren't its own."""
        rows = max(self.rows(dims), 1)
        return tuple(length // rows for length in self.lengths(dims))

    def sliced(self, dims: Dims, rows: slice) -> list[Any]:
        """The leaves with only these rows. Tensors are copied, since the caller may later write to the whole."""
        total, leaves = self.rows(dims), []
        for leaf, shape, dim in zip(self.leaves, self.shapes, dims, strict=True):
            if dim is not None:
                entries = slice(rows.start * shape[dim] // total, rows.stop * shape[dim] // total)
                leaf = leaf[entries] if dim == 0 else leaf[(*[slice(None)] * dim, entries)]
                leaf = leaf.clone() if isinstance(leaf, Tensor) else leaf
            leaves.append(leaf)
        return leaves


class Cut(NamedTuple):
    """How the calls of one form are run in slices.

    Attributes:
        inputs, outputs: Where the rows are.
        proportions: Those of the call that was tried. A call with others runs whole.
    """

    inputs: Dims
    outputs: Dims
    proportions: tuple[int, ...]


def emptied(layout: Layout, leaves: Sequence[Any]) -> Layout:
    """The same layout, but one that keeps no leaf alive."""
    return flatten(layout.unflatten([torch.empty(0) if isinstance(leaf, Tensor) else None for leaf in leaves]))[1]


def join_leaves(results: Sequence[Sequence[Any]], dims: Dims) -> list[Any]:
    """The leaves of the whole call's outputs, given those of each slice's."""
    if len(results) == 1:
        return list(results[0])
    columns = zip(dims, zip(*results, strict=True), strict=True)
    return [column[0] if dim is None else torch.cat(column, dim) for dim, column in columns]


def joining_dims(whole: Sequence[Any], results: Sequence[Sequence[Any]], tolerance: float) -> Dims | None:
    """The dimensions along which the slices' outputs join to `whole`, or None if they don't."""
    dims: list[int | None] = []
    for leaf, *parts in zip(whole, *results, strict=True):
        if not isinstance(leaf, Tensor):
            if any(part != leaf for part in parts):
                return None
            dims.append(None)
            continue
        dim = next((dim for dim, size in enumerate(parts[0].shape) if size != leaf.shape[dim]), None)
        if dim is None or not agree(torch.cat(parts, dim), leaf, tolerance):
            return None
        dims.append(dim)
    return tuple(dims)


def may_have_rows(output: Any) -> bool:
    """Whether a leaf of the outputs can be shown to be made of rows, or to have nothing to do with them.

    Equal values prove nothing of a single number or of a constant tensor. A head that starts at zero gives every slice
    the same loss, and hides whatever the layers before it do.
    """
    if not is_dense(output):
        return output is None or isinstance(output, (bool, int, str))
    return output.ndim > 0 and not (output.is_floating_point() and bool((output == output.flatten()[:1]).all()))


def rows_differ(outputs: Sequence[Any], dims: Dims) -> bool:
    """Whether some rows of the outputs differ. Equal rows would hide any mixing of them."""
    placed = [(leaf, dim) for leaf, dim in zip(outputs, dims, strict=True) if dim is not None]
    return not all(agree(leaf.narrow(dim, 0, 1).expand_as(leaf), leaf, 0.0) for leaf, dim in placed)


def agree(found: Tensor, expected: Tensor, tolerance: float) -> bool:
    """Whether they differ by no more than rounding. Masked scores may be infinite or huge, and must then be equal."""
    if (found.shape, found.dtype) != (expected.shape, expected.dtype):
        return False
    if not expected.is_floating_point() and not expected.is_complex():
        return torch.equal(found, expected)
    tolerance = max(tolerance, 4 * torch.finfo(expected.dtype).eps)
    wide = torch.promote_types(expected.dtype, torch.float32)
    found, expected = found.detach().to(wide), expected.detach().to(wide)
    differs = (found != expected) & ~(found.isnan() & expected.isnan())
    ordinary = expected[differs | (expected.abs() < 1e4)]
    return bool((found - expected)[differs].norm() <= tolerance * ordinary.nan_to_num(0, 0, 0).norm())


def is_dense(leaf: Any) -> bool:
    return type(leaf) in (Tensor, nn.Parameter) and leaf.layout is torch.strided and not leaf.is_nested


def _is_column(node: Any) -> bool:
    kinds = (str, int, float) if type(node) is list else (str,) if type(node) is tuple else ()
    return bool(kinds and node) and all(isinstance(item, kinds) for item in node)


def _shape(leaf: Any) -> tuple[int, ...]:
    if is_dense(leaf) or isinstance(leaf, np.ndarray):
        return tuple(leaf.shape)
    return (len(leaf),) if _is_column(leaf) else ()
