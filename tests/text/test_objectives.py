import math
from types import MethodType, SimpleNamespace

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.nn import functional as F

from stretto import Callback, CheckpointError, Checkpoints, ConfigError, DataError, Loader
from stretto.algorithms import ChunkedLoss
from stretto.speedups import head
from stretto.text import DPO, SFT, RewardLoss, token_log_probs
from tests.gpu import GPU
from tests.processes import run_on
from tests.speedups.jobs import assert_close, chat_batch, language_model, logits_of, rows_seen
from tests.support import assert_same_bits
from tests.text.objective_jobs import JOBS, batches_for, load, other_weights, save_pretrained, trainer_for


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_pretrained(tmp_path_factory.mktemp("base"))


@pytest.fixture
def chunks_of_four(monkeypatch):
    monkeypatch.setattr(head, "_CHUNK_SIZE", {"cpu": 1})
    monkeypatch.setattr(head, "_FEWEST_ROWS", 4)


def plain_log_probs(model, batch, temperature=1.0):
    labels = batch["labels"][:, 1:]
    all_log_probs = (logits_of(model, batch)[:, :-1] / temperature).log_softmax(2)
    return all_log_probs.gather(2, labels.clamp(min=0)[..., None])[..., 0] * (labels != -100)


@pytest.mark.parametrize("name", ["LlamaForCausalLM", "Gemma2ForCausalLM", "GraniteForCausalLM"])
def test_token_log_probs_and_their_gradient_come_from_chunks_of_the_labelled_rows(name, chunks_of_four):
    model, batch = language_model(name).eval(), chat_batch() | {"advantages": torch.randn(4, 1)}
    expected, seen = plain_log_probs(model, batch, 0.7), rows_seen(model.lm_head)
    found = token_log_probs(model, batch, temperature=0.7)
    assert max(seen) <= 4
    assert sum(seen) == (batch["labels"] != -100).sum()
    torch.testing.assert_close(found, expected)
    weights = list(model.parameters())
    gradients = (torch.autograd.grad((side * batch["advantages"]).sum(), weights) for side in (found, expected))
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-5)
    assert isinstance(logits_of(model, batch), torch.Tensor)


@pytest.mark.parametrize("options", [{}, {"speedups": False}])
def test_sft_runs_the_head_once_on_the_labelled_rows_and_trains_as_the_models_own_loss(folder, options, chunks_of_four):
    model, expected = (load(folder, "sft")[0] for _ in range(2))
    trainer_for("sft", expected, objective=None, speedups=False).fit()
    seen = rows_seen(model.lm_head)

    class Forget(Callback):
        def batch_start(self, state, logger):
            seen.clear()

    trainer_for("sft", model, callbacks=[Forget()], **options).fit()
    assert_close(model, expected)
    assert max(seen) <= 4
    assert sum(seen) == (batches_for("sft")[2]["labels"] != -100).sum()


def test_token_accuracy_is_over_all_the_labels_of_an_evaluation(folder):
    model, batches = load(folder, "sft")[0], batches_for("sft")
    batches[1]["labels"][:6] = -100
    trainer = trainer_for("sft", model, eval_dataloader=batches, max_duration="5ep")
    trainer.fit()
    labels = torch.cat([batch["labels"][:, 1:] for batch in batches])
    guesses = torch.cat([logits_of(model, batch)[:, :-1].argmax(2) for batch in batches])
    expected = (guesses == labels)[labels != -100].float().mean().item()
    assert 0.1 < expected < 1
    assert trainer.evaluate()["eval/token_accuracy"] == pytest.approx(expected)


@pytest.mark.parametrize("job", JOBS)
def test_a_split_batch_is_counted_and_sped_up_and_gives_the_plain_result(folder, job):
    model, expected = (load(folder, job)[0] for _ in range(2))
    held_out = {"eval_dataloader": batches_for(job, 2)}
    plain, trainer = (
        trainer_for(job, expected, speedups=False, **held_out),
        trainer_for(job, model, grad_accum=3, **held_out),
    )
    plain.fit()
    trainer.fit()
    assert_close(model, expected)
    said = trainer.explain()
    assert "Distinct tokens: on" in said
    assert "ran plain" not in said
    assert ("Needed logits: on" in said) == ("reward" not in job)
    assert trainer._run.step.phases[0].objective.method == "terms"
    results = trainer.evaluate()
    assert results.keys() >= ({"eval/token_accuracy"} if "sft" in job else {"eval/accuracy", "eval/margin"})
    assert results == pytest.approx(plain.evaluate(), rel=1e-3, abs=1e-5)


def loader_for(job):
    """Five samples in a batch, so that the processes and the microbatches get unequal shares."""
    rows = [
        dict(zip(batch, row, strict=True)) for batch in batches_for(job) for row in zip(*batch.values(), strict=True)
    ]
    return Loader(rows[:10], 5)


def train_and_resume(folder, runs, parallel):
    """For each job, the weights of a resumed run, and the weights and results of an unbroken one."""
    found = {}
    for job in ["sft", "dpo", "dpo lora", "reward lora"]:
        for run_dir, duration in [(runs / job, "1ba"), (runs / job, "2ba"), (None, "2ba")]:
            options = {"run_dir": run_dir, "max_duration": duration, "train_dataloader": loader_for(job)}
            trainer = trainer_for(job, load(folder, job)[0], parallel=parallel, grad_accum=2, **options)
            trainer.fit()
            found.setdefault(job, []).append(trainer.snapshot().weights)
        found[job].append(trainer.evaluate(loader_for(job)))
        assert "Distinct tokens: on" in trainer.explain()
    return found


@pytest.mark.slow
@pytest.mark.parametrize("parallel", ["auto", "ddp", "fsdp"])
def test_each_job_gives_one_processs_results_and_resumes_to_the_same_bits(folder, tmp_path, parallel):
    call = train_and_resume, folder, tmp_path, parallel
    found = train_and_resume(*call[1:]) if parallel == "auto" else run_on(2, *call, timeout=220)[0]
    for job, (_, resumed, unbroken, results) in found.items():
        plain = trainer_for(job, load(folder, job)[0], train_dataloader=loader_for(job), speedups=False)
        plain.fit()
        torch.testing.assert_close(unbroken, plain.snapshot().weights, rtol=0, atol=2e-5)
        assert results == pytest.approx(plain.evaluate(loader_for(job)), rel=1e-3, abs=1e-5)
        assert_same_bits(resumed, unbroken)


@pytest.mark.cuda
@pytest.mark.parametrize("job", ["sft", "dpo", "dpo lora", "reward"])
def test_on_a_gpu_a_step_reads_nothing_from_the_device(job):
    def built():  # On the simulator, from_pretrained leaves new heads and rotary buffers uninitialised.
        name = "LlamaForSequenceClassification" if "reward" in job else "LlamaForCausalLM"
        model = language_model(name, num_labels=1, pad_token_id=1)
        return get_peft_model(model, LoraConfig(r=4, init_lora_weights=False)) if "lora" in job else model

    model, expected = built(), built()
    options = {"train_dataloader": batches_for(job, 5), "grad_accum": 2}
    trainer_for(job, expected, **options).fit()
    trainer = trainer_for(job, model, device=GPU, **options)
    trainer.fit()
    assert_close(model, expected, 1e-4)
    assert "Distinct tokens: on" in trainer.explain()
    assert "ran plain" not in trainer.explain()


@pytest.mark.parametrize("job", ["dpo lora", "reward lora"])
def test_dropout_is_off_in_the_passes_that_activation_checkpointing_repeats_too(folder, job):
    def adapter(rate):
        return LoraConfig(r=4, target_modules="all-linear", lora_dropout=rate)

    model, expected = (load(folder, job, lora=adapter(rate), attention_dropout=rate)[0] for rate in (0.5, 0.0))
    model.gradient_checkpointing_enable()
    trainer_for(job, model).fit()
    trainer_for(job, expected).fit()
    assert_close(model, expected)
    assert model.config.attention_dropout == model.peft_config["default"].lora_dropout == 0.5


def test_label_smoothing_is_the_cross_entropy_with_a_soft_preference(folder):
    model, batch = load(folder, "dpo")[0], batches_for("sft")[0]
    reference = other_weights(model)
    rewards = 0.3 * (plain_log_probs(model, batch) - plain_log_probs(reference, batch)).sum(1).view(4, 2)
    expected = F.cross_entropy(rewards, torch.tensor([[0.8, 0.2]] * 4))
    state = SimpleNamespace(companions={"reference": reference})
    assert DPO(0.3, label_smoothing=0.2)(model, batches_for("dpo")[0], state)["dpo"].item() == pytest.approx(
        expected.item()
    )


def test_the_reference_pass_leaves_frozen_adapter_weights_frozen_and_uses_the_original_head(folder):
    config = LoraConfig(r=4, target_modules=["q_proj"], modules_to_save=["lm_head"])
    model, base, batch = load(folder, "dpo lora", lora=config)[0], load(folder, "dpo")[0], batches_for("dpo")[0]
    frozen = [weight.requires_grad_(False) for name, weight in model.named_parameters() if "lora_A" in name]
    trainer = trainer_for("dpo lora", model, eval_dataloader=[batch])
    trainer.fit()
    assert not any(weight.requires_grad for weight in frozen)
    rewards = 0.1 * (token_log_probs(model, batch) - token_log_probs(base, batch)).sum(2)
    assert trainer.evaluate()["eval/chosen_reward"] == pytest.approx(rewards[:, 0].mean().item(), abs=1e-5)


def test_a_companion_is_the_reference_even_under_an_adapter(folder):
    model, start = (load(folder, "dpo lora")[0] for _ in range(2))
    trainer = trainer_for("dpo lora", model, companions={"reference": start}, eval_dataloader=batches_for("dpo"))
    assert trainer.evaluate()["eval/loss"] == pytest.approx(math.log(2), abs=1e-5)


def test_dpo_needs_a_reference_that_stays_still(folder):
    with pytest.raises(ConfigError, match="DPO needs a reference model. Pass companions="):
        trainer_for("dpo", load(folder, "dpo")[0], companions={})
    model = load(folder, "dpo lora")[0]
    model.get_output_embeddings().requires_grad_()
    with pytest.raises(ConfigError, match="lm_head.weight is trained outside the adapter"):
        trainer_for("dpo lora", model)


def test_weights_from_does_not_leave_a_copied_reference_behind(folder, tmp_path):
    model, copied, tuned = (load(folder, "dpo")[0] for _ in range(3))
    torch.nn.init.normal_(tuned.get_output_embeddings().weight)
    tuned.save_pretrained(tmp_path)
    options = {"checkpoints": Checkpoints(weights_from=tmp_path), "eval_dataloader": batches_for("dpo")}
    with pytest.raises(ConfigError, match="reference is a copy of the model"):
        trainer_for("dpo", model, companions={"reference": copied}, **options)
    trainer = trainer_for("dpo", model, companions={"reference": tuned}, **options)
    assert trainer.evaluate()["eval/loss"] == pytest.approx(math.log(2), abs=1e-5)


def test_another_beta_is_another_experiment(folder, tmp_path):
    trainer_for("dpo lora", load(folder, "dpo lora")[0], run_dir=tmp_path, max_duration="1ba").fit()
    with pytest.raises(CheckpointError, match="beta"):
        trainer_for("dpo lora", load(folder, "dpo lora")[0], run_dir=tmp_path, objective=DPO(0.5)).fit()


def test_the_wrong_data_or_model_is_named(folder):
    with pytest.raises(DataError, match="Load the data with Preferences"):
        trainer_for("dpo", load(folder, "dpo")[0], train_dataloader=batches_for("sft")).fit()
    with pytest.raises(ConfigError, match='task="reward"'):
        trainer_for("reward", load(folder, "sft")[0]).fit()
    with pytest.raises(ConfigError, match="padded with token 1, but the model's pad token is 2"):
        model = load(folder, "reward lora")[0]
        model.config.pad_token_id = 2
        trainer_for("reward lora", model).fit()
    with pytest.raises(ConfigError, match='task="causal"'):
        trainer_for("dpo", load(folder, "reward")[0]).fit()
    with pytest.raises(DataError, match="no rows of labels"):
        SFT()(load(folder, "sft")[0], {"input_ids": torch.ones(2, 3).long()}, None)
    with pytest.raises(DataError, match="ignored"):
        batches = [batch | {"labels": torch.full_like(batch["labels"], -100)} for batch in batches_for("sft", 5)]
        trainer_for("sft", load(folder, "sft")[0], train_dataloader=batches).fit()


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        (DPO, {"beta": 0}, "beta"),
        (DPO, {"loss_type": "kto"}, "one of sigmoid"),
        (DPO, {"label_smoothing": 0.5}, "below 0.5"),
        (DPO, {"label_smoothing": 0.1, "loss_type": "ipo"}, "has no label_smoothing"),
        (RewardLoss, {"center": -1}, "center"),
    ],
)
def test_bad_options_are_refused(kind, options, message):
    with pytest.raises(ConfigError, match=message):
        kind(**options)


@pytest.mark.parametrize("options", [{"algorithms": [ChunkedLoss()], "speedups": False}, {"replay": True}])
def test_dpo_gives_the_same_result_beside_other_ways_to_save_work(folder, options):
    model, expected = (load(folder, "dpo")[0] for _ in range(2))
    batches = batches_for("dpo", 5)
    batches[0]["labels"][..., 4:] = batches[1]["labels"][..., 4:] = -100  # Later batches need more logits.
    trainer_for("dpo", expected, train_dataloader=batches).fit()
    trainer_for("dpo", model, train_dataloader=batches, **options).fit()
    assert_close(model, expected)


def test_a_kernel_from_the_hub_leaves_the_speed_ups_on(folder):
    def fused(norm, hidden):
        return F.rms_norm(hidden, norm.weight.shape, norm.weight, norm.variance_epsilon)

    model = load(folder, "sft", use_kernels=False)[0]
    norm = model.model.layers[0].input_layernorm
    norm.forward = MethodType(fused, norm)  # As the kernels library does on a GPU.
    trainer = trainer_for("sft", model)
    trainer.fit()
    assert "Distinct tokens: on" in trainer.explain()
