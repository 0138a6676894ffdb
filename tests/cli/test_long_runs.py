"""Rollbacks, skipped steps and milestones, from a run file to `inspect` and the report."""

import csv
import json
import re
from pathlib import Path

import pytest

from tests.support import metrics_lines

SPOILT = """
def spoilt():
    inputs, targets = data(800).tensors
    inputs[8 * 24] *= 1000
    inputs[8 * 44 : 8 * 50] *= 1000
    return TensorDataset(inputs, targets)
"""
OVERRIDES = [
    "train_dataloader.dataset._target_=project.spoilt",
    "train_dataloader.shuffle=false",
    "max_duration=60ba",
    "log_interval=2ba",
    "algorithms=[{_target_: SkipSpikes, window: 32}]",
    "callbacks=[{_target_: CSVLogger, path: log.csv}]",
    "checkpoints={every: 5ba, keep: 1, keep_every: 20ba, rollback: {back: 4ba, skip: 10ba, patience: 3ba}}",
]


def test_a_run_file_rolls_back_and_branches_and_the_tools_show_it(command, run_file):
    with (run_file.parent / "project.py").open("a") as module:
        module.write(SPOILT)
    assert command("check", run_file, "run_dir=run", *OVERRIDES)[0] == 0
    status, _, err = command("train", run_file, "run_dir=run", *OVERRIDES)
    assert status == 0, err
    with open("log.csv") as table:
        assert [int(row["batch"]) for row in csv.DictReader(table)] == [*range(2, 61, 2)]

    shown = command("inspect", "run")[1]
    assert "high loss at batch 45: back to batch 40, and on to batch 54 of the data" in shown
    assert "1 step(s): loss spike, last at batch 25" in shown and shown.count("milestone") == 3

    assert command("report", "run")[0] == 0
    (run,) = json.loads(re.search(r'id="data">(.*?)</script>', Path("report.html").read_text("utf-8"))[1])["runs"]
    marks = [run[name]["batch"] for name in ("skips", "discards", "rollbacks", "milestones")]
    assert marks == [[25], [], [40], [20, 40, 60]]

    branch = "checkpoints={start_from: run/checkpoints/ba000000000020, reset: [data, schedule], rollback: {}}"
    changes = ["run_dir=branch", "max_duration=23ba", OVERRIDES[4], branch]
    status, _, err = command("train", run_file, *changes)
    assert status == 0, err
    assert [line["batch"] for line in metrics_lines("branch")][-1] == 23
    status, out, err = command("diagnose", run_file, *changes, "--step=21")
    assert status == 0 and "matches the log exactly" in out, err


@pytest.mark.parametrize(
    ("policy", "name"),
    [("{keep_every: 1e9tok}", "Checkpoints.keep_every"), ("{rollback: {skip: 2iter}}", "Rollback.skip")],
)
def test_check_refuses_the_times_that_the_real_run_would(command, run_file, policy, name):
    for subcommand in ("check", "train"):
        status, _, err = command(subcommand, run_file, "run_dir=run", f"checkpoints={policy}")
        assert status == 2 and name in err
