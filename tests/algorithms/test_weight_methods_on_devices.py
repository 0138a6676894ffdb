"""Averaging, SAM, freezing, clipping and the monitors: on several processes, on CUDA, and with no host read."""

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import TensorDataset

from stretto import Loader, cuda
from stretto.algorithms import EMA, SAM, SWA, GradientClipping, LayerFreezing, WeightClipping
from stretto.callbacks import EarlyStopping, GradientMonitor, MemoryMonitor, SpeedMonitor
from tests.gpu import GPU
from tests.loop.test_cuda import ForbidWaiting
from tests.processes import run_on
from tests.step.test_host_reads import reads_of
from tests.support import assert_same_bits, batches, make_trainer, metrics_lines, mlp, samples

pytestmark = pytest.mark.filterwarnings("ignore:Discarded step")

RECIPES = {
    "averaged": lambda: [EMA(0.8), SAM(0.5), GradientClipping(0.1, mode="adaptive"), WeightClipping(0.45)],
    "frozen": lambda: [SWA(start="2ba"), LayerFreezing(0.75, start="1ba", end="6ba"), SAM(0.5)],
    "clipped": lambda: [GradientClipping(0.02, mode="value")],
}


def network():
    """Its layer of one row leaves a process with an empty shard."""
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 5), nn.Tanh(), nn.Linear(5, 7), nn.Linear(7, 1), nn.Linear(1, 3))


def train(recipe, folder, duration="8ba", **arguments):
    inputs, targets = samples(25)  # The last batch of an epoch has one sample.
    inputs[9] = torch.nan
    trainer = make_trainer(
        network(),
        optimizers=lambda model: torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9),
        train_dataloader=Loader(TensorDataset(inputs, targets), batch_size=8),
        algorithms=RECIPES[recipe](),
        callbacks=GradientMonitor(per_parameter=True),
        max_duration=duration,
        log_interval="1ba",
        run_dir=folder,
        **{"audit": "strict"} | arguments,
    )
    trainer.fit()
    trainer.export(folder / "out.safetensors")


def results(folder):
    line = metrics_lines(folder)[-1]
    logged = {
        name: torch.tensor(float(value))
        for name, value in line.items()
        if name.startswith(("grad", "disc")) and isinstance(value, int | float)
    }
    return load_file(folder / "out.safetensors") | logged


def train_all(parallel, folder):
    for recipe in RECIPES:
        train(recipe, folder / recipe, parallel=parallel, grad_accum=2)
        for duration in ("5ba", "8ba"):
            train(recipe, folder / f"{recipe}-resumed", duration, parallel=parallel, grad_accum=2, audit="off")
    stopping = EarlyStopping(target=10)
    arguments = {"eval_dataloader": batches(1), "eval_interval": "2ba", "callbacks": stopping, "parallel": parallel}
    return [int(make_trainer(run_dir=folder / "stopped", **arguments).fit().batch) for _ in range(2)]


@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_two_processes_agree_with_one_and_resume_to_the_bit(parallel, tmp_path):
    assert run_on(2, train_all, parallel, tmp_path) == [[2, 2], [2, 2]]
    for recipe in RECIPES:
        train(recipe, tmp_path / f"{recipe}-alone")
        torch.testing.assert_close(results(tmp_path / recipe), results(tmp_path / f"{recipe}-alone"))
        assert_same_bits(results(tmp_path / f"{recipe}-resumed"), results(tmp_path / recipe))


def monitors():
    return [GradientMonitor(per_parameter=True), MemoryMonitor(every="1ba"), SpeedMonitor()]


@pytest.mark.parametrize("recipe", RECIPES)
def test_no_value_is_read_between_log_flushes(recipe):
    arguments = {"algorithms": RECIPES[recipe](), "callbacks": monitors(), "audit": "off", "max_duration": "8ba"}
    final_checksum = ("__dlpack__", 8)  # By which an average later knows that the weights are still its own.
    assert [read for read in reads_of(mlp(batch_norm=True), **arguments) if read != final_checksum] == [("tolist", 8)]


@pytest.mark.cuda
@pytest.mark.parametrize("recipe", RECIPES)
def test_cuda_agrees_with_the_cpu_across_a_resume(recipe, tmp_path):
    train(recipe, tmp_path / "cpu")
    for duration in ("5ba", "8ba"):
        train(recipe, tmp_path / "cuda", duration, device=GPU)
    torch.testing.assert_close(results(tmp_path / "cuda"), results(tmp_path / "cpu"), rtol=1e-3, atol=1e-5)


@pytest.mark.cuda
@pytest.mark.parametrize("recipe", RECIPES)
def test_cuda_is_never_waited_for(recipe):
    guard = ForbidWaiting(10)
    arguments = {"algorithms": RECIPES[recipe](), "callbacks": [guard, *monitors()], "audit": "off"}
    try:
        make_trainer(
            mlp(batch_norm=True, dropout=0.1), device=GPU, precision="fp16", max_duration="10ba", **arguments
        ).fit()
    finally:
        cuda.runtime.set_sync_debug_mode("default")
    assert guard.guarded == 6
