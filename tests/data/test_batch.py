from collections import OrderedDict, UserDict, UserList, defaultdict, deque, namedtuple
from dataclasses import dataclass
from types import MappingProxyType

import pytest
import torch
from torch.nn.utils.rnn import pack_sequence

from stretto import DataError
from stretto.core.trees import map_tensors, tensors_in
from stretto.data.batch import find, move, replace

Pair = namedtuple("Pair", "first second")
Triple = namedtuple("Triple", "weight labels x")
META = torch.device("meta")
X, Y = torch.ones(4, 2), torch.arange(4)


@dataclass(frozen=True, slots=True)
class Record:
    x: object
    y: object
    name: str = "kept"


CONTAINERS = [
    (X, Y),
    [X, Y],
    Pair(X, Y),
    Triple(None, Y, X),
    {"x": X, "y": Y},
    OrderedDict(labels=Y, input_ids=X),
    defaultdict(list, image=X, label=Y),
    UserDict(pixel_values=X, labels=Y),
    Record(X, Y),
]


@pytest.mark.parametrize(
    "batch", [*CONTAINERS, deque([X, Y]), UserList([X, Y]), X.max(0)], ids=lambda b: type(b).__name__
)
def test_moving_keeps_the_type_and_leaves_the_original(batch):
    moved = move(batch, META)
    assert type(moved) is type(batch)
    assert [tensor.device.type for tensor in tensors_in(moved)] == ["meta", "meta"]
    assert [tensor.device.type for tensor in tensors_in(batch)] == ["cpu", "cpu"]


@pytest.mark.parametrize("batch", [*CONTAINERS, MappingProxyType({"x": X, "y": Y})], ids=lambda b: type(b).__name__)
def test_inputs_and_targets_are_found_and_replaced_in_a_copy(batch):
    other = torch.zeros(4)
    changed = replace(batch, "targets", other)
    assert find(batch, "inputs") is X and find(batch, "targets") is Y
    assert find(changed, "inputs") is X and find(changed, "targets") is other


def test_every_tensor_of_a_nesting_is_reached_and_the_rest_is_kept():
    batch = {"a": [Record(X, {"deep": (Y, None)})], "text": ["ab", "cd"], "count": 3}
    doubled = map_tensors(lambda tensor: tensor * 2, batch)
    record = doubled["a"][0]
    assert torch.equal(record.x, X * 2) and torch.equal(record.y["deep"][0], Y * 2)
    assert (record.name, record.y["deep"][1], doubled["text"], doubled["count"]) == ("kept", None, ["ab", "cd"], 3)


def test_a_packed_sequence_is_one_input_whose_sizes_stay_on_the_host():
    packed = pack_sequence([torch.ones(3), torch.ones(2)])
    moved = move({"x": packed}, META)["x"]
    assert moved.data.is_meta and moved.batch_sizes.is_cpu
    assert find(packed, "inputs") is packed and find(packed, "targets") is None
    assert replace(packed, "inputs", X) is X


def test_an_object_with_a_to_method_moves_itself():
    class Graph:
        def to(self, device):
            return f"on {device}"

    assert move([Graph(), 1], META) == ["on meta", 1]


def test_a_missing_part_is_an_error_that_lists_the_fields_and_the_names_to_use():
    with pytest.raises(DataError, match=r"fields \['x', 'answer'\].*labels, targets"):
        replace({"x": X, "answer": Y}, "targets", Y)
