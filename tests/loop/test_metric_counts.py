"""A metric is merged by the terms that it is a mean of, which need not be the loss's."""

import pytest
import torch
import torchmetrics
from torch import nn
from torch.nn import functional as F

from stretto import Mean
from tests.support import make_trainer


def next_token_loss(outputs, labels):
    return F.cross_entropy(outputs[:, :-1].flatten(0, 1), labels[:, 1:].flatten())


def evaluated(metric, size):
    """Its result in batches of `size`, and all the outputs and labels."""
    torch.manual_seed(0)
    model, tokens = nn.Embedding(3, 3), torch.randint(3, (12, 7))
    labels = tokens.masked_fill(torch.arange(7) >= torch.randint(2, 8, (12, 1)), -100)
    trainer = make_trainer(model, loss=next_token_loss, metrics={"score": metric})
    results = trainer.evaluate(list(zip(tokens.split(size), labels.split(size), strict=True)))
    return results["eval/score"], model(tokens), labels


METRICS = {
    "for each sequence": lambda o, t: ((o.argmax(-1) == t) | (t < 0)).float().mean(1).gt(0.6).float().mean(),
    "for each token": lambda o, t: 100 * (o.argmax(-1) == t)[t >= 0].float().mean(),
    "a quotient": lambda o, t: (o.argmax(-1)[t == 1] == 2).sum() / (t == 1).sum().clamp(min=1),
    "a number": lambda o, t: o[:, 0, 0].mean().item(),
    "a Mean": lambda o, t: Mean.over(o.amax(-1), t == 2),
}


@pytest.mark.parametrize("size", [1, 5])
@pytest.mark.parametrize("kind", METRICS)
def test_a_score_does_not_depend_on_the_batch_size(kind, size):
    found, outputs, labels = evaluated(METRICS[kind], size)
    assert found == pytest.approx(torch.as_tensor(METRICS[kind](outputs, labels)).item())


def test_torchmetrics_gets_the_labels_that_the_loss_scores():
    found, outputs, labels = evaluated(torchmetrics.text.Perplexity(ignore_index=-100), 5)
    assert found == pytest.approx(next_token_loss(outputs, labels).exp().item())


def test_a_batch_without_targets_gives_metrics_none():
    class Autoencoder(nn.Linear):
        def loss(self, outputs, batch):
            return F.mse_loss(outputs, batch)

    metrics = {"none": lambda outputs, targets: float(targets is None)}
    assert make_trainer(Autoencoder(6, 6), loss=None, metrics=metrics).evaluate([torch.ones(2, 6)])["eval/none"] == 1
