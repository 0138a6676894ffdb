import weakref

import pytest
import torch
from torch import nn

from stretto import Callback, Event, cuda
from tests.gpu import GPU, each_device
from tests.resume.workload import Jitter, assert_resumes_at_every_step, logged, make_run
from tests.support import Watch, assert_same_bits, make_trainer, mlp


def limited(model, most, error=torch.OutOfMemoryError, message="CUDA out of memory"):
    """Make `model` run out of memory at the end of a forward pass. Returns the sizes that it is tried with."""
    sizes = []

    def check(module, inputs, outputs):
        if torch.is_grad_enabled():
            sizes.append(len(outputs))
            if len(outputs) > most:
                raise error(message)

    model.register_forward_hook(check)
    return sizes


def line_of(model, **arguments):
    """One update of w by the gradient of the mean of w * x, for x from 1 to 8."""
    return make_trainer(
        model,
        loss=lambda outputs, targets: outputs.mean(),
        optimizers=torch.optim.SGD(model.parameters(), lr=1.0),
        train_dataloader=[(torch.arange(1.0, 9).view(8, 1), torch.zeros(8))],
        **({"grad_accum": "auto"} | arguments),
    )


@pytest.mark.parametrize(
    "failure", [{}, {"error": RuntimeError, "message": "DefaultCPUAllocator: can't allocate memory"}]
)
def test_each_retry_splits_the_whole_batch_and_counts_it_once(tmp_path, failure):
    (model := nn.Linear(1, 1, bias=False)).weight.data.fill_(1)
    limited(model, most=2, **failure)
    sizes = []

    class FailsOnceMore(Callback):
        def before_forward(self, state, logger):
            sizes.append(len(state.inputs))
            if len(sizes) == 5:
                raise torch.OutOfMemoryError("CUDA out of memory")

    end = line_of(model, run_dir=tmp_path, callbacks=[FailsOnceMore()]).fit()
    assert sizes == [8, 4, 2, 2, 2, *[1] * 8]
    assert (model.weight.item(), end.batch, end.sample) == (1 - 4.5, 1, 8)
    assert [(line["sample"], line["train/loss"]) for line in logged(tmp_path)] == [(8, 4.5)]


class JitterEachMicrobatch(Jitter):
    access = {Event.BEFORE_FORWARD: Jitter.access[Event.AFTER_DATALOADER]}

    def apply(self, event, state, logger):
        state.inputs.mul_(2)
        super().apply(event, state, logger)


@each_device
def test_failed_attempts_leave_no_trace_in_buffers_randomness_batches_or_plugins(device):
    def fitted(grad_accum):
        limited(model := mlp(dropout=0.2, batch_norm=True), most=4)
        arguments = {"algorithms": [JitterEachMicrobatch()], "precision": "fp16", "device": device}
        make_trainer(model, grad_accum=grad_accum, **arguments).fit()
        return model

    assert_same_bits(fitted("auto"), fitted(2))


def test_the_split_that_was_found_is_saved(tmp_path):
    tried = []

    def make(run_dir, stop):
        tried.append(limited(model := mlp(dropout=0.2), most=2))
        return make_run(run_dir, stop, model=model, grad_accum="auto")

    assert_resumes_at_every_step(tmp_path, make)
    assert [max(sizes) for sizes in tried] == [4, 4, *[2] * 3, 1, *[2] * 4, 1]


def test_a_failed_attempts_activations_are_freed_before_the_next():
    model, activations = nn.Linear(1, 1), []
    model.register_forward_hook(lambda module, inputs, outputs: activations.append(weakref.ref(outputs)))
    limited(model, most=4)
    alive = Watch("before_forward", lambda state: sum(each() is not None for each in activations))
    line_of(model, callbacks=[alive]).fit()
    assert alive.seen[:2] == [0, 0]


def test_one_sample_that_does_not_fit_is_an_error_that_says_so():
    limited(model := nn.Linear(1, 1), most=0)
    with pytest.raises(torch.OutOfMemoryError, match="down to one sample"):
        line_of(model).fit()


@pytest.mark.parametrize(("grad_accum", "message"), [("auto", "shapes cannot be multiplied"), (1, "out of memory")])
def test_nothing_else_is_retried(grad_accum, message):
    sizes = limited(model := nn.Linear(1, 1), most=2, error=RuntimeError, message=message)
    with pytest.raises(RuntimeError, match=message):
        line_of(model, grad_accum=grad_accum).fit()
    assert sizes == [8]


@pytest.mark.cuda
def test_a_real_shortage_on_the_device_is_survived():
    def hoard(module, inputs, outputs):
        if len(outputs) > 2:
            torch.empty(2 * cuda.runtime.mem_get_info()[1], dtype=torch.uint8, device=GPU)

    (model := nn.Linear(1, 1, bias=False)).weight.data.fill_(1)
    model.register_forward_hook(hoard)
    (trainer := line_of(model, device=GPU)).fit()
    assert (trainer.state.grad_accum, model.weight.item()) == (4, -3.5)
