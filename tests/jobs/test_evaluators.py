import json

import pytest
import torch
from torch import nn

from stretto import Callback, Checkpoints, ConfigError, Mean
from stretto.algorithms import EMA
from stretto.callbacks import EarlyStopping
from tests.jobs.test_generate import check_all
from tests.processes import rank, run_on
from tests.support import assert_same_bits, batches, make_trainer, metrics_lines, mlp


def test_an_evaluator_sees_the_evaluation_weights_and_leaves_no_trace():
    def look(model, state, logger):
        assert not model.training and not torch.is_grad_enabled()
        logger.log_metrics({"eval/logged": Mean(2.0)})
        return {"sum": model[0].weight.sum(), "draw": torch.rand(()), "step": state.step}

    options = {"eval_interval": "2ba"}
    trainer = make_trainer(mlp(dropout=0.5), evaluators={"look": look}, algorithms=[EMA(0.5)], **options)
    plain = make_trainer(mlp(dropout=0.5), algorithms=[EMA(0.5)], **options)
    trainer.fit()
    plain.fit()
    assert_same_bits(trainer.state.model, plain.state.model)
    results = dict(trainer.state.eval_metrics)
    assert results == trainer.evaluate() and (results["eval/look/step"], results["eval/logged"]) == (4, 2)
    assert results["eval/look/sum"] != trainer.state.model[0].weight.sum().item()


def test_evaluators_alone_drive_the_best_checkpoint_and_early_stopping(tmp_path):
    trainer = make_trainer(
        evaluators={"distance": lambda model, state, logger: abs(state.step - 2)},
        eval_interval="1ba",
        max_duration="5ep",
        callbacks=[EarlyStopping("eval/distance", mode="min", patience="3ba")],
        checkpoints=Checkpoints(best="eval/distance", mode="min", keep=1),
        run_dir=tmp_path,
    )
    assert trainer.fit().batch.value == 5
    assert sorted(each.name for each in (tmp_path / "checkpoints").glob("ba*")) == ["ba000000000002", "ba000000000005"]


class Detector(nn.Module):
    """Like torchvision's, it returns losses in train mode and predictions in eval mode."""

    def __init__(self):
        super().__init__()
        self.net = mlp()

    def forward(self, inputs, labels):
        scores = self.net(inputs)
        return {"loss": nn.functional.cross_entropy(scores, labels)} if self.training else scores.argmax(1)


def test_a_model_with_no_loss_in_eval_mode():
    data = [{"inputs": inputs, "labels": labels} for inputs, labels in batches()]
    options = {"loss": None, "train_dataloader": data, "eval_dataloader": data}
    options["metrics"] = {"accuracy": lambda found, labels: (found == labels).float().mean()}
    with pytest.raises(ConfigError) as raised:
        make_trainer(Detector(), **options).evaluate()
    assert "eval_loss=False" in " ".join(raised.value.__notes__)
    right = sum((mlp()(each["inputs"]).argmax(1) == each["labels"]).sum().item() for each in data)
    assert make_trainer(Detector(), eval_loss=False, **options).evaluate() == {"eval/accuracy": right / 32}


def test_bad_evaluators_are_named():
    with pytest.raises(ConfigError, match=r"'a' must be a function of \(model, state, logger\)"):
        make_trainer(evaluators={"a": lambda model: 0})
    with pytest.raises(ConfigError, match="eval/a/b is .* Return a number"):
        make_trainer(evaluators={"a": lambda *_: {"b": "text"}}).evaluate()


class Prune(Callback):
    times = 1

    def eval_end(self, state, logger):
        if self.times:
            self.times -= 1
            raise KeyError("pruned")


def test_an_evaluation_that_makes_a_callback_raise_is_logged_and_only_once(tmp_path):
    trainer = make_trainer(eval_dataloader=batches(), callbacks=[Prune()], run_dir=tmp_path, max_duration="2ep")
    with pytest.raises(KeyError):
        trainer.fit()
    (pruned,) = metrics_lines(tmp_path)
    trainer.fit()
    first, _ = metrics_lines(tmp_path)
    assert (pruned["eval/loss"], pruned["train/loss"]) == (first["eval/loss"], first["train/loss"])


def tiny_llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=30, eos_token_id=None, pad_token_id=0, **sizes))


def tokens_of(model, prompt):
    return model.generate(input_ids=torch.tensor([[prompt]]), max_new_tokens=prompt, do_sample=False).sum().item()


def generate_unevenly(folder):
    """One process generates twice, and the other never. A callback then does so on both."""

    def generate(model, state, logger):
        found = [tokens_of(model, prompt) for prompt in ([2, 5] if rank() else [])]
        return {"tokens": Mean(sum(found) / 2, len(found)), "rank": None if rank() else 0}

    class Generate(Prune):
        def eval_end(self, state, logger):
            state.model(torch.tensor([[1]]))
            self.found = tokens_of(state.model, 3 + rank())
            if state.step == 2:
                super().eval_end(state, logger)

    data = [{"input_ids": torch.arange(8).view(2, 4) + rank(), "labels": torch.arange(8).view(2, 4)}]
    trainer = make_trainer(
        tiny_llama(),
        loss=None,
        train_dataloader=data,
        max_duration="2ep",
        evaluators={"texts": generate},
        callbacks=[callback := Generate()],
        parallel="fsdp",
        run_dir=folder,
    )
    with pytest.raises(KeyError):
        trainer.fit()
    (whole := tiny_llama().eval()).load_state_dict(trainer.snapshot().weights)
    assert trainer.state.eval_metrics["eval/texts/tokens"] == (tokens_of(whole, 2) + tokens_of(whole, 5)) / 2
    assert callback.found == tokens_of(whole, 3 + rank())


def generate_in_each_way(folder):
    check_all(["ddp", "fsdp"])
    generate_unevenly(folder)


def test_generating_on_several_processes(tmp_path):
    run_on(2, generate_in_each_way, tmp_path)
    last = json.loads((tmp_path / "metrics.jsonl").read_text().splitlines()[-1])
    assert last["batch"] == 2 and "eval/texts/tokens" in last
