"""A plain number that is logged in a step is that of the whole batch, however the batch is split."""

import pytest
import torch
from torch.utils.data import TensorDataset

from stretto import Callback, ConfigError, Loader, Trainer
from tests.processes import rank, run_on
from tests.support import make_trainer, mlp, samples


class Logs(Callback):
    def after_dataloader(self, state, logger):
        logger.log_metrics({"loaded": state.inputs.mean().item()})

    def after_forward(self, state, logger):
        logger.log_metrics({"seen": state.inputs.mean(), "same": 0.1, "step": state.step})

    def batch_end(self, state, logger):
        logger.log_metrics({"rank": rank()})

    def metrics_line(self, state, line):
        self.line = dict(line)


def check_last_line(processes=1, **options):
    inputs, targets = samples(21)
    loader = Loader(TensorDataset(inputs, targets), 7)
    make_trainer(train_dataloader=loader, callbacks=[logs := Logs()], **options).fit()
    expected = pytest.approx(inputs[14:].mean().item(), abs=1e-6)
    assert (logs.line["loaded"], logs.line["seen"]) == (expected, expected)
    assert (logs.line["same"], repr(logs.line["step"]), logs.line["rank"]) == (0.1, "2", (processes - 1) / 2)


@pytest.mark.parametrize("grad_accum", [1, 3])
def test_it_is_averaged_over_the_microbatches_of_the_latest_step(grad_accum):
    check_last_line(grad_accum=grad_accum)


def check_on_this_process():
    check_last_line(2, grad_accum=3)
    evaluators = {"share": lambda model, state, logger: torch.tensor(rank())}
    with pytest.raises(ConfigError, match=r"'share' gave each process another eval/share.*stretto.Mean"):
        Trainer(model=mlp(), evaluators=evaluators, device="cpu").evaluate()


def test_it_is_averaged_over_processes_and_an_evaluators_must_agree():
    run_on(2, check_on_this_process)
