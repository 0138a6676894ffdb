import socket
import subprocess
import sys
import time
import warnings

import optuna
import pytest

from stretto import Event
from stretto.loggers import MLflowLogger, mlflow_client, sender
from tests.loggers.trackers import mlflow_runs, read_mlflow
from tests.support import Watch, make_trainer

SERVER = """
import os, sys
from mlflow.server import ARTIFACT_ROOT_ENV_VAR, BACKEND_STORE_URI_ENV_VAR, app
from werkzeug.serving import make_server

os.environ.update({BACKEND_STORE_URI_ENV_VAR: sys.argv[1], ARTIFACT_ROOT_ENV_VAR: sys.argv[1]})
server = make_server("127.0.0.1", int(sys.argv[2]), app)
print("ready", flush=True)
server.serve_forever()
"""


@pytest.fixture
def start_server(tmp_path, port):
    """MLflow's own server, on loopback."""
    started = []

    def start():
        command = [sys.executable, "-c", SERVER, (tmp_path / "store").as_uri(), str(port)]
        started.append(subprocess.Popen(command, stdout=subprocess.PIPE, cwd=tmp_path))
        assert started[0].stdout.readline() == b"ready\n"

    yield start
    for server in started:
        with server:
            server.kill()


def fit(folder, uri, steps, *callbacks, timeout=120):
    logger = MLflowLogger("trials", tracking_uri=uri, tags={"team": 7}, timeout=timeout)
    arguments = {"max_duration": f"{steps}ba", "log_interval": "1ba", "run_dir": folder / "first try"}
    return make_trainer(callbacks=[logger, *callbacks], **arguments).fit()


def test_a_database_gets_the_name_tags_status_and_changed_settings(tmp_path):
    uri = f"sqlite:///{tmp_path}/mlflow.db"
    fit(tmp_path, uri, 4, Watch(Event.BATCH_END, lambda state: state.step == 2 and state.request_stop()))
    assert [run.info.status for run in mlflow_runs(uri)[1]] == ["KILLED"]
    fit(tmp_path, uri, 5)
    (run,) = mlflow_runs(uri)[1]
    assert (run.info.run_name, run.info.status, run.data.tags["team"]) == ("first try", "FINISHED", "7")
    assert (run.data.params["max_duration"], run.data.tags["changed.max_duration"]) == ("4ba", "5ba")
    assert run.data.params["optimizers.0.groups.0.lr"] == "0.01"
    assert read_mlflow(uri)[0].steps() == [1, 2, 3, 4, 5]


@pytest.mark.parametrize(
    "lines",
    [[(1, 400), (2, 400), (3, 400)], [(1, 5), (2, 2500), (3, 5)], [(1, 900), (1, 200)], [(1, 0)]],
    ids=["many lines", "a long line", "two lines for a batch", "no numbers"],
)
def test_the_mark_arrives_with_the_last_metric_that_it_covers(lines, tmp_path, monkeypatch):
    """A kill can come between any two requests, and the next fit sends only the batches after the mark."""
    from mlflow.store.tracking.file_store import FileStore

    run = mlflow_client._Run(tmp_path.as_uri(), "trials", {}, "identity", None, {})
    arrived, marks = [], []

    def log_batch(store, run_id, metrics, params, tags):
        arrived.extend(metric.step for metric in metrics)
        for tag in tags:
            marks.append(int(tag.value))
            assert arrived == [batch for batch, count in lines for _ in range(count) if batch <= marks[-1]]

    monkeypatch.setattr(FileStore, "log_batch", log_batch)
    run.send([(batch, {f"norm/{count}/{layer}": 1.0 for layer in range(count)}, 0.0) for batch, count in lines])
    assert marks[-1] == lines[-1][0]


def test_a_server_that_is_down_is_one_warning_and_gets_every_line_once_it_is_up(
    tmp_path, port, start_server, monkeypatch
):
    monkeypatch.setattr(sender, "_LONGEST_PAUSE", 0.05)
    uri = f"http://127.0.0.1:{port}"
    with pytest.warns(RuntimeWarning, match="MLflowLogger failed .*127.0.0.1"):
        assert fit(tmp_path, uri, 2).batch == 2

    def start_after_a_failure(state):
        if state.step == 4:
            while state.callbacks[0]._sender.problem is None:
                time.sleep(0.02)
            start_server()

    with warnings.catch_warnings(record=True, action="always") as caught:
        fit(tmp_path, uri, 6, Watch(Event.BATCH_END, start_after_a_failure))
    assert sum("MLflowLogger" in str(each.message) for each in caught) == 1
    assert [held.steps() for held in read_mlflow(uri)] == [[1, 2, 3, 4, 5, 6]]


@pytest.mark.slow
def test_a_server_that_never_answers_holds_neither_training_nor_its_end(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(120)
        asked = Watch(Event.BATCH_END, lambda state: state.step == 2 and listener.accept()[0])
        with pytest.warns(RuntimeWarning, match="was not done 0.1 seconds after the fit ended"):
            assert fit(tmp_path, f"http://127.0.0.1:{listener.getsockname()[1]}", 50, asked, timeout=0.1).batch == 50
        with asked.seen[1] as connection:
            connection.settimeout(30)
            assert connection.makefile("rb").read().startswith(b"GET ")  # It ends, so the client's process is gone.


def test_a_trial_that_optuna_prunes_did_not_fail(tmp_path):
    def prune(state):
        if state.step == 2:
            raise optuna.TrialPruned

    with pytest.raises(optuna.TrialPruned):
        fit(tmp_path, uri := (tmp_path / "store").as_uri(), 3, Watch(Event.BATCH_END, prune))
    assert [run.info.status for run in mlflow_runs(uri)[1]] == ["KILLED"]
