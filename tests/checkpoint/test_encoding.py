import json
import random
from collections import deque
from datetime import timedelta
from fractions import Fraction

import numpy as np
import pytest
import torch
from safetensors.torch import load, save

from stretto import Callback, CheckpointError, Time, Timestamp
from stretto.checkpoint import tensor_file
from stretto.checkpoint.codec import decode, encode
from stretto.checkpoint.reader import open_tensors
from stretto.checkpoint.staging import HostMemory, Staged
from stretto.checkpoint.tensor_file import safetensors_chunks
from tests.checkpoint.runs import make_run
from tests.support import assert_same_bits

DTYPES = (
    "float64 float32 float16 bfloat16 float8_e4m3fn float8_e5m2 complex64 bool "
    "int8 int16 int32 int64 uint8 uint16 uint32 uint64"
)


@pytest.fixture
def round_trip(tmp_path):
    def through_files(value):
        staged = Staged(0, HostMemory())
        staged.add("training", value)
        staged.add("process", None)
        for name, chunks in staged.files():
            (tmp_path / name).write_bytes(b"".join(chunks))
        tree = json.loads((tmp_path / "state.json").read_text(), parse_constant=pytest.fail)["training"]
        with open_tensors(list(tmp_path.glob("*.safetensors"))) as stored:
            return decode(tree, lambda path, key: stored.get(key))

    return through_files


def layouts(dtype):
    noise = torch.randint(2 if dtype is torch.bool else 256, (120 * dtype.itemsize,), generator=torch.Generator())
    whole = noise.to(torch.uint8).view(dtype).view(2, 3, 4, 5)
    return {
        "plain": whole,
        "channels last": whole.contiguous(memory_format=torch.channels_last),
        "transposed": whole.transpose(0, 3),
        "strided": whole[..., ::2],
        "offset": whole[1, 1:],
        "expanded": whole[0, 0, :1].expand(3, 5),
        "one of a column": whole[:1, 0, 0, 1],
        "scalar": whole[1, 1, 1, 1],
        "empty": whole[:, :0],
    }


def described(tensors):
    """Each tensor's entry as the library would write it, which compares NaNs by their bits."""
    dense = {key: torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor) for key, tensor in tensors.items()}
    return {key: save({"": tensor}) for key, tensor in dense.items()}


@pytest.mark.parametrize("dtype", DTYPES.split())
def test_the_library_reads_every_type_and_layout(dtype, round_trip, monkeypatch):
    monkeypatch.setattr(tensor_file, "_CHUNK", 7)
    tensors = {"odd": torch.ones(3, dtype=torch.uint8), **layouts(getattr(torch, dtype))}
    assert described(load(b"".join(safetensors_chunks(tensors, {})))) == described(tensors)
    assert described(round_trip(tensors)) == described(tensors)


def test_a_file_is_byte_for_byte_the_librarys():
    tensors = {"a": torch.arange(3), "b": torch.ones(2, 2), "c": torch.ones(3, dtype=torch.bool)}
    assert b"".join(safetensors_chunks(tensors, {})) == save(tensors, {"format": "pt"})


@pytest.mark.parametrize(
    "value",
    [
        [None, True, 2**200, -0.0, 5e-324, 0.1, float("nan"), float("-inf"), "é\n", b"\x00\xff"],
        [(1, [2]), {1}, frozenset({(1, 2)}), deque([1], maxlen=3), {}, ()],
        [{"$": "tensor"}, {1: "a", "1": "b", (2, 3): None, None: 0}],
        [Time(5, "ep"), Time(0.29, "dur"), Timestamp(batch=3, total_wct=timedelta(seconds=1.5)), timedelta(-1, 2, 3)],
        [np.float32(0.1), np.bool_(True), np.array(2), np.zeros((0, 3)), np.arange(6, dtype=">i2").reshape(2, 3).T],
        random.Random(0).getstate(),
        np.random.RandomState(0).get_state(),
        np.random.default_rng(0).bit_generator.state,
    ],
    ids=range(8),
)
def test_values_come_back_with_their_types(value, round_trip):
    assert repr(round_trip(value)) == repr(value)


def test_unusual_tensors_and_clashing_keys_come_back(round_trip):
    value = {
        "conjugate": torch.tensor([1 + 2j], dtype=torch.complex128).conj(),
        "sparse": torch.eye(3).to_sparse(),
        "a/b": torch.tensor(1),
        "a": {"b": torch.tensor(2)},
        "__metadata__": torch.nn.Parameter(torch.ones(2)),
    }
    assert_same_bits(round_trip(value), value)


@pytest.mark.parametrize("tree", [{"$": "pickle"}, {"$": ["tuple"]}, {"$": "numpy", "dtype": "O"}])
def test_an_unknown_tag_is_refused(tree):
    with pytest.raises(CheckpointError, match="unknown type"):
        decode(tree, None)


@pytest.mark.parametrize("value", [Fraction(1, 2), np.array([None]), len, torch.Generator()], ids=range(4))
def test_an_unknown_type_is_refused_by_its_path(value):
    with pytest.raises(CheckpointError, match="a/0 is a .*nothing is ever pickled"):
        encode({"a": [value]}, None)


@pytest.mark.parametrize("value", [Fraction(1, 2), torch.ones(1, device="meta")], ids=range(2))
def test_state_that_cannot_be_stored_is_refused_before_the_first_step(tmp_path, value):
    class Mine(Callback):
        def state_dict(self):
            return {"odd": value}

    trainer = make_run(tmp_path, callbacks=[Mine()])
    with pytest.raises(CheckpointError, match="callbacks/Mine/odd"):
        trainer.fit()
    assert trainer.state.step == 0


def test_shards_are_joined_by_their_first_rows(tmp_path):
    whole = torch.arange(10.0).view(5, 2)
    paths = [tmp_path / f"{rank}.safetensors" for rank in range(3)]
    for path, (start, stop) in zip(paths, [(3, 5), (0, 3), (5, 5)], strict=True):
        shards = json.dumps({"w": {"shape": [5, 2], "first_row": start}})
        path.write_bytes(save({"w": whole[start:stop]}, {"shards": shards}))
    with open_tensors(paths) as stored:
        assert_same_bits(stored.get("w"), whole)
    for some in (paths[1:], paths[:1]):
        with open_tensors(some) as stored, pytest.raises(CheckpointError, match="don't add up"):
            stored.get("w")
