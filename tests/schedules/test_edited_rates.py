"""A rate that the script sets after a `fit` is used or refused, and never written over."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from stretto import ComposableScheduler, ConfigError, Trainer
from stretto.schedules import Linear


def stage(model, optimizer, schedulers, run_dir=None):
    return Trainer(
        model=model,
        loss=F.mse_loss,
        optimizers=optimizer,
        schedulers=schedulers,
        train_dataloader=[(torch.ones(2, 1), torch.zeros(2, 1))],
        max_duration="2ba",
        run_dir=run_dir,
        progress=False,
    )


def parts():
    torch.manual_seed(0)
    model = nn.Linear(1, 1)
    return model, torch.optim.SGD(model.parameters(), lr=0.1)


@pytest.mark.parametrize(("edit", "last"), [({}, 0.05), ({"lr": 0.01}, 0.005), ({"lr": 1.0, "initial_lr": 0.2}, 0.1)])
def test_a_second_trainer_starts_from_the_rate_that_the_script_set(tmp_path, edit, last):
    for _ in range(2):  # The second time, both stages resume.
        model, optimizer = parts()
        stage(model, optimizer, Linear(), tmp_path / "first").fit()
        optimizer.param_groups[0].update(edit)
        stage(model, optimizer, Linear(), tmp_path / "second").fit()
        assert optimizer.param_groups[0]["lr"] == pytest.approx(last)


@pytest.mark.parametrize("is_torchs", [False, True])
def test_a_rate_that_a_running_schedule_would_write_over_is_refused(is_torchs):
    model, optimizer = parts()
    schedule = Linear()
    if is_torchs:
        schedule = ComposableScheduler(torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5), "batch")
    trainer = stage(model, optimizer, schedule)
    trainer.fit()
    trainer.state.max_duration = "3ba"
    trainer.fit()
    trainer.state.max_duration = "4ba"
    optimizer.param_groups[0]["lr"] = 0.001
    with pytest.raises(ConfigError, match=r"0\.001 since the last fit"):
        trainer.fit()
    assert trainer.state.step == 3
