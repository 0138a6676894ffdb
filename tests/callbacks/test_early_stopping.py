import math

import pytest
import torch

from stretto import Checkpoints, ConfigError
from stretto.callbacks import EarlyStopping
from tests.support import Watch, assert_same_bits, batches, make_trainer, mlp


def scripted(scores, *callbacks, **arguments):
    """A run of three steps an epoch, in which `eval/score` after step n is `scores[n - 1]`."""
    defaults = {"train_dataloader": batches(3), "max_duration": f"{len(scores)}ba", "eval_interval": "1ba"}
    metrics = {"score": lambda outputs, targets: torch.tensor(scores[trainer.state.step - 1])}
    trainer = make_trainer(eval_dataloader=batches(1), metrics=metrics, callbacks=callbacks, **defaults | arguments)
    return trainer


def stopping(**arguments):
    return EarlyStopping("eval/score", **{"mode": "min"} | arguments)


@pytest.mark.parametrize("patience", ["6ba", "2ep", "48sp", "0.5dur", "1iter"])
def test_patience_takes_any_unit_and_counts_from_the_best(patience):
    assert scripted([1.0] + [2.0] * 11, stopping(patience=patience), iteration_length="2ep").fit().batch == 7


@pytest.mark.parametrize(
    ("scores", "arguments", "end"),
    [
        ([3, 4, 2, 2, 2, 0], {"patience": "2ba"}, 5),
        ([1, 0, 2, 1, 1, 9], {"patience": "2ba", "mode": "max"}, 5),
        ([3, 2.75, 2.5, 0], {"patience": "2ba", "min_delta": 0.5}, 3),
        ([3, 2.5, 2, 1.5, 1, 0.5], {"patience": "2ba", "min_delta": 0.75}, 6),
        ([math.nan, 2, math.nan, -math.inf, 0], {"patience": "2ba"}, 4),
        ([math.nan] * 5, {"patience": "2ba"}, 3),
        ([3] * 11 + [1, 0], {"target": 1}, 12),
        ([0, math.inf, 2, 3], {"target": 1, "mode": "max"}, 3),
        ([3] * 12, {}, 10),
    ],
)
def test_where_it_stops(scores, arguments, end):
    assert scripted(list(map(float, scores)), stopping(**arguments)).fit().batch == end


@pytest.mark.parametrize("order", [1, -1])
def test_the_checkpoint_holds_the_patience_that_its_evaluation_used(order, tmp_path):
    for last in (2, 3):
        restart = Watch("eval_end", lambda state: state.step == 2 and state.request_stop())
        callbacks = [stopping(patience="2ba"), restart][::order]
        trainer = scripted([1.0, 1.1, 1.2, 0.0], *callbacks, run_dir=tmp_path, checkpoints=Checkpoints(every="1ba"))
        assert trainer.fit().batch == last
    assert "has not improved for 2ba, since it was 1 at step 1" in (tmp_path / "run.json").read_text()


def test_a_stopped_run_stays_stopped_until_it_is_given_more_patience(tmp_path):
    scores, ends = [1.0] + [2.0] * 9, Watch("fit_end", lambda state: state.step)
    first, again, longer = (mlp(seed) for seed in range(3))
    for model, patience in ((first, "2ba"), (again, "2ba"), (longer, "2ep")):
        scripted(scores, stopping(patience=patience), ends, model=model, run_dir=tmp_path).fit()
    assert ends.seen == [3, 3, 7]
    assert_same_bits(first, again)


def test_an_evaluation_outside_fit_does_not_count():
    trainer = scripted([3.0, 2.0, 1.0, 0.0], stopping(target=0.5))
    assert trainer.evaluate()["eval/score"] == 0
    assert trainer.fit().batch == 4


def test_a_callback_that_is_used_again_starts_afresh():
    callback = stopping(patience="2ba")
    assert scripted([0.0, 1.0, 1.0, 1.0], callback).fit().batch == 3
    assert scripted([5.0, 4.0, 3.0, 2.0], callback).fit().batch == 4


def test_a_stop_that_is_asked_for_before_fit_still_lets_one_step_run():
    trainer = make_trainer()
    trainer.state.request_stop()
    assert trainer.fit().batch == 1


def test_a_metric_that_never_comes_is_refused():
    with pytest.raises(ConfigError, match="Pass an eval_dataloader"):
        make_trainer(callbacks=EarlyStopping()).fit()
    with pytest.raises(ConfigError, match="gives eval/loss, eval/score"):
        scripted([1.0], EarlyStopping("eval/accuracy", mode="max")).fit()


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"patience": 2}, 'patience="2ep"'),
        ({"metric": "accuracy"}, "result of evaluation"),
        ({"mode": "up"}, "mode"),
        ({"min_delta": -1}, "min_delta"),
        ({"target": math.nan}, "target"),
    ],
)
def test_bad_arguments_are_refused(arguments, words):
    with pytest.raises(ConfigError, match=words):
        EarlyStopping(**arguments)
