import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.optim import SGD, Adagrad, Adam, AdamW

from stretto import Access, Event
from stretto.algorithms import GradientClipping
from stretto.schedules import Step
from tests.optim.reference import by_hand, count_own_steps
from tests.support import Do, assert_same_bits, batches, make_trainer, mlp

KINDS = [Adam, AdamW, partial(SGD, momentum=0.9), Adagrad]
each_kind = pytest.mark.parametrize("kind", KINDS, ids=["Adam", "AdamW", "SGD", "Adagrad"])


def assert_close(first, second):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=1e-5)


def train_both(model, make, data, **arguments):
    """Train `model` with the Trainer and a copy by hand, compare them, and return both optimizers and the copy."""
    twin = copy.deepcopy(model)
    ours, theirs = make(model), make(twin)
    make_trainer(model, optimizers=ours, train_dataloader=data, **arguments).fit()
    by_hand(twin, theirs, data)
    assert_close(model, twin)
    torch.testing.assert_close(ours.state_dict()["state"], theirs.state_dict()["state"], rtol=1e-4, atol=1e-5)
    return ours, theirs, twin


@each_kind
@pytest.mark.parametrize("choice", [{"fused": False}, {"foreach": True}, {"foreach": False}], ids=str)
@pytest.mark.parametrize("extras", [False, True])
def test_an_optimizer_left_alone_is_bit_identical_to_a_hand_written_loop(kind, choice, extras):
    model, twin = (mlp(dropout=0.3 * extras, batch_norm=extras) for _ in range(2))
    ours, theirs = (kind(each.parameters(), lr=0.01, weight_decay=0.1, **choice) for each in (model, twin))
    arguments = {"algorithms": GradientClipping(0.5), "schedulers": Step("3ba", gamma=0.5)} if extras else {}
    make_trainer(model, optimizers=ours, max_duration="3ep", seed=7, **arguments).fit()
    torch.manual_seed(7)
    by_hand(twin, theirs, batches() * 3, **({"clip": 0.5, "multiplier": lambda n: 0.5 ** (n // 3)} if extras else {}))
    assert_same_bits(model, twin)
    assert_same_bits(ours.state_dict()["state"], theirs.state_dict()["state"])


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        *[(kind, {}) for kind in (Adam, AdamW, SGD, Adagrad)],
        *[(kind, {"maximize": True, "weight_decay": 0.1}) for kind in (Adam, AdamW, SGD, Adagrad)],
        *[(kind, {"lr": torch.tensor(0.02)}) for kind in (Adam, AdamW, SGD, Adagrad)],
        *[(kind, {"fused": True}) for kind in (Adam, AdamW, SGD, Adagrad)],
        (Adam, {"amsgrad": True, "betas": (0.8, 0.5), "eps": 1e-3}),
        (Adam, {"decoupled_weight_decay": True, "weight_decay": 0.1}),
        (AdamW, {"amsgrad": True, "betas": (torch.tensor(0.8), torch.tensor(0.5))}),
        (SGD, {"momentum": 0.9, "maximize": True}),
        (SGD, {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
        (SGD, {"momentum": 0.9, "dampening": 0.5}),
        (Adagrad, {"lr_decay": 0.1, "initial_accumulator_value": 0.5, "eps": 1e-3}),
    ],
    ids=lambda value: getattr(value, "__name__", None) or "-".join(value),
)
def test_the_fused_path_follows_the_optimizers_own_step(kind, options, monkeypatch):
    kind([torch.zeros(1)])  # The first instance makes torch wrap `step`.
    calls = count_own_steps(monkeypatch, kind)
    ours, theirs, _ = train_both(mlp(), lambda model: kind(model.parameters(), **{"lr": 0.01} | options), batches(12))
    assert (calls.count(ours), calls.count(theirs)) == (int("dampening" in options), 12)


@each_kind
def test_groups_keep_their_own_settings(kind):
    def make(model):
        groups = [{"params": model[0].parameters(), "weight_decay": 0.3}, {"params": model[2].parameters(), "lr": 0.03}]
        return kind(groups, lr=0.01)

    train_both(mlp(), make, batches(8))


class Patchy(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.sometimes, self.never, self.calls = mlp(), mlp(1), mlp(2), 0
        self.body[0].requires_grad_(False)

    def forward(self, inputs):
        self.calls += 1
        return self.body(inputs) + (0 if self.calls % 3 else self.sometimes(inputs))


@pytest.mark.parametrize("kind", [*KINDS, partial(SGD, momentum=0.9, dampening=0.5)])
def test_parameters_without_a_gradient_neither_decay_nor_count_steps(kind):
    model = Patchy()
    train_both(model, lambda model: kind(model.parameters(), lr=0.01, weight_decay=0.1), batches(10))
    assert_same_bits(model.never, mlp(2))
    assert_same_bits(model.body[0], mlp()[0])


@each_kind
@pytest.mark.parametrize("state_first", [False, True])
def test_channels_last_weights_meet_the_right_elements_of_their_state(kind, state_first):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Tanh(), nn.Conv2d(4, 3, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    data = [(torch.randn(8, 3, 5, 5), targets) for _, targets in batches(6)]

    def make(model):
        optimizer = kind(model.parameters(), lr=0.01)
        by_hand(model, optimizer, data[: 2 * state_first])
        model.to(memory_format=torch.channels_last)
        return optimizer

    train_both(model, make, data)


@each_kind
def test_state_loaded_beforehand_is_used_and_the_optimizer_still_steps_afterwards(kind):
    model = mlp()
    earlier = kind(model.parameters(), lr=0.01)
    by_hand(model, earlier, batches(3, seed=1))

    def make(model):
        optimizer = kind(model.parameters(), lr=0.01)
        optimizer.load_state_dict(copy.deepcopy(earlier.state_dict()))
        return optimizer

    ours, theirs, twin = train_both(model, make, batches())
    by_hand(model, ours, batches(3, seed=2))
    by_hand(twin, theirs, batches(3, seed=2))
    assert_close(model, twin)


def test_state_loaded_in_mid_run_replaces_the_cached_state():
    model, twin = mlp(), mlp()
    optimizer = AdamW(model.parameters(), lr=0.01)
    fresh = copy.deepcopy(optimizer.state_dict())
    reset = Do(Event.BATCH_END, Access(writes={"optimizer.state"}), lambda state: optimizer.load_state_dict(fresh))
    make_trainer(model, optimizers=optimizer, algorithms=reset).fit()
    for batch in batches():
        by_hand(twin, AdamW(twin.parameters(), lr=0.01), [batch])
    assert_close(model, twin)


def test_a_gradient_assigned_in_another_layout_is_applied_to_the_right_elements():
    def transpose(state):
        weight = state.model[0].weight
        weight.grad = weight.grad.t().contiguous().t()

    algorithm = Do(Event.BEFORE_STEP, Access(reads={"parameters"}, writes={"gradients"}), transpose)
    train_both(mlp(), lambda model: AdamW(model.parameters(), lr=0.01), batches(), algorithms=algorithm)


@pytest.mark.parametrize("fused", [None, True])
def test_sgd_updates_every_element_of_half_precision_parameters(fused):
    model, twin = mlp().bfloat16(), mlp().bfloat16()
    data = [(inputs.bfloat16(), targets) for inputs, targets in batches()]
    optimizer = SGD(model.parameters(), lr=0.1, fused=fused)
    make_trainer(model, optimizers=optimizer, train_dataloader=data, precision="bf16-true").fit()
    by_hand(twin, SGD(twin.parameters(), lr=0.1), data)
    assert_same_bits(model, twin)
    assert optimizer.param_groups[0]["fused"] is fused


@pytest.mark.parametrize("fused", [None, True])
@pytest.mark.parametrize("kind", [SGD, Adagrad])
def test_sparse_gradients_take_the_optimizers_own_step(kind, fused):
    model = nn.EmbeddingBag(10, 3, sparse=True)
    twin = copy.deepcopy(model)
    data = [((inputs.abs() * 2).long(), targets) for inputs, targets in batches()]
    make_trainer(model, optimizers=kind(model.parameters(), lr=0.1, fused=fused), train_dataloader=data).fit()
    by_hand(twin, kind(twin.parameters(), lr=0.1), data)
    assert_same_bits(model, twin)
