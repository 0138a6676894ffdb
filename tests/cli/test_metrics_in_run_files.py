from tests.support import metrics_lines


def test_a_run_file_takes_training_metrics_and_an_evaluation_limit(run_file, command, tmp_path):
    def last_line(name, *overrides):
        status, _, errors = command("train", run_file, f"run_dir={tmp_path / name}", *overrides)
        assert status == 0, errors
        return metrics_lines(tmp_path / name)[-1]

    whole, limited = last_line("whole"), last_line("limited", "train_metrics.hits=project.accuracy", "eval_limit=1ba")
    assert 0 < limited["train/hits"] <= 1
    assert limited["train/loss"] == whole["train/loss"]
    assert limited["eval/loss"] != whole["eval/loss"]
