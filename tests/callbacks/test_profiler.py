import json

import pytest
import torch

from stretto import ConfigError
from stretto.algorithms import SAM
from stretto.callbacks import Profiler
from tests.gpu import GPU, needs_real_gpu
from tests.support import Watch, assert_same_bits, batches, make_trainer, mlp

STEP = [
    *["BATCH_START: data", "AFTER_DATALOADER", "BEFORE_FORWARD: forward", "AFTER_FORWARD", "BEFORE_LOSS: loss"],
    *["AFTER_LOSS", "BEFORE_BACKWARD: backward", "AFTER_BACKWARD", "BEFORE_STEP: update", "AFTER_STEP", "BATCH_END"],
]


def spans(path, category="user_annotation"):
    found = [each for each in json.loads(path.read_text())["traceEvents"] if each.get("cat") == category]
    return sorted(found, key=lambda each: (each["ts"], -each["dur"]))


def names(path):
    return [each["name"] for each in spans(path)]


def test_the_trace_labels_each_event_around_its_work_and_changes_no_weight(tmp_path):
    model, twin = mlp(dropout=0.5), mlp(dropout=0.5)
    arguments = {"max_duration": "2ep", "eval_dataloader": batches(1), "algorithms": SAM()}
    make_trainer(model, callbacks=Profiler(start="24sp", length="0.25dur"), run_dir=tmp_path, **arguments).fit()
    make_trainer(twin, **arguments).fit()
    assert_same_bits(model, twin)

    (path,) = (tmp_path / "traces").iterdir()
    between = ["EPOCH_END", "EVAL_START", "EVAL_BATCH_END", "EVAL_END", "EPOCH_START"]
    assert (path.name, names(path)) == ("step4-rank0.json", ["step 4", *STEP, *between, "step 5", *STEP])
    forward = next(each for each in spans(path) if each["name"] == "BEFORE_FORWARD: forward")
    inside = [each["name"] for each in spans(path, "cpu_op") if 0 <= each["ts"] - forward["ts"] <= forward["dur"]]
    assert inside.count("aten::linear") == 2 and "aten::cross_entropy_loss" not in inside


def test_a_failure_ends_the_trace_and_keeps_it(tmp_path):
    failure = Watch("after_loss", lambda state: 1 / (state.step - 1))
    with pytest.raises(ZeroDivisionError):
        make_trainer(callbacks=[Profiler(tmp_path, start="1ba", record_shapes=True), failure]).fit()
    assert not torch.autograd._profiler_enabled()
    assert names(tmp_path / "step2-rank0.json") == ["step 2", *STEP[:6]]


def test_a_resume_takes_another_trace_only_for_another_start(tmp_path):
    for duration, start in (("2ba", "1ba"), ("4ba", "1ba"), ("6ba", "5ba")):
        make_trainer(callbacks=Profiler(start=start), run_dir=tmp_path, max_duration=duration).fit()
    assert sorted(path.name for path in (tmp_path / "traces").iterdir()) == ["step2-rank0.json", "step6-rank0.json"]


def test_a_run_that_ends_before_the_start_warns(tmp_path):
    with pytest.warns(UserWarning, match='before Profiler\'s start="5ba"'):
        make_trainer(callbacks=Profiler(tmp_path)).fit()


def test_bad_arguments_are_refused(tmp_path):
    for arguments in ({"folder": "s3://bucket/traces"}, {"length": 3}, {"shapes": True}):
        with pytest.raises(ConfigError, match=next(iter(arguments))):
            Profiler(**arguments)
    (tmp_path / "file").touch()
    with pytest.raises(ConfigError, match="can't be made"):
        make_trainer(callbacks=Profiler(tmp_path / "file")).fit()


@pytest.mark.cuda
@needs_real_gpu("a trace of its kernels")
def test_a_cuda_trace_holds_kernels(tmp_path):
    make_trainer(callbacks=Profiler(tmp_path, start="1ba"), device=GPU).fit()
    assert spans(tmp_path / "step2-rank0.json", "kernel")


def test_an_earlier_trace_of_the_same_step_is_kept(tmp_path):
    (tmp_path / "step2-rank0.json").write_text("earlier")
    make_trainer(callbacks=Profiler(tmp_path, start="1ba", length="1ba")).fit()
    assert (tmp_path / "step2-rank0.json").read_text() == "earlier"
    assert names(tmp_path / "step2-rank0.1.json") == ["step 2", *STEP]
