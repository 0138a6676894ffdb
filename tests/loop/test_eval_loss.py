"""eval/loss is the loss of all the data if it is a sum of means, and else the average over whole global batches."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

from stretto import Event, Loader, Phase, Trainer
from tests.processes import rank, run_on
from tests.support import Watch

SIZE = 7


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Dropout(0.5), nn.Linear(8, 5))


def data():
    """The first batch has no targets above 0, and the last has one sample."""
    generator = torch.Generator().manual_seed(1)
    inputs, targets = (torch.randn(3 * SIZE + 1, 5, generator=generator) for _ in range(2))
    targets[:SIZE] = -targets[:SIZE].abs()
    return inputs, targets


def masked(outputs, targets):
    return ((outputs - targets).square() * (targets > 0)).sum() / (targets > 0).sum().clamp(min=1)


def contrastive(outputs, targets):
    return F.cross_entropy(outputs @ targets.T, torch.arange(len(outputs)))


def well_learnt(outputs, targets):
    """Each sample is so much like itself that any few have a loss of 0."""
    unit = F.normalize(outputs, dim=1)
    return F.cross_entropy(200 * unit @ unit.T, torch.arange(len(outputs)))


COUNTED = {
    "masked": masked,
    "sum of means": lambda o, t: masked(o, t) + 0.5 * F.l1_loss(o, t) + 2,
    "short cut": lambda o, t: (o - t)[t > 0].abs().mean() if (t > 0).any() else o.sum() * 0,
}
UNCOUNTED = {
    "contrastive": contrastive,
    "well learnt": well_learnt,
    "root": lambda o, t: F.mse_loss(o, t).sqrt(),
    "sum": lambda o, t: (o - t).abs().sum(),
    "a root from the second batch on": lambda o, t: F.mse_loss(o, t).sqrt() if (t > 0).any() else F.mse_loss(o, t),
}


class WithLoss(nn.Module):
    def __init__(self, loss):
        super().__init__()
        self.body, self.function = network(), loss

    def forward(self, inputs, targets):
        return {"loss": self.function(self.body(inputs), targets)}


def evaluated(loss, way, **options):
    dataset, name = TensorDataset(*data()), "eval/loss"

    def objective(model, batch, state):
        return loss(model(batch[0]), batch[1])

    if way == "forward":
        dataset, options["model"] = [{"inputs": x, "targets": y} for x, y in dataset], WithLoss(loss)
    elif way == "phases":
        model, name = network(), "eval/second/loss"
        first, second = (torch.optim.SGD(model[index].parameters()) for index in (0, 3))
        phases = [Phase("first", lambda model, batch, state: model(batch[0]).mean(), first)]
        options |= {"model": model, "phases": [*phases, Phase("second", objective, second)]}
    else:
        options |= {"model": network(), way: loss if way == "loss" else objective}
    trainer = Trainer(device="cpu", **options)
    first, again = (trainer.evaluate(Loader(dataset, SIZE))[name] for _ in range(2))
    assert first == again
    return first


def by_hand(loss, sizes):
    inputs, targets = data()
    pairs = zip(network().eval()(inputs).split(sizes), targets.split(sizes), strict=True)
    return sum(loss(outputs, own).item() * len(own) for outputs, own in pairs) / len(inputs)


def check(way, names=(*COUNTED, *UNCOUNTED), **options):
    for name in names:
        loss = (COUNTED | UNCOUNTED)[name]
        expected = by_hand(loss, 100 if name in COUNTED else SIZE)
        assert evaluated(loss, way, **options) == pytest.approx(expected, rel=1e-4), (name, way, options)


@pytest.mark.parametrize("way", ["loss", "objective", "phases", "forward"])
def test_in_one_process(way):
    check(way)


def check_on_this_process():
    check("loss")
    for way in ("objective", "phases", "forward"):
        check(way, ["masked", "contrastive"])
    check("forward", ["masked", "short cut", "contrastive", "a root from the second batch on"], parallel="fsdp")
    assert evaluated(contrastive, "loss", loss_over="batch") == pytest.approx(by_hand(contrastive, SIZE), rel=1e-5)
    by_shares = by_hand(contrastive, [4, 3] * 3 + [1])
    assert evaluated(contrastive, "loss", loss_over="microbatch") == pytest.approx(by_shares, rel=1e-5)

    def talks(outputs, targets):
        torch.distributed.all_reduce(processes := torch.ones(()))
        return F.mse_loss(outputs, targets) * processes

    assert evaluated(talks, "loss") == pytest.approx(2 * by_hand(F.mse_loss, SIZE), rel=1e-5)

    shown = Watch(Event.EVAL_BATCH_END, lambda state: (len(state.inputs), len(state.outputs)))
    evaluated(contrastive, "loss", callbacks=[shown])
    assert shown.seen == 2 * ([(3, 3)] * 3 if rank() else [(4, 4)] * 3 + [(1, 1)])


def test_on_two_processes():
    run_on(2, check_on_this_process)


def test_a_forced_method_takes_a_masked_mean_batch_by_batch():
    assert evaluated(masked, "loss", loss_over="batch") == pytest.approx(by_hand(masked, SIZE), rel=1e-5)
