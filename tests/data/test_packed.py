"""Packed's rows, which stored runs resume on, and its memory."""

import pickle
import tracemalloc

import numpy as np
import pytest
import torch

from stretto import DataError
from stretto.data import Packed
from stretto.data.spec import count_tokens


def packed_by_hand(documents, length):
    """Best fit, longest first. Of rows that are equally full, the one that was added to last is taken."""
    pieces = []
    for tokens in documents:
        for start in range(0, len(tokens), length):
            follows_prompt = any(label == -100 for _, label in tokens[1:start])
            pieces.append(
                [(token, -100 if follows_prompt else label) for token, label in tokens[start : start + length]]
            )
    rows, recent = [], []
    for piece in sorted(pieces, key=len, reverse=True):
        fitting = [number for number in recent if len(rows[number]) + len(piece) <= length]
        if (number := max(fitting, key=lambda number: len(rows[number]), default=len(rows))) == len(rows):
            rows.append([])
        rows[number] += [(token, place, label if place else -100) for place, (token, label) in enumerate(piece)]
        recent = [number, *(other for other in recent if other != number)]
    return [row + [(0, place, -100) for place in range(length - len(row))] for row in rows]


@pytest.mark.filterwarnings("ignore:.*cut off from its prompt")
@pytest.mark.parametrize("length", [2, 7, 50])
@pytest.mark.parametrize("labels", ["same", "masked", "other"])
def test_rows_are_those_of_best_fit_as_the_ids_outgrow_each_type(length, labels):
    draw, documents = np.random.default_rng(length), []
    for number in range(700):
        ids = draw.integers(-(number > 650), 2 ** (1 + number // 20), draw.integers(length + 3))
        given = draw.integers(-1, 70_000, len(ids)) if labels == "other" and number > 400 else ids
        trained = draw.random(len(ids)) < (1 if labels == "same" else 0.5)
        documents.append({"input_ids": ids.tolist(), "labels": np.where(trained, given, -100).tolist()})
    packed = pickle.loads(pickle.dumps(Packed(iter(documents), length)))
    rows = [list(zip(*(column.tolist() for column in row.values()), strict=True)) for row in packed]
    assert rows == packed_by_hand([list(zip(*document.values(), strict=True)) for document in documents], length)


def test_an_id_that_no_tensor_can_hold_is_refused():
    assert Packed([np.array([1, 2**63 - 1], "uint64")], 2)[-1]["labels"].tolist() == [-100, 2**63 - 1]
    with pytest.raises(DataError, match=f"Document 1 of Packed has {2**63}"):
        Packed([[1], np.array([1, 2**63], "uint64")], 2)


@pytest.mark.filterwarnings("ignore:.*cut off from its prompt")
@pytest.mark.parametrize("size", [16, 700, 1_000_000])
def test_the_peak_is_at_most_twice_the_size_of_the_tokens(size):
    tokens = np.random.default_rng(0).integers(50_257, size=1_000_000, dtype="uint16")
    documents = (tokens[start : start + size] for start in range(0, len(tokens), size))
    tracemalloc.start()
    try:
        Packed(({"input_ids": ids, "completion_mask": ids} for ids in documents), 512)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert tokens.nbytes < peak <= 2 * tokens.nbytes


@pytest.mark.parametrize("with_mask", [False, True])
def test_the_padding_of_rows_is_no_token_though_0_may_be_one(with_mask):
    documents = [[0, 0, 0], [4, 0, 5, 0, 0, 6], [7, 8, 9, 0, 0], {"input_ids": [3, 0], "labels": [-100, -100]}, [2] * 4]
    batch = torch.utils.data.default_collate(list(Packed(documents, 6)))
    if with_mask:
        batch["attention_mask"] = torch.ones_like(batch["input_ids"])
    assert count_tokens(batch) == 20 < batch["input_ids"].numel()


def test_an_answer_is_not_trained_on_without_its_question():
    chat = {"input_ids": [1, 2, 3, 4, 5, 6], "assistant_masks": [0, 0, 1, 1, 1, 1]}
    with pytest.warns(UserWarning, match="1 document.* cut off from its prompt"):
        rows = Packed([chat, [11, 12, 13, 14, 15, 16]], 3)
    assert sorted(label for row in rows for label in row["labels"].tolist() if label != -100) == [3, 12, 13, 15, 16]


@pytest.mark.parametrize("mask", [[0, 0, 0, 0, 0], [0, 0, 0, 1, 1]])
def test_documents_with_no_token_to_train_on_are_refused(mask):
    with pytest.raises(DataError, match="no token to train on"):
        Packed([{"input_ids": [1, 2, 3, 4, 5], "assistant_masks": mask}], 3)
