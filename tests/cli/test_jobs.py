"""Objectives, phases, companions and evaluators in run files."""

import copy
import json
from importlib import import_module
from pathlib import Path

import pytest
import torch

from stretto import Loader, Phase, Trainer
from tests.cli.commands import MODULE
from tests.cli.test_train import trained
from tests.support import assert_same_bits, metrics_lines

JOBS = """
def distil(model, batch, state, heat: float = 1.0):
    taught = state.companions["teacher"](batch[0]) / heat
    return nn.functional.cross_entropy(model(batch[0]), taught.softmax(1))

def supervise(model, batch, state):
    return nn.functional.cross_entropy(model(batch[0]), batch[1])

def fail(model, batch, state):
    raise KeyError("a fault in a late phase")

def size(model, state, logger):
    return model[0].weight.norm()
"""
COMMON = """\
model: {_target_: project.network}
companions:
  teacher: {_target_: copy.deepcopy, _args_: [{_ref_: model}]}
evaluators: {size: project.size}
eval_loss: false
config: {heat: 2, note: os.getcwd, sizes: [1e-3, "7"]}
train_dataloader: {_target_: Loader, dataset: {_target_: project.data}, batch_size: 8}
eval_dataloader: {_ref_: train_dataloader}
max_duration: 12ba
grad_accum: 2
seed: 7
device: cpu
progress: false
checkpoints: {best: eval/size, mode: min}
run_dir: run
x-sgd: {_target_: torch.optim.SGD, params: {_ref_: model.parameters()}, lr: 1}
"""
OBJECTIVE = """\
objective: {_target_: project.distil, _partial_: true, heat: {_ref_: config.heat}}
optimizers: {_target_: torch.optim.SGD, lr: 0.5}
"""
PHASES = """\
phases:
  - _target_: Phase
    name: body
    objective: project.distil
    optimizers: {_target_: project.layer_optimizer, index: 0, lr: 0.5}
  - _target_: Phase
    name: head
    objective: project.supervise
    optimizers: {_target_: torch.optim.SGD, params: {_ref_: model.3.parameters()}, lr: 0.1}
    every: 5ba
"""


@pytest.fixture
def job(run_file):
    def write(text):
        run_file.with_name("project.py").write_text(MODULE + JOBS)
        run_file.write_text(COMMON + text)
        return run_file

    return write


def with_an_objective(project, model):
    return {
        "objective": lambda *given: project.distil(*given, 2),
        "optimizers": torch.optim.SGD(model.parameters(), 0.5),
    }


def with_phases(project, model):
    body = Phase("body", project.distil, project.layer_optimizer(model, 0, 0.5))
    return {"phases": [body, Phase("head", project.supervise, project.layer_optimizer(model, 3, 0.1), "5ba")]}


@pytest.mark.parametrize(("text", "way"), [(OBJECTIVE, with_an_objective), (PHASES, with_phases)], ids=["one", "two"])
def test_a_job_checks_resumes_and_trains_as_the_script_does(command, job, text, way):
    status, out, err = command("check", job(text))
    assert (status, err) == (0, "") and "and an evaluation passed" in out
    trained(command, job(text), "max_duration=7ba")
    weights = trained(command, "run/resolved.yaml", "max_duration=12ba")

    project = import_module("project")
    torch.manual_seed(7)
    model = project.network()
    torch.manual_seed(7)
    options = {"train_dataloader": Loader(project.data(), 8), "companions": {"teacher": copy.deepcopy(model)}}
    options |= {"max_duration": "12ba", "grad_accum": 2, "seed": 7, "device": "cpu", "progress": False}
    Trainer(model=model, **options, **way(project, model)).fit()
    assert_same_bits(weights, dict(model.state_dict()))
    last = metrics_lines(Path("run"))[-1]
    assert [name for name in last if name.startswith("eval/")] == ["eval/size"]
    assert last["eval/size"] == model[0].weight.norm().item()
    config = json.loads(Path("run/run.json").read_text())["settings"]["config"]
    assert config == {"heat": 2, "note": "os.getcwd", "sizes": [0.001, "7"]}


def test_check_goes_on_until_each_phase_has_run_and_names_one_that_it_cannot_reach(command, job):
    assert "5 step(s) and an evaluation passed" in command("check", job(PHASES))[1]
    with pytest.raises(KeyError, match="a fault in a late phase"):
        command("check", job(PHASES), "phases.1.objective=project.fail")
    assert (
        "Not yet due, so not tried: head."
        in command("check", job(PHASES), "phases.1.start=90ba", "max_duration=99ba")[1]
    )
    late = ["phases.0.start=4ba", "phases.1.every=1ba", "phases.1.start=4ba"]
    assert "5 step(s) and an evaluation passed" in command("check", job(PHASES), *late)[1]


def test_phases_share_an_optimizer_that_a_scheduler_moves(command, job):
    shared = [
        *(f"phases.{index}.optimizers={{_ref_: x-sgd}}" for index in (0, 1)),
        "schedulers={_target_: ComposableScheduler, interval: batch}",
        "schedulers.scheduler={_target_: torch.optim.lr_scheduler.StepLR, step_size: 8, optimizer: {_ref_: x-sgd}}",
    ]
    trained(command, job(PHASES), *shared)
    assert metrics_lines(Path("run"))[-1]["lr"] == pytest.approx(0.1)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("phases.0.objective=project.accuracy", "must be a function of (model, batch, state)"),
        ("phases.1.every=often", "phases.1.every"),
        ("phases.1.optimizers.lr=fast", "phases.1.optimizers.lr: Expected a number"),
        ("phases.0={name: a}", "with no _target_"),
        ("evaluators.size=project.sise", "Did you mean project.size?"),
        ("companions.teacher={_ref_: model}", "Pass a copy.deepcopy"),
        ("checkpoints.best=eval/size/all", "eval/size/all"),
        ("evaluators.size={_target_: Generate, prompts: [[a]]}", "Generate needs tokenizer and score"),
    ],
)
def test_check_finds_a_mistake(command, job, override, message):
    status, _, err = command("check", job(PHASES), override)
    assert status == 2
    assert message in err
