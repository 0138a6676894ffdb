"""Each test changes one line of Stretto and expects the simulator to object. Its control runs the line as it is."""

import inspect
import pkgutil
import subprocess
import sys
import textwrap
from datetime import timedelta
from pathlib import Path

import pytest
import torch
from torch import nn

from stretto import Event
from stretto.data.batch import Upload
from stretto.parallel import replicated
from stretto.parallel.strategy import Grouped
from stretto.step.step import Step
from tests import simulator
from tests.gpu import GPU, needs_simulator
from tests.processes import run_on
from tests.simulator import faults, steps
from tests.support import Watch, batches, make_trainer


def rewrite(monkeypatch, owner, name, old, new):
    """Replace some text in the source of a method."""
    method = getattr(owner, name)
    source, defined = textwrap.dedent(inspect.getsource(method)), {}
    assert source.count(old) == 1
    lines_before = "\n" * (method.__code__.co_firstlineno - 1)
    exec(compile(lines_before + source.replace(old, new), inspect.getfile(method), "exec"), method.__globals__, defined)
    monkeypatch.setattr(owner, name, defined[name])


def faults_in_fit(model=None, **arguments):
    make_trainer(model, device=GPU, **{"max_duration": "6ba"} | arguments).fit()
    return faults.take()


def faults_on_large_batches():
    """Batches of a megabyte are copied on a stream of their own."""
    data = [(torch.ones(32, 8192), torch.zeros(32, dtype=torch.long))] * 6
    return faults_in_fit(nn.Linear(8192, 3), train_dataloader=data)


@needs_simulator
def test_a_removed_record_stream_is_caught(monkeypatch):
    assert faults_on_large_batches() == []
    rewrite(monkeypatch, Upload, "__call__", "copied.record_stream(main)", "pass")
    found = faults_on_large_batches()
    assert found and all("at batch.py" in fault and "freed without record_stream" in fault for fault in found)


@needs_simulator
def test_a_removed_wait_stream_is_caught(monkeypatch):
    assert faults_on_large_batches() == []
    rewrite(monkeypatch, Upload, "__call__", "main.wait_stream(stream)", "pass")
    found = faults_on_large_batches()
    assert found and all("does not wait for copy_ at batch.py" in fault for fault in found)


@needs_simulator
def test_a_batch_that_is_left_on_the_host_is_caught(monkeypatch):
    assert faults_in_fit() == []
    rewrite(monkeypatch, Upload, "__call__", "return move(batch, device)", "return batch")
    with pytest.raises(RuntimeError, match="Expected all tensors to be on the same device"):
        faults_in_fit()
    found = faults.take()
    assert found and all(fault.startswith("mixed devices: addmm") for fault in found)


@needs_simulator
@pytest.mark.parametrize("replay", [False, True])
def test_an_added_item_is_caught(replay, monkeypatch):
    assert faults_in_fit(replay=replay) == []
    rewrite(monkeypatch, Step, "learn", "return losses", "found_inf.item(); return losses")
    (fault,) = faults_in_fit(replay=replay)
    assert fault.startswith("the host waits for the device in an ordinary step, at step.py")
    assert faults_in_fit(replay=replay, max_duration=f"{steps.FIRST_STEPS}ba") == []


@needs_simulator
def test_a_wait_in_a_backward_hook_is_caught():
    model = nn.Linear(6, 3)
    model.weight.register_hook(lambda gradient: gradient * gradient.norm().item())
    (fault,) = faults_in_fit(model)
    assert "the host waits" in fault and "at test_simulator_faults.py" in fault


@needs_simulator
def test_a_wait_between_steps_is_caught_unless_it_is_for_work_that_fell_due(tmp_path):
    due = {"eval_dataloader": batches(1), "eval_interval": "5ba", "log_interval": "1ba", "run_dir": tmp_path}
    assert faults_in_fit(**due) == []
    (fault,) = faults_in_fit(callbacks=Watch(Event.BATCH_END, lambda state: state.loss.item()))
    assert "the host waits" in fault


def faults_under_ddp(*change):
    with pytest.MonkeyPatch.context() as monkeypatch:
        if change:
            rewrite(monkeypatch, *change)
        return faults_in_fit(parallel="ddp")


@needs_simulator
def test_gradients_that_are_used_before_their_collective_is_waited_for_are_caught():
    assert run_on(2, faults_under_ddp, backend=None) == [[], []]
    for found in run_on(2, faults_under_ddp, replicated._Bucket, "receive", "self._work.wait()", "pass", backend=None):
        assert any("does not wait for allreduce_ at replicated.py" in fault for fault in found)


def total_of_host_tensors(*change):
    with pytest.MonkeyPatch.context() as monkeypatch:
        if change:
            rewrite(monkeypatch, *change)
        return Grouped(torch.device(GPU, 0), timedelta(seconds=60)).total_over_processes(torch.ones(2)).tolist()


@needs_simulator
def test_a_host_tensor_that_is_given_to_nccl_is_caught():
    assert run_on(2, total_of_host_tensors, backend=None) == [[2, 2], [2, 2]]
    with pytest.raises(RuntimeError, match="No backend type associated with device type cpu"):
        run_on(2, total_of_host_tensors, Grouped, "total_over_processes", "self.device, ", "", backend=None)


def mix_devices_quietly():
    with pytest.raises(RuntimeError):
        torch.ones(2, device=GPU) + torch.ones(2)


@needs_simulator
def test_a_fault_in_a_child_process_is_its_error():
    with pytest.raises(AssertionError, match="mixed devices: add"):
        run_on(1, mix_devices_quietly)


THREE_TESTS = """
import pytest
from tests.gpu import GPU
from tests.support import Watch, make_trainer

pytestmark = pytest.mark.cuda

def fit(read):
    make_trainer(device=GPU, callbacks=Watch("after_step", read)).fit()

def test_that_waits():
    fit(lambda state: state.loss.item())

def test_that_does_not():
    fit(lambda state: state.loss)

@pytest.mark.host_waits("a callback reads the loss")
def test_that_says_so():
    fit(lambda state: state.loss.item())
"""


@needs_simulator
def test_a_fault_fails_the_test_that_caused_it_and_no_other(tmp_path):
    root = Path(__file__).parents[1]
    (tmp_path / "test_three.py").write_text(THREE_TESTS)
    options = ["-c", "pyproject.toml", "-p", "tests.conftest", "-p", "no:cacheprovider"]
    command = [sys.executable, "-m", "pytest", *options, tmp_path / "test_three.py"]
    output = subprocess.run(command, cwd=root, capture_output=True, text=True).stdout
    assert "1 failed, 2 passed" in output
    assert "_ test_that_waits _" in output and "the host waits for the device in an ordinary step" in output


def test_the_other_tests_run_on_a_torch_that_has_no_simulator():
    assert not simulator.is_installed()
    assert torch._C._get_privateuse1_backend_name() == "privateuseone"


@pytest.mark.parametrize("function", steps.EXPECTED)
def test_each_expected_wait_names_a_function_that_exists(function):
    assert inspect.isfunction(inspect.unwrap(pkgutil.resolve_name(function)))
