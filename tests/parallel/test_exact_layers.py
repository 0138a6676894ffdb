"""Under FSDP, a layer that runs with autocast off gets the weights that it has under DDP."""

import torch
from torch import nn
from torch.nn import functional as F

from tests.processes import run_on
from tests.support import batches, make_trainer, mlp


class Routed(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.called, self.read = mlp(), mlp(1)[2], mlp(2)[2]

    def forward(self, inputs):
        hidden = self.body[:2](inputs)
        with torch.autocast("cpu", enabled=False):
            exact = self.called(hidden.float()) + F.linear(hidden.float(), self.read.weight, self.read.bias)
        return self.body[2](hidden) + exact


def train_both_ways():
    found = {}
    for parallel in ("ddp", "fsdp"):
        model, types = Routed(), []
        model.body[0].register_forward_pre_hook(
            lambda layer, _, types=types: types.append(layer.weight.dtype) if torch.is_grad_enabled() else None
        )
        trainer = make_trainer(
            model,
            train_dataloader=batches(seed=torch.distributed.get_rank()),
            optimizers=lambda model: torch.optim.SGD(model.parameters(), lr=0.1),
            precision="bf16",
            parallel=parallel,
        )
        trainer.fit()
        found[parallel] = dict(trainer.snapshot().weights), types[-1], trainer.predict(batches())
    return found


def test_a_layer_with_autocast_off_trains_and_predicts_as_under_ddp():
    found = run_on(2, train_both_ways)[0]
    (weights, gathered_as, outputs), (expected_weights, _, expected_outputs) = found["fsdp"], found["ddp"]
    torch.testing.assert_close(weights, expected_weights, rtol=1e-6, atol=1e-7)
    torch.testing.assert_close(outputs, expected_outputs)
    assert gathered_as is torch.bfloat16
