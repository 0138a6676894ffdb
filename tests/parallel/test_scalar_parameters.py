"""FSDP has no rows to cut in a scalar, such as CLIP's temperature."""

from functools import partial

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

from stretto import Loader
from stretto.algorithms import EMA, GradientClipping
from tests.parallel.workloads import assert_close, by_hand, fitted, in_batches, sgd
from tests.processes import run_on
from tests.support import assert_same_bits, make_trainer, mlp, samples

DATA = TensorDataset(*samples(17))  # The last batch leaves a process without data.
OPTIMIZERS = {
    "sgd": sgd,
    "adamw": lambda model: torch.optim.AdamW(model.parameters(), lr=0.01),
    "foreach": lambda model: torch.optim.RMSprop(model.parameters(), lr=0.001, foreach=True),
}


class Tempered(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale, self.unused, self.temperature = (nn.Parameter(torch.tensor(2.0)) for _ in range(3))
        self.layers = mlp()
        self.layers[0].scale = self.scale

    def forward(self, inputs):
        return self.layers(inputs) * self.scale


def loss(model, outputs, targets):
    return F.cross_entropy(outputs / model.temperature, targets)


def trainer(optimizer, duration, **arguments):
    return make_trainer(
        model := Tempered(),
        loss=partial(loss, model),
        optimizers=OPTIMIZERS[optimizer](model),
        train_dataloader=Loader(DATA, 8),
        max_duration=duration,
        grad_accum=2,
        **{"algorithms": GradientClipping(0.2)} | arguments,
    )


def expected(optimizer):
    model = Tempered()
    return by_hand(model, in_batches(DATA, 8) * 2, partial(loss, model), OPTIMIZERS[optimizer], clip=0.2)[0]


def train(optimizer, loss_over):
    return fitted(trainer(optimizer, "6ba", parallel="fsdp", loss_over=loss_over))


@pytest.mark.parametrize(("optimizer", "loss_over"), [("sgd", "terms"), ("sgd", "batch"), ("foreach", "terms")])
def test_scalars_train_as_in_one_process(optimizer, loss_over):
    assert_close(run_on(2, train, optimizer, loss_over), [expected(optimizer)] * 2)


def stop_resume_and_export(folder):
    averaged = [
        fitted(trainer("adamw", end, parallel="fsdp", algorithms=EMA(0.5), run_dir=folder / name))
        for name, end in (("a", "6ba"), ("b", "2ba"), ("b", "6ba"))
    ]
    assert_same_bits(averaged[0], averaged[2])
    run = trainer("adamw", "4ba", parallel="fsdp", run_dir=folder / "c")
    weights = fitted(run)
    run.export(folder / "model.safetensors")
    return weights


@pytest.mark.filterwarnings("ignore:.*resum")
def test_checkpoints_and_exports_keep_their_shape(tmp_path):
    weights, _ = run_on(2, stop_resume_and_export, tmp_path)
    assert_same_bits(load_file(tmp_path / "model.safetensors")["temperature"], weights["temperature"])
    assert weights["temperature"].shape == ()
    assert_close(fitted(trainer("adamw", "6ba", run_dir=tmp_path / "c")), expected("adamw"))
