"""`module=` and `merge=`, and the same folders from the command line."""

import json

import peft
import pytest
import torch
import transformers as hf
from safetensors.torch import load_file
from torch import nn

from stretto import Checkpoints, ConfigError
from stretto.algorithms import EMA
from tests.cli.conftest import command  # noqa: F401
from tests.hugging_face.test_adapters import ADAPTERS, adapted
from tests.hugging_face.tiny import build, loss_by_hand, trainer_for
from tests.support import assert_same_bits, make_trainer, mlp, weights

pytestmark = pytest.mark.filterwarnings("ignore:fan_in_fan_out", "ignore:Could not find a config file")

MERGEABLE = {
    **{name: ADAPTERS[name] for name in ("lora with biases", "lora with a head", "ia3")},
    "dora": ("causal", lambda: peft.LoraConfig(r=2, use_dora=True)),
    "pissa": ("causal", lambda: peft.LoraConfig(r=2, init_lora_weights="pissa")),
    "a tied head": ("causal", lambda: peft.LoraConfig(r=2, target_modules=["lm_head"])),
    "a saved head": ("causal", lambda: peft.LoraConfig(r=2, modules_to_save=["lm_head"])),
}


def fitted(model, task, **arguments):
    policy = Checkpoints(best="eval/loss", mode="max")
    defaults = {"run_dir": "run", "max_duration": "2ep", "algorithms": EMA(0.5), "checkpoints": policy}
    trainer = trainer_for(model, task, **defaults | arguments)
    trainer.fit()
    return trainer


def contents(folder):
    return {path.relative_to(folder).as_posix(): content(path) for path in folder.rglob("*") if path.is_file()}


def content(path):
    """safetensors writes the keys of a file's metadata in a random order, so its header is compared as JSON."""
    data = path.read_bytes()
    if path.suffix != ".safetensors" or data[8:9] != b"{":  # A file of the user may only have that name.
        return data
    end = 8 + int.from_bytes(data[:8], "little")
    return json.loads(data[8:end]), data[end:]


def export_both_ways(command, trainer, folder, **options):  # noqa: F811
    trainer.export(folder / "script", **options)
    flags = [f"--{name}" if value is True else f"--{name}={value}" for name, value in options.items()]
    status, _, err = command("export", "run", folder / "command", *flags)
    assert status == 0, err
    assert contents(folder / "command") == contents(folder / "script")
    return folder / "command"


@pytest.mark.parametrize("name", ["lora", "lora with a head", "prompt", "recurrent prompt", "prefix"])
def test_the_command_writes_an_adapter(command, name, tmp_path):  # noqa: F811
    model, task = adapted(name)
    trainer = fitted(model, task)
    loaded = peft.PeftModel.from_pretrained(build(task), export_both_ways(command, trainer, tmp_path, best=True))
    assert loss_by_hand(loaded, task).item() == pytest.approx(trainer.evaluate(weights="best")["eval/loss"], abs=1e-6)


@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings", "ignore:Setting `save_embedding_layers`")
@pytest.mark.parametrize("name", MERGEABLE)
def test_a_merged_model_gives_the_loss_of_the_adapted_one(command, name, tmp_path):  # noqa: F811
    task, config = MERGEABLE[name]
    trainer = fitted(model := peft.get_peft_model(base := build(task), config()), task)
    before, settings, expected = weights(model), base.config.to_dict(), trainer.evaluate()["eval/loss"]
    loaded = type(base).from_pretrained(export_both_ways(command, trainer, tmp_path, merge=True))
    assert loss_by_hand(loaded, task).item() == pytest.approx(expected, abs=1e-5)
    assert_same_bits(weights(model), before)
    assert (base.config.to_dict(), trainer.evaluate()["eval/loss"]) == (settings, expected)


def test_an_adapter_that_transformers_holds_is_written_and_not_merged(command, tmp_path):  # noqa: F811
    (model := build("causal")).add_adapter(peft.LoraConfig(r=2))
    export_both_ways(command, trainer := fitted(model, "causal"), tmp_path)
    with pytest.raises(ConfigError, match="get_peft_model"):
        trainer.export("out", merge=True)


class Pair(nn.Module):
    def __init__(self):
        super().__init__()
        self.policy, self.other = adapted("lora")[0], build("causal", 1)

    def forward(self, **batch):
        return {"loss": self.policy(**batch).loss + self.other(**batch).loss}


def test_each_part_of_a_model_gets_its_own_kind_of_folder(command, tmp_path):  # noqa: F811
    trainer = fitted(Pair(), "causal")
    adapter = export_both_ways(command, trainer, tmp_path / "adapter", module="policy", best=True)
    merged = export_both_ways(command, trainer, tmp_path / "merged", module="policy", best=True, merge=True)
    assert command("export", "run", "other", "--module", "other", "--best")[0] == 0
    policy = loss_by_hand(peft.PeftModel.from_pretrained(build("causal"), adapter), "causal")
    torch.testing.assert_close(loss_by_hand(hf.GPT2LMHeadModel.from_pretrained(merged), "causal"), policy)
    total = policy + loss_by_hand(hf.GPT2LMHeadModel.from_pretrained("other"), "causal")
    assert total.item() == pytest.approx(trainer.evaluate(weights="best")["eval/loss"], abs=1e-5)

    for flag, message in [("--merge", "Choose the module 'policy'"), ("--module=polcy", "are: policy, other")]:
        status, _, err = command("export", "run", "out", flag)
        assert status == 2 and message in err
    with pytest.raises(ConfigError, match="Choose the module 'policy'"):
        trainer.export("out", merge=True)


def test_a_base_of_ones_own_is_merged_by_the_script_and_the_command_says_so(command):  # noqa: F811
    model = peft.get_peft_model(mlp(), peft.LoraConfig(r=2, target_modules=["0"]))
    (trainer := make_trainer(model, run_dir="run")).fit()
    trainer.export("merged.safetensors", merge=True)
    (plain := mlp(1)).load_state_dict(load_file("merged.safetensors"))
    torch.testing.assert_close(plain(inputs := torch.randn(3, 6)), model(inputs))
    for flags in (["--merge"], []):
        status, _, err = command("export", "run", "out", *flags)
        assert status == 2 and "Call Trainer.export" in err
    assert command("export", "run", "all.safetensors")[0] == 0


def test_a_prompt_is_not_merged(tmp_path):
    with pytest.raises(ConfigError, match="can't be merged"):
        trainer_for(*adapted("prompt")).export(tmp_path, merge=True)
