"""The strategies on GPUs. Each test that one GPU can run has a twin on the CPU, which checks the test itself."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist

from stretto import Event, Loader, LossScaleOptions, cuda
from stretto.algorithms import GradientClipping
from tests.gpu import GPU, each_device
from tests.parallel.workloads import (
    Tagger,
    assert_close,
    by_hand,
    each_strategy,
    fitted,
    in_batches,
    sentences,
    sgd,
    token_loss,
)
from tests.processes import run_on
from tests.support import Watch, assert_same_bits, batches, make_trainer, mlp

two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")


def even_alone(function, *arguments):
    """One process would skip the strategy. This takes it through every collective, in a world of one."""
    with mock.patch("stretto.parallel.launch.process_count", return_value=2):
        return function(*arguments)


def train(parallel, device, folder=None, duration="2ep", precision="fp32"):
    trainer = make_trainer(
        Tagger(),
        loss=token_loss,
        optimizers=sgd,
        train_dataloader=Loader(sentences(15), 7),
        algorithms=GradientClipping(0.5),
        max_duration=duration,
        grad_accum=2,
        precision=precision,
        scaler=LossScaleOptions(initial=64),
        device=device,
        parallel=parallel,
        run_dir=folder,
    )
    weights, data = fitted(trainer), Loader(sentences(11), 5)
    sharded = {hasattr(parameter, "to_local") for parameter in trainer.state.model.parameters()}
    return weights, trainer.evaluate(data)["eval/loss"], torch.cat(trainer.predict(data)), (dist.get_backend(), sharded)


def assert_right(results, backend, parallel):
    expected, _ = by_hand(model := Tagger(), in_batches(sentences(15), 7) * 2, clip=0.5)
    tokens, targets = sentences(11).tensors
    for weights, loss, outputs, way in results:
        assert way == (backend, {parallel == "fsdp"})
        assert_close(weights, expected)
        torch.testing.assert_close(outputs, model(tokens), rtol=0, atol=1e-4)
        assert loss == pytest.approx(token_loss(model(tokens), targets).item(), abs=1e-4)


@each_strategy
@each_device
def test_a_world_of_one_trains_resumes_evaluates_and_predicts(parallel, device, tmp_path):
    run_on(1, even_alone, train, parallel, device, tmp_path, "2ba", backend=None)
    results = run_on(1, even_alone, train, parallel, device, tmp_path, backend=None)
    assert_right(results, cuda.COLLECTIVES if device == GPU else "gloo", parallel)


@each_strategy
@each_device
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_a_world_of_one_trains_in_half_precision(parallel, device, precision):
    ((weights, *_),) = run_on(1, even_alone, train, parallel, device, None, "2ep", precision, backend=None)
    expected, _ = by_hand(Tagger(), in_batches(sentences(15), 7) * 2, clip=0.5)
    torch.testing.assert_close(weights, expected, rtol=0, atol=5e-3)


def train_past_nan(parallel, device, bad):
    data = batches()
    data[2:2] = [(data[0][0] * torch.nan, data[0][1])] * bad
    return fitted(make_trainer(mlp(batch_norm=True), train_dataloader=data, device=device, parallel=parallel))


@each_strategy
@each_device
def test_a_world_of_one_discards_a_bad_step(parallel, device):
    assert_same_bits(*(run_on(1, even_alone, train_past_nan, parallel, device, bad, backend=None) for bad in (0, 1)))


def train_without_waiting(parallel):
    guard = Watch(Event.BATCH_END, lambda state: cuda.runtime.set_sync_debug_mode(2 * (4 <= state.step < 10)))
    arguments = {"train_dataloader": batches(10), "algorithms": GradientClipping(1.0), "callbacks": guard}
    return make_trainer(mlp(batch_norm=True), device=GPU, parallel=parallel, **arguments).fit().batch.value


@pytest.mark.cuda
@each_strategy
def test_no_step_waits_for_the_device(parallel):
    assert run_on(1, even_alone, train_without_waiting, parallel, backend=None) == [10]


@pytest.mark.cuda
@pytest.mark.host_waits("a process with no samples in a step reads which parameters the others used")
def test_two_processes_share_one_gpu_over_gloo():
    assert_right(run_on(2, train, "ddp", f"{GPU}:0"), "gloo", "ddp")


@pytest.mark.cuda
@two_gpus
@each_strategy
def test_two_gpus_give_the_weights_of_one_process_across_a_resume(parallel, tmp_path):
    run_on(2, train, parallel, GPU, tmp_path, "2ba", backend=None)
    assert_right(run_on(2, train, parallel, GPU, tmp_path, backend=None), cuda.COLLECTIVES, parallel)


def train_with_a_buffer_on_the_host(device):
    model = mlp()
    model.register_buffer("calls", torch.zeros(()))
    model.register_forward_pre_hook(lambda module, _: setattr(module, "calls", module.calls.cpu() + 1))
    make_trainer(model, train_dataloader=batches(3), device=device).fit()
    return model.calls.item()


@each_device
def test_a_buffer_on_the_host_is_shared_too(device):
    assert run_on(1, even_alone, train_with_a_buffer_on_the_host, device, backend=None) == [3]


@pytest.mark.cuda
@two_gpus
def test_the_chosen_gpu_is_the_current_one_during_set_up():
    seen = []
    make_trainer(device="cuda:1", callbacks=Watch(Event.INIT, lambda state: seen.append(cuda.runtime.current_device())))
    assert (seen, cuda.runtime.current_device()) == ([1], 0)


def waits_in_two_steps(grad_accum):
    with mock.patch("torch.cpu.synchronize") as wait:
        make_trainer(train_dataloader=batches(2), parallel="fsdp", grad_accum=grad_accum).fit()
    return wait.call_count


@pytest.mark.parametrize(("grad_accum", "waits"), [(1, 0), (3, 6)])
def test_under_fsdp_the_host_waits_after_each_pass_of_a_split_step(grad_accum, waits):
    assert run_on(1, even_alone, waits_in_two_steps, grad_accum, backend=None) == [waits]


def train_six_times():
    return [train("fsdp", GPU)[0] for _ in range(6)]


@pytest.mark.cuda
@two_gpus
def test_equal_runs_of_fsdp_with_accumulation_give_one_result_over_nccl():
    runs, _ = run_on(2, train_six_times, backend=None)
    assert_same_bits(runs, runs[:1] * 6)
    assert_close(runs[0], by_hand(Tagger(), in_batches(sentences(15), 7) * 2, clip=0.5)[0])
