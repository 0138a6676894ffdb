"""Evaluating, predicting, exporting and callbacks change no bit of training."""

import random

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from stretto import Access, Callback, Event
from stretto.algorithms import EMA
from tests.processes import run_on
from tests.support import Do, Halved, Watch, assert_same_bits, batches, make_trainer, mlp

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


class Restless(nn.Module):
    """Each call, in either mode, changes all that the next depends on."""

    def __init__(self):
        super().__init__()
        self.body, self.frozen = mlp(dropout=0.5, batch_norm=True), nn.BatchNorm1d(3).eval()
        for name, value in (("in_place", torch.zeros(3)), ("assigned", torch.zeros(3)), ("late", None)):
            self.register_buffer(name, value)
        self.register_buffer("table", torch.zeros(0), persistent=False)
        self.register_buffer("resized", torch.zeros(1), persistent=False)
        self.rows, self.noise = 0, torch.Generator().manual_seed(0)
        self.others = [np.random.default_rng(0), np.random.RandomState(0), random.Random(0)]

    def forward(self, inputs):
        if len(inputs) > self.rows:
            self.rows, self.table = len(inputs), torch.linspace(0, 1, len(inputs))
        outputs = self.frozen(self.body(inputs)) + self.in_place + self.assigned + self.table[: len(inputs), None]
        if not self.training:
            self.late = torch.arange(3.0)
            self.resized.resize_(3).copy_(self.late)
        self.in_place.lerp_(inputs[0, :3], 0.5)
        self.assigned = inputs[1, :3].clone()
        scale = torch.rand((), generator=self.noise) + sum(each.random() for each in self.others)
        return (outputs + self.resized + (0 if self.late is None else self.late)) * scale


def trained(**arguments):
    make_trainer(model := Restless(), max_duration="8ba", **arguments).fit()
    return model


LARGER = batches(2, size=12)


def test_evaluations_leave_nothing():
    assert_same_bits(trained(eval_dataloader=LARGER, eval_interval="1ba"), trained())


def test_calls_between_two_fits_leave_nothing(tmp_path):
    trainer = make_trainer(model := Restless())
    trainer.fit()
    first = trainer.predict(LARGER)
    trainer.evaluate(LARGER)
    trainer.export(tmp_path)
    assert_same_bits(trainer.predict(LARGER), first)
    trainer.state.max_duration = "8ba"
    trainer.fit()
    assert_same_bits(model, trained())


def test_a_buffer_is_carried_from_one_batch_of_an_evaluation_to_the_next():
    model = Restless().eval()
    with torch.no_grad():
        assert_same_bits(make_trainer(Restless()).predict(LARGER), [model(inputs) for inputs, _ in LARGER])


def test_what_an_algorithm_declares_that_it_writes_in_an_evaluation_lasts():
    reset = Do(Event.EVAL_END, Access(writes={"buffers"}), lambda state: state.model[1].running_mean.fill_(7))
    make_trainer(model := mlp(batch_norm=True), algorithms=reset, eval_dataloader=batches(1)).fit()
    assert model[1].running_mean.eq(7).all()


def sample(model):
    model.eval()(LARGER[0][0])
    model.train()


LOOKS = {
    "eval and train": (sample, "a module's train mode"),
    "left in eval": (nn.Module.eval, "a module's train mode"),
    "forward": (lambda model: model(LARGER[0][0]), "the buffer in_place of a Restless"),
    "assigned": (lambda model: setattr(model, "assigned", torch.ones(3)), "the buffer assigned"),
}


@pytest.mark.parametrize("event", [Event.AFTER_FORWARD, Event.BEFORE_STEP, Event.BATCH_END])
@pytest.mark.parametrize("look", LOOKS)
def test_what_a_callback_changes_after_the_audit_is_undone_with_one_warning(look, event):
    act, what = LOOKS[look]
    with pytest.warns(UserWarning, match=f"Watch changed {what}.* undone") as said:
        model = trained(callbacks=Watch(event, lambda state: state.step > 4 and act(state.model)))
    assert len(said) == 1
    assert_same_bits(model, trained())


def test_a_callback_that_only_looks_draws_nothing_from_the_model_and_gets_no_warning():
    class Look(Callback):
        def after_loss(self, state, logger):
            state.compute_loss(state.batch)

        def metrics_line(self, state, line):
            state.model.load_state_dict(state.model.state_dict())
            torch.rand(1, generator=state.model.noise)

    assert_same_bits(trained(callbacks=Look(), log_interval="1ba"), trained())


def normalised(style):
    torch.manual_seed(0)
    model = mlp()
    (nn.utils.spectral_norm if style == "hook" else nn.utils.parametrizations.spectral_norm)(model[0])
    return model


def export_average(style, path, parallel="auto"):
    optimizers = lambda model: torch.optim.Adam(model.parameters(), lr=0.05)  # noqa: E731
    arguments = {"optimizers": optimizers, "max_duration": "40ba", "parallel": parallel}
    plain = make_trainer(normalised(style), **arguments)
    averaged = make_trainer(normalised(style), algorithms=EMA(0.99), eval_dataloader=batches(1), **arguments)
    plain.fit()
    averaged.fit()
    averaged.export(path)
    assert_same_bits(averaged.snapshot().weights, plain.snapshot().weights)


@pytest.mark.parametrize(("style", "parallel"), [("hook", None), ("parametrized", None), ("parametrized", "fsdp")])
def test_averaged_weights_are_divided_by_their_own_largest_singular_value(style, parallel, tmp_path):
    path = tmp_path / "average.safetensors"
    run_on(2, export_average, style, path, parallel) if parallel else export_average(style, path)
    (model := normalised(style).eval()).load_state_dict(load_file(path))
    model(torch.zeros(1, 6))
    assert torch.linalg.matrix_norm(model[0].weight, 2).item() == pytest.approx(1, abs=1e-3)


def test_any_algorithm_s_evaluation_weights_are_normalised_anew():
    model = normalised("parametrized")
    model[0].parametrizations.weight[0]._u.normal_()
    largest = Watch(Event.EVAL_START, lambda state: torch.linalg.matrix_norm(state.model[0].weight, 2).item())
    make_trainer(model, algorithms=Halved(), callbacks=largest).evaluate(batches(1))
    assert largest.seen == [pytest.approx(1, abs=1e-3)]
