import sys

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from stretto import BatchSpec, ConfigError, LossScaleOptions, Phase, Trainer
from stretto.algorithms import GradientClipping
from stretto.callbacks import GradientMonitor, MemoryMonitor, SpeedMonitor
from tests.gpu import GPU
from tests.support import Watch, batches, make_trainer, metrics_lines, mlp


def lines_of(folder, prefix, *arguments, **options):
    make_trainer(*arguments, run_dir=folder, **options).fit()
    lines = metrics_lines(folder)
    return [{key.removeprefix(prefix): each[key] for key in each if key.startswith(prefix)} for each in lines]


def test_speed_counts_since_the_last_line_and_leaves_evaluation_out(tmp_path, monkeypatch):
    now, costs = [0.0], iter([1, 1, 3, 3])

    def spend(seconds):
        now[0] += seconds

    class Slow:
        def __iter__(self):
            for batch in batches(9):
                spend(1)
                yield batch

    for module in ("stretto.callbacks.monitors", "stretto.step.batches"):
        monkeypatch.setattr(f"{module}.perf_counter", lambda: now[0])
    callbacks = [
        SpeedMonitor(flops_per_token=10, device_flops=1000),
        Watch("before_step", lambda state: spend(next(costs))),
        Watch("eval_batch_end", lambda state: spend(100)),
    ]
    lines = lines_of(
        tmp_path,
        "speed/",
        train_dataloader=Slow(),
        batch_spec=BatchSpec(count_tokens=lambda batch: 40),
        eval_dataloader=batches(1),
        eval_interval="2ba",
        max_duration="4ba",
        callbacks=callbacks,
    )
    assert lines[1] == {
        "batches_per_second": 2 / 8,
        "samples_per_second": 16 / 8,
        "tokens_per_second": 80 / 8,
        "data_wait_seconds": 2,
        "data_wait_share": 2 / 8,
        "flops_per_second": 800 / 8,
        "utilisation": 0.1,
    }


def test_speed_has_tokens_and_flops_only_where_they_are_known(tmp_path):
    (plain,) = lines_of(tmp_path / "a", "speed/", callbacks=SpeedMonitor())
    assert set(plain) == {"batches_per_second", "samples_per_second", "data_wait_seconds", "data_wait_share"}
    (line,) = lines_of(tmp_path / "b", "speed/", callbacks=SpeedMonitor(flops_per_sample=5))
    assert line["flops_per_second"] == pytest.approx(5 * line["samples_per_second"]) and "utilisation" not in line
    with pytest.raises(ConfigError, match="no tokens"):
        make_trainer(callbacks=SpeedMonitor(flops_per_token=5)).fit()


@pytest.mark.parametrize(
    "arguments", [{"device_flops": 1}, {"flops_per_sample": 1, "flops_per_token": 1}, {"flops_per_token": 0}]
)
def test_speed_refuses_flops_that_it_cannot_use(arguments):
    with pytest.raises(ConfigError, match="flops_per_token"):
        SpeedMonitor(**arguments)


def test_gradient_norms_are_those_of_the_whole_unscaled_batch(tmp_path):
    model, twin, (inputs, targets) = mlp(), mlp(), batches()[0]
    model[0].bias.requires_grad_(False)
    F.cross_entropy(twin(inputs), targets).backward()
    expected = {f"/{name}": each.grad.norm().item() for name, each in twin.named_parameters() if name != "0.bias"}
    expected[""] = torch.tensor(list(expected.values())).norm().item()
    arguments = {"precision": "fp16", "scaler": LossScaleOptions(initial=256), "grad_accum": 2, "max_duration": "1ba"}
    (line,) = lines_of(tmp_path, "gradients/norm", model, callbacks=GradientMonitor(per_parameter=True), **arguments)
    assert line == pytest.approx(expected, rel=2e-3)


def test_gradients_are_measured_after_clipping_once_a_period_and_alike_after_a_resume(tmp_path):
    for duration in ("2ba", "3ba", "7ba"):
        arguments = {"algorithms": GradientClipping(0.01), "log_interval": "1ba", "max_duration": duration}
        lines = lines_of(tmp_path, "gradients/", callbacks=GradientMonitor(every="24sp"), **arguments)
    measured = {"norm": pytest.approx(0.01, rel=1e-4)}
    assert lines == [measured, {}, {}, measured, {}, {}, measured]


def test_each_phase_has_its_own_gradient_norm(tmp_path):
    def phase(name, slope, every):
        def objective(model, batch, state):
            return slope * model[name].weight.sum()

        return Phase(name, objective, torch.optim.SGD(model[name].parameters(), lr=0.1), every)

    model = nn.ModuleDict({name: nn.Linear(1, 1, bias=False) for name in "ab"})
    Trainer(
        model=model,
        phases=[phase("a", 2, "1ba"), phase("b", 5, "2ba")],
        train_dataloader=batches(),
        max_duration="4ba",
        log_interval="1ba",
        callbacks=GradientMonitor(per_parameter=True, every="2ba"),
        run_dir=tmp_path,
        progress=False,
    ).fit()
    lines = [{key: each[key] for key in each if key.startswith("gradients")} for each in metrics_lines(tmp_path)]
    first = {"gradients/a/norm": 2, "gradients/a/norm/a.weight": 2}
    assert lines == [first, {"gradients/b/norm": 5, "gradients/b/norm/b.weight": 5}] * 2


def growth(folder, name, device):
    held, size = [], 2**26
    hoard = Watch("batch_start", lambda state: state.step == 2 and held.append(torch.ones(size // 4, device=device)))
    arguments = {"callbacks": [MemoryMonitor(every="2ba"), hoard], "log_interval": "1ba", "max_duration": "3ba"}
    first, before, after = lines_of(folder, "memory/", nn.Linear(6, 3), device=device, **arguments)
    assert not first and after[f"{name}_peak_bytes"] >= after[f"{name}_bytes"]
    return (after[f"{name}_bytes"] - before[f"{name}_bytes"]) / size


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux gives the present size")
def test_host_memory_shows_what_is_allocated(tmp_path):
    assert growth(tmp_path, "host", "cpu") == pytest.approx(1, abs=0.2)


@pytest.mark.cuda
def test_device_memory_shows_what_is_allocated(tmp_path):
    assert growth(tmp_path, "allocated", GPU) == pytest.approx(1, abs=0.05)
