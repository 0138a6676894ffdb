import threading
from datetime import timedelta

import pytest

from stretto import Event
from stretto.cli.report.runs import read_runs
from stretto.cli.run_folder import RunFolder
from stretto.reporting import files, history
from stretto.storage import Place
from tests.support import Watch, make_trainer


def statuses(run_dir):
    return {RunFolder(run_dir).facts()["status"], read_runs([run_dir])[0].status}


@pytest.mark.parametrize("remote", [False, True])
def test_a_run_is_running_while_it_lives_and_killed_once_it_is_gone(tmp_path, monkeypatch, remote):
    run_dir = f"memory://{tmp_path.name}/run" if remote else str(tmp_path)
    facts = Place.of(run_dir, "run_dir") / "run.json"
    watch = Watch(Event.BATCH_END, lambda state: (statuses(run_dir), facts.read()))
    make_trainer(callbacks=[watch], run_dir=run_dir, max_duration="1ba").fit()
    ((while_alive, last_word),) = watch.seen
    assert (while_alive, statuses(run_dir)) == ({"running"}, {"finished"})
    facts.replace(last_word)
    assert statuses(run_dir) == {"running" if remote else "killed"}
    monkeypatch.setattr(history, "_LONGEST_SILENCE", timedelta(0))
    assert statuses(run_dir) == {"killed"}


def test_the_heartbeat_goes_on_during_a_long_step_and_ends_with_the_fit(tmp_path, monkeypatch):
    run_dir, now, beats = f"memory://{tmp_path.name}/run", files._now, threading.Semaphore(0)
    monkeypatch.setattr(files, "_SECONDS_BETWEEN_BEATS", 0.01)
    monkeypatch.setattr(files, "_now", lambda: "2000-01-01T00:00:00+00:00")

    def long_step(state):
        before = statuses(run_dir)
        monkeypatch.setattr(files, "_now", lambda: beats.release() or now())
        assert beats.acquire(timeout=60) and beats.acquire(timeout=60)  # By the second, the first is written.
        return before, statuses(run_dir)

    watch = Watch(Event.BATCH_START, long_step)
    make_trainer(callbacks=[watch], run_dir=run_dir, max_duration="1ba").fit()
    assert watch.seen == [({"killed"}, {"running"})]
    assert "stretto-heartbeat" not in [thread.name for thread in threading.enumerate()]
