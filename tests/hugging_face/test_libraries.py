"""A model of each library is trained with EMA, exported both ways, and loaded by its library to the same outputs."""

import json
import os

import peft
import pytest
import torch
import transformers as hf
from torch import nn
from torch.nn import functional as F

from stretto import CheckpointError, Trainer
from stretto.algorithms import EMA
from stretto.checkpoint.saved_folder import RECORD
from tests.cli.conftest import command  # noqa: F401
from tests.hugging_face.test_export_options import contents, export_both_ways, fitted
from tests.hugging_face.tiny import build, loss_by_hand, tokenizer
from tests.support import assert_same_bits, weights

pytestmark = pytest.mark.filterwarnings("ignore:fan_in_fan_out", "ignore:Could not find a config file")


@pytest.fixture
def both_ways(command, tmp_path):  # noqa: F811
    def export(trainer, **options):
        before = weights(trainer.state.model), torch.get_rng_state()
        modes = [(module, module.training) for module in trainer.state.model.modules()]
        folder = export_both_ways(command, trainer, tmp_path, **options)
        assert_same_bits((weights(trainer.state.model), torch.get_rng_state()), before)
        assert [(module, module.training) for module in trainer.state.model.modules()] == modes
        return str(folder)

    return export


def averaged(model, batch, loss):
    """A fitted Trainer, and `loss(model, batch)` under its average, which is not that of the model's own weights."""
    trainer = Trainer(
        model=model,
        objective=lambda model, batch, state: loss(model, batch),
        optimizers=lambda model: torch.optim.Adam([each for each in model.parameters() if each.requires_grad], 0.01),
        train_dataloader=[batch],
        eval_dataloader=[batch],
        max_duration="3ba",
        algorithms=EMA(0.5),
        run_dir="run",
        device="cpu",
        progress=False,
    )
    trainer.fit()
    average = trainer.evaluate()["eval/loss"]
    assert abs(average - trainer.evaluate(weights="raw")["eval/loss"]) > 1e-4
    return trainer, pytest.approx(average, abs=1e-6)


def assert_gives_the_logged_loss(loaded, trainer, tolerance=1e-6):
    assert loss_by_hand(loaded, "causal").item() == pytest.approx(trainer.evaluate()["eval/loss"], abs=tolerance)


@pytest.mark.parametrize("task", ["causal", "renamed"])
def test_transformers_gets_the_folder_that_it_would_have_saved(both_ways, task, tmp_path):
    build(task).save_pretrained("base")
    model = hf.AutoModelForCausalLM.from_pretrained("base")
    settings = model.config.to_dict()
    trainer = fitted(model, task)
    loaded = hf.AutoModelForCausalLM.from_pretrained(both_ways(trainer))
    assert model.config.to_dict() == settings
    assert loss_by_hand(loaded, task) != loss_by_hand(model, task)
    assert_gives_the_logged_loss(loaded, trainer, 1e-5)
    loaded.save_pretrained(tmp_path / "own")
    assert contents(tmp_path / "own") == {k: v for k, v in contents(tmp_path / "command").items() if k != RECORD}


class Subclass(hf.GPT2LMHeadModel):
    pass


def test_a_subclass_is_exported_without_its_code(both_ways):
    trainer = fitted(Subclass(build("causal").config), "causal")
    assert_gives_the_logged_loss(Subclass.from_pretrained(both_ways(trainer)), trainer)


def test_an_adapter_holds_the_layers_that_were_trained_beside_it(both_ways):
    model = peft.get_peft_model(build("causal"), peft.LoraConfig(r=2))
    for layer in (model.transformer.ln_f, model.lm_head):
        layer.requires_grad_()
    trainer = fitted(model, "causal")
    assert_gives_the_logged_loss(peft.PeftModel.from_pretrained(build("causal"), both_ways(trainer)), trainer)


def test_an_adapter_that_transformers_holds_has_those_layers_too(both_ways):
    build("causal").save_pretrained("base")
    (model := hf.GPT2LMHeadModel.from_pretrained("base")).add_adapter(peft.LoraConfig(r=2))
    model.transformer.ln_f.requires_grad_()
    folder = both_ways(trainer := fitted(model, "causal"))
    assert_gives_the_logged_loss(peft.PeftModel.from_pretrained(build("causal"), folder), trainer)
    assert_gives_the_logged_loss(hf.AutoModelForCausalLM.from_pretrained(folder), trainer)


def test_an_adapter_holds_the_statistics_of_the_bases_batch_norms(both_ways):
    def resnet():
        torch.manual_seed(0)
        return hf.ResNetForImageClassification(hf.ResNetConfig(embedding_size=4, hidden_sizes=[8], depths=[1]))

    def loss(model, images):
        return F.cross_entropy(model(images).logits, torch.arange(len(images)) % 2)

    model = peft.get_peft_model(resnet(), peft.LoraConfig(r=2, target_modules=["convolution", "classifier.1"]))
    trainer, expected = averaged(model, images := torch.randn(4, 3, 8, 8) + 1, loss)
    assert loss(peft.PeftModel.from_pretrained(resnet(), both_ways(trainer)), images).item() == expected


@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings", "ignore:Setting `save_embedding_layers`")
@pytest.mark.parametrize("tied", [True, False])
@pytest.mark.parametrize("option", [{"modules_to_save": ["wte", "lm_head"]}, {"trainable_token_indices": [9, 10]}])
def test_an_adapter_that_trains_added_tokens(both_ways, option, tied):
    build("causal", vocab_size=9, tie_word_embeddings=tied).save_pretrained("base")

    def grown():
        base = hf.GPT2LMHeadModel.from_pretrained("base")
        base.resize_token_embeddings(11, mean_resizing=False)
        return base

    trainer = fitted(peft.get_peft_model(grown(), peft.LoraConfig(r=2, task_type="CAUSAL_LM", **option)), "causal")
    assert_gives_the_logged_loss(peft.PeftModel.from_pretrained(grown(), both_ways(trainer)), trainer)
    assert_gives_the_logged_loss(hf.GPT2LMHeadModel.from_pretrained(both_ways(trainer, merge=True)), trainer, 1e-5)


QUANTIZATIONS = {
    "4 bits": {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"},
    "4 bits twice": {"load_in_4bit": True, "bnb_4bit_use_double_quant": True},
    "8 bits": {"load_in_8bit": True},
}


def quantized(name):
    pytest.importorskip("bitsandbytes")
    if not os.path.exists("base"):
        build("causal", n_embd=64).save_pretrained("base")
    config = hf.BitsAndBytesConfig(**QUANTIZATIONS[name])
    return hf.GPT2LMHeadModel.from_pretrained("base", quantization_config=config, device_map="cpu")


@pytest.mark.filterwarnings("ignore:MatMul8bitLt")
@pytest.mark.parametrize("name", QUANTIZATIONS)
def test_a_qlora_run_gives_an_adapter_or_an_unquantized_merged_model(both_ways, name):
    model = peft.get_peft_model(quantized(name), peft.LoraConfig(r=2, lora_alpha=32, target_modules="all-linear"))
    trainer = fitted(model, "causal", optimizers=torch.optim.Adam(model.parameters(), 0.003), max_duration="5ep")
    tolerance = 5e-3  # The quantized layers round their inputs, in ways that depend on the batch.
    assert abs(loss_by_hand(quantized(name), "causal") - trainer.evaluate()["eval/loss"]) > 10 * tolerance
    adapter = peft.PeftModel.from_pretrained(quantized(name), both_ways(trainer))
    assert_gives_the_logged_loss(adapter, trainer, tolerance)
    merged = hf.GPT2LMHeadModel.from_pretrained(both_ways(trainer, merge=True))
    assert {parameter.dtype for parameter in merged.parameters()} == {torch.float32}
    assert_gives_the_logged_loss(merged, trainer, tolerance)
    assert model.config.quantization_config is not None


def test_a_quantized_model_with_no_adapter_stays_quantized(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Trainer(model=(model := quantized("4 bits")), device="cpu").export(tmp_path / "out")
    assert_same_bits(hf.GPT2LMHeadModel.from_pretrained(tmp_path / "out").state_dict(), model.state_dict())


def unet():
    diffusers = pytest.importorskip("diffusers")
    torch.manual_seed(0)
    blocks = {"down_block_types": ["AttnDownBlock2D"], "up_block_types": ["UpBlock2D"], "block_out_channels": [8]}
    return diffusers.UNet2DModel(4, 1, 1, layers_per_block=1, norm_num_groups=2, **blocks)


def denoising(model, images):
    return F.mse_loss(model(images, 1).sample, images)


def test_diffusers(both_ways):
    model = unet()
    settings = dict(model.config)
    trainer, expected = averaged(model, images := torch.randn(2, 1, 4, 4), denoising)
    assert denoising(type(model).from_pretrained(both_ways(trainer)), images).item() == expected
    assert dict(model.config) == settings


def test_an_adapter_that_diffusers_holds(both_ways):
    def transformer():
        diffusers = pytest.importorskip("diffusers")
        torch.manual_seed(0)
        sizes = {
            "num_attention_heads": 2,
            "attention_head_dim": 4,
            "joint_attention_dim": 4,
            "pooled_projection_dim": 4,
        }
        return diffusers.SD3Transformer2DModel(4, 2, 1, 1, out_channels=1, caption_projection_dim=8, **sizes)

    def loss(model, images):
        return F.mse_loss(model(images, torch.ones(2, 1, 4), torch.ones(2, 4), torch.ones(2)).sample, images)

    (model := transformer()).add_adapter(peft.LoraConfig(r=2, target_modules=["to_q", "to_v", "proj_out"]))
    trainer, expected = averaged(model, images := torch.randn(2, 1, 4, 4), loss)
    (loaded := transformer()).load_lora_adapter(
        both_ways(trainer), prefix=None, weight_name="pytorch_lora_weights.safetensors"
    )
    assert loss(loaded, images).item() == expected
    model.context_embedder.requires_grad_()
    with pytest.raises(CheckpointError, match="can't hold the training of context_embedder"):
        trainer.export("out")


def test_sentence_transformers(both_ways):
    library = pytest.importorskip("sentence_transformers")
    modules = pytest.importorskip("sentence_transformers.sentence_transformer.modules")
    hf.BertModel(build("masked").config).save_pretrained("base")
    tokenizer().save_pretrained("base")
    layers = [modules.Transformer("base"), modules.Pooling(8), modules.Dense(8, 4), modules.Normalize()]
    model = library.SentenceTransformer(modules=layers, device="cpu", prompts={"query": "a "})
    texts = ["a b c", "d e"]

    def loss(model, batch):
        return (model(dict(batch))["sentence_embedding"] - torch.eye(2, 4)).square().mean()

    trainer, expected = averaged(model, dict(tokenizer()(texts, padding=True, return_tensors="pt")), loss)
    model.encode(texts)  # The tokenizer now remembers this call's padding.
    loaded = library.SentenceTransformer(both_ways(trainer), device="cpu")
    assert (loaded.encode(texts, convert_to_tensor=True) - torch.eye(2, 4)).square().mean().item() == expected
    assert loaded.prompts == model.prompts


class Tiny(nn.Linear):
    """As the models of diffusers do, it ignores a state_dict that it is given."""

    def save_pretrained(self, folder, **ignored):
        with open(f"{folder}/weights.json", "w") as file:
            json.dump({name: tensor.tolist() for name, tensor in self.state_dict().items()}, file)


def test_any_model_with_save_pretrained_is_saved_by_it_and_the_command_refuses(command, tmp_path):  # noqa: F811
    def loss(model, inputs):
        return model(inputs).square().mean()

    trainer, expected = averaged(Tiny(2, 2), inputs := torch.randn(4, 2), loss)
    trainer.export("out")
    saved = json.loads((tmp_path / "out" / "weights.json").read_text())
    (loaded := Tiny(2, 2)).load_state_dict({name: torch.tensor(values) for name, values in saved.items()})
    assert loss(loaded, inputs).item() == expected
    status, _, err = command("export", "run", "other")
    assert status == 2 and "Call Trainer.export" in err


def test_a_model_with_changed_layers_is_refused_both_ways(command):  # noqa: F811
    (model := build("causal")).transformer.ln_f = nn.Sequential(nn.LayerNorm(8))
    with pytest.raises(CheckpointError, match="read back"):
        fitted(model, "causal").export("out")
    status, _, err = command("export", "run", "out")
    assert status == 2 and "layers are not those" in err and os.listdir("out") == []
