import errno
import io
import json
import multiprocessing
import os
import sys
import threading
import weakref

import pytest
import torch
from safetensors.torch import load_file

from stretto import Callback, CheckpointError, Checkpoints, StrettoError, storage
from stretto.checkpoint import staging
from stretto.reporting import files
from stretto.storage import Place
from tests.checkpoint.runs import after_step, assert_resumes, facts, folder, make_run, saved_steps, unbroken
from tests.support import Watch, assert_same_bits, batches


class Disk:
    """Records each operation that changes a file, and fails one of them: alone, or with all that follow it."""

    def __init__(self, patch, fail_at=None, for_good=False):
        self.operations, self._fail_at, self._for_good = [], fail_at, for_good
        disk = self

        class File(io.FileIO):
            def write(self, data):
                half = super().write(data[: len(data) // 2])
                disk.operate("write", self.name)
                return half + super().write(data[half:])

        def create(path, mode):
            self.operate("create", path)
            return File(path, mode)

        patch.setattr(storage, "open", create, raising=False)
        patch.setattr(os, "fsync", lambda descriptor: self.operate("fsync", descriptor))
        for name in ("mkdir", "remove", "unlink", "rmdir", "replace"):
            patch.setattr(os, name, self._watched(name, getattr(os, name)))

    def operate(self, name, path):
        number = len(self.operations)
        self.operations.append((name, os.fstat(path).st_ino if name == "fsync" else str(path)))
        if number == self._fail_at or (self._for_good and number > self._fail_at):
            raise OSError(errno.ENOSPC, "No space left on device")

    def _watched(self, name, operation):
        def watched(path, *arguments, **options):
            self.operate(name, path)
            return operation(path, *arguments, **options)

        return watched


@pytest.mark.parametrize("killed", [False, True], ids=["an error", "a kill, after which nothing reaches the disk"])
@pytest.mark.slow
def test_a_run_survives_the_failure_of_each_file_operation(tmp_path, monkeypatch, killed):
    unbroken(4)
    with monkeypatch.context() as patch:
        whole = Disk(patch)
        make_run(tmp_path / "whole", 4, keep=1).fit()
    assert len(whole.operations) > 60
    commits = [n for n, (name, path) in enumerate(whole.operations) if name == "remove" and "UNFINISHED" in path]
    assert len(commits) == 2

    for number, operation in enumerate(whole.operations):
        run_dir = tmp_path / str(number)
        with monkeypatch.context() as patch, pytest.raises(StrettoError, match="No space left"):
            Disk(patch, number, for_good=killed)
            make_run(run_dir, 4, keep=1).fit()
        assert assert_resumes(run_dir, 4, keep=1) == 2 * sum(commit < number for commit in commits), operation
        assert not list(run_dir.rglob("UNFINISHED")) + list(run_dir.rglob("*.tmp")), operation


def test_a_checkpoint_is_on_the_disk_before_an_older_one_is_touched(tmp_path, monkeypatch):
    make_run(tmp_path, 2, keep=1).fit()
    disk = Disk(monkeypatch)
    make_run(tmp_path, 4, keep=1).fit()
    new, operations = folder(tmp_path, 4), disk.operations
    manifest = operations.index(("create", str(new / "manifest.json")))
    commit = operations.index(("remove", str(new / "UNFINISHED")))
    deletion = next(n for n, (_, path) in enumerate(operations) if str(folder(tmp_path, 2)) in str(path))

    for path in {*new.iterdir(), new.parent, tmp_path / "metrics.jsonl"} - {new / "manifest.json"}:
        assert ("fsync", path.stat().st_ino) in operations[:manifest], path
    assert ("fsync", (new / "manifest.json").stat().st_ino) in operations[manifest:commit]
    assert ("fsync", new.stat().st_ino) in operations[commit:deletion]
    assert saved_steps(tmp_path) == [4]


def before_writing(monkeypatch, name, action):
    create = Place.create

    def patched(place, chunks):
        if name in place.path:
            action()
        create(place, chunks)

    monkeypatch.setattr(Place, "create", patched)


def test_a_full_disk_stops_training_at_the_next_step_and_spares_the_last_checkpoint(tmp_path, monkeypatch):
    def fail():
        raise OSError(errno.ENOSPC, "No space left on device")

    def await_writer(state):
        for thread in threading.enumerate():
            if thread.name == "stretto-checkpoint":
                thread.join()

    trainer = make_run(tmp_path, keep=1, callbacks=[after_step(5, await_writer)])
    with monkeypatch.context() as patch, pytest.raises(CheckpointError, match="step 4 could not be.*disk is full"):
        before_writing(patch, "04/training", fail)
        trainer.fit()
    assert (trainer.state.step, saved_steps(tmp_path), facts(tmp_path)["status"]) == (5, [2], "failed")

    trainer.fit()
    assert_same_bits(trainer.state.model, unbroken())


def test_a_disk_that_fills_in_a_metrics_line_is_a_checkpoint_error(tmp_path, monkeypatch):
    class Filling(io.FileIO):
        full = False

        def write(self, data):
            if self.full:
                raise OSError(errno.ENOSPC, "No space left on device")
            self.full = json.loads(bytes(data))["batch"] == 3
            return super().write(data[:9] if self.full else data)

    with monkeypatch.context() as patch, pytest.raises(CheckpointError, match="records can't be.*disk is full"):
        patch.setattr(files, "open", lambda path, mode: io.BufferedRandom(Filling(path, "a+")), raising=False)
        make_run(tmp_path).fit()
    assert not (tmp_path / "metrics.jsonl").read_text().endswith("\n")
    assert assert_resumes(tmp_path) == 2


def test_a_stalled_writer_records_the_values_at_the_time_of_the_save(tmp_path, monkeypatch):
    class Count(Callback):
        def __init__(self):
            self.tensor, self.steps = torch.zeros(()), []

        def batch_end(self, state, logger):
            self.tensor += 1
            self.steps.append(state.step)
            if state.step == 4:
                released.set()

        def state_dict(self):
            return {"tensor": self.tensor, "steps": self.steps}

    released = threading.Event()
    before_writing(monkeypatch, "02/UNFINISHED", released.wait)
    make_run(tmp_path, callbacks=[Count()]).fit()
    saved = folder(tmp_path, 2)
    assert_same_bits(load_file(saved / "weights-00000.safetensors"), unbroken(2))
    assert load_file(saved / "training-00000.safetensors")["callbacks/Count/tensor"] == 2
    assert json.loads((saved / "state.json").read_text())["training"]["callbacks"]["Count"]["steps"] == [1, 2]


def test_all_saves_share_one_copy_of_the_state_which_ends_with_fit(tmp_path, monkeypatch):
    blocks, allocate = [], staging._allocate

    def watched(size):
        blocks.append(weakref.ref(block := allocate(size)))
        return block

    monkeypatch.setattr(staging, "_allocate", watched)
    (trainer := make_run(tmp_path, every="1ba", keep=None)).fit()
    assert [block() for block in blocks] == [None] * 3  # The weights, the training state and the process's own.
    for step in range(1, trainer.state.step + 1):
        assert_same_bits(load_file(folder(tmp_path, step) / "weights-00000.safetensors"), unbroken(step))


def test_the_copy_grows_with_the_state():
    memory = staging.HostMemory()
    for length in (0, 3, 10**5, 7):
        tensors = {
            "flags": torch.ones(length, dtype=torch.bool),
            "numbers": torch.arange(length),
            "one": torch.ones(()),
        }
        assert_same_bits(memory.copy("part", tensors), tensors)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can keep memory out of a fork")
def test_a_forked_worker_does_not_inherit_the_copy():
    copy = staging.HostMemory().copy("part", {"seven": torch.tensor(7)})["seven"]
    worker = multiprocessing.get_context("fork").Process(target=lambda: sys.exit(copy.item()))
    worker.start()
    worker.join()
    assert (worker.exitcode, copy.item()) == (0, 7)


def test_leftovers_are_cleared_and_other_files_are_not(tmp_path):
    make_run(tmp_path, 2).fit()
    for step in (3, 5):
        folder(tmp_path, step).mkdir()
    (folder(tmp_path, 3) / "UNFINISHED").touch()
    (folder(tmp_path, 3) / "state.json").write_text("{")
    (tmp_path / "checkpoints" / "notes.txt").write_text("mine")
    assert assert_resumes(tmp_path, keep=1) == 2
    assert sorted(os.listdir(tmp_path / "checkpoints")) == ["ba000000000006", "notes.txt"]


@pytest.mark.parametrize(("keep", "expected"), [(1, [6]), (2, [4, 6]), (None, [2, 4, 6])])
def test_the_newest_are_kept(tmp_path, keep, expected):
    make_run(tmp_path, keep=keep).fit()
    assert saved_steps(tmp_path) == expected


@pytest.mark.parametrize("restart", [False, True])
@pytest.mark.parametrize(
    ("scores", "mode", "kept"),
    [
        ([0.1, 0.5, 0.6, 0.7], "min", [1, 4]),
        ([0.1, 0.9, 0.9, 0.7], "max", [2, 4]),
        ([float("nan"), 0.5, 0.4, 0.9], "min", [3, 4]),
    ],
)
@pytest.mark.usefixtures("no_trial_evaluation")
def test_the_best_is_kept_beside_the_newest(tmp_path, scores, mode, kept, restart):
    for steps in (2, 4) if restart else (4,):
        step = Watch("batch_end", lambda state: state.step)
        make_run(
            tmp_path,
            steps,
            checkpoints=Checkpoints(keep=1, best="eval/score", mode=mode),
            eval_dataloader=batches(1),
            eval_interval="1ba",
            metrics={"score": lambda outputs, targets, step=step: torch.tensor(scores[step.seen[-1] - 1])},
            callbacks=[step],
        ).fit()
    assert saved_steps(tmp_path) == kept
