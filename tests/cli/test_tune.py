import itertools

import pytest

from stretto.tuning import timing

QUICK = "--rounds", 6, "--skip", "compile", "--skip", "bf16"


@pytest.fixture(autouse=True)
def steps_take_a_second_or_half_on_onednn(monkeypatch):
    ticks, real = itertools.count(), timing.TimedRun.step_seconds

    def step_seconds(run, steps):
        real(run, steps)
        return 0.5 if any(each.name == "OneDNNLinear" for each in run._trainer.state.algorithms) else 1.0

    monkeypatch.setattr(timing, "perf_counter", lambda: next(ticks))
    monkeypatch.setattr(timing.TimedRun, "step_seconds", step_seconds)


def test_tune_writes_nothing_and_prints_lines_that_a_run_file_takes(command, run_file, tmp_path):
    before = set(tmp_path.rglob("*"))
    status, out, _ = command("tune", run_file, "run_dir=runs/a", *QUICK)
    assert status == 0 and "takes 0.50 of" in out and set(tmp_path.rglob("*")) == before

    lines = "".join(line[4:] + "\n" for line in out.partition("In a run file:\n")[2].splitlines())
    run_file.write_text(run_file.read_text().replace("algorithms:\n", lines))
    status, out, _ = command("tune", run_file, *QUICK)
    assert status == 0 and "nothing to add" in out and "OneDNNLinear" not in out


def test_an_optimizer_that_refers_to_the_model_trains_each_trials_own_copy(command, run_file):
    status, out, _ = command("tune", run_file, "optimizers.params={_ref_: model.parameters()}", *QUICK)
    assert status == 0 and "0.00%  faster" in out


def test_an_unknown_option_is_refused(command, run_file):
    status, _, error = command("tune", run_file, "--skip", "bf17")
    assert status == 2 and "no option 'bf17'" in error
