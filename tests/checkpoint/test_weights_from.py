"""`weights_from` on the files that other libraries write."""

import argparse
import json
import os

import peft
import pytest
import torch
import transformers as hf
from torch import nn

from stretto import CheckpointError, Checkpoints
from stretto.cli.export import export
from tests.hugging_face import tiny
from tests.processes import run_on
from tests.support import assert_same_bits, make_trainer, mlp

pytestmark = pytest.mark.filterwarnings("ignore:.*(save_embedding_layers|config file|meta parameter|pin_memory)")


def start(model, source, **arguments):
    make_trainer(model, checkpoints=Checkpoints(weights_from=source), **arguments)
    return model


def prefixed(prefix, model):
    return {prefix + name: tensor for name, tensor in model.state_dict().items()}


LAYOUTS = {
    "bare": lambda model: model.state_dict(),
    "ddp and compiled": lambda model: prefixed("module._orig_mod.", model),
    "with an epoch": lambda model: {**model.state_dict(), "epoch": 3},
    "nested": lambda model: {"net": model.state_dict(), "optimizer": torch.optim.Adam(model.parameters()).state_dict()},
    "lightning": lambda model: {
        "pytorch-lightning_version": "2.6.0",
        "state_dict": prefixed("model.", model) | {"criterion.weight": torch.ones(3)},
        "current_model_state": prefixed("model.", mlp(2, batch_norm=True)),
    },
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_torch_file_gives_the_state_dict_in_it(tmp_path, layout, device):
    torch.save(LAYOUTS[layout](saved := mlp(1, batch_norm=True)), tmp_path / "last.pth.tar")
    with torch.device(device):
        model = mlp(batch_norm=True)
    assert_same_bits(start(model, tmp_path / "last.pth.tar"), saved)


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_no_code_in_a_file_is_run(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    torch.save({"model": mlp().state_dict(), "extra": Payload(tmp_path / "made")}, tmp_path / "a.pt")
    with pytest.raises(CheckpointError, match="could run any code"):
        start(mlp(), tmp_path / "a.pt")
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ({"model": mlp().state_dict(), "args": argparse.Namespace()}, "argparse.Namespace"),
        ({"student": mlp(1).state_dict(), "teacher": mlp(2).state_dict()}, "several.*'student', 'teacher'"),
        (mlp(1).state_dict() | prefixed("ema.", mlp(2)), "several.*'', 'ema'"),
        ({"model": mlp(batch_norm=True).state_dict()}, "(?s)another model.*2.weight: in the model, but not saved"),
        (nn.Linear(2, 2).state_dict(), "(?s)another model.*weight: saved, but not in the model"),
        (torch.ones(3), "holds no state_dict"),
        (b"version https://git-lfs", "damaged"),
        (b"", "damaged"),
    ],
)
def test_a_file_that_does_not_fit_is_refused_and_the_model_is_unchanged(tmp_path, content, words):
    path, model = tmp_path / "a.pt", mlp()
    path.write_bytes(content) if isinstance(content, bytes) else torch.save(content, path)
    with pytest.raises(CheckpointError, match=words):
        start(model, path)
    assert_same_bits(model, mlp())


def adapted(config, seed, task="masked"):
    model = tiny.build(task)
    torch.manual_seed(seed)
    model = peft.get_peft_model(model, config)
    for parameter in model.parameters():
        if parameter.requires_grad:
            nn.init.normal_(parameter)
    return model


def lora(**changes):
    return peft.LoraConfig(**{"r": 2, "target_modules": ["query", "value"]} | changes)


@pytest.mark.parametrize("with_lora", [False, True])
def test_the_hugging_face_trainers_newest_checkpoint_is_found(tmp_path, with_lora):
    def build(seed):
        return adapted(lora(), seed, "classification") if with_lora else tiny.build("classification", seed)

    options = {"max_steps": 10, "save_steps": 9, "use_cpu": True, "report_to": [], "remove_unused_columns": False}
    arguments = hf.TrainingArguments(tmp_path, disable_tqdm=True, **options)
    data = {"train_dataset": tiny.examples("classification"), "data_collator": tiny.collate}
    hf.Trainer(trained := build(1), arguments, **data).train()
    for source in (tmp_path, tmp_path / "checkpoint-10"):
        assert_same_bits(start(build(2), source), trained)


def test_an_older_folder_with_pytorch_model_bin_is_read(tmp_path):
    torch.save((saved := tiny.build("causal", 1)).state_dict(), tmp_path / "pytorch_model.bin")
    assert_same_bits(start(tiny.build("causal"), tmp_path), saved)


CONFIGS = {
    "lora": lambda: lora(modules_to_save=["classifier"], target_modules=["query", "word_embeddings"]),
    "dora": lambda: lora(use_dora=True),
    "ia3": lambda: peft.IA3Config(target_modules=["value"], feedforward_modules=[]),
    "prompt": lambda: peft.PromptTuningConfig(num_virtual_tokens=2, task_type="SEQ_CLS"),
}


@pytest.mark.parametrize("kind", CONFIGS)
def test_a_saved_adapter_is_loaded_onto_the_scripts_base(tmp_path, kind):
    (saved := adapted(CONFIGS[kind](), 1, "classification")).save_pretrained(tmp_path)
    assert_same_bits(start(adapted(CONFIGS[kind](), 2, "classification"), tmp_path), saved)


def test_the_adapter_may_be_pickled_or_sit_in_a_part_of_the_model(tmp_path):
    (saved := adapted(lora(), 1)).save_pretrained(tmp_path, safe_serialization=False)
    whole = nn.ModuleDict({"encoder": adapted(lora(lora_dropout=0.1), 2), "head": mlp()})
    assert_same_bits(start(whole, tmp_path)["encoder"], saved)
    injected = peft.inject_adapter_in_model(lora(), tiny.build("masked"))
    assert_same_bits(start(injected, tmp_path), saved.get_base_model())


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"lora_alpha": 32}, "lora_alpha was 8, and is 32 here"),
        ({"r": 4}, "r was 2, and is 4 here"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights was True"),
        ({"target_modules": ["query"]}, "the model lacks .*value.lora_A"),
        ({"target_modules": ["query", "value", "key"]}, "it lacks .*key.lora_A"),
        ({"modules_to_save": ["transform"]}, "it lacks .*transform"),
        (None, "the model has none"),
    ],
)
def test_an_adapter_that_would_compute_something_else_is_refused(tmp_path, changes, words):
    adapted(lora(), 1).save_pretrained(tmp_path)
    with pytest.raises(CheckpointError, match=words):
        start(tiny.build("masked") if changes is None else adapted(lora(**changes), 2), tmp_path)


def test_a_setting_that_an_older_peft_did_not_save_had_its_default(tmp_path):
    (saved := adapted(lora(), 1)).save_pretrained(tmp_path)
    config = json.loads((tmp_path / "adapter_config.json").read_text())
    del config["use_rslora"]
    (tmp_path / "adapter_config.json").write_text(json.dumps(config))
    assert_same_bits(start(adapted(lora(), 2), tmp_path), saved)
    with pytest.raises(CheckpointError, match="use_rslora was False, and is True here"):
        start(adapted(lora(use_rslora=True), 2), tmp_path)


def test_an_adapter_beside_a_whole_model_is_not_passed_over(tmp_path):
    tiny.build("masked").save_pretrained(tmp_path)
    (saved := adapted(lora(), 1)).save_pretrained(tmp_path)
    with pytest.raises(CheckpointError, match="both an adapter and a whole model"):
        start(adapted(lora(), 2), tmp_path)
    assert_same_bits(start(adapted(lora(), 2), tmp_path / "adapter_model.safetensors"), saved)


def on_meta(folder):
    with torch.device("meta"):
        base = tiny.build("masked")
    return peft.PeftModel.from_pretrained(base, folder, is_trainable=True, low_cpu_mem_usage=True)


def sharded_starts(folder):
    starts = [(on_meta(folder / "adapter"), folder / "adapter"), (mlp(), folder / "mlp.pt")]
    trainers = [make_trainer(model, parallel="fsdp", checkpoints=Checkpoints(weights_from=at)) for model, at in starts]
    return [trainer.snapshot().weights for trainer in trainers]


def test_a_meta_base_is_filled_from_the_folder_that_the_adapter_names_and_may_be_sharded(tmp_path):
    saved = adapted(lora(), 1)
    saved.peft_config["default"].base_model_name_or_path = str(tmp_path / "base")
    saved.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    with pytest.raises(CheckpointError, match="only an adapter.*base_model_name_or_path"):
        start(on_meta(tmp_path / "adapter"), tmp_path / "adapter")

    tiny.build("masked").save_pretrained(tmp_path / "base")
    torch.save(mlp(1).state_dict(), tmp_path / "mlp.pt")
    assert_same_bits(start(on_meta(tmp_path / "adapter"), tmp_path / "adapter"), saved)
    for adapter, plain in run_on(2, sharded_starts, tmp_path):
        assert_same_bits((adapter, plain), (dict(saved.state_dict()), dict(mlp(1).state_dict())))


def test_a_meta_base_takes_a_saved_adapter_with_copied_layers_but_no_dora(tmp_path):
    tiny.build("masked").save_pretrained(tmp_path / "base")
    saved = {"copies": adapted(lora(modules_to_save=["transform"]), 1), "dora": adapted(lora(use_dora=True), 1)}
    for name, model in saved.items():
        model.peft_config["default"].base_model_name_or_path = str(tmp_path / "base")
        model.save_pretrained(tmp_path / name)
    assert_same_bits(start(on_meta(tmp_path / "copies"), tmp_path / "copies"), saved["copies"])
    with pytest.raises(CheckpointError, match="depends on its base's weights"):
        start(on_meta(tmp_path / "dora"), tmp_path / "dora")


def on_base(folder):
    return peft.get_peft_model(hf.BertForMaskedLM.from_pretrained(folder), lora())


def assert_exports_give_the_model(base, source, folder):
    """A new LoRA on `base` starts from `source`. It is exported at once, after a resume, and by the command."""

    def trainer(model, **arguments):
        return tiny.trainer_for(model, "masked", optimizers=tiny.sgd, run_dir=folder / "run", **arguments)

    first = trainer(model := on_base(base), checkpoints=Checkpoints(weights_from=source))
    first.fit()
    first.export(folder / "first")
    trainer(on_base(base)).export(folder / "resumed")
    export(str(folder / "run"), str(folder / "command"))
    for name in ("first", "resumed", "command"):
        named = peft.PeftConfig.from_pretrained(folder / name).base_model_name_or_path
        loaded = peft.PeftModel.from_pretrained(hf.BertForMaskedLM.from_pretrained(named), folder / name)
        assert_same_bits(loaded, model)


def test_an_exported_adapter_names_the_base_that_was_loaded_under_it(tmp_path):
    for seed, name in enumerate(("original", "tuned")):
        tiny.build("masked", seed).save_pretrained(tmp_path / name)
    assert_exports_give_the_model(tmp_path / "original", tmp_path / "tuned", tmp_path)


def test_a_base_from_the_hubs_cache_keeps_its_name_on_the_hub(tmp_path):
    tiny.build("masked").save_pretrained(folder := tmp_path / "models--owner--tiny" / "snapshots" / "0")
    (config := (model := on_base(folder)).peft_config["default"]).base_model_name_or_path = "owner/tiny"
    start(model, folder)
    assert config.base_model_name_or_path == "owner/tiny"


@pytest.mark.parametrize("source", ["earlier", "adapter", "whole.safetensors"])
def test_an_exported_adapter_keeps_the_frozen_layers_that_an_earlier_run_trained(tmp_path, source):
    tiny.build("masked").save_pretrained(tmp_path / "base")
    (model := on_base(tmp_path / "base")).bert.embeddings.LayerNorm.requires_grad_()
    earlier = tiny.trainer_for(model, "masked", optimizers=tiny.sgd, run_dir=tmp_path / "earlier")
    earlier.fit()
    if source != "earlier":
        earlier.export(tmp_path / source)
    assert_exports_give_the_model(tmp_path / "base", tmp_path / source, tmp_path)
    assert sum("lora_" not in name for name in peft.load_peft_weights(tmp_path / "first")) == 2
