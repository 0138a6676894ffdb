import copy

import peft
import pytest
import torch

from stretto import Checkpoints
from stretto.algorithms import EMA
from tests.hugging_face.tiny import build, loader, loss_by_hand, sgd, trainer_for
from tests.processes import run_on
from tests.support import assert_same_bits, metrics_lines, weights

pytestmark = pytest.mark.filterwarnings("ignore:fan_in_fan_out", "ignore:Could not find a config file")

PROMPT = {"task_type": "CAUSAL_LM", "num_virtual_tokens": 2}
ADAPTERS = {
    "lora": ("causal", lambda: peft.LoraConfig(r=2, task_type="CAUSAL_LM")),
    "lora with biases": ("causal", lambda: peft.LoraConfig(r=2, bias="all")),
    "lora on embeddings": ("masked", lambda: peft.LoraConfig(r=2, target_modules=["position_embeddings", "value"])),
    "lora with a head": ("classification", lambda: peft.LoraConfig(r=2, task_type="SEQ_CLS")),
    "ia3": ("seq2seq", lambda: peft.IA3Config(task_type="SEQ_2_SEQ_LM")),
    "prompt": ("causal", lambda: peft.PromptTuningConfig(**PROMPT)),
    "encoded prompt": ("causal", lambda: peft.PromptEncoderConfig(encoder_hidden_size=4, **PROMPT)),
    "recurrent prompt": (
        "causal",
        lambda: peft.PromptEncoderConfig(encoder_reparameterization_type="LSTM", encoder_hidden_size=4, **PROMPT),
    ),
    "prefix": ("causal", lambda: peft.PrefixTuningConfig(**PROMPT)),
}


def adapted(name, seed=0, **changes):
    task, config = ADAPTERS[name]
    return peft.get_peft_model(build(task, seed, **changes), config()), task


@pytest.mark.parametrize("name", ADAPTERS)
def test_the_loss_and_the_update_do_not_depend_on_the_split(name):
    model, task = adapted(name)
    reference = copy.deepcopy(model)
    (loss := loss_by_hand(reference, task)).backward()
    sgd(reference).step()
    trainer = trainer_for(model, task, train_dataloader=loader(task, 7), optimizers=sgd, grad_accum=3)
    assert trainer.evaluate()["eval/loss"] == pytest.approx(loss.item(), rel=1e-6)
    trainer.fit()
    torch.testing.assert_close(weights(model), weights(reference))


def fit_and_export(name, folder, parallel="auto"):
    """The highest loss counts as the best, so it comes before the end."""
    policy = Checkpoints(keep=1, best="eval/loss", mode="max")
    arguments = {"max_duration": "3ep", "algorithms": [EMA(0.5)], "checkpoints": policy, "parallel": parallel}
    trainer = trainer_for(*adapted(name), run_dir=folder / "run", **arguments)
    trainer.fit()
    before = trainer.snapshot().weights
    trainer.export(folder / "newest")
    trainer.export(folder / "best", best=True)
    assert_same_bits(trainer.snapshot().weights, before)


def assert_exports_give_the_logged_loss(task, folder):
    losses = [line["eval/loss"] for line in metrics_lines(folder / "run") if "eval/loss" in line]
    assert max(losses) - losses[-1] > 1e-5
    for name, logged in {"newest": losses[-1], "best": max(losses)}.items():
        loaded = peft.PeftModel.from_pretrained(build(task), folder / name)
        assert loss_by_hand(loaded, task).item() == pytest.approx(logged, abs=1e-6)
        assert not (folder / name / "model.safetensors").exists()


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("name", ADAPTERS)
def test_from_pretrained_loads_the_newest_and_the_best_average(name, tmp_path):
    fit_and_export(name, tmp_path)
    assert_exports_give_the_logged_loss(ADAPTERS[name][0], tmp_path)


def fit_and_export_sharded(names, folder):
    for name in names:
        fit_and_export(name, folder / name, "fsdp")


def test_a_sharded_adapter_is_exported_whole(tmp_path):
    run_on(2, fit_and_export_sharded, names := ["lora", "encoded prompt"], tmp_path)
    for name in names:
        assert_exports_give_the_logged_loss("causal", tmp_path / name)


def test_an_adapter_that_transformers_holds_itself_is_exported(tmp_path):
    model, base = build("causal"), build("causal")
    model.add_adapter(peft.LoraConfig(r=2))
    trainer = trainer_for(model, "causal", algorithms=[EMA(0.5)])
    trainer.fit()
    trainer.export(tmp_path)
    loaded = peft.PeftModel.from_pretrained(base, tmp_path)
    assert loss_by_hand(loaded, "causal").item() == pytest.approx(trainer.evaluate()["eval/loss"], abs=1e-6)


def test_each_of_several_adapters_is_exported(tmp_path):
    model, task = adapted("lora")
    model.add_adapter("other", peft.LoraConfig(r=3, init_lora_weights=False))
    trainer_for(model, task).export(tmp_path)
    model.set_adapter("other")
    loaded = peft.PeftModel.from_pretrained(build(task), tmp_path / "other")
    assert loss_by_hand(loaded, task) == loss_by_hand(model, task) != loss_by_hand(build(task), task)


def test_checkpoints_share_the_base_and_resume_exactly(tmp_path):
    def run(run_dir, duration, seed=0):
        model, task = adapted("lora", seed, dropout=0.2, n_embd=128)
        policy = run_dir and Checkpoints(every="1ba", keep=None)
        trainer_for(model, task, run_dir=run_dir, max_duration=duration, checkpoints=policy, algorithms=[EMA()]).fit()
        return model

    run(tmp_path, "2ba")
    assert_same_bits(model := run(tmp_path, "5ba", seed=1), run(None, "5ba"))
    base = sum(each.nbytes for each in model.parameters() if not each.requires_grad)
    assert base < sum(path.stat().st_size for path in tmp_path.rglob("*.safetensors")) < 1.2 * base


def test_an_exported_adapter_is_a_starting_point_for_another_run(tmp_path):
    trained, task = adapted("lora")
    trainer = trainer_for(trained, task)
    trainer.fit()
    trainer.export(tmp_path)
    fresh, _ = adapted("lora")
    assert loss_by_hand(fresh, task) != loss_by_hand(trained, task)
    trainer_for(fresh, task, checkpoints=Checkpoints(weights_from=tmp_path))
    assert_same_bits(fresh, trained)
