"""`held_still` makes a sample's outputs independent of the samples that come with it."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from stretto.objective.noise import held_still


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


NOISY = {
    "dropout": lambda: nn.Dropout(0.5),
    "fused dropout": lambda: Calls(lambda x: torch.native_dropout(x, 0.5, True)[0]),
    "attention": lambda: nn.TransformerEncoderLayer(4, 2, 8, dropout=0.5, batch_first=True),
    "recurrent": lambda: nn.Sequential(nn.LSTM(4, 4, 2, dropout=0.5, batch_first=True), Calls(lambda pair: pair[0])),
    "batch norm": lambda: nn.BatchNorm1d(3),
    "batch norm with no statistics": lambda: nn.BatchNorm1d(3, track_running_stats=False, affine=False),
    "normal": lambda: Calls(lambda x: x + torch.randn_like(x) + torch.normal(x, 2.0)),
    "uniform": lambda: Calls(lambda x: x * torch.rand(len(x), 1, 1) + torch.empty_like(x).uniform_(-1, 1)),
    "integers": lambda: Calls(lambda x: x + torch.randint(5, 1000, (len(x),))[:, None, None]),
    "mask": lambda: Calls(lambda x: x * torch.bernoulli(x.sigmoid())),
    "gumbel": lambda: Calls(F.gumbel_softmax),
    "categorical": lambda: Calls(lambda x: torch.distributions.Categorical(logits=x).sample()),
    "beta": lambda: Calls(lambda x: torch.distributions.Beta(x.exp(), 2.0).rsample()),
}


@pytest.mark.parametrize("name", NOISY)
def test_rows_come_out_alike_together_and_apart(name):
    torch.manual_seed(0)
    model, x = NOISY[name](), torch.randn(7, 3, 4)
    before, draws = {key: value.clone() for key, value in model.state_dict().items()}, torch.get_rng_state()
    with held_still([model]):
        torch.testing.assert_close(torch.cat([model(x[:4]), model(x[4:])]), model(x))
    assert all(module.training for module in model.modules()) and torch.equal(torch.get_rng_state(), draws)
    torch.testing.assert_close(dict(model.state_dict()), before)


def test_a_shuffle_still_ties_rows_together():
    with held_still([]):
        assert torch.randperm(20).tolist() != list(range(20))
        assert torch.rand(20).argsort(stable=True).tolist() != list(range(20))


def test_a_random_mask_of_tokens_has_about_its_share():
    with held_still([]):
        assert (torch.rand(3, 100) < 0.15).float().mean().item() == pytest.approx(0.15, abs=0.02)
