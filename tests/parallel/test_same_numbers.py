"""Several processes give the result of one."""

from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from stretto import Access, Event, Loader, LossScaleOptions, NonFiniteError
from stretto.algorithms import GradientClipping
from stretto.parallel import FSDP, replicated
from stretto.schedules import Linear
from stretto.torch_private.fsdp import sees_into_dataclasses
from tests.parallel.workloads import (
    Tagger,
    assert_close,
    by_hand,
    each_strategy,
    fitted,
    in_batches,
    marked,
    scale_trainer,
    sentences,
    sgd,
    token_loss,
    w_of,
)
from tests.processes import rank, run_on
from tests.support import Do, Watch, assert_same_bits, make_trainer, metrics_lines, mlp, samples

OPTIMIZERS = {
    "SGD": sgd,
    "AdamW": lambda model: torch.optim.AdamW(model.parameters(), lr=0.01),
    "Adagrad": lambda model: torch.optim.Adagrad(model.parameters(), lr=0.01, initial_accumulator_value=0.1),
    "RMSprop": lambda model: torch.optim.RMSprop(model.parameters(), lr=0.001),
}


def train_tagger(parallel, optimizer, grad_accum, clip, folder):
    replicated.BUCKET_BYTES = 200  # Several, so that some leave during the backward pass.
    model = Tagger(seed=rank())  # The first process's weights are the ones that count.
    losses = Watch(Event.BATCH_END, lambda state: state.loss.item())
    trainer = make_trainer(
        model,
        loss=token_loss,
        optimizers=OPTIMIZERS[optimizer](model),
        train_dataloader=Loader(sentences(15), 7),  # Batches of 7, 7 and 1.
        max_duration="2ep",
        grad_accum=grad_accum,
        algorithms=[GradientClipping(clip)] if clip else [],
        callbacks=losses if rank() == 1 else (),
        parallel=parallel,
        run_dir=folder,
        log_interval="1ba",
    )
    return fitted(trainer), losses.seen, trainer.state.timestamp


@each_strategy
@pytest.mark.parametrize(
    ("count", "optimizer", "grad_accum", "clip"),
    [(2, "SGD", 1, None), (3, "SGD", 3, 0.5), (2, "AdamW", 2, None), (3, "Adagrad", 1, 0.5)],
)
def test_uneven_tokens_and_batches_give_the_weights_of_one_process(
    parallel, count, optimizer, grad_accum, clip, tmp_path
):
    expected, losses = by_hand(Tagger(), in_batches(sentences(15), 7) * 2, optimizer=OPTIMIZERS[optimizer], clip=clip)
    results = run_on(count, train_tagger, parallel, optimizer, grad_accum, clip, tmp_path)
    for weights, _, end in results:
        assert_close(weights, expected)
        assert_same_bits(weights, results[0][0])
        assert (end.batch, end.sample, end.token) == (6, 30, 180)
    assert results[1][1] == pytest.approx(losses, abs=1e-5)
    assert [line["train/loss"] for line in metrics_lines(tmp_path)] == pytest.approx(losses, abs=1e-5)


@each_strategy
def test_an_optimizer_without_a_fused_kernel_gives_them_too(parallel):
    expected, _ = by_hand(Tagger(), in_batches(sentences(15), 7) * 2, optimizer=OPTIMIZERS["RMSprop"])
    assert_close(run_on(2, train_tagger, parallel, "RMSprop", 1, None, None)[0][0], expected)


def train_on_a_stock_loader():
    trainer = make_trainer(optimizers=sgd, train_dataloader=DataLoader(TensorDataset(*samples(13)), batch_size=3))
    return fitted(trainer), trainer.state.train_batch_size


def test_the_batch_size_of_a_stock_loader_is_per_process():
    expected, _ = by_hand(mlp(), in_batches(TensorDataset(*samples(13)), 6), F.cross_entropy)
    for weights, size in run_on(2, train_on_a_stock_loader):
        assert_close(weights, expected)
        assert size == 6


def one_gradient(parallel, shares):
    trainer = scale_trainer(parallel, [shares[rank()]])
    trainer.fit()
    return -w_of(trainer), bool(trainer.state.step_applied)


@each_strategy
@pytest.mark.parametrize(
    ("shares", "gradient"),
    [
        ([marked(4), marked(0, 0, 0)], 1.0),
        ([marked(5, counts=False), marked(3, 3)], 3.0),
        ([marked(5, counts=False), marked(3, counts=False)], 0.0),
    ],
    ids=["one token and three", "none on one process", "none anywhere"],
)
def test_each_process_is_weighted_by_its_loss_terms(parallel, shares, gradient):
    assert run_on(2, one_gradient, parallel, shares) == [(gradient, True)] * 2


def train_on_own_iterables(parallel, shares, sized):
    def own():
        return shares[rank()] if sized else iter(shares[rank()])

    trainer = scale_trainer(parallel, own())
    end = trainer.fit()
    mean = trainer.evaluate(own())["eval/loss"] / w_of(trainer)
    return end.batch.value, end.epoch.value, w_of(trainer), mean


@each_strategy
@pytest.mark.parametrize("sized", [True, False])
def test_an_epoch_lasts_until_the_longest_share_ends(parallel, sized):
    shares = [[marked(1), marked(2), marked(8)], [marked(3), marked(6)]]
    assert run_on(2, train_on_own_iterables, parallel, shares, sized) == [(3, 1, -(2 + 4 + 8), 4)] * 2


@each_strategy
def test_the_first_process_may_have_no_data_at_all(parallel):
    shares = [[], [marked(3), marked(5)]]
    assert run_on(2, train_on_own_iterables, parallel, shares, True) == [(2, 1, -8, 4)] * 2


def train_scale(parallel, shares, arguments):
    trainer = scale_trainer(parallel, shares[rank()], **arguments)
    trainer.fit()
    return w_of(trainer), trainer.state.scaler.scale, trainer.state.scaler.skipped_steps


@each_strategy
def test_an_overflow_on_one_process_discards_the_step_on_all(parallel):
    arguments = {"precision": "fp16", "scaler": LossScaleOptions(initial=8)}
    assert run_on(2, train_scale, parallel, [[marked(1)], [marked(torch.inf)]], arguments) == [(0, 4, 1)] * 2


@each_strategy
def test_a_bad_last_batch_does_not_spoil_the_steps_that_its_process_sits_out(parallel):
    shares = [[marked(1), marked(2), marked(4)], [marked(torch.nan)]]
    assert run_on(2, train_scale, parallel, shares, {}) == [(-6, 1, 1)] * 2


def train_on_bytes(parallel):
    def to_floats(state):
        state.inputs = state.inputs.float()

    convert = Do(Event.AFTER_DATALOADER, Access(writes={"inputs"}), to_floats)
    data = [] if rank() else [(torch.ones(2, 6, dtype=torch.uint8), torch.tensor([0, 1]))]
    return fitted(make_trainer(optimizers=sgd, train_dataloader=data, algorithms=convert, parallel=parallel))


@each_strategy
def test_a_borrowed_filler_is_a_batch_that_algorithms_have_prepared(parallel):
    expected, _ = by_hand(mlp(), [(torch.ones(2, 6), torch.tensor([0, 1]))], F.cross_entropy)
    assert_close(run_on(2, train_on_bytes, parallel), [expected] * 2)


def rates_used(parallel, grad_accum):
    rates = Watch(Event.AFTER_STEP, lambda state: float(state.optimizers[0].param_groups[0]["lr"]))
    data = [marked(1, 1, 1, 1)] * 20  # The two processes take turns.
    trainer = scale_trainer(parallel, data, schedulers=Linear(), grad_accum=grad_accum, callbacks=rates)
    trainer.fit()
    return rates.seen, w_of(trainer)


@each_strategy
@pytest.mark.parametrize("grad_accum", [1, 4])
def test_the_schedule_moves_once_for_each_update(parallel, grad_accum):
    for rates, w in run_on(2, rates_used, parallel, grad_accum):
        assert rates == pytest.approx([1 - step / 10 for step in range(10)])
        assert w == pytest.approx(-5.5)


class Routed(nn.Module):
    """Each sample goes to the expert that its first feature names. The experts are of one size."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.experts = nn.ModuleDict({str(index): nn.Linear(6, 3) for index in range(3)})

    def forward(self, inputs):
        return torch.stack([self.experts[str(int(row[0]))](row) for row in inputs])


@dataclass
class Scores:
    logits: torch.Tensor


class RoutedIntoDataclass(Routed):
    def forward(self, inputs):
        return Scores(super().forward(inputs))


def routed_in_a_block():
    return nn.Sequential(Routed(), nn.Tanh())


def routed_loss(outputs, targets):
    return F.cross_entropy(getattr(outputs, "logits", outputs), targets)


def routed_data():
    """The processes use different experts, then the same one, and then one process idles. None uses the third."""
    inputs, targets = samples(9)
    inputs[:, 0] = torch.tensor([0, 0, 1, 1, 1, 1, 1, 1, 0])
    return TensorDataset(inputs, targets)


def train_routed(parallel, build, grad_accum):
    replicated.BUCKET_BYTES = 50
    arguments = {"train_dataloader": Loader(routed_data(), 4), "grad_accum": grad_accum, "parallel": parallel}
    return fitted(make_trainer(build(), loss=routed_loss, optimizers=sgd, **arguments))


@each_strategy
@pytest.mark.parametrize(("build", "grad_accum"), [(Routed, 1), (routed_in_a_block, 2), (RoutedIntoDataclass, 1)])
def test_processes_may_use_different_parameters_and_what_none_uses_is_not_decayed(parallel, build, grad_accum):
    if build is RoutedIntoDataclass and parallel == "fsdp" and not sees_into_dataclasses():
        with pytest.raises(Exception, match="Return a tuple or a dict"):
            run_on(2, train_routed, parallel, build, grad_accum)
        return
    expected, _ = by_hand(build(), in_batches(routed_data(), 4), routed_loss)
    assert_close(run_on(2, train_routed, parallel, build, grad_accum), [expected] * 2)


def thaw_after_a_step(parallel):
    def set_trainable(state):
        state.model[0].requires_grad_(state.step > 0)
        state.model[2].bias.requires_grad_(state.step < 2)

    thaw = Do(Event.BATCH_START, Access(writes={"trainable"}), set_trainable)
    data = Loader(TensorDataset(*samples(16)), 4)
    return fitted(make_trainer(optimizers=sgd, train_dataloader=data, algorithms=thaw, parallel=parallel))


@each_strategy
def test_layers_can_be_frozen_and_thawed_in_mid_run(parallel):
    assert_close(run_on(2, thaw_after_a_step, parallel), [thaw_after_a_step("auto")] * 2)


class Tempered(nn.Module):
    """Its temperature is used by the loss alone."""

    def __init__(self):
        super().__init__()
        self.body, self.temperature = mlp(), nn.Parameter(torch.ones(1))

    def forward(self, batch):
        return self.body(batch[0])

    def loss(self, outputs, batch):
        return F.cross_entropy(outputs / self.temperature, batch[1])


def sparse_tagger():
    torch.manual_seed(0)
    return nn.Sequential(nn.Embedding(7, 5, sparse=True), nn.Linear(5, 7))


def hugging_face_model():
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    dropouts = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0)
    return GPT2LMHeadModel(GPT2Config(vocab_size=7, n_positions=6, n_embd=8, n_layer=2, n_head=2, **dropouts))


def train_unusual(parallel, kind):
    plain_sgd = partial(torch.optim.SGD, lr=0.1)
    rows = [{"input_ids": tokens, "labels": labels} for tokens, labels in sentences(9)]
    build, loss, data = {
        "parameter in the loss": (Tempered, None, TensorDataset(*samples(9))),
        "sparse": (sparse_tagger, token_loss, sentences(9)),
        "channels last": (convolution, F.cross_entropy, TensorDataset(*samples(9))),
        "hugging face": (hugging_face_model, None, rows),
    }[kind]
    arguments = {"optimizers": lambda model: plain_sgd(model.parameters()), "parallel": parallel}
    return fitted(make_trainer(build(), loss=loss, train_dataloader=Loader(data, 4), **arguments))


def convolution():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Unflatten(1, (2, 3, 1)), nn.Conv2d(2, 3, (3, 1)), nn.Flatten())
    return model.to(memory_format=torch.channels_last)


@pytest.mark.parametrize(
    ("parallel", "kind"),
    [
        ("ddp", "parameter in the loss"),
        ("fsdp", "parameter in the loss"),
        ("ddp", "sparse"),
        ("fsdp", "sparse"),
        ("ddp", "channels last"),
        (FSDP(), "hugging face"),
    ],
)
def test_unusual_models_train_as_in_one_process(parallel, kind):
    assert_close(run_on(2, train_unusual, parallel, kind), [train_unusual("auto", kind)] * 2)


def batch_norm_statistics(parallel, bad):
    inputs, targets = samples(8, seed=rank())
    data = [(inputs * (1e20 if bad and rank() else 1), targets)] * (1 if bad else 1 + 2 * rank())
    seen = Watch(Event.EVAL_START, lambda state: [buffer.clone() for buffer in state.model.buffers()])
    arguments = {"train_dataloader": data, "eval_dataloader": [samples(4)], "callbacks": seen, "parallel": parallel}
    with pytest.raises(NonFiniteError, match="Every step was discarded") if bad else nullcontext():
        make_trainer(mlp(batch_norm=True), **arguments).fit()
    return seen.seen[0]


@each_strategy
def test_all_evaluate_with_the_same_buffers_which_no_filler_has_touched(parallel):
    first, second = run_on(2, batch_norm_statistics, parallel, False)
    assert_same_bits(first, second)
    assert first[2] == 3  # The steps that had data, though the first process had only one.


@each_strategy
def test_a_buffer_that_overflows_on_one_process_is_restored_on_all(parallel):
    assert_same_bits(run_on(2, batch_norm_statistics, parallel, True), [list(mlp(batch_norm=True).buffers())] * 2)
