"""What a step sends, counted at torch's dispatcher so that no collective can go unseen."""

from collections import Counter
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from stretto import Event, Loader
from stretto.algorithms import GradientClipping
from stretto.parallel import replicated
from tests.parallel.workloads import Tagger, each_strategy, sentences, token_loss
from tests.processes import run_on
from tests.support import Watch, make_trainer

ELEMENTS = sum(parameter.numel() for parameter in Tagger().parameters())


class Collectives(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if "c10d" in function.namespace:
            largest = max((each for each in tree_leaves(args) if isinstance(each, torch.Tensor)), key=torch.numel)
            self.calls.append((function.__name__, largest.dtype, largest.numel()))
        return function(*args, **(kwargs or {}))


def traffic_of_a_step(parallel, grad_accum, loss_over="auto"):
    """From the start of the third step to that of the fourth."""
    replicated.BUCKET_BYTES = 200
    collectives = Collectives()
    marks = Watch(Event.BATCH_START, lambda state: len(collectives.calls))
    passes = Watch(Event.AFTER_BACKWARD, lambda state: len(collectives.calls))
    passes.name = "Passes"
    trainer = make_trainer(
        Tagger(),
        loss=token_loss,
        train_dataloader=Loader(sentences(32), 8),
        algorithms=GradientClipping(1.0),
        callbacks=[marks, passes],
        grad_accum=grad_accum,
        loss_over=loss_over,
        parallel=parallel,
    )
    with collectives:
        trainer.fit()
    start, end = marks.seen[2:]
    return collectives.calls[start:end], [mark - start for mark in passes.seen if start < mark <= end]


@each_strategy
@pytest.mark.parametrize(("loss_over", "flags"), [("terms", 0), ("auto", 1)])
def test_counts_requests_and_the_clock_take_two_small_collectives(parallel, loss_over, flags):
    """A flag tells the others if the user's own loss has gained a term."""
    for calls, _ in run_on(2, traffic_of_a_step, parallel, 4, loss_over):
        on_the_host = [size for _, dtype, size in calls if dtype in (torch.float64, torch.int64, torch.uint8)]
        assert len(on_the_host) == 2 + flags
        assert max(on_the_host) <= 2 * 16


@pytest.mark.parametrize("grad_accum", [1, 4])
def test_ddp_reduces_each_gradient_once_and_starts_during_the_last_backward_pass(grad_accum):
    for calls, after_passes in run_on(2, traffic_of_a_step, "ddp", grad_accum):
        gradients = [size for _, dtype, size in calls if dtype is torch.float32]
        assert len(calls) == len(gradients) + 3  # Clipping the norm needs no word between the processes.
        assert ELEMENTS <= sum(gradients) < 2 * ELEMENTS
        assert after_passes[:-1] == [1] * (grad_accum - 1)
        assert after_passes[-1] > 1


@pytest.mark.parametrize("grad_accum", [1, 4])
def test_fsdp_reduces_each_block_in_each_pass_and_never_gathers_the_whole_model(grad_accum):
    for calls, _ in run_on(2, traffic_of_a_step, "fsdp", grad_accum):
        kinds = Counter("scatter" if "scatter" in name else "gather" if "gather" in name else "" for name, *_ in calls)
        # The rest: three on the host, which parameters were used, and the norm before and after clipping.
        assert kinds == {"scatter": 3 * grad_accum, "gather": (1 + 2 * 2) * grad_accum, "": 3 + 3}
        assert max(size for *_, size in calls) < 0.6 * ELEMENTS


@mock.patch("stretto.run.experiment.read_examples", lambda feed, times: None)  # Its two passes gather as any do.
def traffic_of_saving(folder):
    collectives = Collectives()
    trainer = make_trainer(
        Tagger(), loss=token_loss, train_dataloader=Loader(sentences(8), 8), parallel="fsdp", run_dir=folder
    )
    with collectives:
        trainer.fit()
    return sum("gather" in name and dtype is torch.float32 for name, dtype, _ in collectives.calls)


def test_a_checkpoint_gathers_no_weights(tmp_path):
    assert run_on(2, traffic_of_saving, tmp_path) == run_on(2, traffic_of_saving, None)
    assert list(tmp_path.glob("checkpoints/*/manifest.json"))
