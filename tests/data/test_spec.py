import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.nn.utils.rnn import pack_sequence, unpack_sequence

from stretto import BatchSpec, ConfigError, DataError
from stretto.data.rows import RowsError, count_samples, join_rows, split_batch, split_rows
from stretto.data.spec import count_targets, count_tokens

IDS = torch.arange(12).reshape(3, 4)
MASK = torch.tensor([[1, 1, 1, 1], [1, 1, 0, 0], [1, 0, 0, 0]])
PACKED = pack_sequence([torch.arange(2), torch.arange(5), torch.arange(3)], enforce_sorted=False)


class Graphs:
    def __len__(self):
        return 3


class Opaque(torch.Tensor):
    """Not a plain host tensor, so it is counted as one on a device would be."""


def detection(count):
    """Each image has as many channels as boxes, so no leading dimension gives the batch away."""
    return [torch.zeros(3, 4 + index, 4) for index in range(count)], [{"boxes": torch.zeros(3, 4)}] * count


@pytest.mark.parametrize(
    "batch",
    [
        IDS,
        (IDS, MASK),
        ((IDS, IDS), MASK),
        ((IDS, IDS, IDS), MASK),
        {"scale": torch.tensor(2.0), "nested": {"anything": IDS}},
        {"table": torch.zeros(7), "input_ids": IDS},
        (np.zeros((3, 2)), np.zeros(3)),
        (["a", "b", "c"], torch.zeros(3)),
        ["some", "plain", "text"],
        ([torch.zeros(2), torch.zeros(5), torch.zeros(1)], torch.zeros(3)),
        (PACKED, torch.zeros(3)),
        (PACKED, PACKED),
        PACKED,
        Graphs(),
    ],
)
def test_three_samples_are_counted_in_any_structure(batch):
    assert count_samples(batch) == 3


@pytest.mark.parametrize("count", [2, 3, 4])
def test_images_listed_with_a_dict_each_are_counted_and_split_by_image(count):
    batch = detection(count)
    parts = split_batch(batch, count, count_samples(batch))
    assert [[image.shape for image in images] for images, _ in parts] == [[image.shape] for image in batch[0]]
    assert [len(targets) for _, targets in parts] == [1] * count


@pytest.mark.parametrize("batch", [object(), torch.tensor(1.0), {"scale": 2}])
def test_a_batch_with_no_length_names_the_fix(batch):
    with pytest.raises(DataError, match="count_samples="):
        count_samples(batch)


@pytest.mark.parametrize(
    ("batch", "tokens"),
    [
        *[({"input_ids": IDS, "attention_mask": MASK.to(t)}, 7) for t in (torch.long, torch.bool, torch.bfloat16)],
        (({"input_ids": IDS, "attention_mask": MASK}, IDS), 7),
        ({"input_ids": IDS}, 12),
        ((IDS, IDS), 12),
        ((PACKED, IDS), 10),
        ((IDS.float(), IDS), None),
    ],
)
def test_tokens_come_from_the_mask_else_from_integer_inputs(batch, tokens):
    assert count_tokens(batch) == tokens


@pytest.mark.parametrize("kind", [torch.Tensor, Opaque])
def test_targets_count_alike_on_the_host_and_on_a_device(kind):
    targets, weights = torch.tensor([0, -100, 2, 2]).as_subclass(kind), torch.tensor([0.5, 9.0, 2.0])
    assert (float(count_targets(targets, -100)), float(count_targets(targets, -100, weights))) == (3, 4.5)
    as_bytes = torch.tensor([156, 1, 1], dtype=torch.uint8).as_subclass(kind)
    assert float(count_targets(as_bytes, -100)) == 3
    assert float(count_targets(as_bytes, 156, weights)) == 18


@given(st.integers(1, 40), st.integers(1, 50))
def test_a_split_keeps_every_sample_in_order_in_nearly_equal_parts(samples, parts):
    rows = torch.arange(samples)
    split = [inputs for inputs, _ in split_batch((rows, rows), parts, samples)]
    assert [each.tolist() for each in split] == [each.tolist() for each in rows.tensor_split(min(parts, samples))]


def test_a_split_slices_what_is_per_sample_and_shares_the_rest():
    shared = torch.zeros(1, 4)
    batch = {"x": (IDS, {"mask": MASK}), "files": ["a", "b", "c"], "positions": shared, "task": "qa", "packed": PACKED}
    first, last = split_batch(batch, 2, 3)
    assert torch.equal(first["x"][0], IDS[:2]) and torch.equal(last["x"][1]["mask"], MASK[2:])
    assert (first["files"], last["files"], last["task"]) == (["a", "b"], ["c"], "qa")
    assert last["positions"] is shared
    assert [[len(each) for each in unpack_sequence(part["packed"])] for part in (first, last)] == [[2, 5], [3]]


def test_a_list_of_texts_is_split_and_not_repeated():
    assert split_batch(["a", "b", "c"], 2, 3) == [["a", "b"], ["c"]]


@pytest.mark.parametrize("batch", [{"x": IDS, "edges": torch.zeros(2, 9)}, Graphs()])
def test_what_cannot_be_split_names_the_fix(batch):
    with pytest.raises(DataError, match="split=lambda batch, parts"):
        split_batch(batch, 2, 3)


@pytest.mark.parametrize("sizes", [(3, 2), (2, 2, 1)])
def test_joining_undoes_a_split(sizes):
    rows = torch.arange(10.0).view(5, 2)
    batch = {"pair": (rows, -rows), "files": list("abcde"), "scale": torch.tensor(0.1), "task": "qa", "none": None}
    whole = join_rows(split_batch(batch, len(sizes), 5), sizes)
    assert torch.equal(torch.stack(whole.pop("pair")), torch.stack(batch.pop("pair"))) and whole == batch


def test_joining_averages_a_scalar_over_the_samples_and_refuses_it_without_their_numbers():
    outputs = [{"loss": torch.tensor(1.0)}, {"loss": torch.tensor(5.0)}]
    assert join_rows(outputs, [3, 1])["loss"] == 2
    with pytest.raises(RowsError) as caught:
        join_rows(outputs)
    assert caught.value.path == "['loss']"


def test_rows_are_chosen_by_index_from_every_kind_of_leaf():
    batch = {"x": IDS, "sparse": IDS.to_sparse(), "array": IDS.numpy(), "files": ("a", "b", "c"), "packed": PACKED}
    (chosen,) = split_rows(batch, [torch.tensor([2, 0])], 3)
    assert (
        chosen["x"].tolist() == chosen["sparse"].to_dense().tolist() == chosen["array"].tolist() == IDS[[2, 0]].tolist()
    )
    assert chosen["files"] == ("c", "a") and [len(row) for row in unpack_sequence(chosen["packed"])] == [3, 2]


def test_a_spec_takes_only_functions():
    with pytest.raises(ConfigError, match="count_terms"):
        BatchSpec(count_terms=5)


@pytest.mark.parametrize("left", [False, True])
@pytest.mark.parametrize("hidden", ["keys", "queries", "both", "keys, in one row", "keys, after a prefix"])
@pytest.mark.parametrize(
    "encode",
    [
        lambda mask: mask,
        lambda mask: mask[:, 0].long(),
        lambda mask: mask.expand(-1, 2, -1, -1).float(),
        lambda mask: torch.where(mask, 0, -torch.inf),
        lambda mask: torch.where(mask, 0, -1e4).bfloat16(),
    ],
)
def test_a_mask_of_queries_by_keys_leaves_out_padding(encode, hidden, left):
    real = torch.arange(5) < torch.tensor([[5], [2], [3]])
    real, causal = real.flip(1) if left else real, torch.ones(5, 5, dtype=torch.bool).tril()
    keys, queries = real[:, None, None, :], real[:, None, :, None]
    mask = {
        "keys": causal & keys,
        "queries": causal & queries,
        "both": causal & keys & queries,
        "keys, in one row": keys,
        "keys, after a prefix": torch.cat([torch.ones(3, 1, 5, 2, dtype=torch.bool), causal & keys], dim=-1),
    }[hidden]
    assert count_tokens({"input_ids": torch.ones(3, 5, dtype=torch.long), "attention_mask": encode(mask)}) == 10
