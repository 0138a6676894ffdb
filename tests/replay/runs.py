"""The same job with and without replay."""

import re

import pytest

from stretto import Callback
from tests.gpu import GPU, needs_real_gpu
from tests.support import assert_same_bits, batches, make_trainer

COMPILING_DEVICES = ["cpu", pytest.param(GPU, marks=[pytest.mark.cuda, needs_real_gpu("torch.compile")], id="cuda")]


class Lines(Callback):
    def __init__(self):
        self.lines = []

    def metrics_line(self, state, line):
        self.lines.append({key: value for key, value in line.items() if key != "seconds"})


def trained(job, device, **options):
    arguments = {"train_dataloader": batches(20), "log_interval": "3ba"} | job() | options
    lines = Lines()
    trainer = make_trainer(**arguments | {"callbacks": [lines, *arguments.get("callbacks", ())]}, device=device)
    trainer.fit()
    return trainer, lines.lines


def replays(trainer):
    """By stretch, how many steps were replayed."""
    return {name: int(count) for name, count in re.findall(r"  (.*): replayed in (\d+)", trainer.explain())}


def assert_replays_alike(job, device, **least):
    """Weights, optimizer state and the log have the eager bits, and each stretch named was replayed so often."""
    (eager, eager_lines), (replayed, lines) = trained(job, device), trained(job, device, replay=True)
    assert_same_bits(replayed.state.model, eager.state.model)
    assert_same_bits(*([each.state_dict()["state"] for each in run.state.optimizers] for run in (replayed, eager)))
    assert lines == eager_lines
    for name, count in least.items():
        counts = [each for stretch, each in replays(replayed).items() if name in stretch]
        assert counts and min(counts) >= count, replayed.explain()
    return replayed
