"""Downloads by several processes and multipart uploads, against an S3 server on loopback."""

import gc
import random
import socket
import tempfile
import uuid
from collections import Counter

import pytest
import torch
from fsspec.asyn import sync_wrapper
from s3fs import S3FileSystem

from stretto import CheckpointError, Checkpoints, storage
from stretto.checkpoint.manifest import DamagedError
from stretto.storage import Place
from tests.checkpoint.runs import flip, make_run
from tests.checkpoint.test_remote import s3  # noqa: F401
from tests.processes import outcomes_on, rank, run_on
from tests.support import assert_same_bits, make_trainer, weights

MIB = 2**20


@pytest.fixture
def bucket(s3):  # noqa: F811
    return s3


@pytest.fixture
def url(bucket):
    return f"s3://bucket/{uuid.uuid4().hex}"


def watch_requests(patch, watch):
    call = S3FileSystem._call_s3

    async def watched(system, method, *arguments, **options):
        watch(method, options)
        return await call(system, method, *arguments, **options)

    patch.setattr(S3FileSystem, "_call_s3", watched)
    patch.setattr(S3FileSystem, "call_s3", sync_wrapper(watched))


def _open(run_dir, policy, temporary, two_hosts=False, failure=None):
    """This process's GETs of tensors, and its weights and step once it has resumed."""
    gets, patch = [], pytest.MonkeyPatch()
    tempfile.tempdir = str(temporary)

    def watch(method, options):
        if method == "get_object" and options["Key"].endswith(".safetensors"):
            gets.append(options["Key"])
            if failure and rank() == 1:
                raise failure

    watch_requests(patch, watch)
    if two_hosts:
        patch.setattr(socket, "gethostname", lambda: f"host-{rank()}")
    trainer = make_run(run_dir, checkpoints=policy)
    return gets, weights(trainer.state.model), trainer.state.step


def _train(url):
    trainer = make_run(f"{url}/run", 4)
    trainer.fit()
    trainer.export(f"{url}/export")
    return weights(trainer.state.model)


@pytest.fixture(scope="module")
def trained(s3):  # noqa: F811
    url = f"s3://bucket/{uuid.uuid4().hex}"
    return url, run_on(2, _train, url)[0]


@pytest.mark.parametrize("way", ["resume", "start_from run", "weights_from run", "weights_from export", "two hosts"])
def test_each_host_downloads_each_file_once(trained, tmp_path, way):
    (url, expected), (argument, _, source) = trained, way.partition(" ")
    is_warm = argument.endswith("_from")
    policy = Checkpoints(**{argument: f"{url}/{source}"} if is_warm else {"every": "2ba"})
    (temporary := tmp_path / "temporary").mkdir()
    outcomes = run_on(2, _open, tmp_path / "run" if is_warm else f"{url}/run", policy, temporary, way == "two hosts")
    counts = Counter(key for gets, _, _ in outcomes for key in gets)
    assert set(counts.values()) == {2 if way == "two hosts" else 1}
    for _, found, _ in outcomes:
        assert_same_bits(found, expected)
    assert not list(temporary.glob("stretto-*"))


@pytest.mark.parametrize("failure", [ConnectionError("Connection lost"), FileNotFoundError("Connection lost")])
def test_a_download_that_fails_on_one_process_fails_all_and_is_not_damage(bucket, trained, tmp_path, failure):
    url, _ = trained
    before = bucket.find(f"{url}/run/checkpoints")
    for error in outcomes_on(2, _open, f"{url}/run", Checkpoints(every="2ba"), tmp_path, False, failure):
        assert isinstance(error, CheckpointError) and not isinstance(error, DamagedError)
        assert "can't be read: Connection lost" in str(error)
    assert bucket.find(f"{url}/run/checkpoints") == before
    assert not list(tmp_path.glob("stretto-*"))


def test_damage_in_the_share_of_one_process_sends_all_to_the_checkpoint_before(bucket, url, tmp_path):
    make_run(url, 4).fit()
    file = f"{url}/checkpoints/ba000000000004/training-00000.safetensors"
    bucket.pipe_file(file, flip(bucket.cat_file(file), 900))
    assert [step for _, _, step in run_on(2, _open, url, Checkpoints(every="2ba"), tmp_path)] == [2, 2]


@pytest.fixture
def parts(bucket, monkeypatch):
    """The sizes of the parts that are uploaded. The usual size is the least that S3 allows."""
    sizes = []
    monkeypatch.setattr(S3FileSystem, "default_block_size", 5 * MIB)
    watch_requests(monkeypatch, lambda method, options: method == "upload_part" and sizes.append(len(options["Body"])))
    return sizes


@pytest.mark.parametrize(
    ("chunks", "expected"),
    [
        ([0, 7], []),
        ([3 * MIB + 1] * 4, [5 * MIB, 5 * MIB, 2 * MIB + 4]),
        ([1, 11 * MIB], [5 * MIB, 5 * MIB, MIB + 1]),
        ([10 * MIB], [5 * MIB, 5 * MIB]),
    ],
)
def test_all_parts_but_the_last_have_one_size(bucket, url, parts, chunks, expected):
    contents = [random.Random(size).randbytes(size) for size in chunks]
    Place.of(url, "url").create(contents)
    assert parts == expected and bucket.cat_file(url) == b"".join(contents)


def test_a_checkpoint_that_would_have_too_many_parts_has_larger_ones(url, parts, monkeypatch):
    monkeypatch.setattr(storage, "_MOST_PARTS", 2)
    trainer = make_trainer(max_duration="1ba", run_dir=url)
    trainer.state.model.register_buffer("table", torch.zeros(13 * MIB, dtype=torch.uint8))
    trainer.fit()
    assert len(parts) == 2 and parts[0] == 7 * MIB


@pytest.mark.parametrize("failing", ["contents", "upload_part", "complete_multipart_upload"])
def test_a_failed_upload_leaves_no_file_and_no_parts(bucket, url, parts, monkeypatch, failing):
    def fail(stage, options=None):
        if stage == failing and parts[1:]:
            raise ConnectionError("Connection lost")

    def contents():
        yield bytes(11 * MIB)
        fail("contents")

    watch_requests(monkeypatch, fail)
    if failing == "upload_part":
        parts.append(0)  # So that the first part goes through, and the second fails.
    with pytest.raises(ConnectionError):
        Place.of(url, "url").create(contents())
    gc.collect()
    assert not bucket.exists(url) and bucket.list_multipart_uploads("bucket") == []


@pytest.mark.parametrize("protocol", ["memory", "s3"])
def test_a_small_file_whose_contents_break_off_is_not_left_behind(url, protocol):
    def contents():
        yield b"first half"
        raise KeyboardInterrupt

    place = Place.of(url.replace("s3", protocol, 1), "url")
    with pytest.raises(KeyboardInterrupt):
        place.create(contents())
    gc.collect()
    assert not place.exists()
