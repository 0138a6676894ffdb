"""The prefix tree, against a dictionary of prefixes."""

import numpy as np
import pytest

from stretto.speedups.prefix_tree import prefix_tree


def drawn(seed):
    draw = np.random.default_rng(seed)
    rows, columns = draw.integers(1, 9), draw.integers(2, 12)
    starts = draw.integers(0, columns, rows) * draw.integers(2)
    stops = np.maximum(draw.integers(1, columns + 1, rows), starts + 1)
    places = np.arange(columns)
    return (places >= starts[:, None]) & (places < stops[:, None]), draw.choice([1, 256], (rows, columns))


@pytest.mark.parametrize("seed", range(40))
def test_two_places_have_one_node_exactly_if_their_prefixes_are_equal(seed):
    is_real, tokens = drawn(seed)
    tree = prefix_tree(is_real, tokens)
    nodes, node_of_prefix = tree.node_of_place.reshape(tokens.shape), {}
    for row, column in np.argwhere(is_real):
        prefix = tuple(tokens[row, : column + 1][is_real[row, : column + 1]])
        assert node_of_prefix.setdefault(prefix, nodes[row, column]) == nodes[row, column]
    assert sorted(node_of_prefix.values()) == tree.node_of_place[tree.place_of_node].tolist()
    assert (nodes[~is_real] == len(node_of_prefix)).all()


@pytest.mark.parametrize("call_cost", [0, 50, 10**9])
def test_each_node_asks_once_and_has_its_whole_row_for_keys(call_cost):
    for seed in range(40):
        is_real, tokens = drawn(seed)
        tree = prefix_tree(is_real, tokens)
        groups, query_of_node = tree.groups(call_cost)
        asked = [
            (query, keys[is_key].tolist())
            for group in groups
            for queries, keys, is_key in zip(*group, strict=True)
            for query in queries
        ]
        for place, (query, keys) in zip(tree.place_of_node, (asked[index] for index in query_of_node), strict=True):
            row = place // tokens.shape[1]
            assert query == place
            assert keys == (np.flatnonzero(is_real[row]) + row * tokens.shape[1]).tolist()


@pytest.mark.parametrize("mask", [[[1, 0, 1]], [[1, 1, 1], [0, 0, 0]]])
def test_a_gap_or_an_empty_row_gives_no_tree(mask):
    assert prefix_tree(np.array(mask, dtype=bool), None) is None
