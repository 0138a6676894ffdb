"""What else an export's folder holds: the tokenizer, the user's files, and nothing of an earlier export."""

import errno
import os
import shutil
from pathlib import Path

import peft
import pytest
import transformers as hf

from stretto import CheckpointError, Checkpoints, ConfigError, Trainer
from stretto.checkpoint.saved_folder import RECORD
from stretto.storage import Place
from tests.cli.conftest import command  # noqa: F401
from tests.hugging_face.test_adapters import adapted
from tests.hugging_face.test_export_options import contents, export_both_ways, fitted
from tests.hugging_face.tiny import build, loss_by_hand, tokenizer
from tests.support import metrics_lines, mlp

pytestmark = [
    pytest.mark.filterwarnings("ignore:fan_in_fan_out", "ignore:Could not find a config file", "error::RuntimeWarning"),
    pytest.mark.usefixtures("command"),
]

USERS = {"notes.txt": b"mine", "README.md": b"# My model", "extra.safetensors": b"mine", "old/config.json": b"{}"}


def two_adapters():
    (model := adapted("lora")[0]).add_adapter("other", peft.LoraConfig(r=3))
    return model


EXPORTS = {
    "adapters": lambda path: Trainer(model=two_adapters(), tokenizer=tokenizer()).export(path),
    "merged": lambda path: Trainer(model=adapted("lora")[0]).export(path, merge=True),
    "plain": lambda path: Trainer(model=mlp()).export(path),
}
UNRECORDED = {
    "unrecorded adapters": lambda path: two_adapters().save_pretrained(path),
    "unrecorded shards": lambda path: build("causal").save_pretrained(path, max_shard_size=20_000),
}


@pytest.mark.parametrize("with_users", [False, True])
@pytest.mark.parametrize("second", EXPORTS)
@pytest.mark.parametrize("first", EXPORTS | UNRECORDED)
def test_an_export_replaces_all_of_an_earlier_one_and_nothing_else(first, second, with_users, tmp_path):
    (EXPORTS | UNRECORDED)[first](out := tmp_path / "out")
    users = {**USERS} if with_users else {}
    if with_users and (out / "README.md").exists():
        users["README.md"] = (out / "README.md").read_bytes() + b"\nIt was trained on my data."
    for name, data in users.items():
        (out / name).parent.mkdir(exist_ok=True)
        (out / name).write_bytes(data)
    EXPORTS[second](out)
    EXPORTS[second](fresh := tmp_path / "fresh")
    assert contents(out) | {RECORD: None} == contents(fresh) | users | {RECORD: None}
    assert all(any(path.iterdir()) for path in out.iterdir() if path.is_dir())


def test_a_remote_export_is_replaced_too(tmp_path):
    import fsspec

    for name in ("adapters", "merged"):
        EXPORTS[name](f"memory://{tmp_path}/out")
    EXPORTS["merged"]("fresh")
    assert sorted(map(os.path.basename, fsspec.filesystem("memory").find(f"{tmp_path}/out"))) == sorted(
        os.listdir("fresh")
    )


def test_a_file_of_the_users_that_is_in_the_way_is_set_aside(tmp_path):
    (tmp_path / "config.json").write_text('{"lr": 0.1}')
    with pytest.warns(RuntimeWarning, match="config.json' was in the way"):
        EXPORTS["merged"](tmp_path)
    assert (tmp_path / "set-aside" / "config.json").read_text() == '{"lr": 0.1}'
    assert hf.AutoConfig.from_pretrained(tmp_path).model_type == "gpt2"


def test_a_tokenizer_that_the_user_saved_there_stays(tmp_path):
    tokenizer().save_pretrained(tmp_path)
    own = contents(tmp_path)
    for name in EXPORTS:
        EXPORTS[name](tmp_path)
    assert contents(tmp_path).items() > own.items()


def test_a_record_cannot_name_a_file_outside_its_folder(tmp_path):
    EXPORTS["merged"]("out")
    (tmp_path / "mine").write_text("mine")
    (tmp_path / "out" / RECORD).write_text('{"files": {"../mine": null}}')
    with pytest.raises(CheckpointError, match="is damaged"):
        EXPORTS["plain"]("out")
    assert (tmp_path / "mine").exists()


def test_the_tokenizer_is_stored_once_and_goes_into_every_export(command, tmp_path):  # noqa: F811
    words = tokenizer()
    trainer = fitted(adapted("lora")[0], "causal", tokenizer=words)
    words(["a b", "c"], padding=True, truncation=True, max_length=1)
    for options in ({}, {"merge": True}, {"best": True}):
        folder = export_both_ways(command, trainer, tmp_path, **options)
        assert hf.AutoTokenizer.from_pretrained(folder)("a b c").input_ids == [2, 3, 4]
    assert words.backend_tokenizer.truncation is not None
    (stored,) = (tmp_path / "run").rglob("tokenizer.json")

    written = stored.stat().st_mtime_ns
    fitted(adapted("lora")[0], "causal", tokenizer=tokenizer(), max_duration="3ep")
    resumed = fitted(adapted("lora")[0], "causal", max_duration="4ep")
    assert stored.stat().st_mtime_ns == written
    assert "tokenizer.json" in contents(export_both_ways(command, resumed, tmp_path))
    stored.write_text("{}")
    status, _, err = command("export", "run", "out")
    assert status == 2 and "not as the run stored it" in err


def test_a_branch_takes_the_tokenizer_of_its_parent(command, tmp_path):  # noqa: F811
    fitted(build("causal"), "causal", tokenizer=tokenizer(), run_dir="parent")
    branch = fitted(build("causal"), "causal", max_duration="3ep", checkpoints=Checkpoints(start_from="parent"))
    shutil.rmtree("parent")
    folder = export_both_ways(command, branch, tmp_path)
    assert hf.AutoTokenizer.from_pretrained(folder)("a b c").input_ids == [2, 3, 4]


def test_a_finished_run_in_a_read_only_folder_exports_with_the_scripts_tokenizer(monkeypatch):
    def refuse(*arguments, **options):
        raise OSError(errno.EROFS, "Read-only file system")

    fitted(build("causal"), "causal")
    with monkeypatch.context() as patch:
        patch.setattr(Place, "drafted", refuse)
        with pytest.warns(UserWarning, match="is read-only"):
            trainer = fitted(build("causal"), "causal", tokenizer=tokenizer())
        with pytest.raises(CheckpointError, match="can't be stored"):
            fitted(build("causal"), "causal", tokenizer=tokenizer(), max_duration="3ep")
    trainer.export("out")
    assert hf.AutoTokenizer.from_pretrained("out")("a b c").input_ids == [2, 3, 4]


def test_a_remote_run_stores_a_processor(command, tmp_path):  # noqa: F811
    processor = hf.ClapProcessor(hf.ClapFeatureExtractor(feature_size=8), hf.RobertaTokenizer())
    fitted(build("causal"), "causal", tokenizer=processor, run_dir=(url := f"memory://{tmp_path}/run"))
    assert command("export", url, "out")[0] == 0
    assert hf.AutoProcessor.from_pretrained("out").feature_extractor.feature_size == 8


def test_a_run_file_names_a_tokenizer(command, tmp_path):  # noqa: F811
    build("causal").save_pretrained("base")
    tokenizer().save_pretrained("base")
    (tmp_path / "run.yaml").write_text(
        "model: {_target_: transformers.AutoModelForCausalLM.from_pretrained, _args_: [base]}\n"
        "tokenizer: {_target_: transformers.AutoTokenizer.from_pretrained, _args_: [base]}\n"
        "optimizers: {_target_: torch.optim.SGD, lr: 0.1}\n"
        "train_dataloader: {_target_: tests.hugging_face.tiny.loader, task: causal}\n"
        "max_duration: 1ba\nrun_dir: run\n"
    )
    for arguments in (["train", "run.yaml"], ["export", "run", "out"]):
        status, _, err = command(*arguments)
        assert status == 0, err
    assert hf.pipeline("text-generation", "out")("a b", max_new_tokens=2)[0]["generated_text"].startswith("a b")


@pytest.mark.parametrize("wrong", ["gpt2", hf.PreTrainedTokenizerFast])
def test_a_name_or_a_class_is_no_tokenizer(wrong):
    with pytest.raises(ConfigError, match="AutoTokenizer.from_pretrained"):
        Trainer(model=mlp(), tokenizer=wrong)


def test_the_command_exports_checkpoints_that_name_no_library(command):  # noqa: F811
    fixtures = Path(__file__).parents[1] / "fixtures" / "hugging_face"
    for name, load in {
        "full": hf.GPT2LMHeadModel.from_pretrained,
        "lora": lambda folder: peft.PeftModel.from_pretrained(hf.GPT2LMHeadModel.from_pretrained("base"), folder),
    }.items():
        if name == "lora":  # The adapter's base began as the full model ended.
            shutil.copytree("full", "base")
        status, _, err = command("export", fixtures / name, name)
        assert status == 0, err
        logged = [line["eval/loss"] for line in metrics_lines(fixtures / name) if "eval/loss" in line]
        assert loss_by_hand(load(name), "causal").item() == pytest.approx(logged[-1], abs=1e-5)
