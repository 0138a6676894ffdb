import copy

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.optim import Adagrad, AdamW, Optimizer

from stretto import Access, ConfigError, Event, LossScaleOptions, Trainer
from stretto.optim.fused import FusedStep
from stretto.torch_private import optimizers as kernels
from tests.gpu import DEVICES
from tests.optim.reference import by_hand
from tests.processes import run_on
from tests.support import Do, assert_same_bits, batches, make_trainer, mlp, own_batches, sgd


class Signs(Optimizer):
    """Steps by the gradient's sign, and deals with what the weight's type can't hold as `rounding` says."""

    def __init__(self, parameters, lr, rounding):
        super().__init__(parameters, {"lr": lr})
        self.rounding = rounding

    def step(self, closure=None):
        for group in self.param_groups:
            for weight in group["params"]:
                state, update = self.state[weight], -group["lr"] * weight.grad.sign()
                if self.rounding == "master":
                    weight.copy_(state.setdefault("master", weight.float().clone()).add_(update))
                elif self.rounding == "kahan":
                    owed, before = state.setdefault("owed", torch.zeros_like(weight)).add_(update), weight.clone()
                    owed.add_(before - weight.add_(owed))
                else:
                    bits = (weight.float() + update).view(torch.int32)
                    weight.copy_((bits + torch.randint_like(bits, 2**16) & -(2**16)).view(torch.float32))


def trainer_in(dtype, optimizers, model=None, **arguments):
    data = [(inputs.to(dtype), targets) for inputs, targets in own_batches()]
    return make_trainer((model or mlp()).to(dtype), optimizers=optimizers, train_dataloader=data, **arguments)


def adamw(model):
    return AdamW(model.parameters(), lr=2e-5, fused=True)


def types_of(model):
    return {weight.dtype for weight in model.parameters()}


@pytest.fixture(params=[True, False], ids=["bf16 instructions", "none"])
def fast(request, monkeypatch):
    """What "amp" should come to on this CPU."""
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": request.param})
    return "bf16" if request.param else "fp32"


@pytest.mark.parametrize("kind", [AdamW, Adagrad])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_half_precision_model_learns_as_its_fp32_copy(dtype, kind, fast):
    model = mlp(batch_norm=True).to(dtype)
    twin = copy.deepcopy(model).float()
    trainer = trainer_in(dtype, kind(model.parameters(), lr=2e-5, fused=True), model)
    trainer.fit()
    assert trainer.state.precision == fast
    data = [(inputs.float(), targets) for inputs, targets in trainer.state.train_dataloader]
    by_hand(twin, kind(twin.parameters(), lr=2e-5, fused=True), data, precision=fast)
    assert_same_bits(model, twin)


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("device", DEVICES)
def test_a_given_precision_is_kept(precision, device):
    trainer = trainer_in(torch.float16, adamw, precision=precision, device=device)
    trainer.fit()
    assert trainer.state.precision == precision and types_of(trainer.state.model) == {torch.float32}


def test_amp_follows_the_cpu_unless_frozen_weights_need_autocast(fast):
    assert make_trainer(precision="amp").state.precision == fast
    model = mlp()
    model[0].bfloat16().requires_grad_(False)
    (trainer := make_trainer(model, precision="amp")).fit()
    assert trainer.state.precision == "bf16"


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_frozen_weights_stay_as_they_are_for_a_second_trainer_too(dtype, fast):
    class Tagger(nn.Sequential):
        def forward(self, inputs):
            return super().forward((inputs[:, 0] > 0).long())

    model = Tagger(nn.Embedding(2, 4), nn.LayerNorm(4), nn.Linear(4, 4), nn.LayerNorm(4), nn.Linear(4, 3)).to(dtype)
    frozen = copy.deepcopy(model[1:3].requires_grad_(False))
    for _ in range(2):
        before = model[0].weight.clone()
        make_trainer(model, optimizers=adamw, max_duration="12ba").fit()
        assert model[0].weight.dtype is torch.float32 and (model[0].weight != before).all()
    assert_same_bits(model[1:3], frozen)


@pytest.mark.parametrize(("dtype", "precision"), [(torch.float16, "bf16"), (torch.bfloat16, "fp16")])
def test_a_frozen_norm_of_one_half_type_runs_under_autocast_to_the_other(dtype, precision):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(6, 8), nn.LayerNorm(8).to(dtype).requires_grad_(False), nn.Linear(8, 3))
    in_fp32, start = copy.deepcopy(model).float(), model[0].weight.detach().clone()
    scaler = {"scaler": LossScaleOptions(initial=16)} if precision == "fp16" else {}
    make_trainer(model, optimizers=sgd, precision=precision, **scaler).fit()
    make_trainer(in_fp32, optimizers=sgd).fit()
    assert (model[0].weight - in_fp32[0].weight).norm() < 0.05 * (in_fp32[0].weight - start).norm()


def test_weights_that_an_algorithm_may_unfreeze_are_widened():
    model = mlp()
    model[0].requires_grad_(False)
    thaw = Do(Event.BATCH_START, Access(writes={"trainable"}), lambda state: state.model.requires_grad_(True))
    trainer_in(torch.bfloat16, adamw, model, algorithms=[thaw]).fit()
    assert types_of(model) == {torch.float32}


def test_weights_that_the_script_unfreezes_later_are_refused():
    model = mlp()
    model[0].requires_grad_(False)
    trainer = trainer_in(torch.bfloat16, adamw, model)
    model.requires_grad_(True)
    with pytest.raises(ConfigError, match=r"0.weight is bfloat16.*model.float\(\)"):
        trainer.fit()


def test_bf16_true_needs_bf16_weights():
    with pytest.raises(ConfigError, match=r"model.bfloat16\(\)"):
        make_trainer(precision="bf16-true")


def test_a_trainer_that_does_not_train_casts_nothing():
    assert types_of(Trainer(model=mlp().bfloat16(), device="cpu").state.model) == {torch.bfloat16}


@pytest.mark.parametrize(("before", "after"), [("bf16-true", None), (None, "bf16-true"), (None, None)])
def test_a_run_resumes_whichever_type_it_was_saved_in(before, after, tmp_path):
    def trained(precision, steps):
        trainer = trainer_in(torch.bfloat16, adamw, precision=precision, run_dir=tmp_path, max_duration=f"{steps}ba")
        trainer.fit()
        return trainer.state

    first, resumed = trained(before, 3), trained(after, 3)
    dtype = torch.bfloat16 if after else torch.float32
    assert_same_bits(resumed.model, first.model.to(dtype))
    for old, new in zip(first.optimizers[0].state.values(), resumed.optimizers[0].state.values(), strict=True):
        assert_same_bits(new, {key: value if key == "step" else value.to(dtype) for key, value in old.items()})
    assert trained(after, 5).step == 5


def trained_weights(parallel):
    trainer = trainer_in(torch.bfloat16, adamw(model := mlp()), model, parallel=parallel, precision="fp32")
    trainer.fit()
    return dict(trainer.snapshot().weights)


def under_ddp_and_fsdp():
    return trained_weights("ddp"), trained_weights("fsdp")


def test_several_processes_widen_alike():
    for weights in run_on(2, under_ddp_and_fsdp)[0]:
        torch.testing.assert_close(weights, trained_weights("auto"), atol=1e-6, rtol=0)


def tiny_llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=16, tie_word_embeddings=True, **sizes)).bfloat16()


def fit_on_tokens(model):
    tokens = torch.arange(16).view(2, 8)
    data = [{"input_ids": tokens, "labels": tokens}] * 3
    (trainer := make_trainer(model, loss=None, optimizers=adamw(model), train_dataloader=data)).fit()
    return trainer


def test_a_language_model_stays_tied_and_is_exported_unrounded(tmp_path):
    fit_on_tokens(model := tiny_llama()).export(tmp_path)
    assert model.lm_head.weight is model.model.embed_tokens.weight and (model.model.norm.weight != 1).all()
    assert_same_bits(type(model).from_pretrained(tmp_path), model)


@pytest.mark.parametrize("fp32_adapters", [True, False])
def test_lora_leaves_its_bf16_base(fp32_adapters, tmp_path):
    from peft import LoraConfig, get_peft_model

    model = get_peft_model(tiny_llama(), LoraConfig(target_modules=["v_proj"]), autocast_adapter_dtype=fp32_adapters)
    fit_on_tokens(model).export(tmp_path)
    kinds = {(weight.requires_grad, weight.dtype) for weight in model.parameters()}
    assert kinds == {(True, torch.float32), (False, torch.bfloat16)}
    adapters = load_file(tmp_path / "adapter_model.safetensors").values()
    assert all(weight.dtype is torch.float32 and weight.any() for weight in adapters)


@pytest.mark.parametrize("rounding", ["master", "kahan", "stochastic"])
def test_bf16_true_gives_an_optimizer_made_for_it_its_own_bits(rounding):
    trainer = trainer_in(torch.bfloat16, lambda model: Signs(model.parameters(), 2e-5, rounding), precision="bf16-true")
    trainer.fit()
    model = mlp().bfloat16()
    optimizer = Signs(model.parameters(), 2e-5, rounding)
    torch.manual_seed(0)
    for inputs, targets in trainer.state.train_dataloader:
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(inputs), targets).backward()
        with torch.no_grad():
            optimizer.step()
    assert_same_bits(trainer.state.model, model)


@pytest.fixture(params=DEVICES)
def fusing_bf16(request, monkeypatch):
    """A device on which bf16 weights take the fused path. The CPU's Adam kernel is sound."""
    if request.param == "cpu":
        monkeypatch.setattr(kernels, "dtypes_on", lambda device: (torch.float32, torch.bfloat16))
    return request.param


class Mixed(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = mlp()
        self.layers[0].bfloat16()

    def forward(self, inputs):
        return self.layers[1:](self.layers[0](inputs.bfloat16()).float())


@pytest.mark.filterwarnings("ignore:Discarded step")
def test_a_group_of_two_types_is_fused_and_gated_and_gets_torchs_own_bits(fusing_bf16, monkeypatch):
    data, reference = batches(), Mixed().to(fusing_bf16)
    optimizer = AdamW(reference.parameters(), lr=0.05, fused=True)
    for inputs, targets in data:
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(reference(inputs.to(fusing_bf16)), targets.to(fusing_bf16)).backward()
        optimizer.step()
    monkeypatch.setattr(FusedStep, "own_step", lambda self: pytest.fail("It left the fused path."))
    data.insert(2, (data[0][0] * torch.nan, data[0][1]))
    options = {"optimizers": lambda model: AdamW(model.parameters(), lr=0.05), "device": fusing_bf16}
    make_trainer(model := Mixed(), train_dataloader=data, precision="bf16-true", **options).fit()
    assert_same_bits(model, reference)
