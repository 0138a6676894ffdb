"""Optimizers and schedulers that keep their state in ways of their own."""

import random
from collections import defaultdict
from enum import Enum

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.optim import SGD, Adam, Optimizer, lr_scheduler

from stretto import Callback, CheckpointError, Checkpoints, ComposableScheduler, ConfigError
from stretto.schedules import Constant
from tests.processes import run_on
from tests.resume.workload import logged
from tests.support import assert_same_bits, batches, make_trainer, mlp


class Descent(Optimizer):
    def __init__(self, parameters, **options):
        super().__init__(parameters, {"lr": 0.1, **options})

    @torch.no_grad()
    def step(self):
        for each in self.param_groups[0]["params"]:
            each.sub_(self.direction(each, self.state[each]), alpha=self.param_groups[0]["lr"])


class Bytes(torch.Tensor):
    def __new__(cls, codes, scale):
        return torch.Tensor._make_wrapper_subclass(cls, codes.shape, dtype=torch.float32)

    def __init__(self, codes, scale):
        self.codes, self.scale = codes, scale

    @classmethod
    def __torch_dispatch__(cls, function, types, args, kwargs=None):
        raise NotImplementedError(function)


class Quantized(Descent):
    def direction(self, parameter, state):
        momentum = state.setdefault("momentum", Bytes(torch.zeros_like(parameter, dtype=torch.int8), 64))
        momentum.codes.copy_(momentum.codes / 2 + parameter.grad * momentum.scale)
        return momentum.codes / momentum.scale


class Transposed(Descent):
    def direction(self, parameter, state):
        total = state.setdefault("total", torch.zeros(parameter.shape[::-1]).t())
        total.t().view(-1).add_(parameter.grad.t().flatten())  # The view fails on any other layout.
        return total.to(self.param_groups[0]["dtype"]) * self.param_groups[0]["damping"](0.25)


Pace = Enum("Pace", {"FAST": 1.0, "SLOW": 0.5})


class Forgetful(Descent):
    """Its state_dict has none of this."""

    def __init__(self, parameters):
        super().__init__(parameters)
        self.count, self.sums, self.noise = 0, defaultdict(float), random.Random(0)
        self.pace = Pace.FAST

    def direction(self, parameter, state):
        self.count += 1
        self.sums[parameter] += parameter.grad
        self.pace = Pace.SLOW if self.count == 3 else self.pace
        return self.sums[parameter] * self.noise.random() * self.pace.value / self.count


class Helper:
    count = 0


class Careful(Descent):
    """It makes an object in its first step, and again in loading."""

    def direction(self, parameter, state):
        vars(self).setdefault("helper", Helper()).count += 1
        return parameter.grad / self.helper.count

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.helper = Helper()


class Wrapper:
    """No Optimizer. It shares the groups of the one inside, and doesn't share them again after loading."""

    def __init__(self, parameters):
        self.inner = Adam(parameters, 0.01)
        self.param_groups, self.state = self.inner.param_groups, {}

    def step(self):
        self.param_groups[0]["lr"] *= 0.9
        self.inner.step()

    def state_dict(self):
        return {"base": self.inner.state_dict()}

    def load_state_dict(self, state):
        self.inner.load_state_dict(state["base"])


class Handover(lr_scheduler.LRScheduler):
    def __init__(self, optimizer):
        self.then = lr_scheduler.StepLR(optimizer, 2, 0.5)
        super().__init__(optimizer)

    def step(self):
        self.last_epoch += 1
        if self.last_epoch > 1:
            self.then.step()


class Told:
    def __init__(self, optimizer):
        self.optimizer = optimizer

    def step(self, epoch, metric=None):
        self.optimizer.param_groups[0]["lr"] = 0.1 / (1 + epoch)


def unfused(parameters):
    return SGD(parameters, 0.1, fused=False)


KINDS = {
    "8-bit state": (Quantized, None),
    "strides and options": (lambda each: Transposed(each, dtype=torch.bfloat16, damping=abs), None),
    "attributes": (Forgetful, None),
    "object that its owner makes again": (Careful, None),
    "wrapper": (Wrapper, None),
    "scheduler in a scheduler": (unfused, Handover),
    "scheduler that is told the count": (unfused, Told),
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_resumed_run_has_a_plain_loops_bits(tmp_path, kind):
    def build():
        model, scale = mlp(), nn.Parameter(torch.ones(1))  # The scale is in no module.
        optimizer = KINDS[kind][0]([*model.parameters(), scale])
        scheduler = KINDS[kind][1] and KINDS[kind][1](optimizer)
        return model, lambda outputs, targets: F.cross_entropy(outputs * scale, targets), optimizer, scheduler

    expected, loss, optimizer, scheduler = build()
    for count, (inputs, targets) in enumerate(batches() * 2, 1):
        for each in optimizer.param_groups[0]["params"]:
            each.grad = None
        loss(expected(inputs), targets).backward()
        optimizer.step()
        if scheduler:
            scheduler.step(*[count] * isinstance(scheduler, Told))
    for steps in (2, 5, 8):
        model, loss, optimizer, scheduler = build()
        arguments = {"optimizers": optimizer, "schedulers": scheduler and ComposableScheduler(scheduler, "batch")}
        make_trainer(model, loss=loss, max_duration=f"{steps}ba", run_dir=tmp_path, **arguments).fit()
    assert_same_bits(model, expected)


def test_a_scheduler_that_counts_updates_is_not_stepped_by_epochs():
    (scheduler := Told(unfused(mlp().parameters()))).t_in_epochs = False
    with pytest.raises(ConfigError, match='needs interval="batch"'):
        ComposableScheduler(scheduler, "epoch")


class ObjectInState(Descent):
    def direction(self, parameter, state):
        state.setdefault("projector", Helper())
        return parameter.grad


class ObjectInAttribute(Descent):
    def direction(self, parameter, state):
        self.projector = Helper()
        return parameter.grad


class KeepsBytes(Callback):
    kept = None

    def batch_end(self, state, logger):
        self.kept = Bytes(torch.zeros(1), 1)

    def state_dict(self):
        return {"kept": self.kept}


@pytest.mark.parametrize(
    ("arguments", "name"),
    [
        ({"optimizers": lambda model: ObjectInState(model.parameters())}, "state/0.weight/projector is a Helper"),
        ({"optimizers": lambda model: ObjectInAttribute(model.parameters())}, "Helper at projector"),
        ({"callbacks": [KeepsBytes()]}, "KeepsBytes/kept is a Bytes"),
    ],
)
def test_lazy_state_that_would_not_return_is_refused_by_name_after_one_step(tmp_path, arguments, name):
    trainer = make_trainer(run_dir=tmp_path, **arguments)
    with pytest.raises(CheckpointError, match=name):
        trainer.fit()
    assert trainer.state.step == 1


class Listed(Descent):
    def direction(self, parameter, state):
        self.latest = [parameter.grad.clone()]
        return parameter.grad


def refusal_under_fsdp(run_dir):
    trainer = make_trainer(optimizers=lambda model: Listed(model.parameters()), run_dir=run_dir, parallel="fsdp")
    with pytest.raises(CheckpointError, match="latest.* is sharded, but would come back whole"):
        trainer.fit()
    return trainer.state.step


def test_shards_that_would_come_back_whole_are_refused_on_every_process(tmp_path):
    assert run_on(2, refusal_under_fsdp, tmp_path) == [1, 1]


@pytest.mark.parametrize("chained", [False, True])
@pytest.mark.parametrize("change", [{"decay": 0.01}, {"patience": 5}, {"more": [Constant()]}], ids=str)
def test_a_plateaus_rate_outlasts_a_change_of_something_else(tmp_path, change, chained):
    def fit(steps, decay=0.0, patience=0, more=()):
        optimizer = SGD((model := mlp()).parameters(), lr=1.0, weight_decay=decay)
        stepped = [lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=patience, threshold=0.99)]
        stepped += [lr_scheduler.ExponentialLR(optimizer, 0.5)] * chained
        make_trainer(
            model,
            optimizers=optimizer,
            schedulers=[*(ComposableScheduler(each, "batch") for each in stepped), *more],
            eval_dataloader=batches(1),
            eval_interval="1ba",
            max_duration=f"{steps}ba",
            run_dir=tmp_path,
            checkpoints=Checkpoints(allow_changes=True),
        ).fit()

    fit(3)
    fit(4, **change)
    assert logged(tmp_path)[-1]["lr"] == 0.25 * (0.125 if chained else 1)


def test_a_changed_function_gives_the_very_next_rate(tmp_path):
    for steps, factor in ((2, 0.5), (3, 0.25)):
        optimizer = SGD((model := mlp()).parameters(), lr=1.0)
        scheduler = ComposableScheduler(lr_scheduler.LambdaLR(optimizer, lambda i, by=factor: by**i), "batch")
        make_trainer(
            model, optimizers=optimizer, schedulers=scheduler, max_duration=f"{steps}ba", run_dir=tmp_path
        ).fit()
    assert [line["lr"] for line in logged(tmp_path)] == [0.5, 0.25**2]


def test_a_function_does_not_undo_what_another_scheduler_has_done_since(tmp_path):
    for steps in (2, 3):
        optimizer = SGD((model := mlp()).parameters(), lr=1.0)
        schedulers = [
            ComposableScheduler(lr_scheduler.ExponentialLR(optimizer, 0.5), "batch"),
            ComposableScheduler(lr_scheduler.LambdaLR(optimizer, lambda epoch: 1.0), "epoch"),
        ]
        arguments = {"optimizers": optimizer, "schedulers": schedulers, "run_dir": tmp_path}
        make_trainer(model, max_duration=f"{steps}ba", **arguments).fit()
    assert [line["lr"] for line in logged(tmp_path)] == [0.5, 0.25]


def test_an_object_that_loading_does_not_make_again_is_named(tmp_path):
    class Careless(Careful):
        def load_state_dict(self, state):
            Descent.load_state_dict(self, state)

    make_trainer(optimizers=lambda model: Careless(model.parameters()), run_dir=tmp_path).fit()
    with pytest.raises(CheckpointError, match="helper/count of Careless has no place"):
        make_trainer(optimizers=lambda model: Careless(model.parameters()), run_dir=tmp_path)


def test_a_count_in_the_groups_outlasts_a_change_of_an_option(tmp_path):
    class Counting(Descent):
        def direction(self, parameter, state):
            self.param_groups[0]["k"] += 1
            return parameter.grad

    for steps, eps in ((1, 0.1), (2, 0.2)):
        optimizer = Counting((model := mlp()).parameters(), k=0, eps=eps)
        arguments = {"run_dir": tmp_path, "checkpoints": Checkpoints(allow_changes=True)}
        make_trainer(model, optimizers=optimizer, max_duration=f"{steps}ba", **arguments).fit()
    assert (optimizer.param_groups[0]["k"], optimizer.param_groups[0]["eps"]) == (8, 0.2)
