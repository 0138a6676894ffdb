import inspect
import json
import re
import signal
import sys
import time
from importlib import import_module
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.nn import functional as F

from stretto import Chain, ComposableScheduler, Loader, Trainer
from stretto.algorithms import GradientClipping
from stretto.cli.run_file.building import Builder
from stretto.cli.run_file.document import read_document
from stretto.cli.run_file.problems import Problems
from stretto.schedules import Cosine
from tests.cli.commands import RUN, started
from tests.support import assert_same_bits, metrics_lines

EXAMPLE = Path(__file__).parents[2] / "examples" / "run_file" / "run.yaml"


def trained(command, run_file, *overrides, run_dir="run"):
    status, _, err = command("train", run_file, f"run_dir={run_dir}", *overrides)
    assert status == 0, err
    assert command("export", run_dir, "weights.safetensors")[0] == 0
    return {name: tensor.clone() for name, tensor in load_file("weights.safetensors").items()}


def scripted(change=lambda project, model: {}):
    """The run that `RUN` describes, written in Python."""
    project = import_module("project")
    torch.manual_seed(7)
    model = project.network()
    torch.manual_seed(7)
    arguments = {
        "loss": F.cross_entropy,
        "optimizers": torch.optim.AdamW(model.parameters(), lr=0.01),
        "schedulers": Cosine(warmup="2ba"),
        "algorithms": [GradientClipping(1.0)],
        "train_dataloader": Loader(project.data(), 8, shuffle=True),
    }
    arguments |= change(project, model)
    Trainer(model=model, max_duration="6ba", seed=7, device="cpu", progress=False, **arguments).fit()
    return model.state_dict()


def built(run_file, *overrides):
    problems = Problems()
    return Builder(read_document(run_file, overrides, problems), problems).arguments()


def with_step_lr(project, model):
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    scheduler = ComposableScheduler(torch.optim.lr_scheduler.StepLR(optimizer, 2), "batch")
    return {"optimizers": optimizer, "schedulers": scheduler}


SAME = {
    "as written": ([], lambda project, model: {}),
    "Hydra's partial optimizer": (["optimizers._partial_=true"], lambda project, model: {}),
    "a partial loss": (
        ["loss={_target_: project.scaled_loss, _partial_: true, factor: 0.01}"],
        lambda project, model: {"loss": lambda outputs, targets: project.scaled_loss(outputs, targets, 0.01)},
    ),
    "a chain": (
        ["algorithms={_target_: Chain, _args_: [{_target_: project.Shift}, {_target_: project.Double}]}"],
        lambda project, model: {"algorithms": Chain(project.Shift(), project.Double())},
    ),
    "functions of the model": (
        ["optimizers=[&a {_target_: project.layer_optimizer, _args_: [0], lr: 1}, {<<: *a, _args_: [3], lr: 0.5}]"],
        lambda project, model: {
            "optimizers": [project.layer_optimizer(model, 0, 1.0), project.layer_optimizer(model, 3, 0.5)]
        },
    ),
    "a torch scheduler": (
        [
            "schedulers={_target_: ComposableScheduler, interval: batch}",
            "schedulers.scheduler={_target_: torch.optim.lr_scheduler.StepLR, step_size: 2}",
        ],
        with_step_lr,
    ),
}


@pytest.mark.parametrize(("overrides", "change"), SAME.values(), ids=SAME)
def test_a_run_file_trains_to_the_same_bits_as_the_script(command, run_file, overrides, change):
    assert_same_bits(trained(command, run_file, *overrides), scripted(change))


def test_the_first_weights_follow_the_seed_and_nothing_else(run_file):
    first = built(run_file)["model"]
    assert_same_bits(built(run_file, "train_dataloader.dataset.size=64")["model"], first)
    assert not torch.equal(built(run_file, "seed=8")["model"][0].weight, first[0].weight)


def test_values_take_the_type_that_is_annotated(run_file):
    given = "flag: no, count: 1e3, name: 1.10, pair: ['2', 3], path: a/b, dtype: torch.bfloat16, hidden: [1]"
    arguments = built(run_file, f"model={{_target_: project.keep, {given}}}", "audit=off", "max_duration=3e4tok")
    expected = {"flag": False, "rate": 0.5, "count": 1000, "name": "1.10", "pair": (2, 3.0), "path": Path("a/b")}
    assert repr(arguments["model"].given) == repr(expected | {"dtype": torch.bfloat16, "hidden": [1]})
    assert (arguments["audit"], arguments["max_duration"]) == ("off", "3e4tok")


def test_every_trainer_argument_takes_its_own_default(run_file):
    parameters = inspect.signature(Trainer).parameters.values()
    defaults = {each.name: each.default for each in parameters if f"\n{each.name}:" not in f"\n{RUN}"}
    arguments = built(run_file, *(f"{name}={json.dumps(value)}" for name, value in defaults.items()))
    assert len(defaults) > 10
    assert {name: arguments[name] for name in defaults} == json.loads(json.dumps(defaults))


def test_the_resolved_file_repeats_the_run_and_resumes_it_from_anywhere(command, run_file, monkeypatch, tmp_path):
    first, resolved = trained(command, run_file, "optimizers.lr=0.5"), tmp_path / "run" / "resolved.yaml"
    assert "lr: 0.5" in resolved.read_text() and "*loader" not in resolved.read_text()
    del sys.modules["project"]
    sys.path.remove(str(run_file.parent))
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path / "elsewhere")
    assert_same_bits(trained(command, resolved, run_dir="again"), first)
    assert command("train", resolved, "max_duration=8ba")[0] == 0
    assert json.loads((tmp_path / "run" / "run.json").read_text())["resumes"][0]["batch"] == 6


def test_a_run_that_is_refused_or_finished_keeps_its_resolved_file(command, run_file):
    trained(command, run_file)
    saved = Path("run/resolved.yaml").read_text()
    status, _, err = command("train", run_file, "run_dir=run", "optimizers.lr=1")
    assert status == 2 and "allow_changes" in err
    assert command("train", run_file, "run_dir=run", "log_interval=1ba")[0] == 0
    assert Path("run/resolved.yaml").read_text() == saved


def test_all_mistakes_are_reported_together_in_the_order_of_their_lines(command, run_file):
    mistakes = {"lr: 1e-2": "lr: fast", "Cosine": "Cosin", "max_norm: 1": "max_norm: -1", "max_duration": "max_duraton"}
    text = RUN.replace("project.network", "project.broken") + "seed: 8\n"  # Building the model would raise.
    for right, wrong in mistakes.items():
        text = text.replace(right, wrong)
    run_file.write_text(text)
    status, out, err = command("train", run_file, "precision=bf17", "run_dir=run")
    assert (status, out) == (2, "") and not Path("run").exists()
    assert err.replace(str(run_file), "FILE").splitlines() == [
        "Error: 6 problems:",
        "  FILE:8: optimizers.lr: Expected a number, but got 'fast'.",
        "  FILE:9: schedulers._target_: 'Cosin' is no built-in. Did you mean Cosine?",
        "  FILE:11: algorithms.0: GradientClipping needs a max_norm above 0, but got -1.0.",
        "  FILE:21: max_duraton: Trainer has no such argument. Did you mean max_duration?",
        "  FILE:25: seed: This key is given twice, first on line 22. Keep one.",
        "  override 'precision=bf17': precision: Expected 'fp32' or 'tf32' or 'bf16' or 'bf16-true' or 'fp16' or "
        "'amp', but got 'bf17'. Did you mean bf16?",
    ]


@pytest.mark.parametrize(
    ("override", "message"),
    [
        *[(f"max_duration={each}", "max_duration: ") for each in ("1.5ep", "nandur", "10epp", "-1ba", "10", "[1ep]")],
        ("optimizers.lr=-1", r"run.yaml:6: optimizers: ValueError: Invalid learning rate"),
        ("optimizers.betas=(0.9, 0.99)", "optimizers.betas: Expected a list of 2"),
        ("optimizers.params=[a]", "The run passes the parameters itself"),
        ("optimizers._target_=AdamW", "Did you mean torch.optim.AdamW"),
        ("optimizers._target_=torch.optm.AdamW", "Did you mean torch.optim"),
        ("optimizers=torch.optim.SGD", r"write \{_target_: torch.optim.SGD\}"),
        ("model._target_=projet.network", "Did you mean project"),
        ("model._target_=project.py", "project has no 'py'. It is .*project.py"),
        ("model._target_=timm.create_model", "Run: pip install timm"),
        ("model._target_=torch.pi", "no class and no function"),
        ("model._target_=project.data", "run.yaml:1: model: .*no Module"),
        ("model={_target_: project.keep, rate: high}", "model.rate: Expected a number"),
        ("model={_target: project.network}", "Did you mean _target_"),
        ("model={width: 4}", "with no _target_"),
        ("model.width=2.5", "Expected a whole number"),
        ("model.width=true", "Expected a whole number"),
        ("model._args_=[1, 2]", "at most 1 by position"),
        ("algorithms.0._args_=[2]", "also given in _args_"),
        ("algorithms=[GradientClipping]", r"write \{_target_: GradientClipping\}"),
        ("algorithms=[{_target_: project.Shift}, {_target_: project.Double}]", "algorithms: .*both write 'inputs'"),
        ("loss=torch.nn.CrossEntropyLoss", "To call it"),
        ("loss={_target_: project.scaled_loss}", "needs outputs and targets.*_partial_: true"),
        ("metrics.accuracy=project.acuracy", "Did you mean project.accuracy"),
        ("train_dataloader=data/train", "Expected a list or an object"),
        ("train_dataloader.batch_size=0", "run.yaml:13: train_dataloader: batch_size"),
        ("checkpoints.evry=2ba", "Did you mean every"),
        ("checkpoints.every=2ba", "without a run_dir"),
        ("seed=-1", "seed: seed must be"),
        ("progress=maybe", "true or false"),
    ],
)
def test_a_mistake_is_one_line_that_names_its_key(command, run_file, monkeypatch, override, message):
    monkeypatch.setitem(sys.modules, "timm", None)
    for name in ("train", "check"):
        status, _, err = command(name, run_file, override)
        assert status == 2 and re.search(message, err), err
        assert "problems" not in err and "Traceback" not in err


def test_a_missing_extra_names_the_command_that_installs_it(command, run_file, monkeypatch):
    monkeypatch.setattr("stretto.arguments.find_spec", lambda name: None)
    status, _, err = command("train", run_file, "callbacks=[{_target_: WandBLogger}]")
    assert status == 2 and "callbacks.0" in err and 'pip install "stretto[wandb]"' in err


@pytest.mark.parametrize(
    "override", ["loss=project.broken", "model._target_=project.broken", "optimizers=project.broken"]
)
def test_an_error_in_the_users_code_keeps_its_traceback(command, run_file, override):
    with pytest.raises(ValueError, match="the user's own fault") as caught:
        command("train", run_file, override)
    assert caught.traceback[-1].name == "broken"


def test_neither_a_failed_import_nor_an_end_of_file_is_hidden(command, run_file, monkeypatch):
    (run_file.parent / "needy.py").write_text("import an_absent_package")
    with pytest.raises(ModuleNotFoundError, match="an_absent_package"):
        command("train", run_file, "loss=needy.loss")
    monkeypatch.setenv("FAULT", "end")
    with pytest.raises(RuntimeError) as caught:
        command("train", run_file, "loss=project.broken")
    assert isinstance(caught.value.__cause__, EOFError)


def test_check_prints_the_plan_tries_the_run_and_writes_nothing(command, run_file, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    before = sorted(tmp_path.rglob("*"))
    logger = "callbacks=[{_target_: CSVLogger, _args_: [log.csv]}, {_target_: Profiler}]"
    status, out, _ = command("check", run_file, "run_dir=run", "checkpoints.best=eval/loss", "max_duration=9ep", logger)
    assert status == 0 and sorted(tmp_path.rglob("*")) == before
    assert "GradientClipping: writes gradients" in out and "3 step(s) and an evaluation" in out and "CSVLogger" in out
    assert "callbacks:" not in out


@pytest.mark.filterwarnings("ignore:Discarded")
@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["algorithms=[{_target_: project.Sneak}]", "grad_accum=2", "audit=off"], "Sneak"),
        (["run_dir=run", "checkpoints.best=eval/acuracy"], "eval/accuracy"),
        (["loss={_target_: project.scaled_loss, _partial_: true, factor: .nan}"], "Every step was discarded"),
    ],
)
def test_check_finds_what_only_running_shows(command, run_file, overrides, message):
    status, out, err = command("check", run_file, *overrides)
    assert status == 2 and message in err and "works" not in out


def test_the_example_learns(command):
    assert command("train", EXAMPLE)[0] == 0
    assert metrics_lines("runs/spirals")[-1]["eval/accuracy"] > 0.9


def test_the_manuals_run_file_works(command):
    page = (EXAMPLE.parents[2] / "docs/reference/command-line.md").read_text()
    Path("run.yaml").write_text(re.search(r"```yaml\n(.*?)```", page, re.DOTALL)[1])
    assert command("check", "run.yaml", f"_modules_={EXAMPLE.parent}")[0] == 0


def listening_addresses(pid):
    """Those of the process's own TCP sockets, as the kernel prints them."""
    own = {str(link.readlink()) for link in Path(f"/proc/{pid}/fd").iterdir()}
    tables = [path.read_text() for path in Path(f"/proc/{pid}/net").glob("tcp*")]
    rows = [line.split() for table in tables for line in table.splitlines()[1:]]
    return {row[1].partition(":")[0] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in own}


@pytest.mark.parametrize("processes", [1, 2])
def test_sigterm_saves_and_gives_status_143(command, run_file, processes):
    overrides = "run_dir=run", "max_duration=9999ep", "callbacks=[{_target_: project.Pace}]"
    with started("train", run_file, *overrides, "--nproc", processes) as process:
        while not Path("under way").exists():
            assert process.poll() is None, process.communicate()[1]
            time.sleep(0.05)
        assert json.loads(command("inspect", "run", "--json")[1])["status"] == "running"
        assert "another live run" in command("train", run_file, *overrides, "seed=1")[2]
        if sys.platform == "linux" and processes > 1:
            assert listening_addresses(process.pid) == {"0100007F"}
        process.send_signal(signal.SIGTERM)
        _, err = process.communicate()
    assert process.returncode == 143 and "Traceback" not in err
    summary, facts = json.loads(command("inspect", "run", "--json")[1]), json.loads(Path("run/run.json").read_text())
    assert (summary["status"], summary["reason"], facts["settings"]["world_size"]) == ("stopped", "SIGTERM", processes)
    assert [(each["batch"], each["verifies"]) for each in summary["checkpoints"]] == [
        (facts["progress"]["batch"], True)
    ]
    assert "seed: 7" in Path("run/resolved.yaml").read_text()


def test_with_several_processes_the_users_error_is_the_only_traceback(run_file):
    with started("train", run_file, "--nproc=2", "loss=project.broken") as process:
        _, err = process.communicate()
    assert process.returncode == 1
    assert "the user's own fault" in err and "ChildFailedError" not in err


def test_mistakes_are_reported_before_any_process_is_launched(command, run_file):
    status, _, err = command("train", run_file, "--nproc=2", "optimizers.lr=fast")
    assert status == 2 and err.count("Expected a number") == 1
