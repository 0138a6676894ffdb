from tests.diagnosis.test_diagnose import contents


def test_diagnose_starts_afresh_or_from_a_checkpoint_and_writes_nothing(command, run_file, tmp_path):
    changes = [f"run_dir={tmp_path / 'run'}", "checkpoints={every: 2ba, keep: 2}", "log_interval=1ba", "stall=1h"]
    assert command("train", run_file, *changes)[0] == 0
    before = contents(tmp_path)
    for step, start in ((2, "from step 0"), (5, "from the checkpoint of step 4")):
        status, out, _ = command("diagnose", run_file, *changes, "--step", step)
        assert status == 0 and start in out and "matches the log exactly" in out and "  index " in out
    assert contents(tmp_path) == before

    status, _, error = command("diagnose", run_file, *changes, "--step", 7)
    assert status == 2 and "ends after step 6" in error
