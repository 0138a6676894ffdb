import gc
import os
import shutil
import socket

import pytest
import torch
from hypothesis import settings

from stretto.step.gradient_check import GradientCheck, Verdict
from tests import disk, simulator
from tests.gpu import IS_SIMULATED
from tests.simulator import faults, steps

os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1", OMP_NUM_THREADS="1")
torch.set_num_threads(1)
gc.set_threshold(20_000)  # At the default, the collector runs several times for each Trainer.
disk.skip_syncs()

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=100)
settings.load_profile("seeded")


@pytest.hookimpl(trylast=True)  # After -m and -k have made their choice.
def pytest_collection_modifyitems(config, items):
    """The tests marked `cuda` run only when no other test is chosen, because the simulator changes torch for good."""
    on_gpu = [item for item in items if item.get_closest_marker("cuda")]
    if len(on_gpu) < len(items):
        config.hook.pytest_deselected(items=on_gpu)
        items[:] = [item for item in items if not item.get_closest_marker("cuda")]
    elif on_gpu and IS_SIMULATED:
        simulator.install()


def pytest_collection_finish():
    gc.freeze()  # Or every full collection would walk the millions of objects that the libraries have made.


def pytest_runtest_setup(item):
    torch.default_generator.manual_seed(0)  # A Trainer that is given no seed takes this one.
    steps.waits_are_declared = item.get_closest_marker("host_waits") is not None
    if item.get_closest_marker("compiler") and not shutil.which(os.environ.get("CXX", "g++")):
        pytest.skip("needs a C++ compiler")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call():
    with faults.refused():
        return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown():
    with faults.refused():  # Or a fixture's fault would fail the next test.
        return (yield)


@pytest.fixture
def no_gradient_check(monkeypatch):
    """For a test that counts the passes or the reads of ordinary steps, and would count the check's among them."""
    monkeypatch.setattr(GradientCheck, "__call__", lambda *_: Verdict("passed"))


@pytest.fixture
def no_fingerprint(monkeypatch):
    """For a test that counts reads or passes, and would count those of a checkpoint's fingerprint among them."""
    monkeypatch.setattr("stretto.run.experiment.read_examples", lambda feed, times: None)


@pytest.fixture
def no_trial_evaluation(monkeypatch):
    """For a test that counts an evaluation's reads or calls, or breaks one, and would meet the trial's first."""
    monkeypatch.setattr("stretto.loop.fit.try_evaluation", lambda run: None)


@pytest.fixture
def no_generated_code(monkeypatch):
    """`compile=True` traces as usual, but skips Inductor, which is the slow part."""
    real = torch.compile
    monkeypatch.setattr(torch, "compile", lambda f, options, **rest: real(f, backend="aot_eager", **rest))
    monkeypatch.setattr("stretto.torch_private.compiler.check_compiler", lambda device: None)


@pytest.fixture
def port():
    """A loopback port for a server that starts later. It stays bound, or another process might be given it."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]
