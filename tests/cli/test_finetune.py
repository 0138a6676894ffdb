"""`stretto finetune`, on tiny real models."""

import csv
import io
import json
import re
import shutil
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.nn import functional as F

from stretto import Callback
from stretto.cli import main
from tests.processes import run_on

transformers = pytest.importorskip("transformers")
datasets = pytest.importorskip("datasets")
pytest.importorskip("peft")

TEMPLATE = (
    "{% for message in messages %}<{{ message.role }}>{{ message.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
ROWS = [{"instruction": f"Is {number} odd?", "output": "yes" if number % 2 else "no"} for number in range(40)]
PAIRS = [{"instruction": row["instruction"], "chosen": "yes", "rejected": "no"} for row in ROWS]
QUICK = ("optimizers.lr=1e-2", "max_duration=4ba", "eval_interval=2ba", "precision=fp32", "grad_accum=1")


def save_model(folder, seed=0, width=64):
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({letter: index for index, letter in enumerate(alphabet)}, []))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<end>", pad_token="<pad>", chat_template=TEMPLATE, model_max_length=64
    )
    tokenizer.add_tokens(["<user>", "<assistant>"], special_tokens=True)
    sizes = {"hidden_size": width, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    torch.manual_seed(seed)
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), eos_token_id=tokenizer.eos_token_id, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def write_rows(name, rows):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def weights(run_dir):
    return load_file(f"{run_dir}/model/model.safetensors")


def reported(out, name="eval/loss"):
    return tuple(map(float, re.search(rf"^{name} +(\S+) +(\S+)$", out, re.MULTILINE).groups()))


def held_out_loss(folder):
    """The cross-entropy of the held-out answers, taken one row at a time with transformers alone."""
    from stretto.text import Chats

    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    rows = Chats("rows.jsonl", transformers.AutoTokenizer.from_pretrained(folder), held_out=4).held_out
    with torch.no_grad():
        logits = torch.cat([model(row["input_ids"][None]).logits[0, :-1] for row in rows])
    return F.cross_entropy(logits, torch.cat([row["labels"][1:] for row in rows])).item()


class FailsOnce(Callback):
    def batch_end(self, state, logger):
        if state.step == 3 and not Path("failed").exists():
            Path("failed").touch()
            raise RuntimeError("The machine went down.")


@pytest.fixture
def finetune(command, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path / "cache"))
    save_model("base")
    write_rows("rows.jsonl", ROWS)
    write_rows("pairs.jsonl", PAIRS)
    capsys.readouterr()

    def run(*options, model="base", data="rows.jsonl", run_dir="run", status=0):
        code, out, err = command("finetune", model, data, "--run-dir", run_dir, *QUICK, *options)
        assert code == status, err
        return out, err

    return run


@pytest.mark.parametrize("options", [(), ("--lora", 4)], ids=["full", "lora"])
def test_the_export_stands_alone_and_has_the_reported_loss(finetune, options):
    out, err = finetune(*options)
    before, after = reported(out)
    assert before == pytest.approx(held_out_loss("base"), abs=1e-3)
    shutil.rmtree("base")
    assert after == pytest.approx(held_out_loss("run/model"), abs=1e-3)
    assert after < before
    chat = [{"role": "user", "content": "Is 3 odd?"}]
    answer = transformers.pipeline("text-generation", "run/model")(chat, max_new_tokens=2)
    assert answer[0]["generated_text"][-1]["role"] == "assistant"
    shown = re.search(r"<user>Is \d+ odd\?<end><assistant>⟦(yes|no)<end>⟧", err)
    assert err.index("36 rows train, and 4 are held out") < shown.start() < err.index("before training")
    assert err.index("before training") < err.index("2/4 ba") < err.index("4/4 ba") < err.index("Exporting")


def test_the_best_checkpoint_is_exported_and_not_the_last(finetune):
    out, _ = finetune("checkpoints.mode=max")
    assert "step 2" in out
    assert reported(out)[1] == pytest.approx(held_out_loss("run/model"), abs=1e-3)


def test_the_defaults_train_with_the_speed_ups_on(command, finetune, monkeypatch):
    from stretto import Trainer

    plans, export = [], Trainer.export
    monkeypatch.setattr(Trainer, "export", lambda *a, **k: (plans.append(a[0].explain()), export(*a, **k)))
    status, out, err = command("finetune", "base", "rows.jsonl", "--lora", 4, "--run-dir", "run")
    assert status == 0, err
    assert reported(out)[1] < reported(out)[0]
    assert re.search(r"Distinct tokens: on", plans[0]) and re.search(r"Needed logits: on", plans[0]), plans[0]


def test_the_saved_run_file_repeats_the_run_from_another_folder(command, finetune, monkeypatch, tmp_path):
    with open("a: #1.csv", "w", newline="", encoding="utf-8-sig") as file:
        csv.writer(file, delimiter=";").writerows([("q", "a"), *(row.values() for row in ROWS)])
    finetune("--lora", 4, "x-data.columns={prompt: q, completion: a}", data="a: #1.csv")
    monkeypatch.chdir("base")
    assert command("train", "../run/resolved.yaml", "run_dir=../again")[0] == 0
    assert command("export", "../again", "../again/model", "--best", "--merge")[0] == 0
    torch.testing.assert_close(weights(tmp_path / "again"), weights(tmp_path / "run"), rtol=0, atol=0)


@pytest.mark.parametrize(("data", "method"), [("rows.jsonl", "sft"), ("pairs.jsonl", "dpo")])
def test_a_broken_run_resumes_to_the_same_bits_and_the_same_report(finetune, data, method):
    options = f"--method={method}", f"callbacks=[{{_target_: {__name__}.FailsOnce}}]"
    with pytest.raises(RuntimeError, match="went down"):
        finetune(*options, data=data)
    assert not Path("run/model").exists()
    out, err = finetune(*options, data=data)
    assert "Resuming after step 2" in err
    assert reported(out) == reported(finetune(*options, data=data, run_dir="unbroken")[0])
    torch.testing.assert_close(weights("run"), weights("unbroken"), rtol=0, atol=0)


def test_a_finished_run_only_exports_again_even_if_its_model_and_data_have_moved(finetune):
    first, _ = finetune("--lora", 4)
    earlier = contents("run")
    shutil.rmtree("run/model")
    Path("base").rename("moved")
    Path("rows.jsonl").rename("moved.jsonl")
    out, err = finetune("--lora", 4, model="moved", data="moved.jsonl")
    assert "The run has finished" in err and out == first
    assert contents("run") == earlier


def test_another_model_or_other_data_is_refused_and_nothing_is_lost(finetune):
    finetune()
    earlier = contents("run")
    save_model("sibling", seed=1)
    save_model("narrow", width=32)
    write_rows("edited.jsonl", [*ROWS[:17], {**ROWS[17], "output": "no"}, *ROWS[18:]])
    for options, given, cause in [
        ((), {"model": "sibling"}, "config.model"),
        ((), {"model": "run/model"}, "config.model"),
        ((), {"model": "narrow"}, "another model"),
        (("x-loaded.name=sibling",), {}, "config.overrides"),
        (("--lora", 4), {}, "another model"),
        ((), {"data": "edited.jsonl"}, "config.data"),
    ]:
        _, err = finetune(*options, **given, status=2)
        assert cause in err and "new run_dir" in err
        assert contents("run") == earlier


def test_a_folder_named_model_that_no_run_made_is_left_alone(finetune):
    Path("base").rename("model")
    earlier = contents("model")
    assert "Move it away" in finetune(model="model", run_dir=".", status=2)[1]
    assert contents("model") == earlier


@pytest.mark.parametrize("options", [(), ("--lora", 4)], ids=["full", "lora"])
def test_dpo_starts_at_its_reference_and_learns_the_preference(finetune, options):
    out, _ = finetune("--method", "dpo", *options, data="pairs.jsonl")
    before, after = reported(out)
    assert before == pytest.approx(0.6931, abs=1e-4) and after < 0.69
    assert held_out_loss("run/model") != held_out_loss("base")


@pytest.mark.parametrize("options", [(), ("--lora", 4)], ids=["full", "lora"])
def test_a_reward_model_ranks_the_answers_in_a_pipeline(finetune, options):
    finetune("--method", "reward", *options, data="pairs.jsonl")
    score = transformers.pipeline("text-classification", "run/model", function_to_apply="none")
    yes, no = score([f"<user>Is 77 odd?<end><assistant>{answer}<end>" for answer in ("yes", "no")])
    assert yes["score"] > no["score"] + 0.2


def test_qlora_exports_an_unquantized_model(finetune):
    pytest.importorskip("bitsandbytes")
    out, _ = finetune("--lora", 4, "--bits", 4)
    before, after = reported(out)
    assert "quantization_config" not in json.loads(Path("run/model/config.json").read_text())
    assert after < before - 0.1 and after == pytest.approx(held_out_loss("run/model"), abs=0.02)


def launched(arguments):
    """The output of one process of those that `--nproc` starts."""
    with redirect_stdout(io.StringIO()) as out, redirect_stderr(io.StringIO()) as err, pytest.raises(SystemExit) as end:
        main(arguments)
    assert end.value.code == 0, err.getvalue()
    return out.getvalue(), err.getvalue()


def test_two_processes_give_the_result_of_one_and_speak_once(finetune, monkeypatch):
    """The processes are forked, since new ones take seconds to import transformers. test_train.py uses torchrun."""

    def launch(processes, arguments):
        outputs.extend(run_on(processes, launched, arguments, backend=None))
        return 0

    (alone, _), outputs = finetune("--lora", 4), []
    monkeypatch.setattr("stretto.cli.launch.launch", launch)
    finetune("--lora=4", "--nproc=2", run_dir="two")
    out, err = map("".join, zip(*outputs, strict=True))
    assert json.loads(Path("two/run.json").read_text())["settings"]["world_size"] == 2
    assert reported(out) == pytest.approx(reported(alone), abs=1e-3)
    assert reported(out)[1] == pytest.approx(held_out_loss("two/model"), abs=1e-3)
    assert out.count("The model is in") == err.count("rows train") == 1


def test_control_characters_in_the_rows_do_not_reach_the_terminal(finetune):
    write_rows("rows.jsonl", [{**row, "instruction": f"\x1b]0;x\x07\r\x9b{row['instruction']}"} for row in ROWS])
    out, err = finetune()
    assert r"<user>\x1b]0;x\x07\r\x9bIs" in err
    assert not set("\x07\x9b") & set(out + err) and "\x1b]" not in out + err


@pytest.mark.parametrize(
    ("options", "given", "cause"),
    [
        ((), {"data": "absent.jsonl"}, "absent.jsonl"),
        ((), {"model": "./absent"}, "can't be loaded"),
        ((), {"data": "bad.jsonl"}, "bad.jsonl, line 41"),
        ((), {"data": "long.jsonl"}, "long.jsonl, line 41"),
        (("--method", "dpo"), {}, "chosen"),
        (("--bits", 4), {}, "lora"),
        (("optimizers.rate=1",), {}, "no such argument"),
    ],
)
def test_a_mistake_gets_a_message_and_leaves_no_folder(finetune, options, given, cause):
    write_rows("bad.jsonl", [*ROWS, {"prompt": "No answer"}])
    write_rows("long.jsonl", [*ROWS, {"prompt": "Why?" * 20, "completion": "no"}])
    assert cause in finetune(*options, **given, status=2)[1].partition("Error:")[2]
    assert not Path("run").exists()


def test_the_manuals_overrides_work(finetune):
    write_rows("test.jsonl", ROWS[:3])
    _, err = finetune(
        "x-data.held_out=0",
        "eval_dataloader.dataset={_target_: Chats, source: test.jsonl, tokenizer: {_ref_: tokenizer}}",
        "algorithms.1={_target_: ActivationCheckpointing}",
        "x-loaded.revision=main",
        "x-data.max_length=32",
        "x-data.too_long=drop",
    )
    assert "40 rows train, and 3 are held out" in err


def test_a_run_with_no_evaluation_exports_its_last_weights(finetune):
    out, _ = finetune("x-data.held_out=0", "eval_dataloader=null", "checkpoints.best=null")
    assert out.startswith("The model is in")
    assert held_out_loss("run/model") < held_out_loss("base") - 0.1


def test_small_changes_to_a_bfloat16_base_survive_the_merge(command, finetune):
    finetune("--lora", 4, "x-loaded.dtype=bfloat16", "precision=bf16", "optimizers.lr=1e-5")
    assert command("export", "run", "adapter", "--best")[0] == 0
    adapter, layer = load_file("adapter/adapter_model.safetensors"), "model.layers.0.mlp.up_proj"
    down, up = (adapter[f"base_model.model.{layer}.lora_{side}.weight"] for side in "AB")
    base = load_file("base/model.safetensors")[f"{layer}.weight"].bfloat16().float()
    exported = transformers.AutoModelForCausalLM.from_pretrained("run/model").get_submodule(layer).weight
    assert (2 * up @ down).abs().max() > 1e-6
    torch.testing.assert_close(exported - base, 2 * up @ down, rtol=0, atol=1e-8)
