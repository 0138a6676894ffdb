"""`weights=` and `seed=`, and exports of a part or of unusual state."""

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional as F

from stretto import Checkpoints, ConfigError, Trainer
from stretto.algorithms import EMA
from tests.algorithms.test_module_argument import by_hand, for_each_part, sgd
from tests.jobs.jobs import gan, made, target_network
from tests.processes import run_on
from tests.support import assert_same_bits, batches, make_trainer, metrics_lines, mlp


def with_an_early_best(run_dir, duration, **arguments):
    arguments = {"eval_dataloader": batches(1), "eval_interval": "2ba", "algorithms": EMA(0.5)} | arguments
    policy = Checkpoints(best="eval/loss", mode="max")
    return make_trainer(mlp(batch_norm=True), run_dir=run_dir, max_duration=duration, checkpoints=policy, **arguments)


def check_best_and_raw(folder, parallel="auto"):
    trainer = with_an_early_best(folder / "run", "6ba", parallel=parallel)
    trainer.fit()
    trainer.export(folder / "best.safetensors", best=True)
    latest, ((inputs, targets),) = dict(trainer.state.eval_metrics), batches(1)
    for weights, tensors in [("best", load_file(folder / "best.safetensors")), ("raw", trainer.snapshot().weights)]:
        (twin := mlp(batch_norm=True).eval()).load_state_dict(tensors)
        loss = trainer.evaluate(weights=weights)["eval/loss"]
        assert loss == pytest.approx(F.cross_entropy(twin(inputs), targets).item(), rel=1e-6)
        assert loss != pytest.approx(latest["eval/loss"], rel=1e-4)
        torch.testing.assert_close(trainer.predict(batches(1), weights=weights)[0], twin(inputs))
    assert trainer.state.eval_metrics == latest == trainer.evaluate()

    trainer.state.max_duration = "8ba"
    trainer.fit()
    (unbroken := with_an_early_best(folder / "unbroken", "8ba", parallel=parallel)).fit()
    assert_same_bits(trainer.snapshot().weights, unbroken.snapshot().weights)
    assert trainer.evaluate() == unbroken.evaluate()


def check_parts(folder, parallel):
    trainer = make_trainer(optimizers=sgd, algorithms=for_each_part(), parallel=parallel)
    trainer.fit()
    trainer.export(folder / "part.safetensors", module="2")
    trained, average = by_hand()
    torch.testing.assert_close(dict(trainer.snapshot().weights), trained)
    torch.testing.assert_close(
        load_file(folder / "part.safetensors"), {key: average[f"2.{key}"] for key in ("weight", "bias")}
    )


def check_on_each_layout(folder):
    for parallel in ("ddp", "fsdp"):
        check_best_and_raw(folder / parallel, parallel)
        check_parts(folder / parallel, parallel)
    return True


def test_the_best_and_the_raw_weights_are_used_and_leave_no_trace(tmp_path):
    check_best_and_raw(tmp_path)
    logged = max(line["eval/loss"] for line in metrics_lines(tmp_path / "run") if "eval/loss" in line)
    bare = Trainer(model=mlp(1, batch_norm=True), loss=F.cross_entropy, run_dir=tmp_path / "run", device="cpu")
    assert bare.evaluate(batches(1), weights="best") == {"eval/loss": logged}


def test_on_several_processes(tmp_path):
    assert run_on(2, check_on_each_layout, tmp_path) == [True, True]


class Scaled(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(()))

    def forward(self, outputs, targets):
        return F.cross_entropy(outputs * self.scale, targets)


def test_the_best_weights_include_those_of_the_loss(tmp_path):
    loss = Scaled()
    arguments = {"loss": loss, "optimizers": lambda model: torch.optim.SGD([*model.parameters(), loss.scale], lr=0.3)}
    (trainer := with_an_early_best(tmp_path, "6ba", **arguments)).fit()
    scale, logged = loss.scale.item(), [line["eval/loss"] for line in metrics_lines(tmp_path)]
    assert trainer.evaluate(weights="best")["eval/loss"] == max(logged) != logged[-1]
    assert loss.scale.item() == scale


def test_the_training_weights_come_back_after_a_failure(tmp_path):
    (trainer := with_an_early_best(tmp_path, "6ba")).fit()
    before = trainer.snapshot().weights
    with pytest.raises(RuntimeError, match="shapes"):
        trainer.predict([(torch.ones(2, 5), torch.ones(2))], weights="best")
    assert_same_bits(trainer.snapshot().weights, before)


@pytest.mark.parametrize(("weights", "message"), [("best", "keeps no best"), ("ema", 'takes "best", "raw"')])
def test_weights_that_are_not_there_are_refused(weights, message):
    with pytest.raises(ConfigError, match=message):
        make_trainer().evaluate(batches(), weights=weights)


class Noisy(nn.Linear):
    def forward(self, inputs):
        return torch.randn(len(inputs))


def test_a_prediction_follows_its_seed():
    trainer = make_trainer(Noisy(1, 1), seed=5)
    default, five, one, again = (trainer.predict(batches(1), seed=seed)[0].tolist() for seed in (None, 5, 1, 1))
    assert default == five != one == again


class Unusual(nn.Linear):
    def __init__(self, seed):
        super().__init__(6, 3)
        self.register_buffer("graph", (torch.eye(3) * seed).to_sparse())
        self.notes = {"seed": seed, "sizes": (1, torch.full((2,), seed)), 3: None}

    def get_extra_state(self):
        return self.notes

    def set_extra_state(self, state):
        self.notes = state


def test_sparse_tensors_and_extra_state_are_exported(tmp_path):
    make_trainer(first := Unusual(1)).export(tmp_path)
    make_trainer(second := Unusual(2), checkpoints=Checkpoints(weights_from=tmp_path))
    assert_same_bits(second, first)
    assert_same_bits(load_file(tmp_path / "model.safetensors")["weight"], first.weight)


@pytest.mark.parametrize(
    ("job", "best", "part"), [(gan, "eval/critic/loss", "generator"), (target_network, "eval/loss", None)]
)
def test_the_best_of_a_run_with_phases_or_a_moving_companion(job, best, part, tmp_path):
    policy = Checkpoints(best=best, mode="max")
    (trainer := made(job).trainer(run_dir=tmp_path, checkpoints=policy, eval_interval="2ba")).fit()
    top, latest = max(metrics_lines(tmp_path), key=lambda line: line[best]), trainer.evaluate()
    assert top["batch"] < 6 and trainer.evaluate(weights="best")[best] == top[best]
    assert trainer.evaluate() == latest

    (shorter := made(job).trainer(top["batch"])).fit()
    trainer.export(tmp_path / "best.safetensors", best=True, module=part)
    wanted = shorter.state.model.get_submodule(part or "").state_dict()
    assert_same_bits(load_file(tmp_path / "best.safetensors"), dict(wanted))


def test_a_best_that_evaluation_turns_out_to_lack_loses_no_step(tmp_path):
    def run(best):
        arguments = {"evaluators": {"scores": lambda model, state, logger: {"f1": 1.0}}, "max_duration": "2ep"}
        return make_trainer(run_dir=tmp_path, checkpoints=Checkpoints(best=best, mode="min"), **arguments)

    with pytest.raises(ConfigError, match="no result of evaluation, which gives eval/scores/f1"):
        run("eval/scores/fl").fit()
    mended, unbroken = run("eval/scores/f1"), make_trainer(max_duration="2ep")
    assert mended.state.step == 4
    assert mended.fit().batch == unbroken.fit().batch
    assert_same_bits(mended.snapshot().weights, unbroken.snapshot().weights)
