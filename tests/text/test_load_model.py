import json

import pytest
import torch
from peft import AutoPeftModelForSequenceClassification, LoraConfig
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer, pipeline

from stretto import ConfigError
from stretto.cli import main
from stretto.text import load_model
from tests.support import assert_same_bits, metrics_lines
from tests.text.objective_jobs import batches_for, load, save_pretrained, trainer_for


def test_a_tokenizer_with_no_pad_token_pads_with_its_end_token(tmp_path):
    folder = save_pretrained(tmp_path, pad_token=None)
    model, tokenizer = load_model(folder, task="reward")
    texts = ["a b c d e", "f g"]
    together = model(**tokenizer(texts, padding=True, return_tensors="pt")).logits
    alone = [model(**tokenizer(text, return_tensors="pt")).logits for text in texts]
    torch.testing.assert_close(together, torch.cat(alone))
    assert tokenizer.pad_token == "</s>"
    assert load_model(folder).model.generation_config.pad_token_id == tokenizer.eos_token_id


@pytest.mark.parametrize("lora", [4, LoraConfig(r=2, target_modules=["q_proj"])], ids=["rank", "config"])
def test_a_reward_head_is_trained_and_exported_with_the_adapter(tmp_path, lora):
    model, tokenizer = load(save_pretrained(tmp_path / "base"), "reward lora", lora=lora)
    head = model.score.modules_to_save["default"].weight
    start, trainer = head.detach().clone(), trainer_for("reward lora", model, tokenizer=tokenizer)
    trainer.fit()
    assert not torch.equal(head, start)
    trainer.export(tmp_path / "adapter")
    trainer.export(tmp_path / "merged", merge=True)
    texts = AutoTokenizer.from_pretrained(tmp_path / "merged")(["a b c", "d"], padding=True, return_tensors="pt")
    merged = AutoModelForSequenceClassification.from_pretrained(tmp_path / "merged")
    adapted = AutoPeftModelForSequenceClassification.from_pretrained(tmp_path / "adapter", num_labels=1, pad_token_id=1)
    for exported in (merged, adapted, load_model(tmp_path / "merged", task="reward").model):
        torch.testing.assert_close(exported(**texts).logits, model(**texts).logits, rtol=0, atol=1e-5)
    with pytest.raises(ConfigError, match="is an adapter, not a whole model"):
        load_model(tmp_path / "adapter", task="reward")


def test_a_mixture_of_experts_trains_its_balancing_term_and_its_export_generates(tmp_path):
    folder = save_pretrained(tmp_path / "base", "MixtralForCausalLM", num_local_experts=4, router_aux_loss_coef=0.5)
    (model, tokenizer), batch = load_model(folder), batches_for("sft")[0]
    outputs, without = model(**batch), load_model(folder, output_router_logits=False).model(**batch)
    torch.testing.assert_close(outputs.loss, without.loss + 0.5 * outputs.aux_loss)
    trainer = trainer_for("sft", model, tokenizer=tokenizer, grad_accum=2, speedups=False)
    trainer.fit()
    trainer.export(tmp_path / "out")
    generate = pipeline("text-generation", str(tmp_path / "out"))
    assert len(generate("a b", min_new_tokens=3, max_new_tokens=3, return_tensors=True)[0]["generated_token_ids"]) == 5


@pytest.mark.slow
@pytest.mark.parametrize(("job", "bits"), [("dpo lora", 4), ("reward lora", 4), ("sft lora", 8)])
def test_qlora_learns_and_resumes(tmp_path, job, bits):
    folder = save_pretrained(tmp_path / "base")

    def trainer(steps, run_dir=None):
        options = {"run_dir": run_dir, "max_duration": f"{steps}ba", "eval_dataloader": batches_for(job)}
        return trainer_for(job, load(folder, job, bits=bits)[0], **options)

    unbroken = trainer(3)
    assert unbroken.state.model.get_base_model().model.layers[0].mlp.up_proj.weight.element_size() == 1
    before = unbroken.evaluate()["eval/loss"]
    unbroken.fit()
    assert unbroken.evaluate()["eval/loss"] < before
    trainer(1, tmp_path / "run").fit()
    (resumed := trainer(3, tmp_path / "run")).fit()
    assert_same_bits(resumed.state.model, unbroken.state.model)


def test_a_run_file_takes_the_model_and_the_tokenizer_from_one_call(tmp_path):
    folder = save_pretrained(tmp_path / "base")
    (tmp_path / "pairs.jsonl").write_text(
        2 * (json.dumps({"prompt": "a b", "chosen": " c", "rejected": " d e"}) + "\n")
    )
    (tmp_path / "run.yaml").write_text(f"""
        x-loaded: {{_target_: load_model, name: {folder}, lora: 4}}
        model: {{_ref_: x-loaded.model}}
        tokenizer: {{_ref_: x-loaded.tokenizer}}
        objective: {{_target_: DPO, beta: 0.5, loss_type: hinge}}
        optimizers: {{_target_: torch.optim.AdamW, lr: 1e-3}}
        train_dataloader:
          _target_: Loader
          dataset: {{_target_: Preferences, source: {tmp_path / "pairs.jsonl"}, tokenizer: {{_ref_: tokenizer}}}}
          batch_size: 2
        max_duration: 2ba
        log_interval: 1ba
        run_dir: {tmp_path / "run"}
    """)
    for command in (["train", tmp_path / "run.yaml"], ["export", tmp_path / "run", tmp_path / "out", "--merge"]):
        with pytest.raises(SystemExit) as ended:
            main(list(map(str, command)))
        assert not ended.value.code
    first, second = (line["train/loss"] for line in metrics_lines(tmp_path / "run") if "train/loss" in line)
    assert second < first == pytest.approx(1)
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "out").config.vocab_size == 24
    assert AutoTokenizer.from_pretrained(tmp_path / "out").pad_token == "<pad>"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"task": "rm"}, 'task must be "causal" or "reward"'),
        ({"lora": True}, "whole number"),
        ({"lora": 8, "bits": 3}, "bits must be 4 or 8"),
        ({"bits": 4}, "needs an adapter"),
        ({}, "can't be loaded as a language model"),
    ],
)
def test_bad_arguments_are_refused(tmp_path, options, message):
    with pytest.raises(ConfigError, match=message):
        load_model(str(tmp_path), **options)
