"""Every reader of a run sees the same checkpoints, and the same skipped data."""

import json
import shutil
from unittest import mock

import pytest
from safetensors.torch import load_file

from stretto import CheckpointError, Checkpoints, Rollback
from stretto.cli.export import export
from stretto.cli.inspect import inspect
from stretto.cli.report.runs import read_runs
from stretto.storage import Place
from tests.resume.test_rollback import GOOD, SHORT, Killed, adam, by_hand, spoilt
from tests.support import Watch, assert_same_bits, make_trainer

TRAINED = GOOD[:15] + GOOD[32:]
"""Batches 22 to 29 are spoilt. The run goes back to step 15, and on to batch 32."""


def make(run_dir, steps=30, callbacks=(), **policy):
    return make_trainer(
        optimizers=adam,
        train_dataloader=spoilt(),
        max_duration=f"{steps}ba",
        log_interval="1ba",
        callbacks=callbacks,
        run_dir=run_dir,
        checkpoints=Checkpoints(**policy) if policy else None,
    )


def make_parent(run_dir):
    return make(run_dir, every="5ba", keep_every="5ba", rollback=SHORT)


def checkpoint(run_dir, step):
    return run_dir / "checkpoints" / f"ba{step:012d}"


@pytest.fixture(scope="module")
def parent(tmp_path_factory):
    make_parent(run_dir := tmp_path_factory.mktemp("parent")).fit()
    return run_dir


@pytest.fixture(scope="module")
def interrupted(tmp_path_factory):
    """Killed once the rollback was recorded, with the checkpoint of step 20 and the lines after 15 still in place."""
    run_dir, move_to = tmp_path_factory.mktemp("interrupted"), Place.move_to

    def dying(place, target):
        if "/rollbacks/001/ba" in target.path:
            raise Killed
        move_to(place, target)

    with mock.patch.object(Place, "move_to", dying), pytest.raises(Killed):
        make_parent(run_dir).fit()
    assert checkpoint(run_dir, 20).exists()
    return run_dir


@pytest.mark.parametrize("step", [5, 15, 20])
def test_a_branch_skips_what_its_parent_rolled_back_over(parent, step):
    (branch := make(None, start_from=checkpoint(parent, step))).fit()
    assert_same_bits(branch.state.model, by_hand(TRAINED[:30]))


def test_a_branch_keeps_the_skips_when_its_parent_is_gone_and_hands_them_on(parent, tmp_path):
    copy = shutil.copytree(parent, tmp_path / "parent")
    make(tmp_path / "branch", 8, start_from=checkpoint(copy, 5)).fit()
    shutil.rmtree(copy)
    for run in (make(tmp_path / "twig", start_from=tmp_path / "branch"), make(tmp_path / "branch")):
        run.fit()
        assert_same_bits(run.state.model, by_hand(TRAINED[:30]))
    assert make(tmp_path / "branch").diagnose(18).matches_log


def test_a_branch_on_new_data_skips_none_of_it(parent):
    (branch := make(None, 20, start_from=checkpoint(parent, 5), reset={"data"})).fit()
    assert_same_bits(branch.state.model, by_hand(GOOD[:5] + GOOD[:15]))


@pytest.mark.parametrize(("skip", "trained"), [(3, GOOD[:7] + GOOD[11:15] + GOOD[32:]), (9, GOOD[:7] + GOOD[32:])])
def test_a_branch_that_rolls_back_itself_still_skips_the_same_data(parent, tmp_path, skip, trained):
    def ask_once(state):
        if state.step == 9 and not (tmp_path / "rollbacks/001").exists():
            state.request_rollback()

    policy = {"every": "1ba", "rollback": Rollback("1ba", f"{skip}ba"), "start_from": checkpoint(parent, 5)}
    (branch := make(tmp_path, 18, [Watch("batch_end", ask_once)], **policy)).fit()
    assert_same_bits(branch.state.model, by_hand(trained[:18]))


def test_no_reader_takes_the_weights_that_an_interrupted_rollback_abandoned(interrupted, tmp_path):
    export(str(interrupted), str(tmp_path / "out.safetensors"))
    assert_same_bits(load_file(tmp_path / "out.safetensors"), expected := by_hand(GOOD[:15]))
    for run in (make(None, start_from=interrupted), make(None, weights_from=interrupted), make_parent(interrupted)):
        assert_same_bits(run.state.model, expected)
    with pytest.raises(CheckpointError, match="20' was abandoned by a rollback to step 15"):
        make(None, weights_from=checkpoint(interrupted, 20))
    assert "from the checkpoint of step 15" in str(make(None).diagnose(22, run_dir=interrupted))


def test_inspect_and_the_report_show_an_interrupted_rollback_as_done(interrupted, capsys):
    inspect(str(interrupted), as_json=True)
    summary = json.loads(capsys.readouterr().out)
    assert [saved["batch"] for saved in summary["checkpoints"]] == [5, 10, 15]
    assert (summary["progress"]["batch"], [record["to"] for record in summary["rollbacks"]]) == (15, [15])
    (run,) = read_runs([str(interrupted)])
    assert run.end[0] == 15
