import threading
import time
from pathlib import Path

import fsspec
import pytest

from stretto import Event
from stretto.loggers import CSVLogger, TensorBoardLogger, csv_file, sender
from tests.loggers.trackers import read_csv, read_tensorboard
from tests.support import Watch, make_trainer


def fit(steps, *callbacks, **arguments):
    make_trainer(max_duration=f"{steps}ba", log_interval="1ba", callbacks=callbacks, **arguments).fit()


def test_a_remote_run_is_logged_and_continued(tmp_path):
    url = f"memory://{tmp_path.name}"
    for steps in (2, 4):
        fit(steps, CSVLogger(), TensorBoardLogger(), run_dir=url)
    fsspec.filesystem("memory").get(url, str(tmp_path / "copy"), recursive=True)
    assert read_csv(tmp_path / "copy" / "metrics.csv").steps() == [1, 2, 3, 4]
    assert read_tensorboard(tmp_path / "copy" / "tensorboard").steps() == [1, 2, 3, 4]


def test_a_row_that_a_kill_cut_short_is_written_again(tmp_path):
    fit(3, CSVLogger(), run_dir=tmp_path)
    whole = (tmp_path / "metrics.csv").read_bytes()
    (tmp_path / "metrics.csv").write_bytes(whole[:-20])
    fit(4, CSVLogger(), run_dir=tmp_path)
    assert (tmp_path / "metrics.csv").read_bytes().startswith(whole)
    assert read_csv(tmp_path / "metrics.csv").steps() == [1, 2, 3, 4]


def test_rows_are_appended_while_the_run_goes_on(tmp_path, monkeypatch):
    monkeypatch.setattr(sender, "_LONGEST_PAUSE", 0.01)
    path = tmp_path / "log.csv"

    def wait_for_the_last_row(state):
        while state.step > 1 and not (path.exists() and path.read_bytes().count(b"\n") == state.step):
            time.sleep(0.01)

    fit(4, CSVLogger(path), Watch(Event.BATCH_END, wait_for_the_last_row))
    assert read_csv(path).steps() == [1, 2, 3, 4]


@pytest.mark.parametrize("has_run_dir", [True, False])
def test_a_stalled_disk_never_holds_training_and_a_full_queue_is_made_up_from_the_log(
    has_run_dir, tmp_path, monkeypatch, recwarn
):
    ended, really_open = threading.Event(), csv_file._Table.open
    monkeypatch.setattr(sender, "_MOST_WAITING", 3)
    monkeypatch.setattr(csv_file._Table, "open", lambda *arguments: ended.wait() and really_open(*arguments))
    release = Watch(Event.FIT_END, lambda state: ended.set())
    fit(8, CSVLogger(tmp_path / "log.csv"), release, run_dir=tmp_path / "run" if has_run_dir else None)
    assert read_csv(tmp_path / "log.csv").steps() == list(range(1 if has_run_dir else 6, 9))
    assert ["more than 3 lines behind" in str(each.message) for each in recwarn] == [True] * (not has_run_dir)


@pytest.mark.parametrize("logger", [CSVLogger, TensorBoardLogger])
def test_a_place_that_cannot_be_written_is_one_warning(logger):
    with pytest.warns(RuntimeWarning, match=f"{logger.__name__} failed .*test_files.py") as caught:
        fit(4, logger(Path(__file__) / "under" / "a file"))
    assert len([each for each in caught if each.category is RuntimeWarning]) == 1


@pytest.mark.parametrize("contents", [b"name,score\nbaseline,0.91\n", b"\xff\xfe\0binary"])
@pytest.mark.parametrize("on_resume", [False, True])
def test_a_file_that_the_user_had_at_the_path_is_kept(contents, on_resume, tmp_path):
    if on_resume:
        fit(2, CSVLogger(tmp_path / "other.csv"), run_dir=tmp_path / "run")
    for name in ("results.csv", "results.1.csv", "results.csv.tmp"):
        (tmp_path / name).write_bytes(contents + name.encode())
    with pytest.warns(UserWarning, match="renamed it 'results.2.csv'"):
        fit(3, CSVLogger(tmp_path / "results.csv"), run_dir=tmp_path / "run")
    fit(4, CSVLogger(tmp_path / "results.csv"), run_dir=tmp_path / "run")
    assert read_csv(tmp_path / "results.csv").steps() == [1, 2, 3, 4]
    assert (tmp_path / "results.2.csv").read_bytes() == contents + b"results.csv"
    for name in ("results.1.csv", "results.csv.tmp"):
        assert (tmp_path / name).read_bytes() == contents + name.encode()
    assert not (tmp_path / "results.3.csv").exists()


def test_two_runs_that_take_turns_at_one_path_lose_no_rows(tmp_path):
    path = tmp_path / "log.csv"
    fit(2, CSVLogger(path), run_dir=tmp_path / "first")
    for steps, name in ((5, "second"), (3, "first")):
        with pytest.warns(UserWarning, match="that this run didn't write"):
            fit(steps, CSVLogger(path), run_dir=tmp_path / name)
    lengths = [len(read_csv(tmp_path / name).steps()) for name in ("log.1.csv", "log.2.csv", "log.csv")]
    assert lengths == [2, 5, 3]
