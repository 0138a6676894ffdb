import json
import math
import os
import random
import signal
import sys
import time

import pytest
import torch

from stretto import Callback, Checkpoints, ConfigError, Event, Rollback
from stretto.loggers import CSVLogger, MLflowLogger, TensorBoardLogger, WandBLogger
from stretto.loggers.destination import Destination
from stretto.loggers.sender import TrackerLogger
from tests.loggers.trackers import make_logger, read
from tests.processes import Died, outcomes_on, rank, run_on
from tests.resume.workload import AskOnce
from tests.support import Watch, batches, make_trainer, metrics_lines

KINDS = ["csv", "tensorboard", "mlflow", "wandb"]
pytestmark = pytest.mark.filterwarnings("error:.*Training is not affected")


def trainer_for(folder, *callbacks, **arguments):
    defaults = {"max_duration": "6ba", "log_interval": "1ba", "checkpoints": Checkpoints(every="2ba")}
    return make_trainer(run_dir=folder / "run", callbacks=callbacks, **(defaults | arguments))


def fail_in_step(step):
    return Watch(Event.BATCH_END, lambda state: 1 / (state.step - step))


def assert_holds_the_log(kind, folder, names=("train/loss", "lr", "sample")):
    (held,) = read(kind, folder)
    for name in names:
        lines = [line for line in metrics_lines(folder / "run") if name in line]
        assert held.steps(name) == [line["batch"] for line in lines], (kind, name)
        assert [value for _, value in held.curves[name]] == pytest.approx([line[name] for line in lines])
    return held


class Extras(Callback):
    def batch_end(self, state, logger):
        if state.step == 5:
            logger.log_metrics({"late": 2.5, "lost": math.inf, 'odd, "é" ../%': 1})

    def fit_end(self, state, logger):
        logger.log_metrics({"last": 7})


@pytest.mark.parametrize("kind", KINDS)
def test_after_a_resume_from_step_2_the_same_run_holds_steps_1_to_6_once_each(kind, tmp_path):
    arguments = {"eval_dataloader": batches(1), "eval_interval": "3ba", "seed": 11}
    first = trainer_for(tmp_path, make_logger(kind, tmp_path), fail_in_step(5), **arguments)
    with pytest.raises(ZeroDivisionError):
        first.fit()
    assert read(kind, tmp_path)[0].steps()[:4] == [1, 2, 3, 4]
    (max((tmp_path / "run" / "checkpoints").iterdir()) / "manifest.json").unlink()

    with pytest.warns(RuntimeWarning, match="is damaged"):
        second = trainer_for(tmp_path, make_logger(kind, tmp_path), Extras(), **arguments)
    assert second.state.step == 2
    second.fit()
    held = assert_holds_the_log(kind, tmp_path, ["train/loss", "lr", "eval/loss", "last"])
    assert held.steps() == [1, 2, 3, 4, 5, 6] and held.steps("eval/loss") == [3, 6]
    if kind != "csv":
        assert held.steps("sample") == [1, 2, 3, 4, 5, 6]
        assert (held.settings["model"], int(held.settings["seed"])) == ("Sequential", 11)


@pytest.mark.parametrize("kind", KINDS)
def test_a_logger_added_on_a_resume_gets_the_earlier_lines_and_any_name_or_value(kind, tmp_path):
    trainer_for(tmp_path, max_duration="3ba").fit()
    trainer_for(tmp_path, make_logger(kind, tmp_path), Extras()).fit()
    held = assert_holds_the_log(kind, tmp_path, ["train/loss", "late"])
    assert held.steps() == [1, 2, 3, 4, 5, 6] and math.isnan(held.curves["lost"][0][1])
    assert held.curves["odd_ _é_ ../_" if kind == "mlflow" else 'odd, "é" ../%'] == [(5, 1)]


class AppendOnly(TrackerLogger):
    """Like MLflow and W&B, it forgets nothing, and reports the last batch that it was sent."""

    def __init__(self):
        super().__init__(timeout=30)
        self.losses, self.outcomes = [], []

    def _destination(self):
        destination = Destination()
        vars(destination).update(open=self.open, send=self.send, close=self.outcomes.append)
        return destination

    def open(self, start):
        return self.losses[-1][0] if self.losses else 0

    def send(self, rows):
        self.losses += [(row.batch, row.values["train/loss"]) for row in rows]


def test_a_rollback_is_no_failure_and_the_steps_that_it_trains_again_reach_the_tracker(tmp_path):
    policy, tracker = Checkpoints("1ba", rollback=Rollback("1ba", "2ba")), AppendOnly()
    for duration in ("5ba", "6ba"):
        trainer_for(tmp_path, tracker, AskOnce(4), checkpoints=policy, max_duration=duration).fit()
    assert [batch for batch, _ in tracker.losses] == [1, 2, 3, 4, 3, 4, 5, 6]
    assert dict(tracker.losses) == {line["batch"]: line["train/loss"] for line in metrics_lines(tmp_path / "run")}
    assert tracker.outcomes == ["stopped", "finished", "finished"]


def killed_once_step_3_is_delivered(folder):
    def delivered():
        return [json.loads(file.read_text())["delivered"] for file in folder.glob("run/loggers/*.json")]

    def kill(state):
        if state.step == 4:
            while delivered() != [3] * len(KINDS):
                time.sleep(0.05)
            os.kill(os.getpid(), signal.SIGKILL)

    os.environ.pop("WANDB_SERVICE", None)  # Or W&B would keep the run open, in the test process's service.
    loggers = [make_logger(kind, folder) for kind in KINDS]
    trainer_for(folder, *loggers, Watch(Event.BATCH_END, kill), checkpoints=None).fit()


def test_a_kill_before_the_first_checkpoint_still_continues_the_same_run(tmp_path):
    assert outcomes_on(1, killed_once_step_3_is_delivered, tmp_path, timeout=60) == [Died(-signal.SIGKILL)]
    trainer = trainer_for(tmp_path, *(make_logger(kind, tmp_path) for kind in KINDS), checkpoints=None)
    assert trainer.state.step == 0
    trainer.fit()
    for kind in KINDS:
        assert assert_holds_the_log(kind, tmp_path).steps() == [1, 2, 3, 4, 5, 6]


def test_another_experiment_in_the_folder_or_from_its_checkpoint_is_another_run(tmp_path):
    with pytest.raises(ZeroDivisionError):
        trainer_for(tmp_path, make_logger("wandb", tmp_path), fail_in_step(2)).fit()
    trainer_for(tmp_path, make_logger("wandb", tmp_path), seed=1, max_duration="3ba").fit()
    assert [(held.settings["seed"], held.steps()) for held in read("wandb", tmp_path)] == [(0, [1, 2]), (1, [1, 2, 3])]

    fork, start = tmp_path / "fork", Checkpoints(start_from=tmp_path / "run")
    trainer_for(fork, make_logger("wandb", fork), seed=1, checkpoints=start).fit()
    assert read("wandb", fork)[0].steps() == [4, 5, 6]
    assert len({file.name for file in tmp_path.glob("**/offline-run-*/*.wandb")}) == 3


@pytest.mark.parametrize("kind", ["csv", "tensorboard"])
def test_a_file_takes_back_the_line_of_a_stop_as_the_log_does(kind, tmp_path):
    stop = Watch(Event.BATCH_END, lambda state: state.step == 3 and state.request_stop())
    trainer = trainer_for(tmp_path, make_logger(kind, tmp_path), stop, log_interval="2ba")
    trainer.fit()
    assert assert_holds_the_log(kind, tmp_path).steps() == [2, 3]
    trainer.fit()
    assert assert_holds_the_log(kind, tmp_path).steps() == [2, 4, 6]


def test_no_tracker_draws_from_the_generator_that_training_uses(tmp_path):
    def wait_for_the_trackers(state):
        before = random.getstate()
        for logger in loggers:
            logger.close()
        return random.getstate() == before

    loggers, watch = [make_logger(kind, tmp_path) for kind in KINDS], Watch(Event.FIT_START, wait_for_the_trackers)
    watch.name = "Z, after the loggers"
    trainer_for(tmp_path, *loggers, watch).fit()
    assert watch.seen == [True] and all(len(read(kind, tmp_path)) == 1 for kind in ("mlflow", "wandb"))


def test_wandb_takes_the_options_of_its_init(tmp_path):
    trainer_for(tmp_path, WandBLogger(mode="disabled"), max_duration="2ba").fit()
    assert read("wandb", tmp_path) == []
    trainer_for(tmp_path, WandBLogger(id="mine", config={"width": 16})).fit()
    held = assert_holds_the_log("wandb", tmp_path)
    assert held.settings["width"] == 16 and len(list(tmp_path.glob("run/wandb/offline-run-*/run-mine.wandb"))) == 1


def test_rows_that_an_offline_wandb_file_lost_are_sent_again(tmp_path):
    trainer_for(tmp_path, WandBLogger(), max_duration="250ba", checkpoints=None).fit()
    (file,) = tmp_path.glob("run/wandb/offline-run-*/*.wandb")
    os.truncate(file, 2**15 + 1000)
    assert 1 < len(read("wandb", tmp_path)[0].steps()) < 250
    trainer_for(tmp_path, WandBLogger(), max_duration="251ba", checkpoints=None).fit()
    assert read("wandb", tmp_path)[0].steps() == list(range(1, 252))


def log_to_a_file_of_this_process(folder):
    trainer_for(folder, CSVLogger(folder / f"{rank()}.csv")).fit()


def test_only_process_0_writes(tmp_path):
    run_on(2, log_to_a_file_of_this_process, tmp_path)
    assert [file.name for file in tmp_path.glob("*.csv")] == ["0.csv"]


@pytest.mark.parametrize("kind", KINDS[1:])
def test_a_missing_extra_names_the_install_command(kind, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, kind, None)
    with pytest.raises(ConfigError, match=rf'pip install "stretto\[{kind}\]"'):
        make_logger(kind, tmp_path)


def test_bad_arguments_are_refused_before_training():
    for build, message in [
        (CSVLogger, "CSVLogger has nowhere to write"),
        (TensorBoardLogger, "TensorBoardLogger has nowhere to write"),
        (lambda: CSVLogger(3), "path must be a path or a URL"),
        (lambda: CSVLogger(timeout=0), "timeout must be"),
        (lambda: MLflowLogger(7), "experiment must be a string"),
        (lambda: MLflowLogger(tags=["a"]), "tags must be a dict"),
        (lambda: WandBLogger(entiti="me"), "'entiti', which wandb.init lacks"),
        (lambda: WandBLogger(config=torch.ones(1)), "config must be a dict"),
    ]:
        with pytest.raises(ConfigError, match=message):
            make_trainer(callbacks=[build()])
