import pytest
import torch
from torch import nn
from torchmetrics.classification import BinaryAccuracy

from stretto import Event, Loader
from stretto.algorithms import EMA
from tests.processes import run_on
from tests.replay.runs import Lines
from tests.support import Watch, assert_same_bits, batches, make_trainer, mlp, samples

BROKEN = {
    "a typo": (lambda outputs, targets: outputs.logits.mean(), AttributeError),
    "other shapes": (lambda outputs, targets: (outputs == targets).float().mean(), RuntimeError),
    "another task": (BinaryAccuracy(), RuntimeError),
}


def check_fails_at_once(fault):
    metric, error = BROKEN[fault]
    trainer = make_trainer(eval_dataloader=Loader(list(zip(*samples(), strict=True)), 8), metrics={"broken": metric})
    with pytest.raises(error, match="(?s)the metric 'broken'.*the trial of eval_dataloader"):
        trainer.fit()
    assert trainer.state.timestamp.batch == 0


@pytest.mark.parametrize("fault", BROKEN)
def test_a_broken_metric_fails_before_the_first_step(fault):
    check_fails_at_once(fault)


def test_it_fails_on_every_process():
    run_on(2, check_fails_at_once, "other shapes")


def test_a_metric_that_needs_more_than_one_batch_is_no_fault():
    def classes(outputs, targets):
        if len(targets.unique()) < 3:
            raise ValueError("A class is missing.")
        return 3

    inputs, targets = samples()
    trainer = make_trainer(
        eval_dataloader=[(inputs[targets == label], targets[targets == label]) for label in range(3)],
        metrics={"classes": classes},
    )
    trainer.fit()
    assert trainer.state.eval_metrics["eval/classes"] == 3


class Restless(nn.Module):
    """It changes its buffer and its attribute, and draws from two generators, in eval mode too."""

    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))
        self.count, self.generator = 0, torch.Generator().manual_seed(0)

    def forward(self, inputs):
        self.calls += 1
        self.count += 1
        return inputs + torch.rand(()) + torch.rand((), generator=self.generator) + (self.calls + self.count) / 10


class Stream:
    def __init__(self):
        self.batches = iter(batches(seed=1))

    def __iter__(self):
        return self.batches


@pytest.mark.parametrize("first", [Restless, lambda: nn.LazyLinear(6)], ids=["restless", "lazy"])
@pytest.mark.parametrize("loader", [lambda: batches(seed=1), Stream], ids=["list", "stream"])
def test_it_leaves_no_trace(first, loader, monkeypatch):
    def trained():
        events = [Watch(event, lambda state: state.step) for event in (Event.EVAL_START, Event.EVAL_BATCH_END)]
        events[1].name, lines = "Batches", Lines()
        model = nn.Sequential(first(), mlp(dropout=0.3, batch_norm=True))
        trainer = make_trainer(model, eval_dataloader=loader(), algorithms=[EMA()], callbacks=[*events, lines])
        trainer.fit()
        return model, [watch.seen for watch in events], lines.lines

    tried = trained()
    monkeypatch.setattr("stretto.loop.fit.try_evaluation", lambda run: None)
    untried = trained()
    assert_same_bits(tried[0], untried[0])
    assert tried[1:] == untried[1:]
