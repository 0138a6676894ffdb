import pytest
import torch
from torch.optim.lr_scheduler import ExponentialLR, LambdaLR

from stretto import ComposableScheduler
from stretto.schedules import Constant
from tests.support import Watch, make_trainer, mlp


class LikeTimm:
    def __init__(self, optimizer):
        self.optimizer = optimizer
        self.step(0)

    def step(self, epoch):
        self.update_groups(0.1 * 0.5**epoch)

    def update_groups(self, value):
        for group in self.optimizer.param_groups:
            group["lr"] = value * group["lr_scale"]


def by_function(optimizer):
    scales = [group["lr_scale"] for group in optimizer.param_groups]
    return LambdaLR(optimizer, [lambda step, scale=scale: scale * 0.5**step for scale in scales])


SCHEDULERS = {
    "none": (lambda optimizer: None, 1),
    "pure": (lambda optimizer: Constant(), 1),
    "torch": (lambda optimizer: ComposableScheduler(ExponentialLR(optimizer, 0.5), "batch"), 0.5),
    "timm": (lambda optimizer: ComposableScheduler(LikeTimm(optimizer), "batch"), 0.5),
    "own": (lambda optimizer: ComposableScheduler(by_function(optimizer), "batch"), 0.5),
}


def layer_decay(**first):
    body, *rest = (model := mlp()).parameters()
    groups = [{"params": [body], "lr_scale": 0.25, **first}, {"params": rest, "lr_scale": 1.0}]
    return model, torch.optim.SGD(groups, 0.1)


def rates_of(model, optimizer, schedulers, steps, **arguments):
    watch = Watch("after_step", lambda state: [float(group["lr"]) for group in optimizer.param_groups])
    arguments |= {"optimizers": optimizer, "schedulers": schedulers, "max_duration": f"{steps}ba"}
    make_trainer(model, callbacks=watch, **arguments).fit()
    return [rate for rates in watch.seen for rate in rates]


@pytest.mark.parametrize("kind", SCHEDULERS)
def test_the_scale_is_applied_once_across_a_resume(tmp_path, kind):
    (schedule, decay), seen = SCHEDULERS[kind], []
    for steps in (2, 4):
        model, optimizer = layer_decay()
        seen += rates_of(model, optimizer, schedule(optimizer), steps, run_dir=tmp_path)
    assert seen == pytest.approx([rate * decay**step for step in range(4) for rate in (0.025, 0.1)])


@pytest.mark.parametrize("schedule", [None, Constant()])
@pytest.mark.parametrize("first", [{}, {"lr": 0.025}], ids=["unscaled", "scaled by the script"])
def test_a_second_trainer_on_the_same_optimizer_has_the_same_rates(tmp_path, schedule, first):
    model, optimizer = layer_decay(**first)
    for steps in (1, 2):
        assert rates_of(model, optimizer, schedule, steps, run_dir=tmp_path) == pytest.approx([0.025, 0.1])


@pytest.mark.parametrize("schedule", [None, Constant()])
def test_a_group_that_is_added_later_is_scaled(schedule):
    body, *rest = (model := mlp()).parameters()
    body.requires_grad_(False)
    optimizer = torch.optim.SGD(rest, 0.1)
    (trainer := make_trainer(model, optimizers=optimizer, schedulers=schedule, max_duration="1ba")).fit()
    optimizer.add_param_group({"params": [body.requires_grad_()], "lr_scale": 0.25})
    trainer.state.max_duration = "3ba"
    trainer.fit()
    assert [group["lr"] for group in optimizer.param_groups] == pytest.approx([0.1, 0.025])
