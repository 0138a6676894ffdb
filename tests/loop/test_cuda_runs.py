"""Whole runs on a GPU, eager and replayed, as a user's script would make them. A plain loop gives the answers."""

from functools import partial
from typing import NamedTuple

import pytest
import torch
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from stretto import Event
from tests.gpu import GPU, IS_SIMULATED
from tests.processes import run_on
from tests.replay.runs import replays
from tests.support import Watch, assert_same_bits, make_trainer, metrics_lines, mlp, samples

pytestmark = pytest.mark.cuda

DEVICE = f"{GPU}:0"
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
TOLERANCES = {"fp32": 1e-5, "bf16": 4e-3, "fp16": 5e-4}
BATCH_SIZE, EPOCHS = 8, 2
TRAIN, HELD_OUT = samples(68), samples(21, seed=1)  # Each ends with a short batch.

each_mode = pytest.mark.parametrize("replay", [False, True], ids=["eager", "replayed"])


class Outcome(NamedTuple):
    """The final weights, the step at which the fit began, and in how many steps the passes were replayed."""

    weights: dict
    first_step: int
    replayed: int


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)


def by_hand(model, precision):
    """The weights, and the held-out loss after each epoch."""
    model.to(DEVICE)
    optimizer, scaler = sgd(model), torch.amp.GradScaler(GPU, enabled=precision == "fp16")

    def loss_of(inputs, targets):
        with torch.autocast(GPU, DTYPES[precision], enabled=precision != "fp32"):
            return F.cross_entropy(model(inputs.to(DEVICE)), targets.to(DEVICE))

    torch.manual_seed(0)
    losses = []
    for _ in range(EPOCHS):
        model.train()
        for batch in zip(*(tensor.split(BATCH_SIZE) for tensor in TRAIN), strict=True):
            optimizer.zero_grad()
            scaler.scale(loss_of(*batch)).backward()
            scaler.step(optimizer)
            scaler.update()
        model.eval()
        with torch.no_grad():
            losses.append(loss_of(*HELD_OUT).item())
    return weights_of(model), losses


def weights_of(model):
    return {name: tensor.cpu() for name, tensor in model.state_dict().items()}


def train(model, run_dir, precision, replay, shuffle=False, stop_after=None, processes=1):
    def loss(outputs, targets):
        assert (outputs.device, outputs.dtype) == (torch.device(DEVICE), DTYPES[precision])
        return F.cross_entropy(outputs, targets)

    def loader(tensors, **options):
        return DataLoader(TensorDataset(*tensors), BATCH_SIZE // processes, **options)

    stop = Watch(Event.BATCH_END, lambda state: state.step == stop_after and state.request_stop())
    trainer = make_trainer(
        model,
        loss=loss,
        optimizers=sgd,
        train_dataloader=loader(TRAIN, shuffle=shuffle, num_workers=2),
        eval_dataloader=loader(HELD_OUT),
        max_duration=f"{EPOCHS}ep",
        callbacks=[stop] if stop_after else [],
        device=DEVICE,
        precision=precision,
        replay=replay,
        run_dir=run_dir,
        seed=0,
    )
    start = trainer.state.step
    trainer.fit()
    return Outcome(weights_of(model), start, replays(trainer).get("the passes", 0))


def eval_losses(run_dir):
    return [line["eval/loss"] for line in metrics_lines(run_dir) if "eval/loss" in line]


def assert_agrees(outcome, run_dir, expected, precision, replay):
    weights, losses = expected
    torch.testing.assert_close(outcome.weights, weights, rtol=0, atol=TOLERANCES[precision])
    assert eval_losses(run_dir) == pytest.approx(losses, abs=TOLERANCES[precision])
    assert outcome.replayed >= 10 if replay else outcome.replayed == 0


@each_mode
@pytest.mark.parametrize("precision", DTYPES)
def test_a_run_gives_the_weights_and_evaluations_of_a_plain_loop(precision, replay, tmp_path):
    outcome = train(mlp(dropout=0.2), tmp_path, precision, replay)
    assert_agrees(outcome, tmp_path, by_hand(mlp(dropout=0.2), precision), precision, replay)


def train_and_resume(folder, precision, replay, processes=1):
    """An unbroken eager run, and the last part of one that is stopped in the middle of each epoch."""

    def fit(name, replay, stop_after=None):
        model = mlp(dropout=0.2, batch_norm=True)
        return train(model, folder / name, precision, replay, True, stop_after, processes)

    unbroken = fit("unbroken", replay=False)
    for stop_after in (6, 10):
        fit("resumed", replay, stop_after)
    return unbroken, fit("resumed", replay)


def assert_resumed_exactly(unbroken, resumed, folder, replay):
    assert (resumed.first_step, resumed.replayed > 0) == (10, replay)
    assert_same_bits(resumed.weights, unbroken.weights)
    assert len(eval_losses(folder / "resumed")) == EPOCHS
    assert eval_losses(folder / "resumed") == eval_losses(folder / "unbroken")


@each_mode
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_a_resumed_run_ends_with_the_bits_of_an_unbroken_one(precision, replay, tmp_path):
    assert_resumed_exactly(*train_and_resume(tmp_path, precision, replay), tmp_path, replay)


# NCCL refuses two processes on one real GPU, so they share it over gloo. On the simulator the Trainer makes the group.
run_on_two = partial(run_on, 2, backend=None if IS_SIMULATED else "gloo")


@each_mode
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_ddp_on_two_processes_gives_the_weights_and_evaluations_of_a_plain_loop_on_one(precision, replay, tmp_path):
    first, second = run_on_two(train_half_of_each_batch, tmp_path, precision, replay)
    assert_same_bits(first.weights, second.weights)
    for outcome in (first, second):
        assert_agrees(outcome, tmp_path, by_hand(mlp(), precision), precision, replay)


def train_half_of_each_batch(run_dir, precision, replay):
    return train(mlp(), run_dir, precision, replay, processes=2)  # No dropout, which draws anew on each process.


@each_mode
def test_ddp_on_two_processes_resumes_to_the_bits_of_an_unbroken_run(replay, tmp_path):
    for unbroken, resumed in run_on_two(train_and_resume, tmp_path, "fp16", replay, 2):
        assert_resumed_exactly(unbroken, resumed, tmp_path, replay)
