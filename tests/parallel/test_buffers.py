"""What each process's buffers hold after a step, and whose samples count in shared statistics."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.nn.functional import all_reduce
from torch.nn import functional as F

from stretto import Access, Event
from stretto.algorithms import EMA
from tests.processes import rank, run_on
from tests.support import Do, assert_same_bits, batches, make_trainer, mlp, sgd


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = mlp(batch_norm=True)
        self.register_buffer("load", torch.zeros(6))

    def forward(self, inputs):
        self.load += (inputs > 0).sum(0)
        return self.body(inputs)


def add_up_counts():
    results = []
    for event, parallel in ((Event.AFTER_STEP, "ddp"), (Event.BATCH_END, "ddp"), (Event.AFTER_STEP, "fsdp")):
        totals = []

        def add_up(state, totals=totals):
            dist.all_reduce(state.model.load)
            totals.append(state.model.load.clone())
            state.model.load.zero_()

        algorithms = [Do(event, Access(reads={"buffers"}, writes={"buffers"}), add_up), average := EMA(0.5)]
        data = batches(seed=rank())
        make_trainer(model := Counting(), train_dataloader=data, algorithms=algorithms, parallel=parallel).fit()
        averaged = average.state_dict()["average"]["body.1.running_mean"]
        results.append((totals, dict(model.named_buffers()), averaged))
    return results


def test_an_algorithm_adds_up_each_process_s_counts_before_the_buffers_are_made_equal():
    first, second = run_on(2, add_up_counts)
    pairs = zip(batches(seed=0), batches(seed=1), strict=True)
    expected = [(torch.cat([ours[0], theirs[0]]) > 0).sum(0).float() for ours, theirs in pairs]
    for totals, _, _ in first:
        assert_same_bits(totals, expected)
    assert_same_bits(first, second)


class Centred(nn.SyncBatchNorm):
    """torch's own refuses CPU tensors. Like it, this weights processes by their rows and talks in both passes."""

    def forward(self, inputs):
        sums = torch.cat([inputs.sum(0), torch.tensor([len(inputs)])])
        sums = all_reduce(sums) if dist.is_initialized() else sums
        return (inputs - sums[:-1] / sums[-1]) * self.weight + self.bias


def centred():
    return nn.Sequential((layers := mlp())[0], Centred(16), *layers[1:])


def train_on_unequal_data(parallel, loss_over):
    first, second, last = batches(3)
    data = [[first, last], [second]][rank()]
    trainer = make_trainer(centred(), train_dataloader=data, optimizers=sgd, parallel=parallel, loss_over=loss_over)
    trainer.fit()
    return trainer.snapshot().weights


@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
@pytest.mark.parametrize("loss_over", ["auto", "batch"])
def test_a_process_with_no_data_adds_nothing_to_shared_statistics(parallel, loss_over):
    first, second, last = batches(3)
    optimizer = sgd(plain := centred())
    for inputs, targets in (map(torch.cat, zip(first, second, strict=True)), last):
        optimizer.zero_grad()
        F.cross_entropy(plain(inputs), targets).backward()
        optimizer.step()
    torch.testing.assert_close(dict(run_on(2, train_on_unequal_data, parallel, loss_over)[0]), dict(plain.state_dict()))
