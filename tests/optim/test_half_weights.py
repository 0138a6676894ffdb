import warnings
from collections import Counter

import pytest
import torch
from torch.optim import SGD, Adagrad, AdamW, Optimizer

from stretto import Access, Event, NonFiniteError
from stretto.models import whole_weights
from stretto.optim.fused import FusedStep
from stretto.schedules import Cosine
from stretto.torch_private import optimizers as kernels
from tests.gpu import DEVICES
from tests.processes import outcomes_on
from tests.replay.stand_in import install
from tests.support import Do, assert_same_bits, batches, make_trainer, mlp


class Signs(Optimizer):
    """Steps by the gradient's sign, and deals with what the weight's type can't hold as `rounding` says."""

    def __init__(self, parameters, lr, rounding):
        super().__init__(parameters, {"lr": lr})
        self.rounding = rounding

    def step(self, closure=None):
        for group in self.param_groups:
            for weight in group["params"]:
                state, update = self.state[weight], -group["lr"] * weight.grad.sign()
                if self.rounding == "master":
                    weight.copy_(state.setdefault("master", weight.float().clone()).add_(update))
                elif self.rounding == "kahan":
                    owed, before = state.setdefault("owed", torch.zeros_like(weight)).add_(update), weight.clone()
                    owed.add_(before - weight.add_(owed))
                elif self.rounding == "stochastic":
                    bits = (weight.float() + update).view(torch.int32)
                    weight.copy_((bits + torch.randint_like(bits, 2**16) & -(2**16)).view(torch.float32))
                else:
                    weight.add_(update)


def trainer_in(dtype, optimizers, model=None, **arguments):
    data = [(inputs.to(dtype), targets) for inputs, targets in batches()]
    return make_trainer((model or mlp()).to(dtype), optimizers=optimizers, train_dataloader=data, **arguments)


def said_by(trainer):
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        trainer.fit()
    return [str(each.message) for each in said]


def overflow(parallel="auto"):
    model = mlp()
    model[0].bias.data[-1] = -100  # A dead unit, whose gradient of 0 Adam divides by 0.
    trainer = trainer_in(torch.float16, lambda model: AdamW(model.parameters()), model, parallel=parallel)
    before = trainer.snapshot().weights
    with pytest.raises(NonFiniteError, match=r"AdamW's update made 0.weight non-finite.*model.float\(\)"):
        trainer.fit()
    assert_same_bits(whole_weights(model), before)


def test_an_update_that_overflows_float16_is_undone_and_refused():
    overflow()


@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_every_process_undoes_it(parallel):
    assert outcomes_on(2, overflow, parallel) == [None, None]


@pytest.mark.parametrize(
    ("dtype", "make"),
    [
        (torch.bfloat16, lambda model: AdamW(model.parameters(), lr=2e-5)),
        (torch.bfloat16, lambda model: Adagrad(model.parameters(), lr=2e-5)),
        (torch.float16, lambda model: SGD(model.parameters(), lr=1e-5, momentum=0.9)),
    ],
)
def test_updates_that_round_away_are_warned_of_once(dtype, make):
    (message,) = said_by(trainer_in(dtype, make, max_duration="20ba", schedulers=Cosine(warmup="6ba")))
    assert f"{str(dtype).removeprefix('torch.')} weights" in message and "model.float()" in message


@pytest.mark.parametrize(("rounding", "warnings"), [("nearest", 1), ("master", 0), ("kahan", 0), ("stochastic", 0)])
def test_another_librarys_optimizer_is_warned_of_only_if_its_updates_never_add_up(rounding, warnings):
    trainer = trainer_in(torch.bfloat16, lambda model: Signs(model.parameters(), 2e-6, rounding), max_duration="510ba")
    assert ["round away" in message for message in said_by(trainer)] == [True] * warnings


@pytest.mark.parametrize("rounding", ["master", "kahan", "stochastic"])
def test_an_optimizer_that_copes_gets_no_warning_and_keeps_its_bits(rounding):
    trainer = trainer_in(torch.bfloat16, lambda model: Signs(model.parameters(), 2e-5, rounding))
    assert said_by(trainer) == []
    model = mlp().bfloat16()
    optimizer = Signs(model.parameters(), 2e-5, rounding)
    torch.manual_seed(0)
    for inputs, targets in trainer.state.train_dataloader:
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(inputs), targets).backward()
        with torch.no_grad():
            optimizer.step()
    assert_same_bits(trainer.state.model, model)


def test_a_warm_up_to_a_rate_that_moves_the_weights_gets_no_warning():
    schedule = {"schedulers": Cosine(warmup="100ba"), "max_duration": "110ba"}
    assert said_by(trainer_in(torch.bfloat16, lambda model: AdamW(model.parameters(), lr=0.03), **schedule)) == []


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_frozen_half_weights_get_no_warning(dtype):
    model = mlp()
    model[0].to(dtype).requires_grad_(False)
    assert said_by(make_trainer(model, optimizers=AdamW(model.parameters(), lr=2e-5), precision="bf16")) == []


@pytest.fixture(params=DEVICES)
def fusing_bf16(request, monkeypatch):
    """A device on which bf16 weights take the fused path. The CPU's Adam kernel is sound."""
    if request.param == "cpu":
        monkeypatch.setattr(kernels, "dtypes_on", lambda device: (torch.float32, torch.bfloat16))
    return request.param


class Mixed(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = mlp()
        self.layers[0].bfloat16()

    def forward(self, inputs):
        return self.layers[1:](self.layers[0](inputs.bfloat16()).float())


@pytest.mark.filterwarnings("ignore:Discarded step")
def test_a_group_of_two_types_is_fused_and_gated_and_gets_torchs_own_bits(fusing_bf16, monkeypatch):
    data, reference = batches(), Mixed().to(fusing_bf16)
    optimizer = AdamW(reference.parameters(), lr=0.05, fused=True)
    for inputs, targets in data:
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(reference(inputs.to(fusing_bf16)), targets.to(fusing_bf16)).backward()
        optimizer.step()
    monkeypatch.setattr(FusedStep, "own_step", lambda self: pytest.fail("It left the fused path."))
    data.insert(2, (data[0][0] * torch.nan, data[0][1]))
    options = {"optimizers": lambda model: AdamW(model.parameters(), lr=0.05), "device": fusing_bf16}
    make_trainer(model := Mixed(), train_dataloader=data, **options).fit()
    assert_same_bits(model, reference)


@pytest.mark.parametrize("replay", [False, True])
def test_fused_updates_that_round_away_are_still_reported(fusing_bf16, replay, monkeypatch):
    if fusing_bf16 == "cpu":
        install(monkeypatch, Counter())

    def shrink(state):  # Only after the update has been recorded.
        if state.step == 9:
            state.optimizers[0].param_groups[0]["eps"] = 1e4

    options = {"device": fusing_bf16, "replay": replay, "max_duration": "20ba"}
    options["algorithms"] = [Do(Event.BATCH_START, Access(writes={"optimizer.eps"}), shrink)]
    trainer = trainer_in(torch.bfloat16, lambda model: AdamW(model.parameters(), lr=0.05, weight_decay=0), **options)
    (said,) = said_by(trainer)
    assert "round away" in said
