import pytest
import torch
from torch import nn

from tests.support import make_trainer, mlp


def test_the_table_has_each_modules_size_trained_share_types_and_mode():
    model = nn.Sequential(mlp(batch_norm=True), nn.Linear(3, 300, dtype=torch.float64))
    model[0][1].eval().requires_grad_(False)
    optimizer, teacher = torch.optim.SGD(model[0].parameters(), lr=0.1), nn.Linear(6, 3).eval()
    with pytest.warns(UserWarning, match="No optimizer holds 1.weight"):
        trainer = make_trainer(model, optimizers=optimizer, companions={"teacher": teacher})
    assert trainer.summary(depth=1).splitlines() == [
        "Module             Class       Parameters  Trained  Types             Mode",
        "model              Sequential       1,395   11.68%  float32, float64  mixed",
        "  0                Sequential         195   83.59%  float32           mixed",
        "  1                Linear           1,200       0%  float64           train",
        "companion teacher  Linear              21       0%  float32           eval",
    ]
    assert "1 BatchNorm1d 32 0% float32 eval" in " ".join(trainer.summary().split())


def test_tied_parameters_count_once_and_lazy_ones_are_named():
    model = nn.Sequential(nn.Linear(6, 6, bias=False), nn.Linear(6, 6, bias=False), nn.LazyLinear(3))
    model[1].weight = model[0].weight
    _, row = make_trainer(model).summary(depth=0).splitlines()
    assert " ".join(row.split()) == "model Sequential 36 + lazy 100% float32 train"
