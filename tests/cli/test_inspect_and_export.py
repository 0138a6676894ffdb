import json
import shutil
import uuid
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from stretto import Checkpoints
from tests.cli.commands import started
from tests.support import Halved, assert_same_bits, batches, make_trainer, metrics_lines, mlp

SCORES = [0.1, 0.9, 0.5, 0.3]  # At steps 2, 4, 6 and 8.


def train(run_dir, steps=8, best="eval/score"):
    scores, model = iter(SCORES), nn.Sequential(nn.Linear(6, 6), nn.Linear(6, 6), mlp(batch_norm=True))
    torch.manual_seed(0)
    for layer in model[:2]:
        layer.reset_parameters()
    model[1].weight = model[0].weight
    trainer = make_trainer(
        model,
        eval_dataloader=batches(1),
        metrics={"score": lambda outputs, targets: next(scores)},
        algorithms=[Halved()],
        max_duration=f"{steps}ba",
        eval_interval="2ba",
        run_dir=run_dir,
        checkpoints=run_dir and Checkpoints(every="2ba", keep=2, best=best, mode="max"),
    )
    with mock.patch("stretto.loop.fit.try_evaluation"):  # It would use up a score.
        trainer.fit()
    return trainer


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """A finished run, beside what `Trainer.export` gives at each of its checkpoints."""
    folder = tmp_path_factory.mktemp("original")
    for steps in (4, 6, 8):
        train(folder / "run" if steps == 8 else None, steps).export(folder / f"{steps}.safetensors")
    return folder


@pytest.fixture
def run(original, tmp_path):
    return Path(shutil.copytree(original / "run", tmp_path / "ma séance"))


def summary_of(command, run):
    assert command("inspect", run)[0] == 0
    status, out, _ = command("inspect", run, "--json")
    assert status == 0
    return json.loads(out, parse_constant=pytest.fail)


def damage(run, step, name="weights-00000.safetensors"):
    path = run / "checkpoints" / f"ba{step:012d}" / name
    path.write_bytes(path.read_bytes()[:-2] + b"??")


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_inspect_gives_progress_the_best_and_each_checkpoint(command, run):
    summary, last = summary_of(command, run), metrics_lines(run)[-1]
    assert (summary["status"], summary["reason"], summary["max_duration"]) == ("finished", "max_duration", "8ba")
    assert summary["progress"] == {"batch": 8, "epoch": 2, "sample": 64, "token": 0, "seconds": last["seconds"]}
    assert summary["metrics"] == {name: last[name] for name in ("train/loss", "eval/loss", "eval/score")}
    best = {"metric": "eval/score", "mode": "max", "value": pytest.approx(0.9), "batch": 4}
    assert summary["best"] == best | {"checkpoint": "ba000000000004"}
    assert [(each["batch"], each["verifies"]) for each in summary["checkpoints"]] == [(4, True), (6, True), (8, True)]
    assert "eval/score 0.9 (max), at batch 4" in command("inspect", run)[1]


def test_inspect_does_not_import_torch(run):
    with started("inspect", run, python_options=["-X", "importtime"]) as process:
        out, err = process.communicate()
    imported = {line.rpartition("|")[2].strip() for line in err.splitlines()}
    assert process.returncode == 0 and out.count("verifies") == 3
    assert "typer" in imported and not imported & {"torch", "numpy"}


def test_inspect_names_damage_and_changes_nothing(command, run):
    damage(run, 6, "manifest.json")
    damage(run, 8)
    before, summary = contents(run), summary_of(command, run)
    assert [each["verifies"] for each in summary["checkpoints"]] == [True, False, False]
    assert "DOES NOT VERIFY: weights-00000.safetensors fails its checksum" in command("inspect", run)[1]
    assert contents(run) == before


def test_a_killed_run_is_told_from_a_live_one(command, run):
    facts = json.loads((run / "run.json").read_text())
    (run / "run.json").write_text(json.dumps(facts | {"status": "running", "reason": None}))
    with (run / "metrics.jsonl").open("a") as file:
        file.write('{"batch": 10, "eval/lo')
    (run / "checkpoints" / "ba000000000010").mkdir()
    (run / "checkpoints" / "ba000000000010" / "UNFINISHED").touch()
    summary = summary_of(command, run)
    assert (summary["status"], summary["progress"]["batch"], len(summary["checkpoints"])) == ("killed", 8, 3)


@pytest.mark.parametrize(
    "content", [None, b"", b"\xff{", b"[]", b"[" * 10**5, b'{"settings": 1, "batch": NaN}'], ids=range(6)
)
def test_the_checkpoints_speak_for_a_run_whose_records_are_lost(command, run, original, content):
    for path in (run / "run.json", run / "metrics.jsonl"):
        path.unlink() if content is None else path.write_bytes(content)
    summary = summary_of(command, run)
    assert (summary["status"], summary["progress"]["batch"], summary["best"]["batch"]) == ("unknown", 8, 4)
    assert command("export", run, "best.safetensors", "--best")[0] == 0
    assert_same_bits(load_file("best.safetensors"), load_file(original / "4.safetensors"))


@pytest.mark.parametrize(("options", "step"), [([], 8), (["--best"], 4)])
def test_export_writes_the_bytes_that_the_trainer_would(command, run, original, options, step):
    for target, file in (("out.safetensors", "out.safetensors"), ("folder", "folder/model.safetensors")):
        assert command("export", run, target, *options)[0] == 0
        assert Path(file).read_bytes() == (original / f"{step}.safetensors").read_bytes()


def test_export_passes_over_a_damaged_newest_but_never_swaps_the_best(command, run, original):
    damage(run, 8)
    damage(run, 4)
    status, _, err = command("export", run, "out.safetensors")
    assert status == 0 and "ba000000000008 is damaged" in err
    assert_same_bits(load_file("out.safetensors"), load_file(original / "6.safetensors"))
    status, _, err = command("export", run, "best.safetensors", "--best")
    assert status == 2 and "does not verify" in err and not Path("best.safetensors").exists()


def test_a_run_that_keeps_no_best_shows_its_lowest_loss_and_refuses_to_export_it(command):
    train("run", best=None)
    lowest = min(metrics_lines("run"), key=lambda line: line["eval/loss"])
    best = summary_of(command, "run")["best"]
    assert (best["metric"], best["value"], best["batch"]) == ("eval/loss", lowest["eval/loss"], lowest["batch"])
    status, _, err = command("export", "run", "out", "--best")
    assert status == 2 and "keeps no best checkpoint" in err


def test_a_remote_run_is_inspected_and_exported(command, run, original):
    url = f"memory://bucket/{uuid.uuid4().hex}"
    train(url)
    remote, local = summary_of(command, url), summary_of(command, run)
    assert (remote["status"], remote["best"], remote["metrics"]) == ("finished", local["best"], local["metrics"])
    assert [each["verifies"] for each in remote["checkpoints"]] == [True] * 3
    assert command("export", url, "best.safetensors", "--best")[0] == 0
    assert_same_bits(load_file("best.safetensors"), load_file(original / "4.safetensors"))


@pytest.mark.parametrize("location", ["absent", ".", "memory://absent", "ma séance/run.json"])
def test_what_is_no_run_is_refused(command, run, location):
    for arguments in (["inspect", location], ["export", location, "out"]):
        status, _, err = command(*arguments)
        assert status == 2 and "There is no run at" in err
