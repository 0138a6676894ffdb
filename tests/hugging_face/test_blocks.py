"""Sharding, compiling and checkpointing choose the layers that each architecture repeats."""

import subprocess
import sys
from fnmatch import fnmatchcase

import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model
from torch import nn

from stretto.functional import apply_activation_checkpointing
from stretto.parallel.sharded import choose_blocks
from stretto.step.compiled_blocks import repeated_blocks

SIZES = {"vocab_size": 16, "hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
MODELS = {
    "llama": ({**SIZES, "num_key_value_heads": 2}, ["layers.?"]),
    "gpt2": (SIZES, ["h.?"]),
    "bert": (SIZES, ["encoder.layer.?"]),
    "t5": ({"vocab_size": 16, "d_model": 8, "num_layers": 2, "num_heads": 2}, ["encoder.block.?", "decoder.block.?"]),
    "resnet": ({"hidden_sizes": [8, 16], "depths": [2, 2]}, ["encoder.stages.?"]),
}


def choices(model):
    names = {module: name for name, module in model.named_modules()}
    sharded, compiled = (
        [names[block] for block in found] for found in (choose_blocks(model, None), repeated_blocks(model))
    )
    return sharded, compiled, apply_activation_checkpointing(model)


@pytest.mark.parametrize("with_lora", [False, True])
@pytest.mark.parametrize("kind", MODELS)
def test_all_three_choose_the_repeated_layers(kind, with_lora):
    settings, patterns = MODELS[kind]
    with torch.device("meta"):
        model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(kind, **settings))
        expected = [name for name, _ in model.named_modules() if any(fnmatchcase(name, one) for one in patterns)]
        if with_lora:
            model = get_peft_model(model, LoraConfig(target_modules=["convolution"] if kind == "resnet" else None))
            expected = [f"base_model.model.{name}" for name in expected]
    assert len(expected) == 2 * len(patterns)
    assert choices(model) == (expected, expected, expected)


def test_a_layer_with_an_adapter_is_still_a_single_layer():
    layers = nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 4), nn.ReLU())
    model = get_peft_model(layers, LoraConfig(target_modules=["0", "2"]))
    assert choices(model) == (["base_model.model.0", "base_model.model.2"], [], ["base_model.model"])


def test_training_a_plain_model_imports_no_other_library():
    script = """
import sys, torch, stretto
model = torch.nn.Linear(2, 1)
stretto.Trainer(
    model=model,
    loss=torch.nn.functional.mse_loss,
    optimizers=torch.optim.SGD(model.parameters(), lr=0.1),
    train_dataloader=[(torch.ones(2, 2), torch.ones(2, 1))],
    max_duration="1ba",
).fit()
libraries = "bitsandbytes datasets diffusers huggingface_hub peft sentence_transformers timm torchmetrics transformers"
assert not (imported := sys.modules.keys() & libraries.split()), imported
"""
    subprocess.run([sys.executable, "-c", script], check=True)
