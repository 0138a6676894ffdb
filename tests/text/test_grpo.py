import copy
import json
import math
from functools import partial

import datasets
import peft
import pytest
import tokenizers
import torch
import transformers as hf
import trl
from torch.testing import assert_close

from stretto import Callback, CheckpointError, ConfigError, DataError, Trainer
from stretto.cli import main
from stretto.integrations.generation import encode_prompts, generate
from stretto.reporting.readout import training_text
from stretto.run.trial import trial_arguments
from stretto.text import GRPO, Rollouts
from tests.gpu import GPU
from tests.processes import run_on
from tests.support import metrics_lines

WORDS = ["[PAD]", "[END]", "[BOS]", "user", "assistant", *"abcdefghijk"]
PROMPTS = [{"prompt": " ".join("abcdefghijk"[row : row + 4 + row % 3]), "liked": 5 + row} for row in range(5)]


def words():
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(dict(map(reversed, enumerate(WORDS))), "[PAD]"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    special = {"pad_token": "[PAD]", "eos_token": "[END]", "bos_token": "[BOS]"}
    tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=backend, **special)
    tokenizer.chat_template = (
        "[BOS] {% for m in messages %}{{ m.role }} {{ m.content }} [END] {% endfor %}"
        "{% if add_generation_prompt %}assistant {% endif %}"
    )
    return tokenizer


def policy(seed=0, family="Llama", lora=False, **options):
    torch.manual_seed(seed)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "vocab_size": len(WORDS)}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 2, "initializer_range": 0.2}
    config = getattr(hf, f"{family}Config")(**sizes | options, pad_token_id=0, eos_token_id=1, bos_token_id=2)
    model = hf.AutoModelForCausalLM.from_config(config)
    return peft.get_peft_model(model, peft.LoraConfig(r=2, lora_dropout=0.3, task_type="CAUSAL_LM")) if lora else model


def likes(completion_ids, liked, **_):
    return [ids.count(token) + len(ids) / 10 for ids, token in zip(completion_ids, liked, strict=True)]


def rollouts_of(model, prompts=PROMPTS, rewards=likes, **options):
    return Rollouts(
        model, words(), prompts, rewards, **{"batch_size": 2, "generations": 4, "max_new_tokens": 6} | options
    )


def trainer_of(model, data, beta=0.0, **arguments):
    defaults = {"objective": GRPO(beta=beta), "max_duration": "4ba", "seed": 0, "device": "cpu", "progress": False}
    defaults |= {"optimizers": partial(sgd, lr=0.3), "log_interval": "1ba"}
    return Trainer(model=model, train_dataloader=data, **defaults | arguments)


def sgd(model, lr):
    return torch.optim.SGD([parameter for parameter in model.parameters() if parameter.requires_grad], lr, 0.5)


def weights(model):
    state = model.state_dict().items()
    return {name: (value.full_tensor() if hasattr(value, "full_tensor") else value).clone() for name, value in state}


class Batches(Callback):
    def __init__(self):
        self.seen = []

    def after_dataloader(self, state, logger):
        self.seen.append(copy.deepcopy(state.batch))

    def state_dict(self):
        return {}


def trl_trainer(model, folder, rewards=likes, **options):
    options = {"per_device_train_batch_size": 8, "num_generations": 4, "max_completion_length": 6} | options
    config = trl.GRPOConfig(folder, bf16=False, use_cpu=True, report_to="none", **options)
    return trl.GRPOTrainer(model, rewards, config, datasets.Dataset.from_list(PROMPTS), processing_class=words())


@pytest.mark.parametrize(("beta", "temperature", "updates"), [(0.0, 1.0, 1), (0.1, 0.7, 2)])
def test_the_advantages_the_loss_and_the_gradient_are_trls(beta, temperature, updates, tmp_path):
    def sometimes(completion_ids, **_):
        return [None if ids[0] % 2 else ids[-1] / 7 for ids in completion_ids]

    policy(seed=1).save_pretrained(tmp_path / "reference")
    model, calls = policy(), []
    model.config.name_or_path = str(tmp_path / "reference")  # Where TRL loads its reference from.
    rewards = [likes, sometimes, lambda **given: calls.append(given) or [0] * 8]
    batch = next(iter(rollouts_of(model, rewards=rewards, temperature=temperature, updates=updates)))
    options = {"beta": beta, "temperature": temperature, "num_iterations": updates}
    theirs = trl_trainer(twin := copy.deepcopy(model).train(), tmp_path, rewards[:2], **options)
    prompt_ids = [words().encode(prompt) for prompt in calls[0]["prompts"]]
    theirs._generate_single_turn = lambda *_: (calls[0]["completion_ids"], None, None)
    rows = [
        {"prompt": text, "liked": liked} for text, liked in zip(calls[0]["prompts"], calls[0]["liked"], strict=True)
    ]
    inputs = theirs._generate_and_score_completions(rows)
    assert_close(batch["advantages"], inputs["advantages"])
    for row, prompt, new in zip(batch["input_ids"].tolist(), prompt_ids, calls[0]["completion_ids"], strict=True):
        assert row[: len(prompt + new)] == prompt + new

    if updates > 1:  # The model has moved since it sampled.
        for changed in (model, twin):
            changed.lm_head.weight.data *= 1.5
    theirs.current_gradient_accumulation_steps = 1
    (loss := theirs._compute_loss(twin, inputs)).backward()
    sgd(twin, 0.3).step()
    companions = {"reference": policy(seed=1)} if beta else {}
    trainer_of(model, [batch], beta, max_duration="1ba", companions=companions, run_dir=tmp_path / "run").fit()
    (line,), logged = metrics_lines(tmp_path / "run"), theirs._metrics["train"]
    assert line["train/loss"] == pytest.approx(loss.item(), abs=1e-6)
    assert_close(weights(model), weights(twin))
    names = {"reward": "reward", "length": "completions/mean_length", "clipped": "clip_ratio/region_mean"}
    for ours, name in (names | {"reward/sometimes": "rewards/sometimes/mean"} | ({"kl": "kl"} if beta else {})).items():
        assert line[f"train/{ours}"] == pytest.approx(logged[name][0], rel=1e-4)
    assert (line["train/clipped"] > 0) == (updates > 1)


def trained(parallel="auto", grad_accum=1, batches=None, **arguments):
    model, seen = policy(lora=True), Batches()
    data = rollouts_of(model, updates=2) if batches is None else batches
    arguments = {"parallel": parallel, "grad_accum": grad_accum, "max_duration": "8ba"} | arguments
    trainer = trainer_of(model, data, 0.1, **{"callbacks": [seen]} | arguments)
    trainer.fit()
    return weights(model), seen.seen, trainer.explain()


def test_accumulation_and_the_speed_ups_leave_the_gradient_as_it_is():
    plain, batches, _ = trained(speedups=False)
    assert not torch.equal(batches[0]["advantages"], batches[2]["advantages"])
    for grad_accum in (1, 3):
        found, _, explained = trained(grad_accum=grad_accum)
        assert_close(found, plain)
        assert "Distinct tokens: on" in explained and "Needed logits: on" in explained


class StopAt(Callback):
    def __init__(self, step):
        self._step = step

    def batch_end(self, state, logger):
        if state.step == self._step:
            state.request_stop()

    def state_dict(self):
        return {}


def resumed(folder, parallel="auto", grad_accum=1, stops=(1, 2, 6)):
    """It stops between two updates on one generation, between two generations, and at the end of an epoch."""
    for step in (*stops, None):
        found = trained(parallel, grad_accum, run_dir=folder, callbacks=[StopAt(step)])[0]
    return found


def test_a_resumed_run_has_the_same_bits_and_the_same_log(tmp_path):
    assert_close(resumed(tmp_path / "cut"), trained(run_dir=tmp_path / "whole")[0], rtol=0, atol=0)
    cut, whole = ([line["train/reward"] for line in metrics_lines(tmp_path / name)] for name in ("cut", "whole"))
    assert cut == whole and len(cut) == 8
    model = policy(lora=True)
    with pytest.raises(CheckpointError, match="saved with 5 prompts"):
        trainer_of(model, rollouts_of(model, PROMPTS[:4]), 0.1, run_dir=tmp_path / "whole", max_duration="9ba").fit()


def on_two(parallel, folder):
    model, seen = policy(lora=True), []
    scored = rollouts_of(model, updates=2)
    roll_out = scored._roll_out
    scored._roll_out = lambda *arguments: seen.append(roll_out(*arguments)) or seen[-1]
    trainer_of(model, scored, 0.1, parallel=parallel, grad_accum=2, max_duration="8ba").fit()
    assert_close(resumed(folder, parallel, 2, stops=[3]), weights(model), rtol=0, atol=0)
    return weights(model), seen


def joined(shares):
    shares = [share for share in shares if share is not None]
    padding = {"input_ids": 0, "attention_mask": 0, "labels": -100, "old_log_probs": 0}
    rows = {name: [row for share in shares for row in share[name]] for name in padding}
    batch = {name: torch.nn.utils.rnn.pad_sequence(rows[name], True, fill) for name, fill in padding.items()}
    return batch | {"advantages": torch.cat([share["advantages"] for share in shares])}


@pytest.mark.slow
@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_two_processes_share_the_prompts_and_learn_what_one_would(parallel, tmp_path):
    (found, first), (_, second) = run_on(2, on_two, parallel, tmp_path, timeout=300)
    batches = [joined(shares) for shares in zip(first, second, strict=True)]
    assert [len(batch["labels"]) for batch in batches[:3]] == [8, 8, 4]
    starts = [row[0].item() for batch in batches[:3] for row in batch["input_ids"][::4]]
    assert sorted(starts) == [5, 6, 7, 8, 9]
    assert_close(found, trained(batches=[batch for batch in batches for _ in range(2)])[0])


def test_the_reward_rises_and_is_logged_with_samples(tmp_path):
    def says_k(completions, log_extra, log_metric, trainer_state, **_):
        log_extra("step", [trainer_state.global_step] * len(completions))
        log_metric("calls", 1)
        return [reply[0]["content"].split().count("k") for reply in completions]

    chats = [{"question": [{"role": "user", "content": row["prompt"]}]} for row in PROMPTS]
    model = policy(attention_dropout=0.5)
    data = rollouts_of(model, chats, says_k, columns={"prompt": "question"}, batch_size=5)
    trainer = trainer_of(model, data, eval_dataloader=data, eval_interval="1dur", max_duration="11ep", run_dir=tmp_path)
    before = trainer.evaluate()["eval/reward"]
    trainer.fit()
    lines = metrics_lines(tmp_path)
    assert before < 1 and lines[-1]["eval/reward"] > 4 and lines[-1]["train/reward"] > 4
    assert f"reward {lines[-1]['train/reward']:.4f}" in training_text(lines[-1])
    files = [entry["file"] for line in lines for entry in line.get("media_files", ())]
    tables = [json.loads((tmp_path / file).read_text()) for file in files if "eval" not in file]
    assert [table[0]["step"] for table in tables] == [0, 10]
    assert all(row["reward"] == row["completion"].split().count("k") for row in tables[1])


def test_the_models_own_sampling_settings_and_dropout_are_not_used():
    model, plain = policy(attention_dropout=0.5).train(), policy()
    model.generation_config.update(do_sample=True, top_k=1, temperature=0.1, repetition_penalty=2.0, min_p=0.9)
    torch.manual_seed(0)
    found = next(iter(rollouts_of(model, updates=2)))
    torch.manual_seed(0)
    assert_close(found, next(iter(rollouts_of(plain, updates=2))))
    assert model.training


@pytest.mark.parametrize(
    ("family", "options"), [("Llama", {}), ("Mistral", {"sliding_window": 3}), ("Lfm2", {"full_attn_idxs": [1]})]
)
def test_groups_are_what_one_call_of_generate_gives_for_less_work(family, options):
    model, sizes = policy(3, family, initializer_range=1.0, **options).eval(), []
    inputs = encode_prompts(words(), PROMPTS, "left")
    sampling = {"do_sample": True, "top_k": 1, "max_new_tokens": 70, "num_return_sequences": 2}
    rows = model.generate(**inputs, **sampling)[:, inputs["input_ids"].shape[1] :].tolist()
    expected = [row[: row.index(1) + 1] if 1 in row else row for row in rows]
    model.model.embed_tokens.register_forward_hook(lambda _, given, __: sizes.append(given[0].shape))
    assert generate(model, words(), inputs, sampling) == expected
    if family != "Lfm2":
        assert sizes[:2] == [(5, 5), (10, 1)] and sizes[-1] == (sum(len(row) > 64 for row in expected), 1)
        assert min(map(len, expected)) < 32


def test_equal_and_missing_rewards_give_no_advantage():
    async def judge(**_):
        return [0.1, 0.1, 0.1, None, 3, None, 1, math.nan]

    batch = next(iter(rollouts_of(policy(), rewards=judge)))
    assert batch["advantages"].tolist() == pytest.approx([0, 0, 0, 0, 0.5**0.5, 0, -(0.5**0.5), 0], abs=1e-4)


def test_a_trial_run_samples_from_the_model_that_it_trains():
    model = policy()
    with trial_arguments({"model": model, "train_dataloader": rollouts_of(model)}) as copies:
        assert copies["train_dataloader"].model is copies["model"] is not model


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"prompts": [*PROMPTS, {"question": "a"}]}, DataError, 'row 5: The row has no "prompt"'),
        ({"generations": 1}, ConfigError, "at least 2"),
        ({"max_completion_length": 3}, ConfigError, "Pass max_new_tokens"),
        ({"rewards": []}, ConfigError, "must be a function"),
        ({"rewards": lambda **_: [1]}, DataError, r"gave \[1\] for 8 completions"),
        ({"rewards": lambda **_: [math.inf] * 8}, DataError, "a finite number for each"),
    ],
)
def test_bad_input_is_refused(options, error, message):
    with pytest.raises(error, match=message):
        next(iter(rollouts_of(policy(), **options)))


def test_a_run_file_trains_on_a_file_of_prompts(tmp_path):
    for part in (policy(), words()):
        part.save_pretrained(tmp_path / "base")
    (tmp_path / "prompts.jsonl").write_text("\n".join(map(json.dumps, PROMPTS)))
    (tmp_path / "run.yaml").write_text(f"""
        x-loaded: {{_target_: load_model, name: {tmp_path / "base"}, lora: 2}}
        model: {{_ref_: x-loaded.model}}
        objective: {{_target_: GRPO, beta: 0.1}}
        optimizers: {{_target_: torch.optim.AdamW}}
        train_dataloader:
          _target_: Rollouts
          model: {{_ref_: model}}
          tokenizer: {{_ref_: x-loaded.tokenizer}}
          prompts: {tmp_path / "prompts.jsonl"}
          rewards: {{_target_: tests.text.test_grpo.likes, _partial_: true}}
          batch_size: 2
          max_new_tokens: 3
        max_duration: 1ep
        precision: bf16
        algorithms: [{{_target_: ActivationCheckpointing}}]
        run_dir: {tmp_path / "run"}
    """)
    with pytest.raises(SystemExit) as ended:
        main(["train", str(tmp_path / "run.yaml")])
    assert not ended.value.code
    line = metrics_lines(tmp_path / "run")[-1]
    assert line["train/kl"] > 0 and line["sample"] == 5 * 8


@pytest.mark.cuda
@pytest.mark.host_waits("sampling reads the new tokens")
def test_the_speed_ups_stay_on_with_a_gpu():
    explained = trained(device=GPU, max_duration="6ba", callbacks=[])[2]
    assert "Distinct tokens: on" in explained and "% of the tokens" in explained and "Needed logits: on" in explained


def test_a_kl_penalty_needs_a_reference():
    with pytest.raises(ConfigError, match="reference"):
        trainer_of(model := policy(), rollouts_of(model), beta=0.1)
