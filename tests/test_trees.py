import gc
import weakref
from collections import OrderedDict, namedtuple
from dataclasses import dataclass

import pytest
import torch
from transformers import BatchEncoding
from transformers.modeling_outputs import CausalLMOutput

from stretto.core.trees import flatten, map_tensors, tensors_in
from stretto.data.batch import find

X, Y = torch.ones(4, 2), torch.arange(4)
Triple = namedtuple("Triple", "weight labels x")


@dataclass(frozen=True)
class Record:
    x: object
    y: object


def test_a_layout_puts_other_leaves_in_the_same_places():
    leaves, layout = flatten({"a": [Record(X, (Y, None))], "b": {}, "c": "text"})
    assert list(map(id, leaves[:2])) == [id(X), id(Y)] and leaves[2:] == [None, "text"]
    assert layout.paths() == [("a", 0, "x"), ("a", 0, "y", 0), ("a", 0, "y", 1), ("c",)]
    assert layout.unflatten(range(4)) == {"a": [Record(0, (1, 2))], "b": {}, "c": 3}


def test_layouts_are_equal_if_types_and_keys_are():
    trees = [(X, Y), [X, Y], (X, [Y]), {"x": X, "y": Y}, {"y": Y, "x": X}, OrderedDict(x=X, y=Y), Record(X, Y), X]
    layouts = {flatten(tree)[1]: number for number, tree in enumerate(trees)}
    assert [layouts[flatten(map_tensors(len, tree))[1]] for tree in trees] == list(range(len(trees)))


@pytest.mark.parametrize(
    ("batch", "inputs", "targets"),
    [
        (((X, X), Y), [0, 1], [2]),
        ({"mask": Y, "labels": [Y, Y], "input_ids": X}, [3], [1, 2]),
        (Triple(None, Y, X), [2], [1]),
        ({"other": X}, [], []),
        (X, [0], []),
    ],
)
def test_a_layout_knows_where_the_inputs_and_targets_are(batch, inputs, targets):
    _, layout = flatten(batch)
    assert (layout.positions("inputs"), layout.positions("targets")) == (inputs, targets)


def test_a_structure_keeps_no_data_alive():
    tensor = torch.ones(2)
    structure, alive = flatten(Record(tensor, [tensor]))[1].structure, weakref.ref(tensor)
    del tensor
    gc.collect()
    assert alive() is None and structure == flatten(Record(X, [X]))[1].structure


def test_hugging_face_containers_keep_their_types_and_what_else_they_carry():
    batch = BatchEncoding({"input_ids": Y}, n_sequences=2), CausalLMOutput(logits=X)
    encoding, output = map_tensors(torch.neg, batch)
    assert encoding.n_sequences == 2 and torch.equal(encoding.input_ids, -Y) and batch[0].input_ids is Y
    assert output.loss is None and torch.equal(output.logits, -X) and output["logits"] is output.logits


@pytest.mark.parametrize("batch", [(X, Y), {"x": X, "y": Y}, Triple(None, Y, X), Record(X, Y)])
def test_walking_a_batch_breaks_no_compiled_graph(batch):
    def total(batch):
        doubled = map_tensors(lambda tensor: tensor * 2, {"found": (find(batch, "inputs"), [find(batch, "targets")])})
        return sum(tensor.sum() for tensor in tensors_in(doubled))

    assert torch.compile(total, backend="eager", fullgraph=True)(batch) == 28
