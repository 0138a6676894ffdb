import json
from itertools import product

import pytest
import torch
from safetensors.torch import save, save_file
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard

from stretto import CheckpointError
from stretto.checkpoint import reader
from stretto.checkpoint.reader import open_tensors
from stretto.checkpoint.staging import HostMemory, Staged
from tests.processes import rank, run_on
from tests.support import assert_same_bits

LAYOUTS = [
    (Shard(0), Shard(1)),
    (Shard(0), Shard(0)),
    (Replicate(), Shard(1)),
    (Replicate(), Replicate()),
    (_StridedShard(0, split_factor=2), Shard(0)),
    (_StridedShard(1, split_factor=3), Replicate()),  # Three boxes on a process.
]


def write_and_read(folder):
    mesh = init_device_mesh("cpu", (2, 2))
    wholes = [torch.arange(rows * 12.0).view(rows, 12) for rows in (8, 7, 1)]
    spread = {
        f"{rows} {index}": distribute_tensor(wholes[rows], mesh, layout, src_data_rank=None)
        for rows, (index, layout) in product(range(3), enumerate(LAYOUTS))
    }
    staged = Staged(rank(), HostMemory())
    staged.add("training", spread)
    staged.add("process", None)
    for name, chunks in staged.files():
        (folder / name).write_bytes(b"".join(chunks))
    torch.distributed.barrier()
    with open_tensors(list(folder.glob("*.safetensors"))) as stored:
        for key, (other, like) in product(spread, spread.items()):
            assert_same_bits(stored.get(key), wholes[int(key[0])])
            if key[0] == other[0]:
                assert_same_bits(stored.get(key, like).to_local(), like.to_local())
    with pytest.raises(CheckpointError, match="sum is a DTensor .*Partial"):
        staged.add("training", {"sum": DTensor.from_local(torch.ones(2), mesh, [Partial(), Replicate()])})


def test_a_tensor_saved_in_any_layout_is_read_in_any_other(tmp_path):
    run_on(4, write_and_read, tmp_path)


@pytest.mark.parametrize(
    ("boxes", "problem"),
    [([(0, 2, 0), (1, 2, 2)], "don't add up"), ([(0, 3, 0)], "don't add up"), ([(0, 4, 2)], "smaller than")],
)
def test_boxes_that_overlap_or_fall_short_are_refused(tmp_path, boxes, problem):
    listed = [{"offsets": [start], "sizes": [size], "local_offsets": [at]} for start, size, at in boxes]
    places = json.dumps({"w": {"shape": [4], "boxes": listed}})
    (path := tmp_path / "w.safetensors").write_bytes(save({"w": torch.ones(4)}, {"shards": places}))
    with open_tensors([path]) as stored, pytest.raises(CheckpointError, match=problem):
        stored.get("w")


def test_reading_tensors_parses_headers_in_proportion_to_their_number(tmp_path, monkeypatch):
    opened, safe_open = [], reader.safe_open
    monkeypatch.setattr(reader, "safe_open", lambda path, **options: opened.append(path) or safe_open(path, **options))
    counts = []
    for number in (40, 400):
        tensors = {str(index): torch.full((128, 128), float(index)) for index in range(number)}
        save_file(tensors, tmp_path / "file")
        opened.clear()
        with reader.open_tensors([tmp_path / "file"]) as stored:
            assert all(torch.equal(stored.get(key), tensor) for key, tensor in tensors.items())
        counts.append(len(opened))
    assert 1 < counts[0] <= counts[1] <= counts[0] + 2  # It is mapped again, to let go of the pages that were read.
