import json
import pickle
import random
import shutil
from pathlib import Path

import pytest
import torch

from stretto import CheckpointError, Checkpoints
from stretto.checkpoint.manifest import DamagedError, Manifest
from tests.checkpoint.runs import assert_resumes, flip, folder, forge, make_run, saved_steps, signed

FILES = [
    "manifest.json",
    "process-00000.json",
    "process-00000.safetensors",
    "state.json",
    "training-00000.safetensors",
    "weights-00000.safetensors",
]
DAMAGE = {
    "a flipped bit": lambda path: path.write_bytes(flip(path.read_bytes(), path.stat().st_size - 5)),
    "cut short": lambda path: path.write_bytes(path.read_bytes()[:-9]),
    "empty": lambda path: path.write_bytes(b""),
    "missing": Path.unlink,
}
ENTRY = {"bytes": 0, "sha256": "0" * 64}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    run_dir = tmp_path_factory.mktemp("original")
    make_run(run_dir, 4).fit()
    assert sorted(path.name for path in folder(run_dir, 4).iterdir()) == FILES
    return run_dir


@pytest.fixture
def run_dir(original, tmp_path):
    return shutil.copytree(original, tmp_path / "run")


@pytest.fixture
def content(original):
    return json.loads((folder(original, 4) / "manifest.json").read_text())


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("name", FILES)
def test_a_damaged_checkpoint_is_named_and_set_aside(run_dir, name, damage):
    DAMAGE[damage](folder(run_dir, 4) / name)
    with pytest.warns(RuntimeWarning, match=f"ba000000000004 is damaged: .*{name.removesuffix('.json')}"):
        assert assert_resumes(run_dir) == 2
    assert [path.name for path in (run_dir / "damaged").iterdir()] == ["ba000000000004"]
    assert saved_steps(run_dir) == [2, 4, 6]


def test_when_none_verifies_the_run_never_starts_afresh(run_dir):
    DAMAGE["missing"](folder(run_dir, 2) / "manifest.json")
    DAMAGE["a flipped bit"](folder(run_dir, 4) / "state.json")
    for _ in range(2):
        with pytest.raises(CheckpointError, match="(?s)No checkpoint.*04: state.json fails.*02: it has no manifest"):
            make_run(run_dir)


def test_a_checkpoint_that_is_out_of_reach_is_not_taken_for_damaged(run_dir, monkeypatch):
    def fail(*arguments):
        raise OSError("Stale file handle")

    with monkeypatch.context() as patch, pytest.raises(CheckpointError, match="can't be read: Stale file handle"):
        patch.setattr("hashlib.file_digest", fail)
        make_run(run_dir)
    assert assert_resumes(run_dir) == 4


@pytest.mark.parametrize("argument", ["start_from", "weights_from"])
def test_a_damaged_starting_point_is_refused(run_dir, tmp_path, argument):
    DAMAGE["a flipped bit"](folder(run_dir, 4) / "weights-00000.safetensors")
    with pytest.raises(CheckpointError, match=f"{argument}=.* is damaged"):
        make_run(tmp_path / "new", checkpoints=Checkpoints(**{argument: folder(run_dir, 4)}))


@pytest.mark.parametrize("write", [signed, lambda content: json.dumps(content).encode()])
def test_a_newer_format_says_to_upgrade_and_stays_in_place(run_dir, content, write):
    (folder(run_dir, 4) / "manifest.json").write_bytes(write(content | {"format": 99}))
    with pytest.raises(CheckpointError, match="format 99.*Upgrade"):
        make_run(run_dir)
    assert saved_steps(run_dir) == [2, 4]


def test_every_flipped_bit_of_a_manifest_is_damage(original):
    data = (folder(original, 4) / "manifest.json").read_bytes()
    assert Manifest.from_bytes(data, "").batch == 4
    for position in range(len(data)):
        for bit in range(8):
            with pytest.raises(DamagedError):
                Manifest.from_bytes(flip(data, position, bit), "")


@pytest.mark.parametrize(
    "data",
    [
        b"[]",
        b"\xff\xfe\x00",
        b"[" * 10**6,
        b'{"format":' * 10**5,
        b'{"format":1' + b"0" * 10**6 + b"}",
        b'{"format":1}',
    ],
    ids=range(6),
)
def test_a_malformed_manifest_is_damage(data):
    with pytest.raises(DamagedError):
        Manifest.from_bytes(data, "")


@pytest.mark.parametrize(
    "change", [{"processes": 0}, {"processes": 10**30}, {"batch": -1}, {"metrics": {"loss": float("nan")}}, {"more": 1}]
)
def test_a_true_checksum_does_not_excuse_an_absurd_field(content, change):
    with pytest.raises(DamagedError):
        Manifest.from_bytes(signed(content | change), "")


@pytest.mark.parametrize(
    "name",
    ["../state.json", "/state.json", "a/b.json", "..\\a.json", "a\0.json", "a.pkl", "a" * 999 + ".json"],
    ids=range(7),
)
def test_a_manifest_may_not_point_outside_its_folder(content, name):
    with pytest.raises(DamagedError, match="points outside its folder"):
        Manifest.from_bytes(signed(content | {"files": content["files"] | {name: ENTRY}}), "")


def test_a_link_may_not_point_outside_the_folder(run_dir):
    path = folder(run_dir, 4) / "state.json"
    path.symlink_to(path.rename(run_dir / "outside.json"))
    with pytest.warns(RuntimeWarning, match="points outside"):
        assert assert_resumes(run_dir) == 2


def test_a_huge_manifest_is_refused_unread(run_dir):
    with (folder(run_dir, 4) / "manifest.json").open("r+b") as file:
        file.truncate(2**36)  # Sparse, so it takes no space.
    with pytest.warns(RuntimeWarning, match="the limit is"):
        assert assert_resumes(run_dir) == 2
    shutil.rmtree(run_dir / "damaged")


def test_a_fuzzed_manifest_is_read_faithfully_or_refused(content):
    values = [None, True, -1, 0, 1, 2, 10**40, 0.5, float("inf"), "", "..", [], [[]], {}, {"a": {}}, ENTRY]
    draw, refused = random.Random(0), 0
    for _ in range(2000):
        node = mutant = json.loads(json.dumps(content))
        while isinstance(node[key := draw.choice(list(node))], dict) and node[key] and draw.random() < 0.7:
            node = node[key]
        node[key] = draw.choice(values)
        if draw.random() < 0.2:
            del node[key]
        try:
            assert Manifest.from_bytes(signed(mutant), "").files == mutant["files"]
        except CheckpointError:
            refused += 1
    assert 1000 < refused < 2000


@pytest.mark.parametrize("data", [b"{", b"7", b"{}", b"[" * 10**5, pickle.dumps({})], ids=range(5))
@pytest.mark.parametrize("name", ["state.json", "weights-00000.safetensors"])
def test_nonsense_under_a_true_checksum_is_a_checkpoint_error(run_dir, name, data):
    forge(folder(run_dir, 4), name, data)
    with pytest.raises(CheckpointError, match="malformed|damaged"):
        make_run(run_dir)


def test_an_unknown_type_is_refused(run_dir):
    state = json.loads((folder(run_dir, 4) / "state.json").read_text())
    state["training"]["callbacks"] = {"Mine": {"$": "fractions.Fraction", "value": 1}}
    forge(folder(run_dir, 4), "state.json", json.dumps(state).encode())
    with pytest.raises(CheckpointError, match="unknown type 'fractions.Fraction' at callbacks/Mine"):
        make_run(run_dir)


def test_resuming_unpickles_nothing(run_dir, monkeypatch):
    for module, name in [(pickle, "load"), (pickle, "loads"), (pickle, "Unpickler"), (torch, "load")]:
        monkeypatch.setattr(module, name, lambda *arguments, **options: pytest.fail("something was unpickled"))
    assert assert_resumes(run_dir) == 4


def test_damaged_facts_do_not_stand_in_the_way(run_dir):
    (run_dir / "run.json").write_text('{"status": ')
    assert assert_resumes(run_dir) == 4
