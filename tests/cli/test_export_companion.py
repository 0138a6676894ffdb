import copy
import json

import peft
import pytest
import torch
import transformers as hf
from safetensors.torch import load_file

from stretto import Access, Checkpoints, ConfigError, Event
from tests.checkpoint.runs import folder, forge
from tests.hugging_face import tiny
from tests.processes import run_on
from tests.support import Do, Watch, assert_same_bits, make_trainer, mlp, weights


@torch.no_grad()
def follow(state):
    for behind, ahead in zip(state.companions["teacher"].parameters(), state.model.parameters(), strict=True):
        behind.lerp_(ahead, 0.5)


def with_teacher(model):
    algorithm = Do(Event.BATCH_END, Access(reads={"parameters"}, writes={"companions"}), follow)
    return {"companions": {"teacher": copy.deepcopy(model)}, "algorithms": [algorithm]}


def files(path):
    return {file.name: file.read_bytes() for file in path.iterdir()}


@pytest.mark.parametrize("lora", [False, True])
def test_a_teacher_is_saved_as_its_library_would_from_python_and_the_command(command, tmp_path, lora):
    model = tiny.build("masked")
    model = peft.get_peft_model(model, peft.LoraConfig(r=2)) if lora else model
    trainer = tiny.trainer_for(model, "masked", run_dir="run", **with_teacher(model))
    trainer.fit()
    trainer.export("python", companion="teacher")
    assert command("export", "run", "command", "--companion", "teacher")[0] == 0

    assert files(tmp_path / "python") == files(tmp_path / "command")
    if lora:
        assert all("lora_" in name for name in load_file("python/adapter_model.safetensors"))
        loaded = peft.PeftModel.from_pretrained(tiny.build("masked"), "python")
    else:
        loaded = hf.AutoModelForMaskedLM.from_pretrained("python")
    assert_same_bits(loaded, trainer.state.companions["teacher"])
    assert not all(map(torch.equal, loaded.parameters(), model.parameters()))


def test_best_and_module_apply_to_the_companion(command):
    seen = Watch(Event.EVAL_END, lambda state: weights(state.companions["teacher"][2]))
    arguments = {"evaluators": {"loss": lambda model, state, logger: abs(state.step - 2)}, "eval_interval": "1ba"}
    policy = Checkpoints(best="eval/loss")
    trainer = make_trainer(run_dir="run", checkpoints=policy, callbacks=[seen], **arguments, **with_teacher(mlp()))
    trainer.fit()
    trainer.export("a.safetensors", companion="teacher", module="2", best=True)
    command("export", "run", "b.safetensors", "--companion=teacher", "--module=2", "--best")
    for name in "ab":
        assert_same_bits(load_file(f"{name}.safetensors"), seen.seen[1])


def test_a_frozen_companion_is_found_and_a_wrong_name_lists_the_right_ones(command):
    (trainer := make_trainer(run_dir="run", companions={"teacher": mlp(5)})).fit()
    command("export", "run", "out", "--companion", "teacher")
    assert_same_bits(load_file("out/model.safetensors"), mlp(5))
    with pytest.raises(ConfigError, match="companions are: teacher"):
        trainer.export("out", companion="techer")
    status, _, error = command("export", "run", "out", "--companion", "techer")
    assert status == 2 and "companions are: teacher" in error


def test_a_checkpoint_that_does_not_describe_its_companion_gives_a_file_but_no_folder(command, tmp_path):
    make_trainer(run_dir="run", companions={"teacher": mlp(5)}).fit()
    checkpoint = folder(tmp_path / "run", 4)
    state = json.loads((checkpoint / "state.json").read_text())
    del state["companions"]
    forge(checkpoint, "state.json", json.dumps(state).encode())
    assert "Call Trainer.export" in command("export", "run", "out", "--companion", "teacher")[2]
    command("export", "run", "out.safetensors", "--companion", "teacher")
    assert_same_bits(load_file("out.safetensors"), mlp(5))


def export_sharded(path):
    trainer = make_trainer(parallel="fsdp", companions={"teacher": mlp(5)})
    trainer.fit()
    trainer.export(path, companion="teacher")


def test_a_sharded_companion_is_gathered(tmp_path):
    run_on(2, export_sharded, tmp_path)
    assert_same_bits(load_file(tmp_path / "model.safetensors"), mlp(5))
