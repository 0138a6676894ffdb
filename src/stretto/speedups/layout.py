"""Moves tensors between a padded batch and one flat row of its distinct tokens, and runs attention on that row."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from stretto.data.batch import Upload
from stretto.errors import ConfigError
from stretto.speedups.prefix_tree import PrefixTree
from stretto.torch_private.tensors import assert_on_device

Attention = Callable[..., tuple[Tensor, Any]]
Check = Callable[[Tensor, Tensor], None]

_CALL_COST = {"cpu": 2**11}
_CALL_COST_ON_ACCELERATOR = 2**20
"""How many attention scores a device computes in the time that one more call takes."""

_READS_PADDING = (
    "The loss has begun to read the model's outputs at padded places, which Stretto's speed-ups leave out. Mask those "
    "places, or pass speedups=False. No update was made from them."
)


def refuse_read(is_read: Tensor) -> None:
    """For a pass that can't be taken again. It doesn't wait for the device."""
    if not is_read.is_cpu:
        assert_on_device(~is_read, _READS_PADDING)
    elif is_read:
        raise ConfigError(_READS_PADDING)


class TokenLayout:
    """A `PrefixTree` on the device. It is built from the host's copy of the batch, and reads nothing back.

    Args:
        on_read: Is told in the backward pass of each block whether the loss has read a padded place.
    """

    def __init__(
        self, tree: PrefixTree, is_causal: bool, upload: Upload, on_read: Callable[[Tensor], None] = refuse_read
    ) -> None:
        self.shape, self.nodes = tree.shape, len(tree.place_of_node)
        self._is_causal, self._has_padding, self._on_read = is_causal, bool(tree.padded_sides), on_read
        groups, query_of_node = tree.groups(_CALL_COST.get(upload.device.type, _CALL_COST_ON_ACCELERATOR))
        self._sizes = [(*group.queries.shape, group.keys.shape[1]) for group in groups]
        queries, keys, is_key = (
            np.concatenate([part.ravel() for part in parts]) for parts in zip(*groups, strict=True)
        )
        nodes = tree.node_of_place
        indices = [nodes, tree.place_of_node, query_of_node, nodes[queries], nodes[keys], queries, keys, is_key]
        on_device = upload(torch.from_numpy(np.concatenate(indices))).split([len(index) for index in indices])
        self._node_of_place, self._place_of_node, self._query_of_node, *on_device = on_device
        self._query_nodes, self._key_nodes, self._query_places, self._key_places, self._is_key = on_device
        self._source_of_place = self._node_of_place % self.nodes
        self._masks: dict[int, tuple[Tensor | None, list[Tensor]]] = {}

    def pack(self, padded: Tensor) -> Tensor:
        """From (rows, columns, ...) to (1, nodes, ...)."""
        places = self._place_of_node if len(padded) == self.shape[0] else self._place_of_node % self.shape[1]
        return _take(padded.flatten(0, 1), places)[None]

    def unpack(self, packed: Tensor) -> Tensor:
        """From (1, nodes, ...) to (rows, columns, ...). Padded places hold the first node's values."""
        check = self.check_padding if self._has_padding else None
        nodes = self._node_of_place.view(self.shape)
        return _Unpack.apply(packed, self._source_of_place, nodes, check)  # type: ignore[no-any-return,no-untyped-call]

    def check_padding(self, is_read: Tensor, gradient: Tensor) -> None:
        """The backward pass of `unpack` tells it whether the `gradient` is other than zero at a padded place."""
        self._on_read(is_read)

    def is_padding(self) -> Tensor:
        return torch.eq(self._node_of_place, self.nodes).view(self.shape)

    def attend(
        self, attention: Attention, takes_mask_slices: bool, module: nn.Module, *args: Any, **options: Any
    ) -> tuple[Tensor, None]:
        """Call the model's own attention function, with the model's own mask, on rows that are made from the nodes.

        `args` are the query, the key and the value, each (1, heads, nodes, size), and then the mask.
        """
        query, key, value = (part.squeeze(0).transpose(0, 1) for part in args[:3])
        mask = args[3] if args[3:] else options.pop("attention_mask")
        is_tied_to_places = any(
            isinstance(option, Tensor) and option.ndim > 1 and name != "position_ids"
            for name, option in options.items()
        )
        if takes_mask_slices and not is_tied_to_places:
            return self._in_groups(attention, module, query, key, value, mask, options), None
        if options.get("position_ids") is not None:
            options["position_ids"] = options["position_ids"][0, self._source_of_place].view(self.shape)
        rows = (_take(part, self._source_of_place).unflatten(0, self.shape) for part in (query, key, value))
        return self.pack(attention(module, *(part.transpose(1, 2) for part in rows), mask, **options)[0]), None

    def _in_groups(
        self,
        attention: Attention,
        module: nn.Module,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask: Tensor | None,
        options: dict[str, Any],
    ) -> Tensor:
        """Only new tokens ask, so a shared prefix is attended from once, and little of the work is on padding."""
        parts = (
            self._by_group(_take(query, self._query_nodes), 1),
            self._by_group(_take(key, self._key_nodes), 2),
            self._by_group(_take(value, self._key_nodes), 2),
        )
        results = [
            attention(module, *(part.transpose(1, 2) for part in group), own_mask, **options)[0].flatten(0, 1)
            for *group, own_mask in zip(*parts, self._masks_from(mask, query), strict=True)
        ]
        return _take(torch.cat(results), self._query_of_node)[None]

    def _by_group(self, flat: Tensor, axis: int) -> list[Tensor]:
        """Cut the queries (`axis` 1) or the keys (2) of all the groups into one (spans, length, ...) for each."""
        shapes = [(sizes[0], sizes[axis]) for sizes in self._sizes]
        parts = flat.split([spans * length for spans, length in shapes])
        return [part.unflatten(0, shape) for part, shape in zip(parts, shapes, strict=True)]

    def _masks_from(self, mask: Tensor | None, query: Tensor) -> list[Tensor]:
        """Each group's part of the model's mask, which knows of sliding windows. The layers share these."""
        if id(mask) not in self._masks:
            places = self._by_group(self._query_places, 1), self._by_group(self._key_places, 2)
            groups = zip(*places, self._by_group(self._is_key, 2), strict=True)
            self._masks[id(mask)] = mask, [self._cut_mask(mask, query, *group) for group in groups]
        return self._masks[id(mask)][1]

    def _cut_mask(self, mask: Tensor | None, query: Tensor, queries: Tensor, keys: Tensor, is_key: Tensor) -> Tensor:
        rows, columns = self.shape
        queries, keys, is_key = queries[:, :, None], keys[:, None, :], is_key[:, None, None, :] != 0
        if mask is None:  # Only SDPA goes without, and only where plain causality or nothing is left to mask.
            return is_key & (keys <= queries)[:, None] if self._is_causal else is_key
        whole = mask.expand(rows, -1, columns, columns).movedim(1, -1)
        cut = whole[queries // columns, queries % columns, keys % columns].movedim(-1, 1)
        return cut & is_key if cut.dtype is torch.bool else cut.masked_fill(~is_key, torch.finfo(cut.dtype).min)


def _take(source: Tensor, index: Tensor) -> Tensor:
    """`source[index]`. Unlike indexing's and index_select's, its gradient adds up in a fixed order on every device."""
    return F.embedding(index, source.reshape(len(source), -1)).view(len(index), *source.shape[1:])


class _Unpack(torch.autograd.Function):
    """Copies each node to its places. The backward pass checks that the loss has read no padding."""

    @staticmethod
    def forward(context: Any, packed: Tensor, sources: Tensor, nodes: Tensor, check: Check | None) -> Tensor:
        context.nodes, context.shape, context.check = nodes, packed.shape, check
        padded = packed.new_empty(*nodes.shape, *packed.shape[2:])  # FSDP warns of an output that is a view.
        torch.index_select(packed[0], 0, sources, out=padded.flatten(0, 1))
        return padded

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Any:
        nodes, count = context.nodes.flatten(), context.shape[1]
        sums = torch.ops.aten.embedding_dense_backward(gradient.reshape(len(nodes), -1), nodes, count + 1, -1, False)
        if context.check is not None:  # A step that overflows is the gate's to discard.
            context.check(sums[-1].nan_to_num(0, 0, 0).any(), gradient)
        return sums[:-1].view(context.shape), None, None, None
