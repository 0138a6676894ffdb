import dataclasses
import json
import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.optim import SGD, Adafactor, Adagrad, Adam, AdamW, NAdam, RMSprop, SparseAdam, lr_scheduler

from stretto import Access, Algorithm, CheckpointError, Checkpoints, ComposableScheduler, Event, LossScaleOptions, Phase
from stretto.schedules import Linear
from stretto.state import RunState
from tests.resume.workload import Jitter, assert_resumes_at_every_step, logged, make_run, stop_after
from tests.support import Do, assert_same_bits, batches, make_trainer, mlp

SAVED_FIELDS = {
    "models": lambda saved: {name: tensor.tolist() for name, tensor in saved.models.main.state_dict().items()},
    "clock": lambda saved: (saved.clock.timer.get_timestamp(), saved.clock.max_duration, saved.clock.state_dict()),
    "grad_accum": lambda saved: saved.grad_accum,
    "precision": lambda saved: saved.precision,
    "algorithms": lambda saved: [each.walk.tolist() for each in saved.algorithms.values() if isinstance(each, Jitter)],
    "callbacks": lambda saved: [each.state_dict() for each in saved.callbacks.values()],
    "feed": lambda saved: (saved.feed.state_dict(), saved.feed.batch_size),
    "optimizers": lambda saved: [state["exp_avg"].tolist() for state in saved.optimizers[0].state.values()],
    "schedulers": lambda saved: saved.schedulers[0].scheduler.state_dict(),
    "scaler": lambda saved: saved.scaler.state_dict(),
    "randomness": lambda saved: saved.randomness.state_dict()["torch"][0].tolist(),
    "streams": lambda saved: {name: state.tolist() for name, state in saved.streams.state_dict(own=True).items()},
    "eval_metrics": lambda saved: saved.eval_metrics,
    "phase_periods": lambda saved: saved.phase_periods,
    "in_iteration": lambda saved: saved.in_iteration,
    "in_epoch": lambda saved: saved.in_epoch,
}


def test_every_field_of_the_run_state_comes_back(tmp_path):
    def change_settings(state):
        if state.step == 2:
            state.grad_accum, state.precision, state.train_batch_size, state.max_duration = 2, "fp16", 3, "3ep"

    def make(run_dir):
        optimizer = AdamW((model := mlp(dropout=0.1)).parameters())
        settings = Access(writes={"grad_accum", "precision", "train_batch_size", "max_duration"})
        return make_run(
            run_dir,
            stop=7,
            model=model,
            loss=None,
            optimizers=None,
            phases=[
                Phase(
                    "only",
                    lambda model, batch, state: F.cross_entropy(model(batch[0]), batch[1]),
                    optimizer,
                    every="2sp",
                )
            ],
            schedulers=ComposableScheduler(lr_scheduler.StepLR(optimizer, 2), "batch"),
            precision="fp32",
            algorithms=[Jitter(), Do(Event.BATCH_END, settings, change_settings)],
        )

    assert SAVED_FIELDS.keys() == {field.name for field in dataclasses.fields(RunState)}
    (stopped := make(tmp_path)).fit()
    states = [trainer.state._saved for trainer in (stopped, make(tmp_path), make(None))]
    for name, read in SAVED_FIELDS.items():
        saved, resumed, fresh = map(read, states)
        assert resumed == saved != fresh, name


OPTIMIZERS = {
    "two": lambda model: [SGD(model[0].parameters(), 0.1, momentum=0.9), RMSprop(model[1:].parameters())],
    "groups": lambda model: Adam([{"params": model[0].parameters(), "lr": 0.1}, {"params": model[1:].parameters()}]),
    "amsgrad": lambda model: AdamW(model.named_parameters(), lr=torch.tensor(0.01), amsgrad=True),
    "unfused": lambda model: AdamW(model.parameters(), fused=False),
    "Adagrad": lambda model: Adagrad(model.parameters(), lr_decay=0.1),
    "NAdam": lambda model: NAdam(model.parameters()),
    "Adafactor": lambda model: Adafactor(model.parameters()),
}


@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_optimizers_resume_exactly(tmp_path, kind):
    assert_resumes_at_every_step(tmp_path, lambda run_dir, stop: make_run(run_dir, stop, optimizers=OPTIMIZERS[kind]))


def sequential(optimizer):
    members = [lr_scheduler.LinearLR(optimizer, total_iters=3), lr_scheduler.CosineAnnealingLR(optimizer, 7)]
    return lr_scheduler.SequentialLR(optimizer, members, [3])


SCHEDULERS = {
    "MultiStepLR": lambda optimizer: lr_scheduler.MultiStepLR(optimizer, [2, 7]),
    "LambdaLR": lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (step + 1)),
    "OneCycleLR": lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=10),
    "restarts": lambda optimizer: lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 2, T_mult=2),
    "SequentialLR": sequential,
    "plateau": lambda optimizer: lr_scheduler.ReduceLROnPlateau(optimizer, patience=1, threshold=0.9),
}


@pytest.mark.parametrize("kind", SCHEDULERS)
def test_torch_schedulers_resume_exactly(tmp_path, kind):
    def make(run_dir, stop):
        optimizer = AdamW((model := mlp()).parameters(), lr=0.01)
        schedulers = ComposableScheduler(SCHEDULERS[kind](optimizer), "batch", warmup="2ba")
        return make_run(run_dir, stop, model=model, optimizers=optimizer, schedulers=schedulers, eval_interval="2ba")

    assert_resumes_at_every_step(tmp_path, make)
    assert len({line["lr"] for line in logged(tmp_path / "whole")}) > 2


class Tied(nn.Module):
    """Channels-last, with a shared weight, state that is no tensor, and a child that is really called `module`."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.module = nn.Conv2d(2, 2, 3, padding=1).to(memory_format=torch.channels_last)
        self.first, self.second, self.calls = nn.Linear(6, 6), nn.Linear(6, 6), 0
        self.second.weight = self.first.weight

    def forward(self, inputs):
        self.calls += self.training
        return self.second(self.first(self.module(inputs.view(-1, 2, 3, 1)).flatten(1)).tanh()) / self.calls

    def get_extra_state(self):
        return torch.tensor(self.calls)

    def set_extra_state(self, state):
        self.calls = int(state)


def test_tied_and_channels_last_weights_resume_exactly(tmp_path):
    _, resumed = assert_resumes_at_every_step(tmp_path, lambda run_dir, stop: make_run(run_dir, stop, model=Tied()))
    model = resumed.state.model
    assert model.second.weight is model.first.weight
    assert resumed.state.optimizers[0].state[model.module.weight]["exp_avg"].stride() == model.module.weight.stride()


def test_plain_and_compiled_forms_resume_each_other_under_the_same_names(tmp_path):
    def make(run_dir, stop):
        model = nn.Sequential()
        model.module = mlp()
        if stop in (2, 4):
            model.module[0] = torch.compile(model.module[0], backend="eager")
        model = torch.compile(model, backend="eager") if stop in (3, 4) else model
        return make_trainer(model, train_dataloader=batches(5), run_dir=run_dir, callbacks=stop_after(stop))

    assert_resumes_at_every_step(tmp_path, make, steps=5)
    for path in (tmp_path / "broken").glob("checkpoints/*/state.json"):
        saved = json.loads(path.read_text())
        names = {f"module.{name}" for name in mlp().state_dict()}
        assert saved["weights"].keys() == saved["training"]["optimizers"][0]["state"].keys() == names


def test_sparse_gradients_and_a_loss_with_parameters_resume_exactly(tmp_path):
    class Tempered(nn.Module):
        def __init__(self):
            super().__init__()
            self.temperature = nn.Parameter(torch.ones(()))

        def forward(self, outputs, targets):
            return F.cross_entropy(outputs / self.temperature, targets)

    def make(run_dir, stop):
        model, loss = nn.Embedding.from_pretrained(torch.eye(3), freeze=False, sparse=True), Tempered()
        optimizers = [SparseAdam(model.parameters()), AdamW(loss.parameters(), lr=0.1)]
        data = [(targets, targets) for _, targets in batches()]
        arguments = {"optimizers": optimizers, "train_dataloader": data, "callbacks": stop_after(stop)}
        return make_trainer(model, loss=loss, run_dir=run_dir, **arguments)

    assert_resumes_at_every_step(tmp_path, make, steps=4)


class Unfreeze(Algorithm):
    """After the third step, trains the first layer too, in a parameter group of its own."""

    access = {Event.BATCH_END: Access(writes={"trainable", "optimizer.state"})}

    def apply(self, event, state, logger):
        if state.step == 3:
            layer = state.model[0].requires_grad_()
            state.optimizers[0].add_param_group({"params": list(layer.parameters()), "lr": 0.05})


def test_a_parameter_group_that_an_algorithm_added_comes_back(tmp_path):
    def make(run_dir, stop):
        (model := mlp())[0].requires_grad_(False)
        optimizer = AdamW(model[1:].parameters(), lr=0.01)
        return make_run(run_dir, stop, model=model, optimizers=optimizer, algorithms=[Unfreeze()], audit="off")

    whole, _ = assert_resumes_at_every_step(tmp_path, make)
    assert not torch.equal(whole.state.model[0].weight, mlp()[0].weight)


def test_optimizer_state_that_has_no_place_is_not_dropped_in_silence(tmp_path):
    def make(**arguments):
        (model := mlp())[0].requires_grad_(False)
        return make_trainer(model, optimizers=AdamW(model[1:].parameters()), run_dir=tmp_path, **arguments)

    state = (trainer := make()).state
    state.optimizers[0].add_param_group({"params": list(state.model[0].requires_grad_().parameters())})
    trainer.fit()
    with pytest.raises(CheckpointError, match="was training 0.weight, 0.bias"):
        make(max_duration="2ep").fit()
    assert make(max_duration="2ep", checkpoints=Checkpoints(allow_changes=True)).fit().epoch == 2


@pytest.mark.parametrize("stop", [2, 4, 6])
@pytest.mark.parametrize(
    "schedule",
    [
        None,
        lambda optimizer: lr_scheduler.ExponentialLR(optimizer, 0.9),
        lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: 0.9**step),
    ],
)
def test_groups_that_the_script_adds_between_fits_get_their_state_back(tmp_path, schedule, stop):
    def script(run_dir, end):
        weight, bias, *head = (model := mlp()).parameters()
        weight.requires_grad_(False), bias.requires_grad_(False)
        optimizer = AdamW(head, lr=0.01)
        schedulers = schedule and ComposableScheduler(schedule(optimizer), "batch")
        trainer = make_trainer(model, optimizers=optimizer, schedulers=schedulers, run_dir=run_dir, max_duration="2ba")
        trainer.fit()
        for thawed, until in ((weight, 5), (bias, 8)):
            optimizer.add_param_group({"params": [thawed.requires_grad_()], "lr": 0.05})
            trainer.state.max_duration = f"{min(until, end)}ba"
            trainer.fit()
        return model

    script(tmp_path, stop)
    assert_same_bits(script(tmp_path, 8), script(None, 8))


def test_the_loss_scale_keeps_its_count_of_clean_steps(tmp_path):
    def make(steps):
        options = LossScaleOptions(initial=256, growth_interval=3)
        return make_trainer(precision="fp16", scaler=options, max_duration=f"{steps}ba", run_dir=tmp_path)

    make(2).fit()
    resumed = make(3)
    assert resumed.state.scaler.scale == 256
    resumed.fit()
    assert resumed.state.scaler.scale == 512


def test_a_run_resumed_after_a_discarded_step_knows_it_and_keeps_its_schedule(tmp_path):
    def make(stop):
        (model := nn.Linear(1, 1, bias=False)).weight.data.zero_()
        return make_trainer(
            model,
            loss=lambda outputs, targets: outputs.mean(),
            optimizers=SGD(model.parameters(), lr=1.0),
            schedulers=Linear(until="10ba"),
            train_dataloader=[(torch.full((1, 1), value), torch.zeros(1)) for value in (1.0, math.inf, 1.0)],
            run_dir=tmp_path,
            callbacks=stop_after(stop),
            log_interval="1ba",
        )

    with pytest.warns(RuntimeWarning, match="Discarded step 2"):
        make(2).fit()
    resumed = make(None)
    assert not resumed.state.step_applied
    resumed.fit()
    assert_same_bits(resumed.state.model.weight.data, torch.tensor([[-1.8]]))
    assert [(line["lr"], line["discarded_steps"]) for line in logged(tmp_path)] == [(1, 0), (0.9, 1), (0.8, 1)]
