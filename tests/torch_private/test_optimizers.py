"""These fail when torch changes something private about its optimizers or schedulers."""

import pytest
import torch
from torch.optim import SGD, Adagrad, Adam, AdamW
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from stretto.optim.fused import FusedStep
from stretto.torch_private import optimizers as kernels
from tests.optim.reference import by_hand
from tests.support import assert_same_bits, batches, make_trainer, mlp

CPU = torch.device("cpu")
COMMON = {"lr", "weight_decay", "maximize", "foreach", "fused", "differentiable"}
ADAM = {"betas", "eps", "amsgrad", "capturable", "decoupled_weight_decay"}
STOCK = [
    (Adam, {"amsgrad": True}, ADAM),
    (AdamW, {}, ADAM),
    (SGD, {"momentum": 0.9}, {"momentum", "dampening", "nesterov"}),
    (Adagrad, {}, {"lr_decay", "eps", "initial_accumulator_value"}),
]


@pytest.mark.parametrize(("kind", "options", "settings"), STOCK)
def test_torch_has_the_kernel_and_no_setting_or_state_that_it_would_miss(kind, options, settings):
    parameter = torch.ones(40, requires_grad=True)
    optimizer = kind([parameter], **options)
    kernel = kernels.kernel_for(optimizer, CPU)
    assert kernel is not None
    assert set(optimizer.defaults) == COMMON | settings
    parameter.grad = torch.ones(40)
    optimizer.step()
    assert set(optimizer.state[parameter]) == {
        *kernel.slots(optimizer.param_groups[0]),
        *["step"] * kernel.counts_steps,
    }

    before = parameter.clone(), {name: value.clone() for name, value in optimizer.state[parameter].items()}
    parameter.grad.fill_(torch.nan)
    assert FusedStep(optimizer, CPU).try_step(torch.tensor(False), torch.tensor(1.0))
    assert_same_bits((parameter, optimizer.state[parameter]), before)


@pytest.mark.parametrize(
    "register",
    [
        lambda optimizer, hook: optimizer.register_step_pre_hook(hook),
        lambda optimizer, hook: optimizer.register_step_post_hook(hook),
        lambda optimizer, hook: register_optimizer_step_pre_hook(hook),
        lambda optimizer, hook: register_optimizer_step_post_hook(hook),
    ],
)
def test_every_kind_of_step_hook_sees_every_step(register):
    model, calls = mlp(), []
    optimizer = AdamW(model.parameters())
    with register(optimizer, lambda *arguments: calls.append(1)):
        make_trainer(model, optimizers=optimizer).fit()
    assert len(calls) == 4
    assert not kernels.is_observed(optimizer)


def test_a_wrapped_step_counts_as_observed_unless_a_torch_scheduler_wrapped_it():
    optimizer = AdamW(mlp().parameters())
    torch.optim.lr_scheduler.StepLR(optimizer, 1)
    assert not kernels.is_observed(optimizer)
    optimizer.step = lambda: None
    assert kernels.is_observed(optimizer)


def test_a_torch_whose_kernel_differs_falls_back_to_the_optimizers_own_step(monkeypatch):
    monkeypatch.setattr(torch, "_fused_adamw_", lambda other, arguments: None)
    model, twin = mlp(), mlp()
    make_trainer(model).fit()
    by_hand(twin, AdamW(twin.parameters(), lr=0.01), batches())
    assert_same_bits(model, twin)


def test_the_loss_scale_kernel_halves_after_an_overflow_and_doubles_after_clean_steps():
    scale, clean_steps, seen = torch.tensor(8.0), torch.tensor(0, dtype=torch.int32), []
    for found_inf in (1.0, 0.0, 0.0):
        kernels.update_loss_scale_(scale, clean_steps, torch.tensor(found_inf), 2.0, 0.5, 2)
        seen.append(scale.item())
    assert seen == [4, 4, 8]


def test_the_kernels_have_the_names_by_which_a_replay_knows_them():
    assert torch._fused_adagrad_.__name__ == kernels.FUSED_ADAGRAD
    for kernel in (torch._fused_adam_, torch._fused_adamw_, torch._fused_sgd_):
        assert kernel.__name__.startswith(kernels.FUSED_PREFIX)


def test_every_attribute_of_a_plain_optimizer_is_known_as_torchs():
    optimizer = SGD(mlp().parameters())
    kernels.mark_stepped(optimizer)
    assert all(map(kernels.is_torchs_attribute, vars(optimizer)))
    assert not kernels.is_torchs_attribute("master_weights")


@pytest.mark.filterwarnings("error")
def test_a_scheduler_accepts_an_optimizer_that_is_marked_as_stepped():
    optimizer = SGD(mlp().parameters(), lr=1.0)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, gamma=0.5)
    kernels.mark_stepped(optimizer)
    scheduler.step()
    assert kernels.last_rates(scheduler) == [0.5]


def test_composed_schedulers_show_their_parts():
    optimizer, schedulers = SGD(mlp().parameters()), torch.optim.lr_scheduler
    parts = [schedulers.StepLR(optimizer, 1), schedulers.StepLR(optimizer, 2)]
    sequence = schedulers.SequentialLR(optimizer, parts, [3])
    assert kernels.inner_schedulers(sequence) == kernels.inner_schedulers(schedulers.ChainedScheduler(parts)) == parts
    assert kernels.switching_steps(sequence) == [3]
    assert (kernels.inner_schedulers(parts[0]), kernels.switching_steps(parts[0])) == ([], None)
