"""A run deletes only what it wrote and has superseded, and its readers put up with that."""

import shutil
import warnings

import pytest
from safetensors.torch import load_file

from stretto import Checkpoints
from stretto.checkpoint.manifest import Manifest
from stretto.checkpoint.reader import open_checkpoint
from stretto.cli.export import export
from stretto.cli.run_folder import RunFolder
from stretto.parallel import Channel
from stretto.storage import Place
from tests.checkpoint.runs import after_step, assert_resumes, folder, make_run, saved_steps, unbroken, wait_for_saves
from tests.support import Watch, assert_same_bits, batches


def contents(path):
    return {file.name: file.read_bytes() for file in path.iterdir()}


def test_a_linked_checkpoint_is_resumed_from_and_its_target_is_left_alone(tmp_path):
    make_run(tmp_path / "a", 2).fit()
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    shutil.rmtree(link := folder(tmp_path / "b", 2))
    link.symlink_to(target := folder(tmp_path / "a", 2))
    before = contents(target)
    with pytest.warns(RuntimeWarning, match="The link .*02' .* moved to .*set-aside"):
        assert assert_resumes(tmp_path / "b", keep=1) == 2
    assert contents(target) == before and saved_steps(tmp_path / "b") == [6]


def test_a_link_to_an_unfinished_checkpoint_is_not_cleared_through(tmp_path):
    make_run(tmp_path / "run", 2).fit()
    (target := tmp_path / "theirs").mkdir()
    for name in ("UNFINISHED", "state.json"):
        (target / name).touch()
    folder(tmp_path / "run", 3).symlink_to(target)
    with pytest.warns(RuntimeWarning, match="03 is damaged"):
        assert assert_resumes(tmp_path / "run") == 2
    assert contents(target).keys() == {"UNFINISHED", "state.json"}


def test_a_file_that_was_put_in_a_checkpoint_outlives_it(tmp_path):
    make_run(tmp_path, 2).fit()
    (folder(tmp_path, 2) / "model.safetensors").write_bytes(b"mine")
    with pytest.warns(RuntimeWarning, match="model.safetensors' is no part of its checkpoint"):
        assert_resumes(tmp_path, keep=1)
    assert contents(tmp_path / "set-aside" / "ba000000000002") == {"model.safetensors": b"mine"}


def test_an_old_checkpoint_whose_manifest_is_damaged_is_set_aside_and_not_pruned(tmp_path):
    make_run(tmp_path, 4).fit()
    (folder(tmp_path, 2) / "manifest.json").write_text("{")
    before = contents(folder(tmp_path, 2))
    with pytest.warns(RuntimeWarning, match="02 is damaged"):
        assert_resumes(tmp_path, keep=1)
    assert contents(tmp_path / "damaged" / "ba000000000002") == before


def test_a_later_checkpoint_that_is_copied_in_does_not_displace_the_runs_own(tmp_path):
    make_run(tmp_path / "a", 8).fit()
    copy = after_step(3, lambda state: shutil.copytree(folder(tmp_path / "a", 8), folder(tmp_path / "b", 8)))
    make_run(tmp_path / "b", keep=1, callbacks=[copy]).fit()
    assert saved_steps(tmp_path / "b") == [6, 8]


@pytest.mark.parametrize(("step", "saved"), [(2, False), (4, True)])
def test_a_run_with_no_checkpoint_keeps_its_earlier_log_and_warns_if_it_had_one(tmp_path, step, saved):
    with pytest.raises(ZeroDivisionError):
        make_run(tmp_path, callbacks=[after_step(step, lambda state: 1 / 0)]).fit()
    log = (tmp_path / "metrics.jsonl").read_bytes()
    shutil.rmtree(tmp_path / "checkpoints", ignore_errors=True)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert assert_resumes(tmp_path) == 0
    assert any("are gone" in str(each.message) for each in caught) == saved
    assert log and (tmp_path / "set-aside" / "attempt" / "metrics.jsonl").read_bytes() == log


def test_an_open_checkpoint_outlasts_its_deletion(tmp_path):
    make_run(tmp_path, 2).fit()
    with open_checkpoint(Place.of(folder(tmp_path, 2), ""), Channel()) as checkpoint:
        shutil.rmtree(folder(tmp_path, 2))
        assert_same_bits(checkpoint.read("weights"), unbroken(2))
        assert "randomness" in checkpoint.read_own(0)


@pytest.mark.parametrize("reader", ["start_from", "weights_from", "export", "inspect"])
def test_a_reader_turns_to_the_checkpoint_that_superseded_its_own(tmp_path, monkeypatch, capsys, reader):
    def pruned_meanwhile(manifest, local, names):
        monkeypatch.undo()
        live.fit()
        manifest.verify(local, names)

    make_run(run_dir := tmp_path / "run", 2).fit()
    live = make_run(run_dir, 4, keep=1)
    monkeypatch.setattr(Manifest, "verify", pruned_meanwhile)
    if reader == "inspect":
        assert [(each.name, each.problem) for each in RunFolder(str(run_dir)).checkpoints()] == [
            ("ba000000000004", None)
        ]
    elif reader == "export":
        export(str(run_dir), str(tmp_path / "out.safetensors"))
        assert_same_bits(load_file(tmp_path / "out.safetensors"), unbroken(4))
        assert "damaged" not in capsys.readouterr().err
    else:
        assert_same_bits(make_run(None, checkpoints=Checkpoints(**{reader: run_dir})).state.model, unbroken(4))


def test_a_save_reads_no_more_for_the_checkpoints_before_it(tmp_path, monkeypatch):
    def count(state):
        wait_for_saves()
        return len(reads)

    def counted(method):
        return lambda place: reads.append(place) or method(place)

    reads = []
    for name in ("names", "read"):
        monkeypatch.setattr(Place, name, counted(getattr(Place, name)))
    watch = Watch("batch_start", count)
    policy = Checkpoints(every="1ba", keep=100, best="eval/loss")
    make_run(tmp_path, 10, checkpoints=policy, eval_dataloader=batches(1), eval_interval="1ba", callbacks=[watch]).fit()
    assert len(saved_steps(tmp_path)) == 10 and watch.seen[-1] == watch.seen[1]
