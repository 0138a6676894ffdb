import math
from itertools import count

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from stretto import Access, Algorithm, ConfigError, Event, LossScaleOptions, StateAccessError
from stretto.algorithms import SAM, GradientClipping
from stretto.functional import ascended_weights
from stretto.testing import check_algorithm
from tests.optim.reference import with_bad_batch
from tests.support import Do, Watch, assert_same_bits, batches, make_trainer, metrics_lines, mlp, weights

pytestmark = pytest.mark.filterwarnings("ignore:Discarded step")


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)


def by_hand(model, data, rho, clip=math.inf):
    """The paper's Algorithm 1. Returns the first passes' losses."""
    optimizer, losses = sgd(model), []
    for inputs, targets in data:
        randomness = torch.get_rng_state()
        losses.append(F.cross_entropy(model(inputs), targets))
        first = torch.autograd.grad(losses[-1], list(model.parameters()))
        norm = torch.cat([each.flatten() for each in first]).norm()
        moved = {name: w + rho * g / norm for (name, w), g in zip(model.named_parameters(), first, strict=True)}
        spare = {name: buffer.clone() for name, buffer in model.named_buffers()}
        torch.set_rng_state(randomness)
        optimizer.zero_grad()
        F.cross_entropy(torch.func.functional_call(model, moved | spare, inputs), targets).backward()
        nn.utils.clip_grad_norm_(model.parameters(), clip)
        optimizer.step()
    return [loss.item() for loss in losses]


def fitted(model=None, **arguments):
    trainer = make_trainer(model, **{"optimizers": sgd, "algorithms": SAM(0.5)} | arguments)
    trainer.fit()
    return trainer


def on_call(number, action):
    """Cross-entropy, but for one call. With SAM, step n makes calls 2n - 1 and 2n."""
    calls = count(1)
    return lambda outputs, targets: F.cross_entropy(action(outputs) if next(calls) == number else outputs, targets)


def test_it_follows_the_paper_with_the_same_dropout_and_the_first_statistics_and_loss(tmp_path):
    model, twin = (mlp(dropout=0.3, batch_norm=True) for _ in range(2))
    passes = Watch("after_backward", lambda state: state.step)
    algorithms = [GradientClipping(0.8), SAM(0.5)]
    fitted(model, algorithms=algorithms, callbacks=passes, audit="strict", run_dir=tmp_path, log_interval="1ba")
    torch.manual_seed(0)
    losses = by_hand(twin, batches(), 0.5, clip=0.8)
    torch.testing.assert_close(model.state_dict(), twin.state_dict())
    assert [line["train/loss"] for line in metrics_lines(tmp_path)] == pytest.approx(losses, rel=1e-5)
    assert passes.seen == [0, 1, 2, 3]


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-6), ("fp16", 2e-3)])
@pytest.mark.parametrize("grad_accum", [1, 3, "auto"])
def test_accumulation_and_the_loss_scale_change_nothing(grad_accum, precision, tolerance):
    twin = mlp()
    by_hand(twin, batches(), 0.5)
    trainer = fitted(grad_accum=grad_accum, precision=precision, scaler=LossScaleOptions(initial=1024))
    torch.testing.assert_close(trainer.state.model.state_dict(), twin.state_dict(), rtol=0, atol=tolerance)


def test_a_first_pass_that_is_not_finite_is_discarded_and_never_reaches_the_weights():
    model, finite = mlp(batch_norm=True), []
    model.register_forward_pre_hook(lambda *_: finite.append(all(w.isfinite().all() for w in model.parameters())))
    fitted(model, train_dataloader=with_bad_batch(batches(), 1))
    assert finite == [True] * 10
    assert_same_bits(model, fitted(mlp(batch_norm=True)).state.model)


@pytest.mark.parametrize("clipping", [[], [GradientClipping(0.1, mode="value")]], ids=["alone", "clipped"])
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_an_overflow_in_the_second_pass_alone_discards_the_step(precision, clipping, tmp_path):
    model, calls = mlp(batch_norm=True), count(1)
    model[3].bias.register_hook(lambda gradient: gradient + math.inf if next(calls) == 2 else gradient)
    arguments = {"precision": precision, "scaler": LossScaleOptions(initial=8), "run_dir": tmp_path}
    stop = Watch(Event.BATCH_END, lambda state: state.request_stop())
    trainer = fitted(model, algorithms=[SAM(0.5), *clipping], callbacks=stop, **arguments)
    assert_same_bits(model, mlp(batch_norm=True))
    assert metrics_lines(tmp_path)[0]["discarded"] == {"steps": [1], "non_finite": ["3.bias"]}
    assert trainer.state.scaler.scale == (4 if precision == "fp16" else 1)


def test_an_exception_in_the_second_pass_leaves_the_weights_and_the_run_carries_on():
    model, seen = mlp(batch_norm=True), Watch("batch_end", lambda state: weights(state.model))
    trainer = make_trainer(model, optimizers=sgd, algorithms=SAM(0.5), loss=on_call(4, lambda _: 1 / 0), callbacks=seen)
    with pytest.raises(ZeroDivisionError):
        trainer.fit()
    assert_same_bits(model, seen.seen[0])
    trainer.fit()
    assert_same_bits(model, fitted(mlp(batch_norm=True)).state.model)


def test_a_second_pass_that_runs_out_of_memory_is_split_more_finely():
    def run_out(_):
        raise torch.OutOfMemoryError

    twin = mlp()
    by_hand(twin, batches(), 0.5)
    trainer = fitted(grad_accum="auto", loss=on_call(2, run_out))
    assert trainer.state.grad_accum == 2
    torch.testing.assert_close(trainer.state.model.state_dict(), twin.state_dict())
    normed = fitted(mlp(batch_norm=True), grad_accum="auto", loss=on_call(2, run_out), max_duration="1ba")
    plain = fitted(mlp(batch_norm=True), algorithms=[], max_duration="1ba")
    assert_same_bits(dict(normed.state.model.named_buffers()), dict(plain.state.model.named_buffers()))


class Noise(Algorithm):
    """Writes in place, draws, counts and logs: all that a repeated pass could do twice."""

    access = {Event.BEFORE_FORWARD: Access(writes={"inputs"})}

    def __init__(self):
        self.calls, self.seen = 0, []

    def apply(self, event, state, logger):
        self.calls += 1
        self.seen.append(state.inputs.add_(self.calls * torch.rand((), generator=state.rng)).clone())
        logger.log_metrics({"seen": len(self.seen)})

    def state_dict(self):
        return {"calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state["calls"]


def test_algorithms_shape_the_second_pass_as_they_did_the_first(tmp_path):
    twice, once = Noise(), Noise()
    fitted(algorithms=[SAM(), twice], grad_accum=2, max_duration="2ba", audit="strict", run_dir=tmp_path)
    fitted(algorithms=[once], grad_accum=2, max_duration="2ba")
    assert_same_bits(twice.seen, once.seen[:2] * 2 + once.seen[2:] * 2)
    assert (twice.calls, metrics_lines(tmp_path)[0]["seen"]) == (4, (5 + 6) / 2)


def test_the_parameters_of_a_loss_module_ascend_too():
    class Square(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.tensor(4.0))

        def forward(self, outputs, targets):
            return (outputs.square().mean() + self.weight.square()) / 2

    model, loss = nn.Linear(1, 1, bias=False), Square()
    nn.init.constant_(model.weight, 3)
    optimizer = torch.optim.SGD([model.weight, loss.weight], lr=1)
    fitted(model, loss=loss, optimizers=optimizer, train_dataloader=[(torch.ones(1, 1), torch.zeros(1))])
    assert [model.weight.item(), loss.weight.item()] == pytest.approx([-0.3, -0.4])


@pytest.mark.parametrize(("gradient", "inside"), [([3, 4], [1.6, 1.8]), ([0, 0], [1, 1]), ([math.inf, 1], [1, 1])])
@pytest.mark.parametrize("layout", [lambda tensor: tensor, torch.Tensor.to_sparse], ids=["dense", "sparse"])
def test_the_function_moves_by_rho_along_a_finite_gradient(gradient, inside, layout):
    weight = nn.Parameter(torch.ones(2))
    weight.grad = layout(torch.tensor(gradient, dtype=torch.float32))
    with ascended_weights([weight, nn.Parameter(torch.ones(1))], 1):
        assert weight.tolist() == pytest.approx(inside)
    assert weight.tolist() == [1, 1]


@pytest.mark.parametrize(("access", "missing"), [(Access(writes={"gradients"}), "batch"), (Access(), "gradients")])
def test_recomputing_needs_both_declarations(access, missing):
    with pytest.raises(StateAccessError, match=f'Add to its access: .*"{missing}"'):
        fitted(algorithms=Do(Event.BEFORE_STEP, access, lambda state: state.recompute_gradients()))


def test_it_passes_the_checks():
    check_algorithm(SAM)
    check_algorithm(SAM, model=mlp(dropout=0.5), train_dataloader=batches())


@pytest.mark.parametrize("rho", [0, -1, math.inf, "0.05"])
def test_a_bad_radius_is_refused(rho):
    with pytest.raises(ConfigError, match="rho"):
        SAM(rho)
