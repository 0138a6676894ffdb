import json
import math

import pytest

from stretto import Checkpoints, ConfigError, Rollback
from stretto.cli import main
from tests.checkpoint.runs import make_run, saved_steps
from tests.resume.workload import AskOnce
from tests.support import batches, metrics_lines

SCORES = [5, 2, 7, math.nan, 3, 2, 9, 4, 3, 8, 6, 9]


def scored(run_dir, steps, mode="min", scores=SCORES, callbacks=(), **policy):
    policy = Checkpoints(**{"every": "1h", "keep": 1, "best": "eval/score", "mode": mode, "keep_best": 3} | policy)
    evaluators = {"score": lambda model, state, logger: scores[state.step - 1]}
    return make_run(run_dir, steps, checkpoints=policy, evaluators=evaluators, eval_interval="1ba", callbacks=callbacks)


@pytest.mark.parametrize(("mode", "expected"), [("min", [2, 5, 6, 12]), ("max", [7, 10, 12])])
@pytest.mark.parametrize("stops", [[], [3, 4, 8]])
def test_the_three_best_stay_beside_the_newest_however_often_the_run_resumes(tmp_path, mode, expected, stops):
    for steps in (*stops, 12):
        scored(tmp_path, steps, mode).fit()
    assert saved_steps(tmp_path) == expected


def test_a_rollback_brings_back_the_best_that_its_abandoned_steps_had_displaced(tmp_path):
    scores = [1, 2, 3, 9, 9, 9, 0.1, 0.2, 0.3, 9, 9, 9]

    class Ask(AskOnce):
        def batch_end(self, state, logger):
            super().batch_end(state, logger)
            if state.step == 10:
                scores[6:9] = [9, 9, 9]

    rollback = Rollback(back="4ba", skip="1ba")
    scored(tmp_path, 12, scores=scores, callbacks=[Ask(10)], every="1ba", rollback=rollback).fit()
    assert (tmp_path / "rollbacks/001/ba000000000009").is_dir()
    assert saved_steps(tmp_path)[:3] == [1, 2, 3]


def test_alone_it_goes_by_the_evaluation_loss(tmp_path):
    policy = Checkpoints(keep=1, keep_best=2)
    make_run(tmp_path, 8, checkpoints=policy, eval_dataloader=batches(seed=1), eval_interval="1ba").fit()
    lowest = sorted(metrics_lines(tmp_path), key=lambda line: line["eval/loss"])[:2]
    assert saved_steps(tmp_path) == sorted({8, *(line["batch"] for line in lowest)})


def test_inspect_ranks_them(tmp_path, capsys):
    def inspect(*options):
        with pytest.raises(SystemExit):
            main(["inspect", str(tmp_path), *options])
        return capsys.readouterr().out

    scored(tmp_path, 12).fit()
    assert [int(name[2:]) for name in json.loads(inspect("--json"))["kept_best"]] == [2, 6, 5]
    (row,) = (row for row in inspect().splitlines() if "ba000000000005" in row)
    assert row.endswith("best 3 of 3: eval/score 3")


@pytest.mark.parametrize("policy", [{"keep_best": 0}, {"keep_best": True}, {"keep_best": 2, "mode": "max"}])
def test_a_count_that_means_nothing_is_refused(policy):
    with pytest.raises(ConfigError, match="keep_best|names no result"):
        Checkpoints(**policy)
