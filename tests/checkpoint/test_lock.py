import fcntl
import os
import signal
import subprocess
import sys
import time

import pytest

from stretto import Callback, CheckpointError, ConfigError
from stretto.checkpoint.lock import locked
from stretto.reporting.history import is_locked
from stretto.storage import Place
from tests.checkpoint.runs import after_step, assert_resumes, live_run, make_run, wait_for_saves


def test_a_second_run_in_this_process_is_refused_under_any_name(tmp_path):
    def intrude(state):
        with pytest.raises(CheckpointError, match="in use by another live run"):
            make_run(tmp_path / "link").fit()
        return "refused"

    (tmp_path / "link").symlink_to(tmp_path / "run")
    watch = after_step(1, intrude)
    assert_resumes(tmp_path / "run", callbacks=[watch])
    assert "refused" in watch.seen


def test_a_run_in_another_process_is_refused_until_it_is_killed(tmp_path):
    with live_run(tmp_path, pause_at=5) as (process, _, workers):
        with pytest.raises(CheckpointError, match="in use by another live run"):
            make_run(tmp_path).fit()
        assert len(workers) == 2
        for worker in workers:
            os.kill(worker, signal.SIGSTOP)  # So that they outlive it, with all that they inherited.
        process.kill()
        process.join()
        assert assert_resumes(tmp_path) in (2, 4)


def test_a_run_starts_while_inspect_is_looking_at_the_lock(tmp_path, monkeypatch):
    with open(tmp_path / ".lock", "w+") as looking:
        fcntl.flock(looking, fcntl.LOCK_SH)
        monkeypatch.setattr(time, "sleep", lambda seconds: looking.close())
        with locked(Place.of(tmp_path, "run_dir")):
            assert is_locked(Place.of(tmp_path, "run_dir"))
    assert is_locked(Place.of(tmp_path, "run_dir")) is False


def test_a_trainer_catches_up_with_one_that_ran_meanwhile(tmp_path):
    late = make_run(tmp_path, callbacks=[watch := after_step(1, lambda state: "started afresh")])
    make_run(tmp_path, 4).fit()
    late.fit()
    assert watch.seen == [None, None]


def test_a_run_dir_that_is_a_file_is_a_config_error(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(ConfigError, match="can't be written"):
        make_run(tmp_path / "file").fit()


@pytest.mark.parametrize(
    "meddle", [lambda lock: lock.read_bytes(), lambda lock: lock.unlink()], ids=["read", "deleted"]
)
def test_the_lock_outlasts_a_backup_or_a_cleaning(tmp_path, meddle):
    def probe(state):
        wait_for_saves()
        attempt = "import fcntl, sys; fcntl.flock(open(sys.argv[1], 'a'), fcntl.LOCK_EX | fcntl.LOCK_NB)"
        return subprocess.run([sys.executable, "-Sc", attempt, tmp_path / ".lock"], capture_output=True).stderr

    class Meddle(Callback):
        def fit_start(self, state, logger):
            meddle(tmp_path / ".lock")

    assert_resumes(tmp_path, callbacks=[Meddle(), watch := after_step(3, probe)])
    assert b"BlockingIOError" in watch.seen[2]


@pytest.mark.parametrize("replaced", [False, True])
def test_a_folder_that_is_moved_stops_the_run_and_nothing_is_written_at_its_old_path(tmp_path, replaced):
    def move(state):
        wait_for_saves()
        old.rename(new)
        if replaced:
            old.mkdir()

    old, new = tmp_path / "old", tmp_path / "new"
    with pytest.raises(CheckpointError, match="old' was moved or deleted"):
        make_run(old, callbacks=[after_step(3, move)]).fit()
    assert old.exists() == replaced and not list(old.glob("*"))
    assert assert_resumes(new) == 2
