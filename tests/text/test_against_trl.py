"""Each job trains for two steps of SGD here and in TRL, from the same rows. So the weights show the gradients."""

import copy

import pytest
import torch
import trl
from datasets import Dataset

from stretto import Loader
from stretto.text import DPO, SFT, Chats, Preferences, RewardLoss
from tests.speedups.jobs import assert_close, sgd
from tests.support import metrics_lines
from tests.text.objective_jobs import load, other_weights, save_pretrained, trainer_for

pytestmark = pytest.mark.slow

PAIRS = [
    {"prompt": "a b c d", "chosen": " e f g h i j k", "rejected": " l"},
    {"prompt": "a b m", "chosen": " n o", "rejected": " p q r s"},
    {"prompt": "t", "chosen": " u a c", "rejected": " u e g i k"},
    {"prompt": "a b c d e f", "chosen": " o", "rejected": " q s"},
]
ANSWERS = [{"prompt": pair["prompt"], "completion": pair["chosen"]} for pair in PAIRS]
MIXTRAL = {"name": "MixtralForCausalLM", "num_local_experts": 4, "router_aux_loss_coef": 0.5}


def trained_by_trl(name, model, tokenizer, rows, folder, *, trainer_options=None, **options):
    """A trained copy of the model, and the line of each step."""
    steps = {"max_steps": 2, "per_device_train_batch_size": 4, "lr_scheduler_type": "constant", "max_grad_norm": 0}
    plain = {"use_cpu": True, "bf16": False, "gradient_checkpointing": False, "save_strategy": "no", "report_to": []}
    config = getattr(trl, f"{name}Config")(str(folder), logging_steps=1, disable_tqdm=True, **steps | plain | options)
    model = copy.deepcopy(model)
    trainer = getattr(trl, f"{name}Trainer")(
        model,
        args=config,
        train_dataset=Dataset.from_list(rows),
        processing_class=copy.deepcopy(tokenizer),
        optimizers=(sgd(model), None),
        **trainer_options or {},
    )
    trainer.train()
    return model, trainer.state.log_history[:2]


def assert_trains_alike(job, model, dataset, theirs, names, folder, **arguments):
    (expected, lines), start = theirs, copy.deepcopy(model.state_dict())
    loader = Loader(dataset, 4)
    options = {"max_duration": "2ba", "log_interval": "1ba", "run_dir": folder / "run", "grad_accum": 2}
    trainer_for(job, model, train_dataloader=loader, **options | arguments).fit()
    ours = [line for line in metrics_lines(folder / "run") if "train/loss" in line]
    for own, their in ({"loss": "loss"} | names).items():
        assert [line[f"train/{own}"] for line in ours] == pytest.approx([line[their] for line in lines], 1e-3, 1e-5)
    assert max((start[name] - weight).abs().max() for name, weight in model.state_dict().items()) > 5e-4
    torch.testing.assert_close(
        model.state_dict(), {name: expected.state_dict()[name] for name in start}, rtol=0, atol=3e-6
    )


@pytest.mark.parametrize(("job", "settings"), [("sft", {}), ("sft lora", {}), ("sft", MIXTRAL)])
def test_sft(tmp_path, job, settings):
    model, tokenizer = load(save_pretrained(tmp_path / "base", **settings), job)
    theirs = trained_by_trl("SFT", model, tokenizer, ANSWERS, tmp_path)
    plain, chats = copy.deepcopy(model), Chats(ANSWERS, tokenizer)
    assert_trains_alike(job, model, chats, theirs, {"token_accuracy": "mean_token_accuracy"}, tmp_path, objective=SFT())
    trainer_for(job, plain, objective=None, train_dataloader=Loader(chats, 4), max_duration="2ba").fit()
    assert_close(plain, model, 3e-6)


DPO_NAMES = {
    "accuracy": "rewards/accuracies",
    "margin": "rewards/margins",
    "chosen_reward": "rewards/chosen",
    "rejected_reward": "rewards/rejected",
    "chosen_log_prob": "logps/chosen",
    "rejected_log_prob": "logps/rejected",
}


@pytest.mark.parametrize(
    ("objective", "options", "settings"),
    [
        (DPO(), {}, {}),
        (DPO(), {}, MIXTRAL),
        (DPO(0.5, loss_type="ipo"), {"beta": 0.5, "loss_type": ["ipo"]}, {}),
        (DPO(loss_type="hinge"), {"loss_type": ["hinge"]}, {}),
        (DPO(loss_type="apo_zero"), {"loss_type": ["apo_zero"]}, {}),
        (DPO(loss_type="robust", label_smoothing=0.2), {"loss_type": ["robust"], "label_smoothing": 0.2}, {}),
        (DPO(sft_weight=0.3), {"loss_type": ["sigmoid", "sft"], "loss_weights": [1, 0.3]}, {}),
    ],
)
def test_dpo_with_a_reference_model(tmp_path, objective, options, settings):
    model, tokenizer = load(save_pretrained(tmp_path / "base", **settings), "dpo")
    reference = {"ref_model": other_weights(model)}
    theirs = trained_by_trl("DPO", model, tokenizer, PAIRS, tmp_path, trainer_options=reference, **options)
    assert_trains_alike("dpo", model, Preferences(PAIRS, tokenizer), theirs, DPO_NAMES, tmp_path, objective=objective)


def test_dpo_with_an_adapter(tmp_path):
    folder = save_pretrained(tmp_path / "base")
    model, tokenizer = load(folder, "dpo lora")
    reference = {"ref_model": load(folder, "dpo")[0]}
    theirs = trained_by_trl("DPO", model, tokenizer, PAIRS, tmp_path, trainer_options=reference)
    assert_trains_alike("dpo lora", model, Preferences(PAIRS, tokenizer), theirs, DPO_NAMES, tmp_path)


@pytest.mark.parametrize(("job", "center"), [("reward", 0.0), ("reward lora", 0.1)])
def test_the_reward_model(tmp_path, job, center):
    model, tokenizer = load(save_pretrained(tmp_path / "base"), job)
    theirs = trained_by_trl("Reward", model, tokenizer, PAIRS, tmp_path, center_rewards_coefficient=center or None)
    names, objective = {"accuracy": "accuracy", "margin": "margin"}, RewardLoss(center=center)
    assert_trains_alike(job, model, Preferences(PAIRS, tokenizer), theirs, names, tmp_path, objective=objective)
