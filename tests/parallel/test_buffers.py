"""What each process's buffers hold after a step."""

import torch
import torch.distributed as dist
from torch import nn

from stretto import Access, Event
from stretto.algorithms import EMA
from tests.processes import rank, run_on
from tests.support import Do, assert_same_bits, batches, make_trainer, mlp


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
