"""Each hang lasts until it has been reported. A loaded machine may stall elsewhere too, which is ignored."""

import os
import signal
import sys
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import pytest
from torch.utils.data import Dataset

from stretto import Access, Checkpoints, ConfigError, Event, Loader
from stretto.run import stall
from stretto.storage import Place
from tests.checkpoint.test_remote import s3  # noqa: F401
from tests.processes import rank, run_on
from tests.support import Do, Watch, batches, make_trainer, samples


@contextmanager
def errors_in(file):
    """File descriptor 2, which workers share."""
    earlier, saved = sys.stderr, os.dup(2)
    with open(file, "a") as sys.stderr:
        os.dup2(sys.stderr.fileno(), 2)
        try:
            yield
        finally:
            sys.stderr = earlier
            os.dup2(saved, 2)
            os.close(saved)


def hang(file, words):
    deadline = time.monotonic() + 60
    while words not in file.read_text() and time.monotonic() < deadline:
        time.sleep(0.02)


@pytest.fixture
def file(tmp_path):
    return tmp_path / "errors"


def reports_with(words, text):
    return [report for report in text.split("Stall:") if words in report]


def report_of(file, words, **arguments):
    with errors_in(file):
        assert make_trainer(stall="1sec", **arguments).fit().batch == 4
    (report,) = reports_with(words, file.read_text())
    return report


class Hanging(Dataset):
    def __init__(self, file):
        self.file, self.rows = file, list(zip(*samples(), strict=True))

    def __len__(self):
        return 32

    def __getitem__(self, index):
        if index == 20:
            hang(self.file, "in __getitem__")
        return self.rows[index]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_hung_dataset_is_named_with_its_stack(file, workers):
    report = report_of(file, "in __getitem__", train_dataloader=Loader(Hanging(file), 8, num_workers=workers))
    assert "after step 2. The run is waiting for data from train_dataloader" in report


def test_a_hung_plug_in_is_named_once_however_long_it_hangs(file):
    def act(state):
        if state.step == 1:
            hang(file, "Sleeper")
            time.sleep(1.2)

    report = report_of(file, "Sleeper", algorithms=[Do(Event.BATCH_START, Access(), act, name="Sleeper")])
    assert f"waiting for the plug-in Sleeper, in BATCH_START, at {__file__}" in report


def test_a_hung_evaluator_is_named(file):
    report = report_of(file, "'slow'", evaluators={"slow": lambda model, state, logger: hang(file, "'slow'")})
    assert f"waiting for the evaluator 'slow', at {__file__}" in report


def test_a_hung_disk_is_named(file, tmp_path, monkeypatch):
    read, words = Path.read_bytes, f"waiting for the storage of '{file}'"
    monkeypatch.setattr(
        Path, "read_bytes", lambda path: hang(file, words) or read(path) if path == file else read(path)
    )
    reader = Watch(Event.FIT_START, lambda state: Place(str(file)).read())
    assert "after step 0." in report_of(file, words, callbacks=[reader])


def test_a_frozen_s3_server_is_named(file, s3, monkeypatch):  # noqa: F811
    from moto.moto_server.werkzeug_app import DomainDispatcherApplication

    answer, words = DomainDispatcherApplication.__call__, "waiting for a save to 's3://bucket/stalled/checkpoints'"

    def frozen(server, request, respond):
        if request["PATH_INFO"].endswith(".safetensors"):
            hang(file, words)
        return answer(server, request, respond)

    monkeypatch.setattr(DomainDispatcherApplication, "__call__", frozen)
    with errors_in(file):
        make_trainer(stall="1sec", run_dir="s3://bucket/stalled", checkpoints=Checkpoints(every="2ba")).fit()
    assert "Thread stretto-checkpoint" in reports_with(words, file.read_text())[0]


def freeze_the_second(folder):
    own, first = folder / str(rank()), folder / "0"

    def thaw():
        hang(first, "frozen")
        os.kill(ids[1], signal.SIGCONT)

    def freeze(state):
        if state.step == 2 and rank():
            os.kill(os.getpid(), signal.SIGSTOP)
        elif state.step == 2:
            threading.Thread(target=thaw).start()

    def busy_alone(model, state, logger):
        deadline = time.monotonic() + 1.5
        while rank() and time.monotonic() < deadline:
            model(inputs)

    inputs, _ = samples(4096)
    with errors_in(own):
        callbacks = [Watch(Event.BATCH_END, freeze)]
        trainer = make_trainer(stall="1sec", callbacks=callbacks, evaluators={"busy": busy_alone})
        ids = trainer._run.parallel.channel.gather(os.getpid())
        trainer.fit()
    return own.read_text()


def test_a_frozen_process_is_named_and_a_busy_one_is_not(tmp_path):
    first, second = run_on(2, freeze_the_second, tmp_path)
    (report,) = reports_with("after step 2.", first)
    assert "Process 0 is waiting for another process" in report and "Process 1 on" in report and "frozen" in report
    assert reports_with("after step 4.", first + second) == []


def test_evaluating_and_saving_count_as_advancing(tmp_path):
    seen = []
    trainer = make_trainer(run_dir=tmp_path, eval_dataloader=batches())
    trainer._run.plugins.fire = lambda event: seen.append((event, trainer._run.stall._counts()))
    trainer.fit()
    evaluated = [counts for event, counts in seen if event is Event.EVAL_BATCH_END]
    assert len(set(evaluated)) == 4 and seen[-1][1] > evaluated[-1]


def calls_in_fit(steps, **arguments):
    trainer, calls = make_trainer(train_dataloader=batches(steps), **arguments), []
    sys.setprofile(lambda frame, event, _: calls.append(frame.f_code.co_filename == stall.__file__))
    try:
        trainer.fit()
    finally:
        sys.setprofile(None)
    return sum(calls)


def test_a_step_runs_none_of_its_code():
    assert calls_in_fit(2) == calls_in_fit(20) > 0


@pytest.mark.parametrize(("limit", "threads"), [("10min", 1), (None, 0)])
def test_none_starts_no_thread_and_none_outlives_the_fit(limit, threads):
    def watchers(*_):
        return sum(thread.name == "stretto-stall" for thread in threading.enumerate())

    make_trainer(stall=limit, callbacks=[watch := Watch(Event.BATCH_END, watchers)]).fit()
    assert (set(watch.seen), watchers()) == ({threads}, 0)


@pytest.mark.parametrize("limit", ["10ba", 600, False, "0sec"])
def test_it_takes_only_a_clock_time(limit):
    with pytest.raises(ConfigError, match='Write stall="10min", or None'):
        make_trainer(stall=limit)
