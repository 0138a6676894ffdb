"""The formats that TokenFiles reads and refuses, and files that change under it."""

import bz2
import gc
import gzip
import lzma
import os
import resource
import struct
import tarfile
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
import safetensors.numpy
import torch
from torch.utils.data import default_collate

from stretto import DataError, Loader
from stretto.data import Mixture, TokenFiles


def ids(vocabulary=50_257, count=4001, seed=0):
    return np.random.default_rng(seed).integers(vocabulary, size=count)


def assert_reads(paths, *arrays, **options):
    """Each array has one token more than a whole number of rows."""
    ((inputs, targets),) = Loader(TokenFiles(paths, 8, **options), 10_000)
    assert inputs.flatten().tolist() == [token for tokens in arrays for token in tokens[:-1]]
    assert targets.flatten().tolist() == [token for tokens in arrays for token in tokens[1:]]


def write_llm_c(path, tokens, magic=20240520, version=1, dtype="uint16"):
    path.write_bytes(struct.pack("<3i1012x", magic, version, len(tokens)) + tokens.astype(dtype).tobytes())
    return path


def write_megatron(prefix, tokens, code=8, dtype="uint16"):
    tokens.astype(dtype).tofile(f"{prefix}.bin")
    lengths, width = (5, 20, len(tokens) - 25), np.dtype(dtype).itemsize
    index = struct.pack("<QBQQ3i3q4q", 1, code, 3, 4, *lengths, 0, 5 * width, 25 * width, *range(4))
    Path(f"{prefix}.idx").write_bytes(b"MMIDIDX\0\0" + index)


def test_llm_c_shards_give_their_own_type(tmp_path):
    write_llm_c(tmp_path / "gpt2.bin", first := ids())
    write_llm_c(tmp_path / "llama3.bin", second := ids(128_256), 20240801, 7, "uint32")
    assert_reads(tmp_path / "*.bin", first, second)


@pytest.mark.parametrize("given", ["text.v2*", "*.bin", "*.idx", "text.v2"])
@pytest.mark.parametrize(("code", "dtype", "vocabulary"), [(8, "uint16", 50_257), (4, "int32", 128_256)])
def test_a_megatron_dataset_is_read_once_however_it_is_named(tmp_path, given, code, dtype, vocabulary):
    write_megatron(tmp_path / "text.v2", tokens := ids(vocabulary), code, dtype)
    assert_reads(tmp_path / given, tokens)


@pytest.mark.parametrize("name", ["a.npy", "A.NPY", "a.bin"])
def test_a_numpy_file_is_known_by_its_contents(tmp_path, name):
    (tokens := ids(100_278)).astype("uint32").tofile(path := tmp_path / name)
    assert_reads(path, tokens, dtype="uint32")
    with path.open("wb") as file:
        np.save(file, tokens.astype(">i4"))
    assert_reads(path, tokens)


def test_a_file_that_disagrees_with_its_header_or_index_is_refused(tmp_path):
    write_megatron(tmp_path / "a", ids())
    write_megatron(tmp_path / "b", ids())
    write_megatron(tmp_path / "floats", ids(), 7, "float32")
    write_megatron(tmp_path / "alone", ids())
    (tmp_path / "alone.bin").unlink()
    write_llm_c(tmp_path / "c.bin", ids())
    write_llm_c(tmp_path / "d.bin", ids())
    write_llm_c(tmp_path / "later.bin", ids(), version=2)
    np.save(tmp_path / "e.npy", ids())
    for name, size in {"a.bin": 4000, "b.idx": 50, "c.bin": 4000, "d.bin": 8, "e.npy": 4000}.items():
        os.truncate(tmp_path / name, size)
    for name, message in {
        "a.bin": "'a.idx' describes 4001 uint16 tokens",
        "b.bin": "b.idx' is cut short",
        "c.bin": "header describes 4001 uint16 tokens",
        "d.bin": "inside its llm.c header",
        "e.npy": "damaged NumPy file",
        "floats.bin": "type code 7",
        "alone.idx": "Put 'alone.bin' beside it",
        "later.bin": "version 2",
    }.items():
        with pytest.raises(DataError, match=message):
            TokenFiles(tmp_path / name, 8)


def write_tar(file, tokens):
    with tarfile.open(fileobj=file, mode="w") as archive:
        archive.addfile(tarfile.TarInfo("tokens.bin"))


def write_arrow(file, tokens):
    with pa.ipc.new_stream(file, (table := pa.table({"ids": tokens})).schema) as stream:
        stream.write(table)


@pytest.mark.parametrize(
    ("message", "write"),
    [
        ("zip archive", np.savez),
        ("zip archive", lambda file, tokens: torch.save(torch.from_numpy(tokens), file)),
        ("gzip", lambda file, tokens: file.write(gzip.compress(tokens.tobytes()))),
        ("bzip2", lambda file, tokens: file.write(bz2.compress(tokens.tobytes()))),
        ("xz", lambda file, tokens: file.write(lzma.compress(tokens.tobytes()))),
        ("zstd", lambda file, tokens: file.write(pa.compress(tokens.tobytes(), "zstd", asbytes=True))),
        ("a tar archive", write_tar),
        ("an Arrow file", write_arrow),
        ("a Parquet file", lambda file, tokens: pyarrow.parquet.write_table(pa.table({"ids": tokens}), file)),
        ("a safetensors file", lambda file, tokens: file.write(safetensors.numpy.save({"ids": tokens}))),
        ("holds text", np.savetxt),
        ("holds text", lambda file, _: file.write("Größer als 言葉.\r\n".encode() * 99)),
        ("holds text", lambda file, _: file.write(b"version https://git-lfs.github.com/spec/v1\nsize 8002\n")),
    ],
)
def test_other_kinds_of_file_are_refused(tmp_path, message, write):
    with (path := tmp_path / "tokens.bin").open("wb") as file:
        write(file, ids())
    with pytest.raises(DataError, match=f"tokens.bin' .*{message}"):
        TokenFiles(path, 8)


@pytest.mark.parametrize("count", [97, 4001])
@pytest.mark.parametrize(
    ("written", "vocabulary", "given"),
    [
        ("uint32", 262_144, "uint16"),
        ("uint32", 4, "uint16"),
        ("int64", 50_257, "uint16"),
        ("int64", 128_256, "uint32"),
        ("uint16", 256, "uint8"),
    ],
)
def test_tokens_of_a_wider_type_are_refused_with_that_type(tmp_path, written, vocabulary, given, count):
    (tokens := ids(vocabulary, count)).astype(written).tofile(path := tmp_path / "tokens.bin")
    with pytest.raises(DataError, match=f'wider type.*Pass dtype="{written}"'):
        TokenFiles(path, 8, given)
    assert_reads(path, tokens, dtype=written)


@pytest.mark.parametrize("given", ["uint32", "int64", "int16"])
def test_tokens_of_a_narrower_or_unsigned_type_are_refused(tmp_path, given):
    ids(count=4000).astype("uint16").tofile(path := tmp_path / "tokens.bin")
    with pytest.raises(DataError, match="no vocabulary has"):
        TokenFiles(path, 8, given)


def test_unusual_tokens_are_not_refused(tmp_path):
    padded = np.zeros(4001, "uint16")
    padded[::500] = 50_256
    for tokens in (
        padded,
        np.zeros(4001, "uint32"),
        np.arange(20_000, 20_065, dtype="uint16"),
        np.where(ids(2), ids(), -100).astype("int32"),
        np.frombuffer(b"To be, or not to be. " * 96 + b"\n", "uint8"),
        *(ids(size, 401, size).astype("uint16") for size in range(2, 65_536, 997)),
    ):
        tokens.tofile(path := tmp_path / "tokens.bin")
        assert_reads(path, tokens, dtype=tokens.dtype)


@pytest.mark.parametrize("pairs", [True, False])
def test_a_batch_is_its_rows_collated_and_a_subclass_is_not_bypassed(tmp_path, pairs):
    class Reversed(TokenFiles):
        def __getitem__(self, index):
            return super().__getitem__(len(self) - 1 - index)

    ids(count=41).astype("uint16").tofile(path := tmp_path / "tokens.bin")
    for files in (TokenFiles(path, 8, pairs=pairs), Reversed(path, 8, pairs=pairs)):
        (batch,), expected = Loader(files, 5), default_collate([files[index] for index in range(5)])
        assert type(batch) is type(expected)
        torch.testing.assert_close(batch, expected, check_stride=True)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_file_that_shrinks_or_goes_is_named(tmp_path, workers):
    ids(count=40_001).astype("uint16").tofile(path := tmp_path / "tokens.bin")
    opened, unopened = TokenFiles(path, 8), TokenFiles(path, 8)
    opened[0]
    os.truncate(path, 800)
    for files in (opened, unopened):
        with pytest.raises(DataError, match="tokens.bin' had 80002 bytes .* now has 800"):
            list(Loader(files, 1000, num_workers=workers))
    path.unlink()
    with pytest.raises(DataError, match="tokens.bin' was moved or deleted"):
        unopened[0]


def descriptors():
    return len(os.listdir("/dev/fd"))


@pytest.mark.parametrize("workers", [0, 2])
def test_many_sources_of_many_files_need_few_descriptors(tmp_path, workers):
    for shard in range(100):
        np.full(9, shard, "uint16").tofile(tmp_path / f"{shard}.bin")
    gc.collect()
    before, limits = descriptors(), resource.getrlimit(resource.RLIMIT_NOFILE)
    sources = {name: TokenFiles(tmp_path / "*.bin", 8) for name in "abcdef"}
    resource.setrlimit(resource.RLIMIT_NOFILE, (before + 200, limits[1]))
    try:
        loader = Loader(Mixture(sources, dict.fromkeys(sources, 1)), 300, num_workers=workers)
        shards = torch.cat([inputs[:, 0] for inputs, _ in islice(loader, 4)])
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert shards.bincount().tolist() == [12] * 100


def test_a_dataset_that_is_dropped_closes_its_files(tmp_path):
    ids().astype("uint16").tofile(path := tmp_path / "tokens.bin")
    files = TokenFiles([path] * 3, 1000)
    assert len(list(files)) == 12
    before = descriptors()
    del files
    assert descriptors() < before
