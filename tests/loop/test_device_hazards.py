"""What goes wrong only on a GPU: each cause as far as a CPU can show it, and each effect where there is a GPU."""

import gc
import os
import weakref
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

from stretto import Event, Loader
from stretto.algorithms import EMA, SAM
from stretto.core.seeding import repeatable_rnn_dropout
from stretto.data.batch import InFlight, compact
from stretto.data.workers import keep_garbage_from_forks
from stretto.functional.averaging import _spread
from tests.gpu import GPU, each_device, needs_real_gpu
from tests.parallel.workloads import fitted, sgd
from tests.processes import run_on
from tests.support import Watch, assert_same_bits, batches, make_trainer, metrics_lines, mlp


def stop_at_three():
    return Watch(Event.BATCH_END, lambda state: state.step == 3 and state.request_stop())


class Cycle:
    def __init__(self):
        self.me = self


def collect_in_a_fork():
    keep_garbage_from_forks()
    gc.set_threshold(10**9)
    garbage = weakref.ref(Cycle())
    if not (child := os.fork()):
        gc.collect()
        os._exit(int(garbage() is None or not gc.isenabled()))
    gc.collect()
    return os.waitpid(child, 0)[1], garbage(), gc.isenabled()


def test_a_fork_leaves_inherited_garbage_to_its_parent():
    assert run_on(1, collect_in_a_fork, backend=None) == [(0, None, True)]


def collecting(sample):
    gc.collect()
    return sample


@pytest.mark.cuda
def test_workers_outlive_a_dropped_trainer():
    data = TensorDataset(torch.randn(128, 8192), torch.zeros(128, dtype=torch.long))
    gc.disable()
    try:
        make_trainer(nn.Linear(8192, 3), train_dataloader=Loader(data, 64), device=GPU).fit()
        workers = Loader(TensorDataset(*batches()[0]), 4, num_workers=1, transform=collecting)
        assert make_trainer(train_dataloader=workers, device=GPU).fit().batch == 2
    finally:
        gc.enable()


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.GRU(2, 3, num_layers=2, dropout=0.5, batch_first=True)

    def forward(self, inputs):
        return self.layers(inputs.view(-1, 3, 2))[0][:, -1]


def test_the_generator_is_set_before_each_training_pass_of_a_recurrent_layer(monkeypatch):
    model, inputs, states = Recurrent(), batches()[0][0], []
    monkeypatch.setattr(torch.cuda, "get_rng_state", lambda: len(states))
    monkeypatch.setattr(torch.cuda, "set_rng_state", states.append)
    with repeatable_rnn_dropout([model], torch.device("cuda")):
        for training in (True, False, True):
            model.train(training)(inputs)
    model(inputs)
    assert states == [0, 1]


@each_device
def test_recurrent_dropout_is_unmoved_by_a_resume_an_evaluation_or_a_second_pass(device, tmp_path):
    def fit(**arguments):
        return fitted(make_trainer(Recurrent(), optimizers=sgd, max_duration="6ba", device=device, **arguments))

    unbroken = fit()
    fit(run_dir=tmp_path, callbacks=stop_at_three())
    assert_same_bits(fit(run_dir=tmp_path), unbroken)
    assert_same_bits(fit(eval_dataloader=batches(1), eval_interval="2ba"), unbroken)
    torch.testing.assert_close(fit(algorithms=SAM(1e-9)), unbroken, rtol=0, atol=1e-5)


class Noise:
    def __init__(self, device):
        self.device = device

    def __iter__(self):
        return ((torch.randn(8, 6, device=self.device), torch.arange(8) % 3) for _ in range(6))


@each_device
def test_data_that_is_drawn_on_the_device_resumes_exactly(device, tmp_path):
    def fit(**arguments):
        return fitted(make_trainer(mlp(dropout=0.3), train_dataloader=Noise(device), device=device, **arguments))

    fit(run_dir=tmp_path, callbacks=stop_at_three())
    assert_same_bits(fit(run_dir=tmp_path), fit())


def test_only_a_tensor_with_gaps_or_overlaps_is_copied_before_it_is_pinned():
    whole = torch.randn(4, 3, 5, 6)
    for dense in (whole, whole[1:3], whole.permute(0, 3, 1, 2), whole.to_sparse()):
        assert compact(dense) is dense
    for view in (whole[..., :2], whole[:1].expand(4, 3, 5, 6), whole.flatten().unfold(0, 4, 2)):
        assert torch.equal(compact(view), view)
        assert compact(view).untyped_storage().nbytes() == view.nbytes


@pytest.mark.parametrize(("megabytes", "waited_for"), [(1, 0), (16, 6), (100, 8)])
def test_the_host_waits_only_when_much_is_in_flight_and_never_for_the_last_two_batches(megabytes, waited_for):
    in_flight, waits = InFlight(), []
    for step in range(10):
        in_flight.admit(SimpleNamespace(synchronize=partial(waits.append, step)), megabytes * 2**20)
    assert waits == list(range(waited_for))


def test_an_averages_share_is_spread_in_each_tensors_layout():
    like = [torch.ones(3), torch.ones(()), torch.ones(0, 4), torch.ones(2, 3, 4).permute(2, 0, 1)]
    spread = _spread(torch.tensor(0.25), like)
    assert_same_bits(spread, [each / 4 for each in like])
    assert [each.stride() for each in spread] == [each.stride() for each in like]


@pytest.mark.cuda
@needs_real_gpu("CUDA's own foreach kernels")
def test_an_average_is_not_moved_one_tensor_at_a_time():
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        make_trainer(algorithms=EMA(0.9), device=GPU).fit()
    operations = {each.key for each in profile.key_averages()}
    assert "aten::_foreach_lerp_" in operations
    assert "aten::lerp_" not in operations


@each_device
def test_a_loss_is_logged_before_its_memory_is_used_again(device, tmp_path):
    memory = torch.zeros((), device=device)

    def as_a_graph_replays(outputs, targets):
        loss = F.cross_entropy(outputs, targets)
        loss.data = memory.copy_(loss.detach())
        return loss

    for name, loss in {"plain": F.cross_entropy, "reused": as_a_graph_replays}.items():
        make_trainer(loss=loss, eval_dataloader=batches(), device=device, run_dir=tmp_path / name).fit()
    (plain,), (reused,) = (metrics_lines(tmp_path / name) for name in ("plain", "reused"))
    assert (reused["train/loss"], reused["eval/loss"]) == pytest.approx((plain["train/loss"], plain["eval/loss"]))


@each_device
def test_a_second_pass_finds_the_buffers_at_the_same_addresses(device):
    model, addresses = mlp(batch_norm=True), []
    model.register_forward_pre_hook(lambda module, _: addresses.append(module[1].running_mean.data_ptr()))
    make_trainer(model, algorithms=SAM(), device=device).fit()
    assert addresses[-6:] == addresses[-1:] * 6
    assert model[1].num_batches_tracked == 4
