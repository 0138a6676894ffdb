"""After any write has failed, calling `fit` again ends as an unbroken run does."""

import errno
import io
import json
import threading

import pytest
import torch
from safetensors.torch import load_file

from stretto import Callback, CheckpointError, Checkpoints, Rollback, StrettoError
from stretto.reporting import files
from stretto.storage import Place
from tests.checkpoint.runs import after_step, make_run, saved_steps, wait_for_saves
from tests.support import assert_same_bits, make_trainer, metrics_lines, mlp, weights


class Writes:
    """Counts the writes whose path holds `within`, and fails the one of that number."""

    def __init__(self, patch, fail_at=None, within=""):
        self.paths, self._fail_at, self._within, self._lock = [], fail_at, within, threading.Lock()
        create, sync, attempt = Place.create, Place.sync, self._attempt

        class Log(io.FileIO):
            def write(self, data):
                half = super().write(data[: len(data) // 2])
                attempt(self.name)
                return half + super().write(data[half:])

        patch.setattr(Place, "create", lambda place, chunks: (attempt(place.path), create(place, chunks))[1])
        patch.setattr(Place, "sync", lambda place: (attempt(place.path), sync(place))[1])
        patch.setattr(files, "open", lambda path, mode: Log(path, "a+"), raising=False)

    def _attempt(self, path):
        if self._within in str(path):
            with self._lock:
                self.paths.append(path)
                if len(self.paths) - 1 == self._fail_at:
                    raise OSError(errno.ENOSPC, "No space left on device")


def score(model, state, logger):
    logger.log_table("answers", [{"step": state.step}])
    return {2: 0.1, 4: 0.5, 5: 0.7}[state.step]


class FirstTable(Callback):
    def batch_end(self, state, logger):
        if state.step == 1:
            logger.log_table("first", [{"step": 1}])


def evaluated_run(run_dir):
    """Step 2 is the best, step 3 a milestone, and step 5 the last. Step 1 logs a table that waits for its line."""
    policy = Checkpoints(keep=1, keep_every="3ba", best="eval/score", mode="min")
    options = {
        "evaluators": {"score": score},
        "eval_interval": "2ba",
        "log_interval": "3ba",
        "callbacks": [FirstTable()],
    }
    return make_run(run_dir, 5, checkpoints=policy, **options)


def rolled_back_run(run_dir):
    def ask(state):
        if state.step == 2 and not list(run_dir.glob("rollbacks/*/rollback.json")):
            state.request_rollback()

    policy = Checkpoints("2ba", keep_every="2ba", rollback=Rollback("1ba", "1ba", "9ba"))
    return make_run(run_dir, 3, checkpoints=policy, callbacks=[after_step(2, ask)])


def outcome(run_dir, trainer):
    """All that the run leaves, but for its times."""
    checkpoints = sorted((run_dir / "checkpoints").iterdir())
    records = {
        "checkpoints": [(path.name, (path / "milestone.json").exists()) for path in checkpoints],
        "lines": [line | {"seconds": 0} for line in metrics_lines(run_dir)],
        "media": {str(path.relative_to(run_dir)): path.read_bytes() for path in run_dir.glob("media/*/*")},
        "rollbacks": [json.loads(path.read_text())["to"] for path in sorted(run_dir.glob("rollbacks/*/rollback.json"))],
        "status": json.loads((run_dir / "run.json").read_text())["status"],
    }
    stored = {path.name: load_file(path / "weights-00000.safetensors") for path in checkpoints}
    return records, stored | {"model": weights(trainer.state.model)}


@pytest.mark.parametrize("same_trainer", [True, False], ids=["the same Trainer", "a new Trainer"])
@pytest.mark.parametrize(("build", "counts"), [(evaluated_run, (3, 4, 0)), (rolled_back_run, (3, 0, 1))])
@pytest.mark.slow
def test_a_second_fit_ends_as_an_unbroken_run_whichever_write_failed(
    tmp_path, monkeypatch, build, counts, same_trainer
):
    with monkeypatch.context() as patch:
        whole = Writes(patch)
        (trainer := build(tmp_path / "whole")).fit()
    records, tensors = outcome(tmp_path / "whole", trainer)
    assert tuple(len(records[kind]) for kind in ("checkpoints", "media", "rollbacks")) == counts

    for number, path in enumerate(whole.paths):
        trainer = build(run_dir := tmp_path / str(number))
        with monkeypatch.context() as patch, pytest.raises(StrettoError, match="No space left"):
            Writes(patch, number)
            trainer.fit()
        trainer = trainer if same_trainer else build(run_dir)
        trainer.fit()
        found, found_tensors = outcome(run_dir, trainer)
        assert found == records, path
        assert_same_bits(found_tensors, tensors)


def fail_once(trainer, monkeypatch, within):
    with monkeypatch.context() as patch, pytest.raises(CheckpointError, match="disk is full"):
        Writes(patch, 0, within)
        trainer.fit()


def test_a_save_is_kept_for_as_long_as_the_disk_stays_full(tmp_path, monkeypatch):
    trainer = evaluated_run(tmp_path)
    for _ in range(3):
        fail_once(trainer, monkeypatch, "02/weights")
    trainer.fit()
    assert saved_steps(tmp_path) == [2, 3, 5]


def test_no_other_checkpoint_passes_for_a_best_that_could_not_be_written(tmp_path, monkeypatch):
    policy = Checkpoints(best="eval/score", mode="max")
    trainer = make_run(tmp_path, 4, checkpoints=policy, evaluators={"score": score}, eval_interval="2ba")
    fail_once(trainer, monkeypatch, "04/weights")
    with pytest.raises(CheckpointError, match="best checkpoint, of step 4, could not be written"):
        trainer.export(tmp_path / "best.safetensors", best=True)


def test_a_request_to_stop_outlasts_a_failed_write(tmp_path, monkeypatch):
    trainer = make_run(tmp_path, callbacks=[after_step(3, lambda state: state.request_stop())])
    fail_once(trainer, monkeypatch, "03/weights")
    assert (trainer.fit().batch, saved_steps(tmp_path)) == (3, [2, 3])
    assert trainer.fit().batch == 6


def test_a_failed_save_is_not_written_without_its_frozen_parameters(tmp_path, monkeypatch):
    (model := mlp()).register_parameter("base", torch.nn.Parameter(torch.zeros(2**15), requires_grad=False))
    trainer = make_trainer(model, run_dir=tmp_path, max_duration="4ba", checkpoints=Checkpoints("2ba"))
    fail_once(trainer, monkeypatch, "04/weights")
    next(tmp_path.glob("checkpoints/frozen-*")).unlink()
    with pytest.raises(CheckpointError, match="step 4 can no longer be written"):
        trainer.fit()
    trainer.fit()
    assert make_trainer(model, run_dir=tmp_path, max_duration="4ba").state.step == 4


def test_the_lines_that_an_outage_kept_from_a_remote_log_are_sent_by_the_next_fit(tmp_path, monkeypatch):
    def refuse(place, data):
        raise OSError("The store is down.")

    def go_down(state):
        wait_for_saves()
        monkeypatch.setattr(Place, "create", refuse)
        monkeypatch.setattr(Place, "replace", refuse)

    trainer = make_run(url := f"memory://{tmp_path}", callbacks=[after_step(3, go_down)])
    with pytest.raises(CheckpointError, match="store is down"):
        trainer.fit()
    monkeypatch.undo()
    trainer.fit()
    log = (Place.of(url, "run_dir") / "metrics.jsonl").read()
    assert [json.loads(line)["batch"] for line in log.splitlines()] == list(range(1, 7))
