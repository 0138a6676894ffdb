"""Walks a tree: any nesting of sequences, mappings and dataclasses, such as a batch or a model's outputs.

`flatten` takes a tree apart into its leaves and a `Layout`, which puts other leaves in their places. torch's own pytree
does not serve, because it takes dataclasses and a tokenizer's `BatchEncoding` for leaves.

`children` and `rebuild` say what a container is. Everything else is built on those two, so they are the place to add
a new kind of container. This code runs inside compiled models, so it must stay traceable by `torch.compile`.
"""

import copy
import dataclasses
from collections import UserList, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, MutableMapping, Sequence
from typing import Any, Literal, TypeAlias

import torch
from torch import Tensor

Part = Literal["inputs", "targets"]

HALF_TYPES = (torch.float16, torch.bfloat16)

PART_NAMES: dict[Part, tuple[str, ...]] = {
    "inputs": (
        "inputs",
        "input_ids",
        "pixel_values",
        "input_values",
        "input_features",
        "input",
        "images",
        "image",
        "x",
    ),
    "targets": ("labels", "targets", "label", "target", "y"),
}
"""The fields in which a batch may keep each part. The first name that the batch has is the one that counts."""

MASK_NAMES = ("mask", "masks")
"""The targets of a batch of images that has no other targets, as in segmentation."""
_IMAGE_NAMES = ("pixel_values", "images", "image")

Structure: TypeAlias = "tuple[type, tuple[Any, ...], tuple[Structure, ...]] | None"
"""A container's type, its keys and the structure of each of its items. A leaf's structure is None."""

Route = tuple[tuple[type, Any], ...]
"""The way from the root to a leaf: the type of each container on the way, with the key that is taken in it."""

_SEQUENCES = (tuple, list, deque, UserList)


class CombinedBatch(dict[str, Any]):
    """A batch from each of several loaders, by name. Each has its own number of samples, inputs and targets."""


def children(node: Any) -> dict[Any, Any] | None:
    """A container's items by key, index or field name. Returns None if `node` is not a container."""
    if isinstance(node, _SEQUENCES):
        return dict(enumerate(node))
    if isinstance(node, Mapping):
        return dict(node.items())
    if dataclasses.is_dataclass(node) and not isinstance(node, type):
        return {field.name: getattr(node, field.name) for field in dataclasses.fields(node)}
    return None


def rebuild(node: Any, items: dict[Any, Any]) -> Any:
    """A new container like `node` that holds `items`. `node` is left as it was."""
    if isinstance(node, _SEQUENCES):
        return type(node)(*items.values()) if hasattr(node, "_fields") else type(node)(items.values())
    if type(node) is dict:
        return items
    if isinstance(node, Mapping):
        # A copy keeps what else the mapping carries, such as a BatchEncoding's offsets. A class that doesn't define
        # how it is copied may share its storage with a shallow copy, so it becomes a plain dict.
        if not isinstance(node, MutableMapping) or not (isinstance(node, dict) or hasattr(node, "__copy__")):
            return items
        twin = copy.copy(node)
        for key, value in items.items():
            twin[key] = value
        return twin
    twin = copy.copy(node)
    for name, value in items.items():
        object.__setattr__(twin, name, value)  # The dataclass may be frozen.
    return twin


def part_key(kind: type, keys: Collection[Any], part: Part) -> Any:
    """The key under which a batch of this type, with these keys, holds its inputs or targets. None if it has none."""
    if kind is CombinedBatch:
        return None
    if not issubclass(kind, (tuple, list)):
        names = PART_NAMES[part]
        if part == "targets" and part_key(kind, keys, "inputs") in _IMAGE_NAMES:
            names += MASK_NAMES
        return next((name for name in names if name in keys), None)
    if len(keys) == 2:
        return int(part == "targets")
    fields = getattr(kind, "_fields", ())
    named = next((fields.index(name) for name in PART_NAMES[part] if name in fields), None)
    return 0 if named is None and part == "inputs" and keys else named


class Layout:
    """A tree without its leaves. Two layouts are equal if their containers have the same types and keys.

    A layout refers to the containers that it was made from, so that it can copy them, and that keeps their leaves
    alive. For a key that outlives the tree, use `structure`, which is hashable too and refers to no data.
    """

    def __init__(self, structure: Structure, containers: Sequence[Any] = ()) -> None:
        self.structure = structure
        self._containers = containers

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Layout) and self.structure == other.structure

    def __hash__(self) -> int:
        return hash(self.structure)

    def unflatten(self, leaves: Iterable[Any]) -> Any:
        """A new tree with this layout, which holds `leaves` in the order that `flatten` gives them."""
        return _fill(self.structure, iter(self._containers), iter(leaves))

    def routes(self) -> list[Route]:
        """The route to each leaf."""
        return _routes(self.structure, ())

    def paths(self) -> list[tuple[Any, ...]]:
        """The keys that lead to each leaf."""
        return [tuple(key for _, key in route) for route in self.routes()]

    def positions(self, part: Part) -> list[int]:
        """The positions among the leaves of a batch's inputs or targets. A lone leaf is its own inputs."""
        if self.structure is None:
            return [0] if part == "inputs" else []
        kind, keys, _ = self.structure
        key = part_key(kind, keys, part)
        return [position for position, path in enumerate(self.paths()) if key is not None and path[0] == key]


def flatten(tree: Any, is_leaf: Callable[[Any], bool] | None = None) -> tuple[list[Any], Layout]:
    """The leaves of `tree` in order, and its layout.

    A leaf is anything that is not a container, None included, and any container for which `is_leaf` is true.
    """
    leaves: list[Any] = []
    containers: list[Any] = []
    return leaves, Layout(_walk(tree, is_leaf, containers, leaves), containers)


def map_leaves(function: Callable[[Any], Any], tree: Any, is_leaf: Callable[[Any], bool] | None = None) -> Any:
    """A new tree with `function` applied to each leaf."""
    leaves, layout = flatten(tree, is_leaf)
    return layout.unflatten([function(leaf) for leaf in leaves])


def map_tensors(function: Callable[[Tensor], Any], tree: Any) -> Any:
    """A new tree with `function` applied to each tensor. Other leaves stay as they are."""
    leaves, layout = flatten(tree)
    return layout.unflatten([function(leaf) if isinstance(leaf, Tensor) else leaf for leaf in leaves])


def detached(leaf: Any) -> Any:
    return leaf.detach() if isinstance(leaf, Tensor) else leaf


def in_fp32(tree: Any) -> Any:
    """`tree` with half precision raised to fp32."""
    if not any(tensor.dtype in HALF_TYPES for tensor in tensors_in(tree)):
        return tree
    return map_tensors(lambda tensor: tensor.float() if tensor.dtype in HALF_TYPES else tensor, tree)


def tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in flatten(tree)[0] if isinstance(leaf, Tensor)]


def size_in_bytes(tree: Any) -> int:
    """The memory that the elements of a tree's tensors take."""
    return sum(tensor.numel() * tensor.itemsize for tensor in tensors_in(tree))


def _walk(node: Any, is_leaf: Callable[[Any], bool] | None, containers: list[Any], leaves: list[Any]) -> Structure:
    items = None if isinstance(node, Tensor) else children(node)
    if items is None or (is_leaf is not None and is_leaf(node)):
        leaves.append(node)
        return None
    containers.append(node)
    return type(node), tuple(items), tuple([_walk(item, is_leaf, containers, leaves) for item in items.values()])


def _fill(structure: Structure, containers: Iterator[Any], leaves: Iterator[Any]) -> Any:
    if structure is None:
        return next(leaves)
    _, keys, inner = structure
    container = next(containers)
    return rebuild(container, {key: _fill(item, containers, leaves) for key, item in zip(keys, inner, strict=True)})


def _routes(structure: Structure, start: Route) -> list[Route]:
    if structure is None:
        return [start]
    kind, keys, inner = structure
    return [route for key, item in zip(keys, inner, strict=True) for route in _routes(item, (*start, (kind, key)))]
