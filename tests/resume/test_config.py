import argparse
import json
import math
from pathlib import Path

import numpy as np
import pytest

from stretto import CheckpointError, Checkpoints, ConfigError
from stretto.cli import main
from tests.support import make_trainer


def recorded(run_dir):
    return json.loads((run_dir / "run.json").read_text())["settings"]["config"]


def test_the_config_is_recorded_as_it_was_given_and_any_change_stops_a_resume(tmp_path):
    config = {"net": {"sizes": (6, np.int64(16))}, "data": Path("a/b"), "limit": math.inf, "labels": {0: "cat"}}
    given = dict(config)
    trainer = make_trainer(config=given, run_dir=tmp_path)
    given.clear()
    trainer.fit()
    assert recorded(tmp_path) == {"net": {"sizes": [6, 16]}, "data": "a/b", "limit": "inf", "labels": {"0": "cat"}}
    assert make_trainer(config=config, run_dir=tmp_path).state.step == 4
    for other, message in [
        (config | {"net": {"sizes": [6, 32]}}, r"config.net.sizes\[1\]: was 16, is now 32"),
        (config | {"new": 1}, r"config.new: was \(none\), is now 1"),
        (None, r"config.data: was a/b, is now \(none\)"),
    ]:
        with pytest.raises(CheckpointError, match=message):
            make_trainer(config=other, run_dir=tmp_path)
    make_trainer(
        config={"new": 1}, run_dir=tmp_path, max_duration="2ep", checkpoints=Checkpoints(allow_changes=True)
    ).fit()
    assert recorded(tmp_path) == {"new": 1}


def test_what_is_no_json_is_refused_by_its_place():
    for config, message in [
        (argparse.Namespace(a=1), r"vars\(...\)"),
        ({"net": [{"act": abs}]}, r"config\['net'\]\[0\]\['act'\] is a builtin"),
        ({1: "a", "1": "b"}, "distinct strings"),
    ]:
        with pytest.raises(ConfigError, match=message):
            make_trainer(config=config)


def test_a_run_file_gives_a_config(tmp_path):
    (tmp_path / "run.yaml").write_text(f"""
model: {{_target_: tests.support.mlp}}
loss: torch.nn.functional.cross_entropy
optimizers: {{_target_: torch.optim.SGD, lr: 0.1}}
train_dataloader: {{_target_: tests.support.batches}}
max_duration: 1ba
run_dir: {tmp_path / "run"}
config: {{note: first, rates: [1e-3, 2], net: {{width: 8}}}}
""")
    with pytest.raises(SystemExit, match="0"):
        main(["train", str(tmp_path / "run.yaml"), "config.net.width=16"])
    assert recorded(tmp_path / "run") == {"note": "first", "rates": [0.001, 2], "net": {"width": 16}}
