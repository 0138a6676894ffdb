import json
import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from stretto import Access, Event, NonFiniteError
from stretto.algorithms import GradientClipping
from stretto.core.device_queue import DeviceQueue
from tests.optim.reference import with_bad_batch
from tests.support import Do, batches, make_trainer, metrics_lines, mlp


class TwoTerms(nn.Module):
    """Its output is `a * x[0] + b * x[1]`, so a batch chooses the loss and which gradient is non-finite."""

    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Parameter(torch.ones(())), nn.Parameter(torch.ones(()))

    def forward(self, inputs):
        return self.a * inputs[:, 0] + self.b * inputs[:, 1]


def trainer_on(values, **arguments):
    return make_trainer(
        TwoTerms(),
        loss=lambda outputs, targets: outputs.mean(),
        optimizers=lambda model: torch.optim.SGD(model.parameters(), lr=0.0),
        train_dataloader=[(torch.tensor([[0.0, value]]), torch.zeros(1)) for value in values],
        **arguments,
    )


def test_a_nan_step_is_reported_and_not_papered_over(tmp_path):
    with pytest.warns(RuntimeWarning, match="Discarded step 2 for non-finite values in b"):
        trainer_on([1, math.nan, 1], run_dir=tmp_path, log_interval="1ba").fit()
    lines = metrics_lines(tmp_path)
    assert [line["train/loss"] for line in lines] == [1, None, 1]
    assert [line["discarded_steps"] for line in lines] == [0, 1, 1]
    assert [line.get("discarded") for line in lines] == [None, {"steps": [2], "non_finite": ["b"]}, None]


@pytest.mark.parametrize("algorithms", [(), GradientClipping(1.0)])
def test_a_line_names_only_the_guilty_and_averages_the_other_steps(algorithms, tmp_path):
    values = [1, math.nan] + [3, 1] * 299 + [math.inf, 3]
    with pytest.warns(RuntimeWarning, match="steps 2, 601 "):
        trainer_on(values, run_dir=tmp_path, log_interval="1ep", algorithms=algorithms).fit()
    (line,) = metrics_lines(tmp_path)
    assert line["train/loss"] == 2
    assert line["discarded"] == {"steps": [2, 601], "non_finite": ["b"]}


def test_a_gradient_that_an_algorithm_spoilt_is_named():
    access = Access(reads={"parameters"}, writes={"gradients"})
    spoil = Do(Event.BEFORE_STEP, access, lambda state: state.model.a.grad.fill_(math.nan))
    with (
        pytest.warns(RuntimeWarning, match=r"values in a\."),
        pytest.raises(NonFiniteError, match="Every step was discarded"),
    ):
        trainer_on([1], algorithms=spoil).fit()


def test_a_spoilt_buffer_is_named():
    model = nn.Sequential(nn.BatchNorm1d(6, affine=False), mlp())
    with pytest.warns(RuntimeWarning, match=r"step 2 for non-finite values in 0\.running_var\."):
        make_trainer(model, train_dataloader=with_bad_batch(batches(), 1, 1e20)).fit()


@pytest.mark.filterwarnings("ignore:Discarded step")
@pytest.mark.parametrize("interval", ["1ba", "7ba", "1ep"])
def test_fifty_discarded_steps_in_a_row_are_an_error_and_forty_nine_are_not(interval):
    assert trainer_on(([math.nan] * 49 + [1]) * 2, log_interval=interval).fit().batch == 100
    with pytest.raises(NonFiniteError, match=r"50 steps in a row.* step 51, for non-finite values in b\."):
        trainer_on([1] + [math.nan] * 50 + [1] * 9, log_interval=interval).fit()


@pytest.mark.filterwarnings("ignore:Discarded step")
@pytest.mark.parametrize(("precision", "steps"), [("fp32", 1), ("fp16", 4)])
def test_a_run_that_made_no_update_does_not_finish(precision, steps, tmp_path):
    for _ in range(2):  # Nor does running the script again finish it.
        with pytest.raises(NonFiniteError, match=f"Every step was discarded.* {steps} in all"):
            trainer_on([math.nan] * steps, precision=precision, run_dir=tmp_path).fit()
        assert json.loads((tmp_path / "run.json").read_text())["status"] == "failed"
    assert trainer_on([math.nan] * steps + [1], precision=precision).fit().batch == steps + 1


@pytest.mark.filterwarnings("error:Discarded")
def test_an_fp16_overflow_is_logged_without_a_warning(tmp_path):
    trainer_on([math.inf, 1], precision="fp16", run_dir=tmp_path).fit()
    (line,) = metrics_lines(tmp_path)
    assert (line["discarded"]["steps"], line["loss_scale"], line["train/loss"]) == ([1], 2**15, 1)


def test_queued_values_come_back_exactly_in_order_and_once():
    queue, received = DeviceQueue(torch.device("cpu")), []
    values = [torch.tensor(2**24 + 1), 0.1, torch.tensor(1.5).bfloat16(), torch.tensor(True), torch.tensor(0.25)]
    for _ in range(600):
        queue.put(values, received.append)
    queue.read(), queue.read()
    assert received == [[2**24 + 1, 0.1, 1.5, 1, 0.25]] * 600


def test_values_on_the_host_are_not_sent_to_the_device():
    queue, received = DeviceQueue(torch.device("mps")), []  # It has no float64.
    queue.put([torch.tensor(0.1, dtype=torch.float64), torch.tensor(2**24 + 1)], received.extend)
    queue.read()
    assert received == [0.1, 2**24 + 1]


@pytest.mark.usefixtures("no_fingerprint")
def test_a_loss_whose_memory_is_used_again_is_logged_as_it_was(tmp_path):
    """As a CUDA graph's outputs are."""
    memory, real = torch.zeros(()), []

    class Reused(torch.autograd.Function):
        forward = staticmethod(lambda context, loss: memory.data.copy_(loss))
        backward = staticmethod(lambda context, gradient: gradient)

    def loss(outputs, targets):
        real.append((value := F.cross_entropy(outputs, targets)).item())
        return Reused.apply(value)

    make_trainer(loss=loss, run_dir=tmp_path).fit()
    assert metrics_lines(tmp_path)[0]["train/loss"] == pytest.approx(sum(real) / 4)
