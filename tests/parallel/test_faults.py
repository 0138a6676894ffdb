"""When one process fails, the others end, and the job can carry on."""

import json
import os
import signal
import subprocess
import sys
import threading
from functools import cache
from pathlib import Path

import pytest
import torch.distributed as dist
from safetensors.torch import load_file
from torch.utils.data import TensorDataset

from stretto import Callback, CheckpointError, Checkpoints, DataError, Event, Loader, StrettoError
from stretto.parallel import DDP, FSDP
from stretto.storage import Place
from tests.checkpoint.runs import wait_for_saves
from tests.parallel.workloads import each_strategy, fitted
from tests.processes import Died, outcomes_on, rank, run_on
from tests.support import Watch, assert_same_bits, make_trainer, metrics_lines, mlp, samples

ROOT = Path(__file__).parents[2]


def build(parallel, folder=None, callbacks=()):
    return make_trainer(
        mlp(dropout=0.3),
        train_dataloader=Loader(TensorDataset(*samples(32)), 8, shuffle=True),
        eval_dataloader=Loader(TensorDataset(*samples(8)), 4),
        max_duration="2ep",
        log_interval="1ba",
        callbacks=callbacks,
        parallel=parallel,
        run_dir=folder,
        checkpoints=folder and Checkpoints(every="2ba"),
    )


def strike(fault):
    if fault == signal.SIGKILL:
        wait_for_saves()  # So that it is certain which checkpoints there are.
    if fault == "raise":
        raise KeyError("the original error")
    os.kill(os.getpid(), fault)


def train(parallel, folder=None, fault=None, victim=1, event=Event.AFTER_FORWARD, step=4):
    watch = Watch(event, lambda state: fault and rank() == victim and state.step == step and strike(fault))
    return fitted(build(parallel, folder, watch))


@cache
def unbroken(parallel):
    return run_on(2, train, parallel)


def saved_steps(folder):
    """A save that a kill cut short may have half a manifest."""
    whole = [
        path for path in sorted(folder.glob("checkpoints/*/manifest.json")) if not path.with_name("UNFINISHED").exists()
    ]
    return [json.loads(path.read_text())["batch"] for path in whole]


@each_strategy
@pytest.mark.parametrize(("victim", "event"), [(0, Event.AFTER_FORWARD), (2, Event.EVAL_BATCH_END)])
def test_every_process_reports_the_original_error(parallel, victim, event, tmp_path):
    outcomes = outcomes_on(3, train, parallel, tmp_path, "raise", victim, event)
    assert isinstance(outcomes.pop(victim), KeyError)
    for error in outcomes:
        assert isinstance(error, StrettoError)
        assert f"Process {victim} failed" in str(error)
        assert "the original error" in str(error)


@pytest.mark.parametrize(("parallel", "victim"), [("ddp", 1), ("fsdp", 0)])
def test_after_a_kill_the_others_end_and_the_job_resumes_to_the_same_bits(parallel, victim, tmp_path):
    outcomes = outcomes_on(2, train, parallel, tmp_path, signal.SIGKILL, victim)
    assert outcomes[victim] == Died(-signal.SIGKILL)
    assert isinstance(outcomes[1 - victim], StrettoError)
    assert f"lost touch with process {victim} on" in str(outcomes[1 - victim])
    assert saved_steps(tmp_path)[0] == 2
    assert_same_bits(run_on(2, train, parallel, tmp_path), unbroken(parallel))
    assert [line["batch"] for line in metrics_lines(tmp_path)] == list(range(1, 9))


def go_silent(options):
    build(options, callbacks=Watch(Event.AFTER_FORWARD, lambda state: rank() and threading.Event().wait())).fit()


@pytest.mark.parametrize("kind", [DDP, FSDP])
def test_a_silent_process_is_given_up_on_after_the_timeout(kind):
    with pytest.raises(StrettoError, match=r"process 1 on .* silent for 3 seconds"):
        run_on(2, go_silent, kind(timeout="3sec"))


def catch_one_error_then_die():
    trainer = build("ddp", callbacks=Watch(Event.BATCH_END, lambda state: rank() and strike(signal.SIGKILL)))
    with pytest.raises(DataError):
        trainer.evaluate([])
    dist.barrier()
    trainer.fit()


def test_an_error_that_the_script_caught_is_not_blamed_for_a_later_death():
    assert "lost touch" in str(outcomes_on(2, catch_one_error_then_die)[0])


@pytest.mark.parametrize(("parallel", "number"), [("ddp", signal.SIGINT), ("fsdp", signal.SIGTERM)])
def test_a_signal_to_one_process_stops_all_at_the_same_step_with_a_checkpoint(parallel, number, tmp_path):
    outcomes = outcomes_on(2, train, parallel, tmp_path, number, 1, Event.AFTER_FORWARD, 2)
    expected = (SystemExit, (143,)) if number == signal.SIGTERM else (KeyboardInterrupt, ())
    assert [(type(each), each.args) for each in outcomes] == [expected] * 2
    assert saved_steps(tmp_path) == [2, 3]
    assert_same_bits(run_on(2, train, parallel, tmp_path), unbroken(parallel))


def fill_one_disk(folder):
    def refuse(place, chunks):
        raise OSError(28, "No space left on device")

    def fill(state):
        if rank() == 1 and state.step == 4:
            wait_for_saves()
            Place.create = refuse

    build("fsdp", folder, Watch(Event.BATCH_END, fill)).fit()


def test_a_shard_that_cannot_be_written_fails_the_save_everywhere(tmp_path):
    outcomes = outcomes_on(2, fill_one_disk, tmp_path)
    assert any(isinstance(error, CheckpointError) for error in outcomes)
    assert all("disk is full" in str(error) for error in outcomes)
    assert saved_steps(tmp_path) == [2]


class DieOnce(Callback):
    def batch_end(self, state, logger):
        if rank() == 1 and state.step == 5 and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            wait_for_saves()
            strike(signal.SIGKILL)


def test_torchrun_restarts_a_job_that_then_carries_on_from_its_last_checkpoint(tmp_path, port):
    launch = ["--nproc-per-node=2", "--max-restarts=1", "--master-addr=127.0.0.1", f"--master-port={port}"]
    command = [sys.executable, "-m", "torch.distributed.run", *launch, "-m", "tests.parallel.test_faults", tmp_path]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    with subprocess.Popen(command, cwd=ROOT, env=environment, stderr=subprocess.PIPE, text=True) as agent:
        try:
            _, errors = agent.communicate(timeout=180)
        finally:
            agent.terminate()  # It passes the signal on to its workers.
    assert agent.returncode == 0, errors
    assert [each["batch"] for each in json.loads((tmp_path / "run" / "run.json").read_text())["resumes"]] == [4]
    assert_same_bits(load_file(tmp_path / "model.safetensors"), unbroken("fsdp")[0])


if __name__ == "__main__":
    trainer = build("fsdp", Path(sys.argv[1]) / "run", DieOnce())
    trainer.fit()
    trainer.export(Path(sys.argv[1]) / "model.safetensors")
