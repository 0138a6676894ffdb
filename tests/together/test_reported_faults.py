"""Faults with models, optimizers and torch's global modes that users have reported to other projects."""

import shutil
from collections import defaultdict

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations
from torch.optim import AdamW, Optimizer
from torch.utils.checkpoint import checkpoint
from torch.utils.data import TensorDataset
from transformers.optimization import Adafactor

from stretto import CheckpointError, Checkpoints, ConfigError, Loader, LossScaleOptions
from stretto.algorithms import EMA, SAM, GradientClipping
from stretto.schedules import Cosine
from tests.real_models.journey import stop_resume_and_export
from tests.support import assert_same_bits, batches, make_trainer, metrics_lines, mlp, samples, weights


class Custom(nn.Module):
    """`mlp` as `net`, with other members, under the forward pass `function(self, inputs)`."""

    def __init__(self, function, buffers=(), **members):
        super().__init__()
        self.net, self.function = mlp(), function
        for name, member in members.items():
            setattr(self, name, member)
        for name, buffer in dict(buffers).items():
            self.register_buffer(name, buffer)

    def forward(self, inputs):
        return self.function(self, inputs)


def adamw(model):
    return AdamW(model.parameters(), lr=0.01)


def by_hand(model, make_optimizer=adamw):
    optimizer = make_optimizer(model)
    for inputs, targets in batches():
        optimizer.zero_grad()
        F.cross_entropy(model(inputs), targets).backward()
        optimizer.step()
    return weights(model)


def trained(model=None, **arguments):
    trainer = make_trainer(model, **arguments)
    trainer.fit()
    return weights(trainer.state.model)


# https://github.com/pytorch/pytorch/issues/142234
def test_a_pass_without_gradients_under_autocast_does_not_freeze_the_next():
    def twice(self, inputs):
        with torch.no_grad():
            self.net(inputs)
        return self.net(inputs)

    once = Custom(lambda self, inputs: self.net(inputs))
    assert_same_bits(trained(Custom(twice), precision="bf16"), trained(once, precision="bf16"))


# https://github.com/pytorch/pytorch/pull/63552
@pytest.mark.parametrize("enabled", [True, False])
def test_fit_inside_autocast_is_refused_because_its_casts_would_go_stale(enabled):
    trainer = make_trainer(precision="bf16")
    with torch.autocast("cpu", enabled=enabled), pytest.raises(ConfigError, match="Call it outside"):
        trainer.fit()
    assert trainer.fit().batch == 4


# https://github.com/Lightning-AI/pytorch-lightning/issues/18222
def test_fit_learns_with_gradients_switched_off_and_stale_ones_in_the_model():
    model = mlp()
    model(samples()[0]).sum().backward()
    with torch.no_grad():
        result = trained(model)
        assert not torch.is_grad_enabled()
    torch.testing.assert_close(result, by_hand(mlp()))


# https://github.com/Lightning-AI/pytorch-lightning/issues/2180
def test_a_failed_evaluation_leaves_gradients_on():
    trainer = make_trainer(metrics={"broken": lambda outputs, targets: 1 / 0})
    with pytest.raises(ZeroDivisionError):
        trainer.evaluate(batches())
    assert torch.is_grad_enabled() and trainer.state.model.training


# https://github.com/Lightning-AI/pytorch-lightning/issues/10287
def test_a_model_may_take_gradients_while_it_is_evaluated():
    @torch.enable_grad()
    def forces(self, positions):
        positions = positions.detach().requires_grad_()
        return torch.autograd.grad(self.net(positions).square().sum(), positions, create_graph=True)[0]

    trainer = make_trainer(Custom(forces), eval_dataloader=batches())
    trainer.fit()
    torch.testing.assert_close(weights(trainer.state.model), by_hand(Custom(forces)))
    assert not trainer.predict(batches())[0].requires_grad


# https://github.com/Lightning-AI/pytorch-lightning/issues/19373
def test_another_default_device_changes_nothing(tmp_path):
    model, loader = mlp(), Loader(TensorDataset(*samples()), 8, shuffle=True)
    expected = trained(train_dataloader=loader)
    trainer = make_trainer(model, train_dataloader=loader, run_dir=tmp_path)
    with torch.device("meta"):
        trainer.fit()
    assert_same_bits(weights(model), expected)


# https://github.com/pytorch/vision/issues/3393
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16], ids=str)
def test_another_default_type_changes_nothing(dtype):
    def arguments():
        return {"train_dataloader": data, "precision": "fp16", "algorithms": [GradientClipping(0.1)]}

    model, data = mlp(), batches()
    expected = trained(**arguments())
    torch.set_default_dtype(dtype)
    try:
        result = trained(model, **arguments())
    finally:
        torch.set_default_dtype(torch.float32)
    assert_same_bits(result, expected)


# https://github.com/Lightning-AI/pytorch-lightning/issues/20020
def test_a_model_on_the_meta_device_gets_its_layers_own_initial_weights():
    layer = make_trainer(mlp().to("meta")).state.model[0]
    assert 0.3 < layer.weight.abs().max() <= layer.in_features**-0.5


# https://github.com/huggingface/transformers/issues/21381
def test_reentrant_checkpointing_changes_no_weight():
    def checkpointed(self, inputs):
        return checkpoint(self.net[1:], self.net[0](inputs), use_reentrant=True)

    def train(function):
        return trained(Custom(function), algorithms=[SAM()], grad_accum=2)

    torch.testing.assert_close(train(checkpointed), train(lambda self, inputs: self.net(inputs)))


# https://github.com/pytorch/pytorch/issues/106951
def test_parameters_that_are_strided_empty_or_scalar_are_updated_rightly():
    def model():
        torch.manual_seed(0)
        tensors = {"a": torch.randn(6, 12)[:, ::2], "b": torch.randn(6, 6).T, "c": torch.ones(()), "d": torch.ones(0)}
        members = {name: nn.Parameter(tensor) for name, tensor in tensors.items()}
        return Custom(lambda self, inputs: self.net(inputs @ self.a @ self.b) * self.c + self.d.sum(), **members)

    torch.testing.assert_close(trained(model()), by_hand(model()))


# https://github.com/pytorch/pytorch/issues/58228
def test_complex_parameters_are_unscaled_clipped_averaged_and_saved(tmp_path):
    def filtered(self, inputs):
        return self.net(torch.fft.irfft(torch.fft.rfft(inputs) * self.filter))

    def script():
        model = Custom(filtered, filter=nn.Parameter(torch.randn(4, dtype=torch.complex64)))
        return {"model": model, "algorithms": [GradientClipping(0.1), EMA(0.9)]}

    stop_resume_and_export(script, tmp_path, precision="fp16", scaler=LossScaleOptions(initial=8))


# https://github.com/pytorch/pytorch/issues/82486
def test_an_empty_sparse_gradient_is_a_step_that_changes_nothing():
    model, padding = nn.Embedding(5, 3, padding_idx=0, sparse=True), torch.zeros(4, dtype=torch.int64)
    before, optimizer = weights(model), torch.optim.SparseAdam(model.parameters())
    trainer = make_trainer(
        model, optimizers=optimizer, train_dataloader=[(padding, padding)], algorithms=[GradientClipping(1.0)]
    )
    trainer.fit()
    assert trainer.state.step_applied
    assert_same_bits(weights(model), before)


# https://github.com/Lightning-AI/pytorch-lightning/pull/8485
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:Please use quant_min")
def test_quantization_aware_training_resumes(tmp_path):
    quantization = pytest.importorskip("torch.ao.quantization")

    def script():
        model = mlp()
        model.qconfig = quantization.get_default_qat_qconfig("x86")
        return {"model": quantization.prepare_qat(model), "eval_dataloader": batches()}

    stop_resume_and_export(script, tmp_path)


# https://github.com/pytorch/pytorch/issues/84053
@pytest.mark.parametrize("placeholder", [None, torch.empty(0)], ids=["none", "empty"])
def test_a_buffer_that_the_first_batch_makes_is_evaluated_and_resumed(tmp_path, placeholder):
    def centred(self, inputs):
        if self.mean is None or not len(self.mean):
            self.mean = inputs.mean(0)
        return self.net(inputs - self.mean)

    def start(run_dir, duration):
        model = Custom(centred, buffers={"mean": placeholder})
        arguments = {"algorithms": [EMA(0.5)], "eval_dataloader": batches(), "max_duration": duration}
        return make_trainer(model, run_dir=run_dir, **arguments)

    start(tmp_path, "2ba").fit()
    resumed, unbroken = start(tmp_path, "4ba"), start(None, "4ba")
    resumed.fit(), unbroken.fit()
    assert_same_bits(resumed.state.model.mean, batches()[0][0].mean(0))
    assert resumed.state.eval_metrics == unbroken.state.eval_metrics


def test_a_buffer_of_another_size_is_still_another_model(tmp_path):
    def start(size):
        return make_trainer(Custom(lambda self, x: self.net(x), {"mask": torch.ones(size)}), run_dir=tmp_path)

    start(2).fit()
    with pytest.raises(CheckpointError, match="mask: saved with shape"):
        start(3)


# https://github.com/pytorch/pytorch/pull/71763
def test_parametrized_weights_are_averaged_and_resumed(tmp_path):
    def script():
        model = mlp()
        parametrizations.spectral_norm(model[0]), parametrizations.weight_norm(model[2])
        return {"model": model, "algorithms": [EMA(0.9)], "eval_dataloader": batches()}

    stop_resume_and_export(script, tmp_path)


# https://github.com/Lightning-AI/pytorch-lightning/issues/17695
def test_a_modules_extra_state_is_resumed(tmp_path):
    class Counting(nn.Linear):
        calls = 0

        def forward(self, inputs):
            self.calls += 1
            return super().forward(inputs)

        def get_extra_state(self):
            return {"calls": self.calls}

        def set_extra_state(self, state):
            self.calls = state["calls"]

    make_trainer(Counting(6, 3), run_dir=tmp_path).fit()
    assert make_trainer(Counting(6, 3), run_dir=tmp_path).state.model.calls == 4


@pytest.mark.filterwarnings("ignore:Sparse")
def test_a_compressed_sparse_buffer_is_refused_with_the_way_on(tmp_path):
    model = Custom(lambda self, inputs: self.net(inputs), {"graph": torch.eye(6).to_sparse_csr()})
    with pytest.raises(CheckpointError, match="graph is a torch.sparse_csr tensor.*persistent=False"):
        trained(model, run_dir=tmp_path)


# https://github.com/Lightning-AI/pytorch-lightning/issues/14443
def test_a_run_resumes_after_its_folder_is_moved_whatever_the_name(tmp_path):
    before, after = tmp_path / "lr[0.1]*", tmp_path / "moved [é]?#%20"
    trained(run_dir=before, max_duration="2ba")
    shutil.move(before, after)
    assert make_trainer(run_dir=after).state.step == 2


# https://github.com/huggingface/transformers/issues/17955
def test_settings_may_be_numpy_numbers(tmp_path):
    def script():
        return {
            "model": mlp(),
            "optimizers": lambda model: AdamW(model.parameters(), lr=np.float32(0.01), weight_decay=np.float32(0.1)),
            "schedulers": Cosine(final=np.float32(0.1)),
            "algorithms": [GradientClipping(np.float32(1))],
            "checkpoints": Checkpoints(keep=np.int64(2)),
        }

    stop_resume_and_export(script, tmp_path, seed=np.int64(1), grad_accum=np.int64(2))


# https://github.com/pytorch/pytorch/issues/147921
def test_hyperparameters_may_be_tensors(tmp_path):
    def make_optimizer(model):
        return AdamW(model.parameters(), lr=torch.tensor([0.01]), betas=(torch.tensor(0.8), torch.tensor(0.9)))

    torch.testing.assert_close(trained(optimizers=make_optimizer), by_hand(mlp(), make_optimizer))
    stop_resume_and_export(lambda: {"model": mlp(), "optimizers": make_optimizer}, tmp_path)


# https://github.com/huggingface/transformers/issues/18860
def test_an_optimizer_with_no_rate_resumes_and_takes_no_schedule(tmp_path):
    def make_optimizer(model):
        return Adafactor(model.parameters())

    stop_resume_and_export(lambda: {"model": mlp(), "optimizers": make_optimizer}, tmp_path)
    with pytest.raises(ConfigError, match="Adafactor has no learning rate"):
        make_trainer(optimizers=make_optimizer, schedulers=Cosine())


# https://github.com/Lightning-AI/pytorch-lightning/issues/18482
def test_an_optimizer_that_wraps_another_is_scheduled_and_resumed(tmp_path):
    class Wrapper(Optimizer):
        def __init__(self, model):
            self.inner = adamw(model)
            self.param_groups, self.defaults = self.inner.param_groups, self.inner.defaults
            self.state = defaultdict(dict)

        def step(self, closure=None):
            self.inner.step()

        def state_dict(self):
            return self.inner.state_dict()

        def load_state_dict(self, state):
            self.inner.load_state_dict(state)
            self.param_groups = self.inner.param_groups

    def script():
        return {"model": mlp(), "optimizers": lambda model: Wrapper(model), "schedulers": Cosine()}

    result = weights(stop_resume_and_export(script, tmp_path).state.model)
    torch.testing.assert_close(result, trained(schedulers=Cosine(), max_duration="2ep"))


class TwoModes(torch.optim.SGD):
    """Like a schedule-free optimizer, it steps only in train mode, and its round trip to eval mode rounds."""

    def __init__(self, model):
        super().__init__(model.parameters(), lr=0.1)
        self.param_groups[0]["training"] = False
        self.scale(1.1)

    def train(self):
        self.switch(True, 1 / 1.1)

    def eval(self):
        self.switch(False, 1.1)

    def switch(self, training, factor):
        if self.param_groups[0]["training"] != training:
            self.param_groups[0]["training"] = training
            self.scale(factor)

    def scale(self, factor):
        for parameter in self.param_groups[0]["params"]:
            parameter.detach().mul_(factor)

    def step(self, closure=None):
        assert self.param_groups[0]["training"]
        super().step()


# https://github.com/huggingface/accelerate/pull/2631
def test_a_schedule_free_optimizer_evaluates_and_exports_its_other_weights(tmp_path):
    def script():
        return {"model": mlp(), "optimizers": lambda model: TwoModes(model)}

    trainer = stop_resume_and_export(script, tmp_path, eval_dataloader=batches(), eval_interval="1ba")
    own = weights(trainer.state.model)
    assert_same_bits(own, trained(**script(), max_duration="2ep"))
    exported = load_file(tmp_path / "resumed.safetensors")
    assert_same_bits(exported, {name: weight * 1.1 for name, weight in own.items()})
    reader = make_trainer(optimizers=None, checkpoints=Checkpoints(weights_from=tmp_path / "stopped"))
    assert_same_bits(weights(reader.state.model), exported)
    assert reader.evaluate(batches())["eval/loss"] == metrics_lines(tmp_path / "stopped")[-1]["eval/loss"]
