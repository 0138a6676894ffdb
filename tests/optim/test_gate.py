import math

import pytest
import torch
from torch import nn
from torch.optim import SGD, Adagrad, Adam, AdamW, RMSprop, SparseAdam

from stretto import Access, ConfigError, Event, LossScaleOptions, NonFiniteError
from stretto.algorithms import GradientClipping
from stretto.schedules import Linear
from tests.optim.reference import by_hand, everything, with_bad_batch
from tests.support import Do, Watch, assert_same_bits, batches, make_trainer, metrics_lines, mlp

pytestmark = pytest.mark.filterwarnings("ignore:Discarded step")

FIXED_SCALE = LossScaleOptions(initial=64, minimum=64, maximum=64)


class Halving(SGD):
    def step(self, closure=None):
        self.param_groups[0]["lr"] /= 2
        super().step()


def hooked(model):
    optimizer = AdamW(model.parameters())
    optimizer.register_step_post_hook(lambda *arguments: model[0].bias.data.add_(0.1))
    return optimizer


OPTIMIZERS = {
    "Adam": lambda model: Adam(model.parameters(), amsgrad=True),
    "AdamW": lambda model: AdamW(model.parameters()),
    "SGD": lambda model: SGD(model.parameters(), lr=0.1, momentum=0.9, weight_decay=0.1),
    "dampened": lambda model: SGD(model.parameters(), lr=0.1, momentum=0.9, dampening=0.5),
    "Adagrad": lambda model: Adagrad(model.parameters(), lr_decay=0.1),
    "unfused": lambda model: AdamW(model.parameters(), fused=False),
    "RMSprop": lambda model: RMSprop(model.parameters()),
    "subclass": lambda model: Halving(model.parameters(), lr=0.1),
    "hooked": hooked,
    "several": lambda model: [AdamW(model[0].parameters()), RMSprop(model[1:].parameters())],
}


def assert_no_trace(make_model, clean, spoilt, **arguments):
    trainers = [make_trainer(make_model(), train_dataloader=data, **arguments) for data in (clean, spoilt)]
    for trainer in trainers:
        trainer.fit()
    assert [trainer.state.scaler.skipped_steps for trainer in trainers] == [0, 1]
    assert trainers[1].state.step == len(spoilt)
    assert_same_bits(*map(everything, trainers))


@pytest.mark.parametrize("position", [0, 2])
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_nan_batch_leaves_no_trace(name, precision, position):
    arguments = {"optimizers": OPTIMIZERS[name], "precision": precision, "scaler": FIXED_SCALE}
    assert_no_trace(lambda: mlp(batch_norm=True), batches(), with_bad_batch(batches(), position), **arguments)


@pytest.mark.parametrize("position", [0, 2])
@pytest.mark.parametrize("name", ["AdamW", "SGD"])
def test_a_nan_batch_leaves_no_trace_in_bf16_parameters(name, position):
    clean, spoilt = ([(x.bfloat16(), y) for x, y in data] for data in (batches(), with_bad_batch(batches(), position)))
    options = {"optimizers": OPTIMIZERS[name], "precision": "bf16-true"}
    assert_no_trace(lambda: mlp(batch_norm=True).bfloat16(), clean, spoilt, **options)


class Sparse(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = mlp()
        self.table = nn.Embedding.from_pretrained(torch.ones(2, 6), freeze=False, sparse=True)

    def forward(self, inputs):
        return self.body(inputs * self.table((inputs[:, 1] > 0).long()))


@pytest.mark.parametrize("position", [0, 2])
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("kind", [SGD, Adagrad, SparseAdam])
def test_a_nan_batch_leaves_no_trace_with_sparse_gradients(kind, precision, position):
    assert_no_trace(
        Sparse,
        batches(),
        with_bad_batch(batches(), position),
        optimizers=lambda model: [kind(model.table.parameters(), lr=0.1), AdamW(model.body.parameters())],
        algorithms=GradientClipping(0.5),
        precision=precision,
        scaler=FIXED_SCALE,
    )


@pytest.mark.parametrize("algorithms", [(), GradientClipping(1.0)])
def test_a_finite_gradient_whose_square_overflows_is_discarded_even_if_clipped(algorithms):
    data = [(torch.tensor([[x]]), torch.zeros(1)) for x in (1.0, 1e21, 2.0)]
    assert_no_trace(unit, data[::2], data, loss=mean, algorithms=algorithms)


def unit():
    model = nn.Linear(1, 1, bias=False)
    nn.init.ones_(model.weight)
    return model


def mean(outputs, targets):
    return outputs.mean()


def test_one_nan_microbatch_discards_the_whole_step():
    assert_no_trace(mlp, batches(), with_bad_batch(batches(), 1), grad_accum=4)


def test_a_huge_input_does_not_ruin_batch_norms_variance():
    def model():
        return nn.Sequential(nn.BatchNorm1d(6, affine=False), mlp())

    assert_no_trace(model, batches(), with_bad_batch(batches(), 1, 1e20))


class Buffered(nn.Module):
    def __init__(self, update, **buffers):
        super().__init__()
        self.body, self.update = mlp(), update
        for name, buffer in buffers.items():
            self.register_buffer(name, buffer)

    def forward(self, inputs):
        self.update(self, inputs)
        return self.body(inputs)


@pytest.mark.parametrize("position", [0, 2])
def test_constant_masks_pass_and_reassigned_buffers_are_restored(position):
    def update(self, inputs):
        self.average = 0.9 * self.average + 0.1 * inputs.mean(0)
        self.calls = self.calls + 1

    def model():
        constants = {"mask": torch.full((3, 3), -math.inf).triu(1), "unset": torch.tensor(math.nan), "none": None}
        wide = torch.ones(1).expand(4)
        return Buffered(update, average=torch.zeros(6), calls=torch.tensor(0), wide=wide, **constants)

    assert_no_trace(model, batches(), with_bad_batch(batches(), position))


def test_restoring_a_buffer_that_was_assigned_the_batch_does_not_overwrite_the_data():
    def model():
        return Buffered(lambda self, inputs: setattr(self, "last", inputs), last=torch.zeros(8, 6))

    spoilt = with_bad_batch(batches(), 4)
    assert_no_trace(model, batches(), spoilt)
    assert_same_bits(spoilt, with_bad_batch(batches(), 4))


def test_a_buffer_resized_in_place_is_guarded_in_its_new_shape():
    def update(self, inputs):
        if not self.largest.numel():
            self.largest.resize_(6).zero_()
        self.largest.copy_(self.largest.maximum(inputs.amax(0)))

    assert_no_trace(lambda: Buffered(update, largest=torch.empty(0)), batches(), with_bad_batch(batches(), 2))


@pytest.mark.parametrize("key", ["gradients", "buffers"])
def test_what_an_algorithm_spoils_before_the_step_is_caught_by_the_second_screen(key):
    def spoil(state):
        if state.last_batch_size == 5:
            (state.model[0].bias.grad if key == "gradients" else state.model[1].running_var).fill_(math.inf)

    algorithm = Do(Event.BEFORE_STEP, Access(reads={"parameters"}, writes={key}), spoil)
    assert_no_trace(lambda: mlp(batch_norm=True), batches(), batches(1, size=5) + batches(), algorithms=algorithm)


def test_an_algorithm_cannot_save_a_step_by_hiding_its_nan():
    def hide(state):
        for parameter in state.model.parameters():
            parameter.grad.nan_to_num_()

    algorithm = Do(Event.BEFORE_STEP, Access(reads={"parameters"}, writes={"gradients"}), hide)
    assert_no_trace(mlp, batches(), with_bad_batch(batches(), 1), algorithms=algorithm)


@pytest.mark.parametrize("fused", [None, False])
def test_the_scale_follows_grad_scaler_through_real_overflows(fused):
    model, twin, data = mlp(), mlp(), batches(40)
    scales = Watch(Event.AFTER_STEP, lambda state: state.scaler.scale)
    trainer = make_trainer(
        model,
        optimizers=SGD(model.parameters(), lr=0.05, momentum=0.9, fused=fused),
        train_dataloader=data,
        precision="fp16",
        scaler=LossScaleOptions(initial=2**21, growth_interval=3),
        callbacks=scales,
    )
    trainer.fit()
    scaler = torch.amp.GradScaler("cpu", init_scale=2**21, growth_interval=3)
    assert scales.seen == by_hand(
        twin, SGD(twin.parameters(), lr=0.05, momentum=0.9), data, precision="fp16", scaler=scaler
    )
    assert min(trainer.state.scaler.backoffs, trainer.state.scaler.growths) >= 5
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=0 if fused is False else 1e-3)


def test_the_scale_stops_at_its_floor_and_endless_overflow_is_an_error():
    model, scales = unit(), Watch(Event.AFTER_STEP, lambda state: state.scaler.scale)
    data = [(torch.tensor([[math.inf]]), torch.zeros(1))] * 200
    options = LossScaleOptions(initial=8)
    trainer = make_trainer(model, loss=mean, train_dataloader=data, precision="fp16", scaler=options, callbacks=scales)
    with pytest.raises(NonFiniteError, match="weight"):
        trainer.fit()
    assert scales.seen == [4, 2] + [1] * 48
    assert model.weight.item() == 1


def test_growing_at_every_step_stays_finite():
    trainer = make_trainer(precision="fp16", scaler=LossScaleOptions(growth_interval=1), max_duration="200ba")
    trainer.fit()
    assert 1 <= trainer.state.scaler.scale <= 2**30
    assert all(parameter.isfinite().all() for parameter in trainer.state.model.parameters())


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_the_schedule_moves_on_over_a_discarded_step(precision, tmp_path):
    model = unit()
    seen = Watch(Event.AFTER_STEP, lambda state: (model.weight.item(), bool(state.step_applied)))
    make_trainer(
        model,
        loss=mean,
        optimizers=SGD(model.parameters(), lr=1.0, momentum=0.5),
        schedulers=Linear(until="10ba"),
        train_dataloader=[(torch.tensor([[x]]), torch.zeros(1)) for x in (1.0, math.inf, 1.0)],
        precision=precision,
        scaler=FIXED_SCALE,
        callbacks=seen,
        run_dir=tmp_path,
        log_interval="1ba",
    ).fit()
    assert seen.seen == [(0, True), (0, False), (pytest.approx(-0.8 * 1.5), True)]
    assert [line["lr"] for line in metrics_lines(tmp_path)] == pytest.approx([1.0, 0.9, 0.8])


def test_fp16_weights_cannot_take_a_scaled_loss():
    model = mlp()
    model[0].half()
    model[-1].bfloat16()
    with pytest.raises(ConfigError, match=r"model\.float\(\)"):
        make_trainer(model, precision="bf16-true").state.precision = "fp16"
