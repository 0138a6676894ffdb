"""What could make a capture fail, and what only a device has."""

import gc
import queue
import threading
import warnings

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from stretto import StrettoError
from stretto.cuda import is_capturing
from stretto.schedules import Cosine
from stretto.step.replay.graphs import as_if_capturing
from tests.gpu import GPU
from tests.replay.runs import assert_replays_alike, replays, trained
from tests.replay.test_skipped_python import assert_warns_once
from tests.simulator.graphs import checking_accumulators
from tests.support import batches, mlp


def test_the_compiler_is_not_told_of_a_capture_in_the_warm_up():
    """torch 2.14 asks before it traces, and refuses to compile during a capture."""
    told = []

    def backend(graph, inputs):
        told.append(is_capturing())
        return graph

    with as_if_capturing():
        torch.compile(lambda x: x + 1, backend=backend)(torch.ones(1))
        told.append(is_capturing())
    assert told == [False, True]


def test_warm_ups_in_two_threads_may_end_in_any_order():
    began, may_end, told = threading.Event(), threading.Event(), []

    def warm_up():
        with as_if_capturing():
            began.set()
            may_end.wait()
            told.append(is_capturing())

    with as_if_capturing():
        (other := threading.Thread(target=warm_up)).start()
        began.wait()
    told.append(is_capturing())
    may_end.set()
    other.join()
    assert told == [False, True] and not is_capturing()


@pytest.mark.cuda
@pytest.mark.parametrize("scheduled", [False, True])
def test_adagrad_has_the_eager_bits(scheduled):
    def job():
        return {
            "optimizers": lambda model: torch.optim.Adagrad(model.parameters(), lr=0.1),
            "schedulers": Cosine() if scheduled else None,
        }

    if scheduled:
        assert_warns_once(job, GPU, "a rate or a weight is needed as a number", passes=16)
    else:
        assert_replays_alike(job, GPU, passes=16, update=15)


@pytest.mark.cuda
def test_dropout_in_a_recurrent_layer_runs_eagerly():
    class Recurrent(nn.RNN):
        def forward(self, inputs):
            return super().forward(inputs.view(-1, 3, 2))[0][:, -1]

    def job():
        torch.manual_seed(0)
        return {"model": Recurrent(2, 3, 2, dropout=0.5, batch_first=True), "max_duration": "5ba"}

    assert_warns_once(job, GPU, "the model is a recurrent layer with dropout")


@pytest.mark.cuda
def test_nothing_is_collected_during_a_capture():
    collecting = queue.SimpleQueue()  # A recording would take back what is added to a list.

    def loss(outputs, targets):
        collecting.put(gc.isenabled())
        return F.cross_entropy(outputs, targets)

    trainer, _ = trained(lambda: {"loss": loss, "max_duration": "6ba"}, GPU, replay=True)
    eager, *_, recorded = (collecting.get() for _ in range(collecting.qsize()))
    assert eager and not recorded and gc.isenabled() and replays(trainer)["the passes"]


@pytest.mark.cuda
@pytest.mark.skipif(torch.__version__ < "2.13", reason="this torch can't move a gradient to the capturing stream")
def test_an_output_kept_from_before_fit_does_not_fail_the_capture():
    model = mlp().to(GPU)
    with checking_accumulators(), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*AccumulateGrad")
        kept = model(batches()[0][0].to(GPU))
        trainer, _ = trained(lambda: {"model": model, "max_duration": "6ba"}, GPU, replay=True)
    assert kept.requires_grad and replays(trainer)["the passes"] >= 3
    assert not torch._C._override_stale_capture_stream()


@pytest.mark.cuda
def test_a_failed_capture_that_leaves_the_generator_stuck_is_a_plain_error(monkeypatch):
    stuck, draw = threading.Event(), torch.rand

    def draw_unless_stuck(*arguments, **options):
        if stuck.is_set():
            raise RuntimeError("Offset increment outside graph capture encountered unexpectedly.")
        return draw(*arguments, **options)

    def loss(outputs, targets):
        if not gc.isenabled():  # As torch 2.11 leaves it.
            stuck.set()
            raise RuntimeError("CUDA error: operation failed due to a previous error during capture")
        return F.cross_entropy(outputs, targets)

    monkeypatch.setattr(torch, "rand", draw_unless_stuck)
    with pytest.raises(StrettoError, match=r"can't run eagerly either.*replay=False"):
        trained(lambda: {"loss": loss}, GPU, replay=True)
