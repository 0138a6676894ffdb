"""Finds the distinct tokens of a batch, on the host.

For a causal model a batch is a tree: rows that begin alike share a path from the root, and each node needs computing
only once. Once the rows are sorted, each shares a prefix with the row before it, and the rest of it is new.

A *place* is one entry of the padded batch, and a *node* is one distinct token.
"""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Integers = NDArray[np.int64]

_GATHER_COST = 16
"""Gathering a key and its value takes about as long as scoring it against this many queries."""


class Span(NamedTuple):
    """Some new tokens of one row, in the columns from `new` up to `stop`. They attend to those from `start`."""

    row: int
    start: int
    new: int
    stop: int


class Group(NamedTuple):
    """Spans of similar size, which attention takes in one call. The shorter ones repeat their last place.

    Attributes:
        queries: For each span, the places of its new tokens.
        keys: For each span, the places that they may attend to.
        is_key: False where `keys` only repeats.
    """

    queries: Integers
    keys: Integers
    is_key: NDArray[np.bool_]


@dataclass(frozen=True)
class PrefixTree:
    """Places are numbered row by row.

    Attributes:
        shape: The batch's rows and columns.
        node_of_place: Padding has the number after the last node.
        place_of_node: The place that stands for each node.
        spans: In the order of their nodes.
    """

    shape: tuple[int, int]
    node_of_place: Integers
    place_of_node: Integers
    spans: list[Span]

    @property
    def padded_sides(self) -> set[str]:
        return padded_sides(self.node_of_place.reshape(self.shape) != len(self.place_of_node))

    def groups(self, call_cost: int) -> tuple[list[Group], Integers]:
        """The calls of attention, and where each node's query is among those of all the calls.

        A span gets a call of its own when padding it to the size of others would waste more than `call_cost` scores.
        """
        members: list[list[Span]] = []
        queries = keys = waste = 0
        for span in sorted(self.spans, key=lambda span: (span.new - span.stop, span.start - span.stop)):
            own_queries, own_keys = span.stop - span.new, span.stop - span.start
            if members:
                longest, cost = max(keys, own_keys), queries + _GATHER_COST
                waste += cost * ((longest - keys) * len(members[-1]) + longest)
                waste -= (own_queries + _GATHER_COST) * own_keys
                keys = longest
            if not members or waste > call_cost:
                members.append([])
                queries, keys, waste = own_queries, own_keys, 0
            members[-1].append(span)
        groups = [self._group(spans) for spans in members]
        query_places = np.concatenate([group.queries.ravel() for group in groups])
        query_of_node = np.empty_like(self.place_of_node)
        is_first = np.concatenate([[True], query_places[1:] != query_places[:-1]])
        query_of_node[self.node_of_place[query_places[is_first]]] = np.flatnonzero(is_first)
        return groups, query_of_node

    def _group(self, spans: list[Span]) -> Group:
        row, start, new, stop = np.array(spans).T[:, :, None]
        queries, keys = new + np.arange((stop - new).max()), start + np.arange((stop - start).max())
        first = row * self.shape[1]
        return Group(first + np.minimum(queries, stop - 1), first + np.minimum(keys, stop - 1), keys < stop)


def padded_sides(is_real: Any) -> set[str]:
    """Which of "left" and "right" some row of this mask is padded on."""
    return {side for side, column in (("left", 0), ("right", -1)) if not is_real[..., column].all()}


def prefix_tree(is_real: NDArray[np.bool_], tokens: Integers | None) -> PrefixTree | None:
    """None if a row is empty, or has padding between its tokens.

    Args:
        is_real: False at the padding.
        tokens: A number for each place that is equal only where the model's input is. With None, rows share nothing.
    """
    rows, columns = is_real.shape
    starts, lengths = is_real.argmax(1).tolist(), np.count_nonzero(is_real, axis=1).tolist()
    stops = [start + length for start, length in zip(starts, lengths, strict=True)]
    if not all(lengths) or (columns - is_real[:, ::-1].argmax(1)).tolist() != stops:
        return None
    order: Any = range(rows)
    shared = [0] * rows
    if tokens is not None and rows > 1:
        paths = [tokens[row, starts[row] : stops[row]] for row in order]
        order = sorted(order, key=lambda row: paths[row].tobytes())
        shared[1:] = [_common_length(paths[before], paths[row]) for before, row in pairwise(order)]

    node_of_place = np.full((rows, columns), sum(lengths) - sum(shared))
    numbers, spans, nodes, before = np.arange(rows * columns), [], 0, 0
    for row, common in zip(order, shared, strict=True):
        span = Span(row, starts[row], starts[row] + common, stops[row])
        node_of_place[row, span.start : span.new] = node_of_place[before, starts[before] : starts[before] + common]
        node_of_place[row, span.new : span.stop] = numbers[nodes : (nodes := nodes + span.stop - span.new)]
        spans += [span] * (span.new < span.stop)
        before = row
    places = np.concatenate([numbers[span.row * columns :][span.new : span.stop] for span in spans])
    return PrefixTree((rows, columns), node_of_place.ravel(), places, spans)


def _common_length(first: Integers, second: Integers) -> int:
    length = min(len(first), len(second))
    differs = first[:length] != second[:length]
    at = int(differs.argmax())
    return at if differs[at] else length
