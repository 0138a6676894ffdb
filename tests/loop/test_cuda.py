from functools import partial

import pytest
import torch
from torch.nn import functional as F
from torch.optim import SGD, Adagrad, Adam, AdamW, RMSprop

from stretto import Access, Callback, Event, LossScaleOptions, cuda
from stretto.algorithms import GradientClipping
from stretto.schedules import Cosine
from stretto.torch_private.optimizers import kernel_for
from tests.gpu import GPU
from tests.optim.reference import by_hand, everything, with_bad_batch
from tests.support import Do, Watch, assert_same_bits, batches, make_trainer, metrics_lines, mlp

pytestmark = [pytest.mark.cuda, pytest.mark.filterwarnings("ignore:Discarded step")]

FUSED = {"Adam": partial(Adam, amsgrad=True), "AdamW": AdamW, "SGD": partial(SGD, momentum=0.9), "Adagrad": Adagrad}
UNFUSED = {"RMSprop": RMSprop, "dampened": partial(SGD, momentum=0.9, dampening=0.5)}
KINDS = FUSED | UNFUSED
FIXED_SCALE = LossScaleOptions(initial=64, minimum=64, maximum=64)
unfused = pytest.mark.host_waits("an optimizer off the fused path reads whether the step is finite")
each_kind = pytest.mark.parametrize("name", [*FUSED, *(pytest.param(name, marks=unfused) for name in UNFUSED)])
each_precision = pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
on_cuda = partial(make_trainer, device=GPU)


class ForbidWaiting(Callback):
    """Makes any wait for the device an error, from the end of the audits until just before the last log flush."""

    def __init__(self, steps):
        self.steps, self.guarded = steps, 0

    def batch_end(self, state, logger):
        guard = 4 <= state.step < self.steps
        self.guarded += guard
        cuda.runtime.set_sync_debug_mode("error" if guard else "default")


@pytest.fixture
def forbid_waiting():
    yield ForbidWaiting(10)
    cuda.runtime.set_sync_debug_mode("default")


@each_kind
def test_training_agrees_with_a_hand_written_loop_and_the_optimizer_still_steps(name):
    model, twin = mlp(), mlp().to(GPU)
    ours, theirs = (KINDS[name](each.parameters(), lr=0.003) for each in (model, twin))  # Before the model moves.
    on_cuda(model, optimizers=ours, max_duration="3ep").fit()
    by_hand(model, ours, batches(1))
    by_hand(twin, theirs, batches() * 3 + batches(1))
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=1e-5)


@unfused
def test_an_optimizer_left_alone_is_bit_identical_to_a_hand_written_loop():
    model, twin = (mlp(dropout=0.3, batch_norm=True).to(GPU) for _ in range(2))
    ours, theirs = (AdamW(each.parameters(), lr=0.01, fused=False) for each in (model, twin))
    on_cuda(model, optimizers=ours, max_duration="3ep", algorithms=GradientClipping(0.5), seed=7).fit()
    torch.manual_seed(7)
    by_hand(twin, theirs, batches() * 3, clip=0.5)
    assert_same_bits(model, twin)


@each_precision
@pytest.mark.parametrize("position", [0, 2])
@each_kind
def test_a_nan_batch_leaves_no_trace(name, position, precision):
    arguments = {"optimizers": lambda model: KINDS[name](model.parameters(), lr=0.01), "scaler": FIXED_SCALE}
    trainers = [
        on_cuda(mlp(batch_norm=True), train_dataloader=data, precision=precision, **arguments)
        for data in (batches(), with_bad_batch(batches(), position))
    ]
    for trainer in trainers:
        trainer.fit()
    assert [trainer.state.scaler.skipped_steps for trainer in trainers] == [0, 1]
    assert_same_bits(*map(everything, trainers))


@pytest.mark.host_waits("a callback reads the scale")
@pytest.mark.parametrize("fused", [None, False])
def test_the_scale_follows_grad_scaler_through_real_overflows(fused):
    model, twin, data = mlp(), mlp().to(GPU), batches(40)
    ours, theirs = (SGD(each.parameters(), lr=0.05, momentum=0.9, fused=fused) for each in (model, twin))
    scales = Watch(Event.AFTER_STEP, lambda state: state.scaler.scale)
    options = LossScaleOptions(initial=2**21, growth_interval=3)
    trainer = on_cuda(model, optimizers=ours, train_dataloader=data, precision="fp16", scaler=options, callbacks=scales)
    trainer.fit()
    scaler = torch.amp.GradScaler(GPU, init_scale=2**21, growth_interval=3)
    assert scales.seen == by_hand(twin, theirs, data, precision="fp16", scaler=scaler)
    assert min(trainer.state.scaler.backoffs, trainer.state.scaler.growths) >= 5
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=1e-3)


def test_evaluation_and_prediction_agree_with_the_cpu():
    def accuracy(outputs, targets):
        return (outputs.argmax(1) == targets).float().mean()

    data = batches(2) + batches(1, size=3, seed=1)
    inputs, targets = map(torch.cat, zip(*data, strict=True))
    expected = mlp()(inputs).detach()
    trainer = on_cuda(metrics={"accuracy": accuracy})
    assert trainer.evaluate(data) == pytest.approx(
        {"eval/loss": F.cross_entropy(expected, targets).item(), "eval/accuracy": accuracy(expected, targets).item()},
        abs=1e-5,
    )
    torch.testing.assert_close(torch.cat(trainer.predict(data)), expected)


@pytest.mark.host_waits("a callback reads the loss")
def test_the_guard_catches_a_planted_wait(forbid_waiting):
    planted = Watch(Event.AFTER_STEP, lambda state: state.loss.item())
    with pytest.raises(RuntimeError, match="synchroniz"):
        on_cuda(callbacks=[forbid_waiting, planted], max_duration="10ba").fit()


@each_precision
@pytest.mark.parametrize("name", FUSED)
def test_steady_steps_never_wait_for_the_device(name, precision, forbid_waiting, tmp_path):
    model = mlp(batch_norm=True, dropout=0.1)
    optimizer = FUSED[name](model.parameters(), lr=0.01)
    if name == "Adagrad" and kernel_for(optimizer, torch.device(GPU)) is None:
        pytest.skip("this torch has no fused Adagrad on CUDA")
    on_cuda(
        model,
        optimizers=optimizer,
        train_dataloader=with_bad_batch(batches(3), 2),
        max_duration="10ba",
        precision=precision,
        scaler=FIXED_SCALE,
        grad_accum=2,
        algorithms=GradientClipping(1.0),
        schedulers=Cosine(warmup="2ba"),
        callbacks=forbid_waiting,
        run_dir=tmp_path,
    ).fit()
    assert forbid_waiting.guarded == 6
    assert metrics_lines(tmp_path)[-1]["discarded"]["steps"] == [3, 7]


def hand_masked_mean(outputs, targets):
    kept = targets != -100
    return (F.cross_entropy(outputs, targets.clamp(min=0), reduction="none") * kept).sum() / kept.sum()


@each_precision
@pytest.mark.parametrize("loss", [F.cross_entropy, hand_masked_mean])
def test_terms_counted_on_the_device_weigh_microbatches_without_a_wait(loss, precision, forbid_waiting, tmp_path):
    def ignore_five(state):  # All of the first microbatch, and one target of the second.
        state.targets = state.targets.masked_fill(torch.arange(8, device=state.device) < 5, -100)

    model, twin = mlp(), mlp().to(GPU)
    on_cuda(
        model,
        loss=loss,
        optimizers=SGD(model.parameters(), lr=0.05),
        train_dataloader=batches(10),
        precision=precision,
        scaler=FIXED_SCALE,
        grad_accum=2,
        algorithms=Do(Event.AFTER_DATALOADER, Access(writes={"targets"}), ignore_five),
        callbacks=forbid_waiting,
        run_dir=tmp_path,
    ).fit()
    by_hand(twin, SGD(twin.parameters(), lr=0.05), [(x[5:], y[5:]) for x, y in batches(10)], precision=precision)
    torch.testing.assert_close(
        model.state_dict(), twin.state_dict(), rtol=0, atol=1e-5 if precision == "fp32" else 5e-3
    )
    (line,) = metrics_lines(tmp_path)
    assert (forbid_waiting.guarded, line["discarded_steps"]) == (6, 0)
    assert 0 < line["train/loss"] < 2
