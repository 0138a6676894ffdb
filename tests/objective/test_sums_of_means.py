"""Masked means, and sums of means with different counts, are weighted exactly. Other losses say why they are not."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from stretto import BatchSpec, Event, Mean
from stretto.models import Models
from stretto.objective.counting import Counting, UncountedError
from stretto.objective.watching import Watch
from stretto.objective.weighting import add_up
from tests import support
from tests.objective.reference import one_step, plain_step
from tests.processes import rank, run_on
from tests.support import make_trainer, metrics_lines, weights


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.body = nn.Sequential(nn.Linear(5, 6), nn.Tanh(), nn.Linear(6, 3))
        self.log_variance = nn.Parameter(torch.tensor([0.3]))

    def forward(self, inputs):
        return self.body(inputs)


def masked(outputs, targets):
    return (outputs.square() * (targets > 0)).sum() / (targets > 0).sum()


def entropy(outputs, targets):
    return F.cross_entropy(outputs, targets.argmax(1).masked_fill(targets[:, 0] < 0, -100))


def added_in_place(outputs, targets):
    total = torch.zeros(1)
    total += masked(outputs, targets)
    total -= 0.5 * outputs[targets > 1].mean()
    total /= 3
    return total


def with_a_short_cut(outputs, targets):
    return outputs[targets > 0].square().mean() if (targets > 0).any() else outputs.sum() * 0


COUNTED = {
    "masked": lambda o, t, m: masked(o, t),
    "indexed": lambda o, t, m: F.mse_loss(o[t > 0], t[t > 0]),
    "read divisor": lambda o, t, m: (o.square() * (t > 0)).sum() / max(int((t > 0).sum()), 1),
    "length of a selection": lambda o, t, m: o[t > 0].square().sum() / len(o[t > 0]),
    "epsilon": lambda o, t, m: (o.square() * t.relu()).sum() / (t.relu().sum() + 1e-8),
    "all terms over the positives": lambda o, t, m: (o - t).square().sum() / (t > 0).sum().clamp(min=1),
    "sum over the samples": lambda o, t, m: F.mse_loss(o, t, reduction="sum") / len(o),
    "two means": lambda o, t, m: masked(o, t) + F.l1_loss(o, t),
    "three means": lambda o, t, m: 1 - entropy(o, t) / 2 + 3 * masked(o, t) - o.mean(),
    "in place": lambda o, t, m: added_in_place(o, t),
    "stacked": lambda o, t, m: torch.stack([masked(o, t), masked(o, -t)]).mean(),
    "Means added": lambda o, t, m: Mean.over(o.square(), t > 0) + Mean.over(o.abs(), t < 1),
    "weight decay": lambda o, t, m: masked(o, t) + 0.1 * m.body[0].weight.square().sum(),
    "learnt variance": lambda o, t, m: (-m.log_variance).exp() * entropy(o, t) + m.log_variance,
    "learnt and masked": lambda o, t, m: masked(o, t) / m.log_variance.exp() + m.log_variance,
    "checkpointed": lambda o, t, m: checkpoint(masked, o, t, use_reentrant=False) + F.l1_loss(o, t),
    "short cut": lambda o, t, m: with_a_short_cut(o, t),
}
UNCOUNTED = {
    "applies sqrt": lambda o, t: F.mse_loss(o, t).sqrt(),
    "multiplies two": lambda o, t: o.mean() * masked(o, t),
    "has a gradient": lambda o, t: (o.sigmoid() * t).sum() / o.sigmoid().sum(),
    "is no count": lambda o, t: o.sum() / t.mean(),
    "not divided by a count": lambda o, t: (o - t).square().sum() / 100,
    "a sum over the batch": lambda o, t: F.mse_loss(o, t, reduction="sum"),
    "statistic of the whole batch": lambda o, t: (o * (t - t.mean())).mean(),
    "is no mean": lambda o, t: o.max(),
    "can't share equally": lambda o, t: o.mean(0).square().mean(),
}


def data():
    """The first batch's mask is full. The second's is uneven, and empty in its first rows."""
    generator = torch.Generator().manual_seed(0)
    inputs, targets = torch.randn(2, 8, 5, generator=generator), torch.randn(2, 8, 3, generator=generator)
    targets[0] = targets[0].abs() + 0.1
    targets[0, -1, 0], targets[1, :3], targets[1, -1] = 2, -1, 1.5
    return list(zip(inputs, targets, strict=True))


def batches_for(name):
    first, second = data()
    return [second, second] if name == "stacked" else [first, second, second]


def plain(name):
    model, losses = Net(), []
    for inputs, targets in batches_for(name):
        model.zero_grad()
        (loss := COUNTED[name](model(inputs), targets, model)).backward()
        torch.optim.SGD(model.parameters(), lr=0.3).step()
        losses.append(loss.item())
    return weights(model), losses


class WithLoss(Net):
    def __init__(self, loss):
        super().__init__()
        self.function = loss

    def forward(self, inputs, labels):
        return {"loss": self.function(self.body(inputs), labels, self)}


def trained(name, way="loss", rows=slice(None), **arguments):
    loss, loader = COUNTED[name], [(inputs[rows], targets[rows]) for inputs, targets in batches_for(name)]
    model = WithLoss(loss) if way == "forward" else Net()
    if way == "forward":
        arguments["loss"], loader = None, [{"inputs": inputs, "labels": labels} for inputs, labels in loader]
    elif way == "objective":
        arguments |= {"loss": None, "objective": lambda model, batch, _: loss(model(batch[0]), batch[1], model)}
    else:
        arguments["loss"] = lambda outputs, targets: loss(outputs, targets, model)
    sgd = lambda model: torch.optim.SGD(model.parameters(), lr=0.3)  # noqa: E731
    trainer = make_trainer(model, optimizers=sgd, train_dataloader=loader, loss_over="terms", **arguments)
    trainer.fit()
    return trainer.snapshot().weights


@pytest.mark.parametrize(("way", "parts"), [("loss", 1), ("loss", 3), ("objective", 4), ("forward", 3)])
@pytest.mark.parametrize("name", COUNTED)
def test_a_sum_of_means_gives_plain_torchs_weights_and_losses(name, way, parts, tmp_path):
    found = trained(name, way, grad_accum=parts, run_dir=tmp_path, log_interval="1ba")
    right, losses = plain(name)
    torch.testing.assert_close(found, right)
    assert [line["train/loss"] for line in metrics_lines(tmp_path)] == pytest.approx(losses, rel=1e-4)


def on_uneven_shares(names, way, parallel):
    run = {"rows": [slice(3), slice(3, 8)][rank()], "parallel": parallel}
    return {name: trained(name, way, grad_accum=1 + index % 2, **run) for index, name in enumerate(names)}


@pytest.mark.parametrize(
    ("names", "way", "parallel"),
    [([*COUNTED], "loss", "ddp"), (["masked", "three means", "learnt and masked"], "forward", "fsdp")],
)
def test_and_so_it_does_on_two_processes(names, way, parallel):
    for found in run_on(2, on_uneven_shares, names, way, parallel):
        torch.testing.assert_close(found, {name: plain(name)[0] for name in names})


@pytest.mark.parametrize("way", ["loss", "objective", "forward"])
def test_and_compiled(way):
    torch.testing.assert_close(trained("two means", way, grad_accum=2, compile=True), plain("two means")[0])


def learnt(loss, model, inputs, targets):
    counting = Counting(BatchSpec(), -100, Models(model, None, None))
    with torch.no_grad(), Watch(batch := (inputs, targets)) as watch:
        found = loss(model(inputs), targets)
    counting.learn(watch, found, batch, len(inputs))
    return counting


@pytest.mark.parametrize("why", UNCOUNTED)
def test_any_other_loss_says_why_it_is_not_counted(why):
    assert why in learnt(UNCOUNTED[why], Net(), *data()[1]).why_uncounted


@pytest.mark.parametrize(
    ("rows", "loss"),
    [
        (slice(1), lambda o, t: o.sum() / len(o) + (o * (t > 0)).sum() / max(int((t > 0).sum()), 1)),
        (slice(6, 8), lambda o, t: (o * (t > 0)).sum() / 2 / int((t > 0).sum())),
    ],
    ids=["one row and no terms", "a factor that equals the rows"],
)
def test_a_divisor_that_could_be_either_of_two_counts_is_not_guessed(rows, loss):
    inputs, targets = data()[1]
    assert "either of two counts" in learnt(loss, Net(), inputs[rows], targets[rows]).why_uncounted


def test_the_pieces_of_some_calls_add_up_to_the_loss_of_all_their_samples():
    model, (inputs, targets), calls = Net(), data()[1], []
    loss = lambda o, t: COUNTED["three means"](o, t, model)  # noqa: E731
    counting = learnt(loss, model, inputs, targets)
    for batch in zip(inputs.split(3), targets.split(3), strict=True):
        with Watch(batch) as watch:
            found = loss(model(batch[0]), batch[1])
        calls.append(counting.pieces(found, batch, len(batch[0]), watch))
    apart, together = add_up(calls, [3, 3, 2], None), loss(model(inputs), targets)
    gradients = [torch.autograd.grad(total, list(model.body.parameters())) for total in (apart, together)]
    torch.testing.assert_close((apart, gradients[0]), (together, gradients[1]))


@pytest.mark.parametrize(
    "later", [lambda o, t: o.mean() + masked(o, t), masked, lambda o, t: o.mean().exp()], ids=["term", "mask", "exp"]
)
def test_a_loss_that_changes_its_form_is_not_weighted_by_the_old_one(later):
    model, batch = Net(), data()[1]
    counting = learnt(lambda o, t: o.mean(), model, *batch)
    with Watch(batch) as watch:
        found = later(model(batch[0]), batch[1])
    with pytest.raises(UncountedError) as caught:
        counting.pieces(found, batch, 8, watch)
    assert copy.copy(caught.value).why == caught.value.why


@pytest.mark.parametrize(
    ("name", "trials"), [("masked", 0), ("indexed", 0), ("sum over the samples", 0), ("two means", 2)]
)
@pytest.mark.usefixtures("no_gradient_check")
def test_only_several_observed_counts_cost_a_pass_in_each_step(name, trials, monkeypatch):
    passes, forward = [], Net.forward
    monkeypatch.setattr(Net, "forward", lambda *given: passes.append(torch.is_grad_enabled()) or forward(*given))
    trained(name, grad_accum=2, callbacks=[support.Watch(Event.BATCH_START, lambda _: passes.clear())])
    assert passes == [False] * trials + [True] * 2


def test_a_mean_with_a_count_can_be_taken_of_each_microbatch():
    model, (inputs, targets) = Net(), data()[0]
    loss = lambda o, t: {"positive": Mean.over(o.square(), t > 1), "all": masked(o, t)}  # noqa: E731
    halves = list(zip(inputs.chunk(2), targets.chunk(2), strict=True))
    right = plain_step(model, lambda m: sum(part for x, t in halves for part in loss(m(x), t).values()) / 2)
    found, _ = one_step(model, (inputs, targets), loss=loss, grad_accum=2, loss_over="microbatch")
    torch.testing.assert_close(found, right)


def test_a_part_that_is_a_sum_of_means_is_logged_as_that_of_the_whole_batch(tmp_path):
    model, batch = Net(), data()[1]
    loss = lambda o, t: {"both": masked(o, t) + F.l1_loss(o, t), "entropy": entropy(o, t)}  # noqa: E731
    right = {f"train/loss/{key}": part.item() for key, part in loss(model(batch[0]), batch[1]).items()}
    make_trainer(model, loss=loss, train_dataloader=[batch], grad_accum=3, loss_over="terms", run_dir=tmp_path).fit()
    assert {name: metrics_lines(tmp_path)[0][name] for name in right} == pytest.approx(right)
