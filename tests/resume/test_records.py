import signal
from functools import wraps

import pytest

from stretto import Checkpoints
from stretto.cli import gpt, main
from tests.checkpoint.runs import after_step, facts, saved_steps
from tests.resume.workload import logged, make_run
from tests.support import Watch


def crash(run_dir, step, **arguments):
    with pytest.raises(ZeroDivisionError):
        make_run(run_dir, callbacks=[after_step(step, lambda state: 1 / 0)], **arguments).fit()


@pytest.mark.parametrize("log_interval", ["1ba", "3ba"])
@pytest.mark.parametrize("tail", [b"", b'{"batch": 8, "epo', b"\0" * 5000], ids=["whole", "torn", "zeros"])
def test_the_log_rewinds_to_the_checkpoint(tmp_path, log_interval, tail):
    make_run(tmp_path / "whole", log_interval=log_interval).fit()
    crash(tmp_path, 7, log_interval=log_interval, checkpoints=Checkpoints(every="4ba"))
    assert (saved_steps(tmp_path), logged(tmp_path)[-1]["batch"]) == ([4], 7)
    with (tmp_path / "metrics.jsonl").open("ab") as file:
        file.write(tail)
    make_run(tmp_path, log_interval=log_interval).fit()
    assert logged(tmp_path) == logged(tmp_path / "whole")


def test_a_run_that_never_saved_begins_its_log_again(tmp_path):
    crash(tmp_path, 4, log_interval="1ba")
    make_run(tmp_path, log_interval="1ba").fit()
    assert [line["batch"] for line in logged(tmp_path)] == list(range(1, 11))


@pytest.mark.parametrize(("cut", "kept"), [(5, [1, 2, 3]), (10**6, []), (None, [])], ids=["torn", "empty", "deleted"])
def test_a_log_that_has_lost_its_end_keeps_its_whole_lines(tmp_path, cut, kept):
    make_run(tmp_path, stop=4, log_interval="1ba").fit()
    log = tmp_path / "metrics.jsonl"
    log.write_bytes(log.read_bytes()[:-cut]) if cut else log.unlink()
    with pytest.warns(RuntimeWarning, match="metrics.jsonl' had .* bytes at step 4, and only"):
        make_run(tmp_path, log_interval="1ba").fit()
    assert [line["batch"] for line in logged(tmp_path)] == [*kept, 5, 6, 7, 8, 9, 10]


def test_the_facts_tell_each_resume_and_why_the_run_ended(tmp_path):
    def ending():
        return facts(tmp_path)["status"], facts(tmp_path)["reason"]

    make_run(tmp_path, callbacks=[after_step(2, lambda state: state.request_stop("enough"))]).fit()
    assert ending() == ("stopped", "enough")
    crash(tmp_path, 4)
    assert ending() == ("failed", "ZeroDivisionError: division by zero")
    make_run(tmp_path, stop=6).fit()
    make_run(tmp_path).fit()
    assert ending() == ("finished", "max_duration")
    assert [resume["batch"] for resume in facts(tmp_path)["resumes"]] == [2, 2, 6]


def test_intervals_and_seconds_carry_on_across_a_resume(tmp_path):
    arguments = {"eval_interval": "14sp", "checkpoints": Checkpoints(every="3ba", keep=None)}
    evaluations = Watch("eval_end", lambda state: state.step)
    stopped = make_run(tmp_path, stop=5, callbacks=[evaluations], **arguments).fit()
    request = after_step(7, lambda state: state.request_checkpoint())
    resumed = make_run(tmp_path, callbacks=[evaluations, request], **arguments)
    assert resumed.state.timestamp == stopped
    assert resumed.fit().total_wct > stopped.total_wct
    assert (evaluations.seen, saved_steps(tmp_path)) == ([4, 8, 10], [3, 5, 6, 7, 9, 10])


@pytest.mark.usefixtures("no_fingerprint")
def test_the_demo_resumes(tmp_path, monkeypatch, capsys):
    def demo(run_dir):
        with pytest.raises(SystemExit) as stopped:
            main(["demo", str(text), "--max-duration", "4ba", "--run-dir", str(tmp_path / run_dir)])
        return stopped.value.code, capsys.readouterr().out.partition("Sample:")[2]

    def terminated(outputs, targets):
        signal.raise_signal(signal.SIGTERM)
        return loss(outputs, targets)

    (text := tmp_path / "fable.txt").write_text("the quick brown fox jumps over the lazy dog\n" * 40)
    monkeypatch.setattr("stretto.cli.demo._SAMPLE_LENGTH", 20)
    whole, loss = demo("whole"), gpt.next_token_loss
    with monkeypatch.context() as patch:
        patch.setattr(gpt, "next_token_loss", wraps(loss)(terminated))
        assert [demo("broken"), demo("broken")] == [(143, "")] * 2
    assert saved_steps(tmp_path / "broken") == [1, 2]
    assert demo("broken") == demo("broken") == whole and "Validation loss" in whole[1]
    assert logged(tmp_path / "broken") == logged(tmp_path / "whole")
