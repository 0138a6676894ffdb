import warnings

import optuna
import pytest

from stretto import ConfigError, Event
from stretto.callbacks import OptunaPruning
from tests.checkpoint.runs import facts
from tests.support import Watch, batches, make_trainer, metrics_lines


def job(trial, run_dir, epochs=3, metric="eval/loss"):
    callbacks = [OptunaPruning(trial, metric)]
    return make_trainer(eval_dataloader=batches(), max_duration=f"{epochs}ep", callbacks=callbacks, run_dir=run_dir)


def hopeless(after):
    return optuna.create_study(pruner=optuna.pruners.ThresholdPruner(upper=0.0, n_warmup_steps=after))


def test_a_pruned_trial_is_recorded_as_stopped_with_the_values_that_it_reported(tmp_path):
    (study := hopeless(after=1)).optimize(lambda trial: job(trial, tmp_path).fit().batch, n_trials=1)
    logged = [line["eval/loss"] for line in metrics_lines(tmp_path)]
    assert study.trials[0].state is optuna.trial.TrialState.PRUNED
    assert study.trials[0].intermediate_values == {0: logged[0], 1: logged[1]}
    assert facts(tmp_path)["status"] == "stopped" and "Optuna pruned" in facts(tmp_path)["reason"]


def test_the_count_resumes_and_neither_the_last_evaluation_nor_a_later_one_prunes(tmp_path):
    trial = (study := hopeless(after=1)).ask()
    job(trial, tmp_path, epochs=1).fit()
    (trainer := job(trial, tmp_path, epochs=2)).fit()
    trainer.evaluate()
    assert list(study.trials[0].intermediate_values) == [0, 1] and facts(tmp_path)["status"] == "finished"


def test_pruning_by_the_scripts_own_code_is_a_stop_that_has_lost_no_checkpoint(tmp_path):
    def prune(state):
        raise optuna.TrialPruned

    with pytest.raises(optuna.TrialPruned):
        make_trainer(eval_dataloader=batches(), callbacks=[Watch(Event.EVAL_END, prune)], run_dir=tmp_path).fit()
    assert facts(tmp_path)["status"] == "stopped"
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert make_trainer(run_dir=tmp_path).fit().batch == 4


def test_mistakes_are_named():
    with pytest.raises(ConfigError, match="takes the trial"):
        OptunaPruning("eval/loss")
    with pytest.raises(ConfigError, match="evaluation gives eval/loss"):
        job(hopeless(0).ask(), None, metric="loss").fit()
    with pytest.raises(ConfigError, match="never comes"):
        make_trainer(callbacks=[OptunaPruning(hopeless(0).ask())]).fit()
