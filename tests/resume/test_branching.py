"""Milestones, and runs that carry on from one with something begun afresh."""

import pytest
import torch
from torch.nn import functional as F

from stretto import CheckpointError, Checkpoints, ComposableScheduler, ConfigError
from stretto.schedules import Constant, Linear
from tests.resume.workload import stop_after
from tests.support import Watch, assert_same_bits, batches, make_trainer, mlp

OTHER = batches(3, size=5, seed=1)


def adam(model):
    return torch.optim.AdamW(model.parameters(), lr=0.01, fused=True)


@pytest.fixture
def trunk(tmp_path):
    """A run that ended in the middle of its second epoch."""
    make_trainer(optimizers=adam, max_duration="6ba", run_dir=tmp_path / "trunk").fit()
    return tmp_path / "trunk"


def test_milestones_are_saved_and_outlast_pruning_even_once_the_option_is_gone(tmp_path):
    def steps_kept(**arguments):
        make_trainer(run_dir=tmp_path, **arguments).fit()
        return sorted(int(each.name[2:]) for each in (tmp_path / "checkpoints").iterdir())

    assert steps_kept(max_duration="11ba", checkpoints=Checkpoints("2ba", keep=1, keep_every="36sp")) == [5, 9, 11]
    assert steps_kept(max_duration="20ba", checkpoints=Checkpoints("2ba", keep=1)) == [5, 9, 20]


@pytest.mark.parametrize("reset", [{"data"}, {"data", "optimizer"}])
def test_a_branch_on_other_data_is_the_plain_loop(trunk, reset):
    policy = Checkpoints(start_from=trunk, reset=reset)
    branch = make_trainer(optimizers=adam, train_dataloader=OTHER, max_duration="3ep", checkpoints=policy)
    assert branch.fit().batch == 12

    optimizer = adam(model := mlp())
    for step, (inputs, targets) in enumerate([*(batches() * 2)[:6], *OTHER, *OTHER]):
        if step == 6 and "optimizer" in reset:
            optimizer = adam(model)
        optimizer.zero_grad()
        F.cross_entropy(model(inputs), targets).backward()
        optimizer.step()
    assert_same_bits(branch.state.model, model)


@pytest.mark.parametrize("duration", ["10ba", "2ep"])
@pytest.mark.parametrize("by_torch", [False, True])
def test_a_reset_schedule_begins_at_the_branch_and_resumes(trunk, tmp_path, duration, by_torch):
    rates = Watch("after_step", lambda state: state.optimizers[0].param_groups[0]["lr"])

    def make(run_dir, stop):
        optimizer = adam(model := mlp())
        torchs = by_torch and torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, total_iters=4)
        return make_trainer(
            model,
            optimizers=optimizer,
            schedulers=ComposableScheduler(torchs, interval="batch") if by_torch else Linear(1, 0),
            train_dataloader=batches(4, seed=1),
            max_duration=duration,
            callbacks=[rates, stop_after(stop)],
            run_dir=run_dir,
            checkpoints=Checkpoints(start_from=trunk, reset={"data", "schedule"}),
        )

    whole = make(tmp_path / "whole", None)
    whole.fit()
    for stop in range(7, 11):
        (broken := make(tmp_path / "broken", stop)).fit()
    assert rates.seen == pytest.approx([0.01, 0.0075, 0.005, 0.0025] * 2)
    assert_same_bits(whole.state.model, broken.state.model)


def test_a_reset_excuses_only_its_own_changes(trunk):
    policy = Checkpoints(start_from=trunk, reset={"data"})
    with pytest.raises(CheckpointError, match="schedulers"):
        make_trainer(optimizers=adam, schedulers=Constant(), checkpoints=policy)
    with pytest.raises(ConfigError, match="start_from"):
        Checkpoints(reset={"data"})
    with pytest.raises(ConfigError, match='"optimizer"'):
        Checkpoints(start_from=trunk, reset={"moments"})
