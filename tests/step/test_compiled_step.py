"""`compile=True` against the eager step. Most tests trace as usual but skip generating code, which is the slow part."""

from functools import partial

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn import functional as F
from torch.optim import SGD, Adagrad, Adam, AdamW, RMSprop
from torch.utils.data import TensorDataset

from stretto import Access, ConfigError, Event, Loader, LossScaleOptions, Mean, cuda
from stretto.algorithms import GradientClipping, HyperparameterSchedule, MixUp
from stretto.schedules import Cosine, Linear
from stretto.step import compiled as compiling
from stretto.torch_private import compiler
from tests.gpu import GPU, needs_real_gpu
from tests.support import Do, Watch, assert_same_bits, batches, make_trainer, metrics_lines, mlp, samples, weights

pytestmark = pytest.mark.filterwarnings("ignore:Discarded step")
with_generated_code = pytest.mark.parametrize(
    "device", ["cpu", pytest.param(GPU, marks=[pytest.mark.cuda, needs_real_gpu("Triton")], id="cuda")]
)
WHOLE = "Compiled: forward, loss and backward"


@pytest.fixture
def graphs(monkeypatch):
    """Counts the graphs that are built, and runs them without Inductor."""
    counter, real = CompileCounterWithBackend("aot_eager"), torch.compile
    monkeypatch.setattr(torch, "compile", lambda f, options, **rest: real(f, backend=counter, **rest))
    monkeypatch.setattr(compiler, "check_compiler", lambda device: None)
    return counter


def both(make_model=mlp, tolerance=1e-5, **arguments):
    """Train eagerly and compiled, check that the weights agree, and return the compiled Trainer."""
    eager, compiled = (make_trainer(make_model(), compile=flag, **arguments) for flag in (False, True))
    eager.fit(), compiled.fit()
    torch.testing.assert_close(weights(compiled.state.model), weights(eager.state.model), rtol=0, atol=tolerance)
    return compiled


def spoilt(data, *steps, value=float("nan")):
    return [(inputs + value if step in steps else inputs, targets) for step, (inputs, targets) in enumerate(data)]


def stop_at(step):
    return Watch(Event.BATCH_END, lambda state: state.step == step and state.request_stop())


@pytest.mark.parametrize(
    "optimizer",
    [
        partial(AdamW, lr=0.01, weight_decay=0.1),
        partial(Adam, lr=0.01, weight_decay=0.1, amsgrad=True, maximize=True),
        partial(SGD, lr=0.1),
        partial(SGD, lr=0.1, momentum=0.9, nesterov=True, weight_decay=0.1),
        partial(SGD, lr=0.1, momentum=0.9, dampening=0.5),
        partial(Adagrad, lr=0.1, lr_decay=0.1, weight_decay=0.1, initial_accumulator_value=0.1),
    ],
)
def test_a_compiled_step_gives_the_update_of_torchs_own_optimizer(graphs, optimizer):
    trainer = make_trainer(optimizers=lambda model: optimizer(model.parameters()), compile=True)
    trainer.fit()
    model = mlp()
    own = optimizer(model.parameters())
    for inputs, targets in batches():
        own.zero_grad()
        F.cross_entropy(model(inputs), targets).backward()
        own.step()
    torch.testing.assert_close(weights(trainer.state.model), weights(model), rtol=0, atol=1e-5)
    torch.testing.assert_close(trainer.state.optimizers[0].state_dict()["state"], own.state_dict()["state"])
    assert WHOLE in trainer.explain()
    assert graphs.frame_count == 1


def test_changing_rates_and_scales_never_recompile_and_a_short_batch_does_once(graphs):
    trainer = both(
        tolerance=2e-3,
        train_dataloader=Loader(TensorDataset(*samples(28)), 8, shuffle=True),
        max_duration="3ep",
        schedulers=Cosine(warmup="3ba"),
        algorithms=[GradientClipping(0.5), HyperparameterSchedule("betas", Linear(1, 0.5))],
        precision="fp16",
        scaler=LossScaleOptions(initial=2, growth_interval=2),
    )
    assert graphs.frame_count == 2 and trainer.state.scaler.scale == 2**7
    assert WHOLE in trainer.explain()


@pytest.mark.parametrize("options", [{"minimum": 4, "maximum": 32}, {"growth": 4, "backoff": 0.25, "maximum": 32}])
def test_the_scale_on_the_device_follows_the_hosts_state_machine(graphs, options):
    seen = Watch(Event.AFTER_STEP, lambda state: (state.scaler.scale, float(state.scaler.factor)))
    make_trainer(
        train_dataloader=spoilt(batches(20), 0, 1, 2, 5, 16),
        precision="fp16",
        scaler=LossScaleOptions(initial=8, growth_interval=2, **options),
        callbacks=seen,
        compile=True,
    ).fit()
    host, device = zip(*seen.seen, strict=True)
    assert host == device and len(set(host)) >= 3


@pytest.mark.parametrize(("value", "culprit"), [(float("nan"), "0.weight"), (1e20, "1.running_var")])
def test_a_bad_batch_leaves_no_trace_and_is_named(graphs, tmp_path, value, culprit):
    good = batches()
    bad = (good[0][0] * value, good[0][1])
    clean = make_trainer(mlp(batch_norm=True), compile=True)
    dirty = make_trainer(
        mlp(batch_norm=True), train_dataloader=[bad, *good[:2], bad, *good[2:]], compile=True, run_dir=tmp_path
    )
    clean.fit(), dirty.fit()
    assert_same_bits(clean.state.model, dirty.state.model)
    assert_same_bits(*(each.state.optimizers[0].state_dict()["state"] for each in (clean, dirty)))
    discarded = metrics_lines(tmp_path)[-1]["discarded"]
    assert discarded["steps"] == [1, 4] and culprit in discarded["non_finite"]


def test_the_log_and_the_state_hold_what_they_do_eagerly(graphs, tmp_path):
    def run(flag):
        seen = Watch(Event.BATCH_END, lambda state: (state.outputs.detach(), state.loss, state.step_applied))
        make_trainer(
            loss=lambda outputs, targets: {"fit": F.cross_entropy(outputs, targets), "size": outputs.square().mean()},
            algorithms=GradientClipping(0.1),
            callbacks=seen,
            run_dir=tmp_path / str(flag),
            compile=flag,
        ).fit()
        return seen.seen, metrics_lines(tmp_path / str(flag))[-1] | {"seconds": 0}

    torch.testing.assert_close(run(True), run(False), rtol=1e-5, atol=1e-5)


def test_unused_frozen_tied_and_lazy_parameters_and_a_batch_with_no_terms(graphs):
    class Odd(nn.Module):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.first, self.unused, self.head = nn.Linear(6, 6), nn.Linear(2, 2), nn.LazyLinear(3)
            self.first.bias.requires_grad_(False)

        def forward(self, inputs):
            return self.head(self.first(self.first(inputs).tanh()))

    data = batches(5)
    data[2] = (data[2][0], torch.full_like(data[2][1], -100))
    assert WHOLE in both(Odd, train_dataloader=data).explain()


def test_buffers_that_are_assigned_anew_or_expanded_are_gated_and_the_data_is_left_alone(graphs):
    class Remembering(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = mlp()
            self.register_buffer("last", torch.zeros(8, 6))
            self.register_buffer("mean", torch.zeros(6))
            self.register_buffer("ones", torch.ones(1).expand(6))

        def forward(self, inputs):
            self.last, self.mean = inputs, 0.9 * self.mean + 0.1 * inputs.mean(0)
            return self.inner(inputs * self.ones - self.mean)

    data = spoilt(batches(5), 2, 4)
    assert WHOLE in both(Remembering, train_dataloader=data).explain()
    assert_same_bits(data, spoilt(batches(5), 2, 4))


def test_freezing_a_layer_in_mid_run_is_followed(graphs):
    def freeze(state):
        state.model[0].requires_grad_(state.step < 2)

    both(algorithms=Do(Event.BATCH_START, Access(writes={"trainable"}), freeze))
    assert graphs.frame_count == 2


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = mlp()

    def forward(self, inputs):
        return self.inner(inputs) if inputs.sum() > 0 else self.inner(-inputs)


def halve_outputs(state):
    state.outputs = state.outputs / 2


@pytest.mark.parametrize(
    "arguments",
    [
        {"grad_accum": 2},
        {"optimizers": lambda model: RMSprop(model.parameters())},
        {"callbacks": Watch(Event.AFTER_BACKWARD, id)},
        {"make_model": Branching},
    ],
)
def test_the_forward_pass_and_the_loss_are_compiled_whatever_else_the_step_does(graphs, arguments):
    assert WHOLE in both(tolerance=1e-4, **arguments).explain()
    assert 1 <= graphs.frame_count <= 4


@pytest.mark.parametrize(
    ("algorithm", "reason"),
    [
        (MixUp(1.0), "the targets are weighted"),
        (Do(Event.BEFORE_LOSS, Access(writes={"outputs"}), halve_outputs), "Do runs at BEFORE_LOSS"),
    ],
)
def test_what_keeps_the_loss_out_of_the_graph_is_named(graphs, algorithm, reason):
    text = both(tolerance=1e-4, algorithms=algorithm).explain()
    assert "Compiled: the forward pass and" in text and reason in text
    assert graphs.frame_count == 1


def test_rare_shapes_run_eagerly_and_a_resumed_run_chooses_alike(graphs, tmp_path, monkeypatch):
    monkeypatch.setattr(compiling, "AT_ONCE", 1)
    monkeypatch.setattr(compiling, "WORTH_IT", 3)
    data = [batches(1, size, seed)[0] for seed, size in enumerate([8, 5, 6, 5, 8, 5, 5, 6])]
    unbroken = make_trainer(train_dataloader=data, compile=True)
    unbroken.fit()
    assert graphs.frame_count == 2 and "2 shape(s) of batch compiled so far, and 1 rarer" in unbroken.explain()
    make_trainer(train_dataloader=data, compile=True, run_dir=tmp_path, callbacks=stop_at(2)).fit()
    resumed = make_trainer(train_dataloader=data, compile=True, run_dir=tmp_path)
    resumed.fit()
    assert_same_bits(resumed.state.model, unbroken.state.model)


def test_a_missing_compiler_is_named_before_training():
    from torch._inductor import config

    missing = config.patch({"cpp.cxx": ("no-such-compiler",)})
    with missing, pytest.raises(ConfigError, match=r"needs a C\+\+ compiler.*compile=False"):
        make_trainer(compile=True)


def test_compile_takes_only_a_boolean():
    with pytest.raises(ConfigError, match="compile must be True or False"):
        make_trainer(compile="max-autotune")


@pytest.mark.compiler
@with_generated_code
def test_generated_code_matches_the_eager_step(device):
    trainer = both(
        partial(mlp, batch_norm=True),
        train_dataloader=spoilt(batches(8), 0, 5),
        optimizers=lambda model: SGD(model.parameters(), lr=0.1, momentum=0.9),
        schedulers=Cosine(),
        algorithms=GradientClipping(0.5),
        device=device,
    )
    assert WHOLE in trainer.explain() and trainer.state.scaler.skipped_steps == 2


@pytest.mark.compiler
@with_generated_code
def test_a_compiled_run_resumes_to_the_same_bits(device, tmp_path):
    def run(**arguments):
        trainer = make_trainer(
            mlp(dropout=0.3),
            train_dataloader=Loader(TensorDataset(*samples(32)), 8, shuffle=True),
            max_duration="3ep",
            schedulers=Cosine(),
            device=device,
            compile=True,
            **arguments,
        )
        trainer.fit()
        return trainer.state.model

    run(run_dir=tmp_path, callbacks=stop_at(5))
    assert_same_bits(run(run_dir=tmp_path), run())


@pytest.mark.cuda
@pytest.mark.parametrize("grad_accum", [1, 2])
@pytest.mark.parametrize("split", [False, True])
@needs_real_gpu("Triton")
def test_a_steady_compiled_step_is_replayed_and_never_waits_for_the_gpu(split, grad_accum):
    def guard(state):
        cuda.runtime.set_sync_debug_mode("error" if 4 <= state.step < 11 else "default")

    skips = torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
    losses = Watch(Event.BATCH_END, lambda state: (state.loss, state.outputs))
    try:
        both(
            tolerance=2e-2,
            train_dataloader=batches(12),
            precision="fp16",
            scaler=LossScaleOptions(initial=256, growth_interval=3),
            schedulers=Cosine(),
            grad_accum=grad_accum,
            callbacks=[Watch(Event.BATCH_END, guard), losses, *[Watch(Event.BEFORE_STEP, id)] * split],
            log_interval="1ep",
            audit="off",
            device=GPU,
        )
    finally:
        cuda.runtime.set_sync_debug_mode("default")
    assert torch._dynamo.utils.counters["inductor"]["cudagraph_skips"] == skips
    torch.testing.assert_close(losses.seen[12:], losses.seen[:12], rtol=0, atol=3e-2)  # No replay overwrote them.


def test_a_mean_that_the_model_returns_keeps_its_weight_under_the_compilers_cuda_graphs(graphs):
    class Weighing(nn.Sequential):
        def forward(self, inputs, labels):
            return {"loss": Mean(F.cross_entropy(super().forward(inputs), labels), weight=0.25)}

    data = [{"inputs": inputs, "labels": labels} for inputs, labels in batches(1)]
    sgd = lambda model: torch.optim.SGD(model.parameters(), lr=1)  # noqa: E731
    eager, compiled = (
        make_trainer(Weighing(*mlp()), loss=None, optimizers=sgd, train_dataloader=data, compile=flag)
        for flag in (False, True)
    )
    compiled._run.step.phases[0].calls._own_graphs = True  # As on a GPU.
    eager.fit(), compiled.fit()
    torch.testing.assert_close(weights(compiled.state.model), weights(eager.state.model))
