import multiprocessing
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader, Dataset

from stretto import Checkpoints, Loader
from tests.gpu import GPU
from tests.processes import fork_server
from tests.resume.workload import (
    SOURCES,
    STEPS,
    Augmented,
    assert_resumes_at_every_step,
    logged,
    make_run,
    stop_after,
)
from tests.support import Watch, assert_same_bits, make_trainer, mlp


@pytest.mark.parametrize("source", SOURCES)
def test_restarting_after_every_step_changes_no_bit_and_no_line(tmp_path, source):
    whole, _ = assert_resumes_at_every_step(
        tmp_path, lambda run_dir, stop: make_run(run_dir, stop, train_dataloader=SOURCES[source]())
    )
    assert 0 < whole.state.scaler.skipped_steps < 6 and whole.state.scaler.growths


def test_every_checkpoint_of_a_run_that_never_stopped_leads_to_the_same_end(tmp_path):
    whole = make_run(tmp_path / "whole", log_interval="1ba", checkpoints=Checkpoints(every="1ba", keep=None))
    whole.fit()
    for step in range(1, STEPS):
        killed = shutil.copytree(tmp_path / "whole", tmp_path / str(step))
        for later in sorted((killed / "checkpoints").iterdir())[step:]:
            shutil.rmtree(later)
        resumed = make_run(killed, log_interval="1ba")
        assert resumed.state.step == step
        resumed.fit()
        assert_same_bits(resumed.state.model, whole.state.model)
        assert logged(killed) == logged(tmp_path / "whole")


def test_saving_changes_no_bit(tmp_path):
    saving, plain = make_run(tmp_path, checkpoints=Checkpoints(every="1ba")), make_run(None)
    saving.fit()
    plain.fit()
    assert_same_bits(saving.state.model, plain.state.model)


def _train_until_terminated(run_dir, step, workers):
    multiprocessing.set_start_method("fork", force=True)
    terminate = Watch("batch_end", lambda state: state.step == step and signal.raise_signal(signal.SIGTERM))
    loader = DataLoader(Augmented(), 4, shuffle=True, num_workers=workers, persistent_workers=workers == 2)
    make_run(run_dir, train_dataloader=loader, callbacks=[terminate]).fit()


def test_a_chain_of_new_processes_with_other_numbers_of_workers_ends_on_the_same_bits(tmp_path):
    context = fork_server()
    for step, workers in [(3, 2), (5, 0), (7, 1), (8, 0), (None, 2)]:  # Step 5 ends the first epoch.
        process = context.Process(target=_train_until_terminated, args=(tmp_path / "chain", step, workers))
        process.start()
        process.join()
        assert process.exitcode == (143 if step else 0)
    whole = make_run(tmp_path / "whole")
    whole.fit()
    assert_same_bits(make_run(tmp_path / "chain").state.model, whole.state.model)
    assert logged(tmp_path / "chain") == logged(tmp_path / "whole")


@pytest.mark.parametrize("options", [[], ["--rollbacks"]])
def test_runs_that_are_killed_at_random_end_on_the_same_bits(options):
    script = Path(__file__).parents[2] / "scripts" / "kill_at_random.py"
    done = subprocess.run([sys.executable, script, "--kills", "5", *options], capture_output=True, text=True)
    assert done.returncode == 0 and done.stdout.startswith("5 kills"), done.stderr


class Numbers(Dataset):
    """Notes which indices are read, a batch at a time."""

    def __init__(self, length):
        self.length, self.read = length, []

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        raise AssertionError("read one by one")

    def __getitems__(self, indices):
        self.read += indices
        return torch.zeros(len(indices), 6), torch.zeros(len(indices), dtype=torch.long)


def read_by(run_dir, length, batch_size, stop=None, kind=Loader, **options):
    loader = kind(data := Numbers(length), batch_size, collate_fn=tuple, **options)
    trainer = make_trainer(torch.nn.Linear(6, 2), train_dataloader=loader, run_dir=run_dir, callbacks=stop_after(stop))
    trainer.fit()
    return data.read, trainer.state.step


@pytest.mark.usefixtures("no_fingerprint")
def test_a_run_stopped_in_an_epoch_trains_on_the_rest_of_it(tmp_path):
    assert read_by(tmp_path, 10, 2, stop=2) == ([0, 1, 2, 3], 2)
    assert read_by(tmp_path, 10, 2) == ([4, 5, 6, 7, 8, 9], 5)


@pytest.mark.usefixtures("no_fingerprint")
def test_with_another_batch_size_each_remaining_sample_is_seen_once(tmp_path):
    first, _ = read_by(tmp_path, 24, 4, stop=2, shuffle=True)
    rest, steps = read_by(tmp_path, 24, 5, shuffle=True)
    assert (sorted(first + rest), steps) == (list(range(24)), 6)


@pytest.mark.parametrize("kind", [Loader, DataLoader])
@pytest.mark.usefixtures("no_fingerprint")
def test_resuming_late_in_a_million_samples_reads_none_that_it_skips(tmp_path, kind):
    first, _ = read_by(tmp_path, 10**6, 333_000, stop=3, kind=kind, shuffle=True)
    rest, _ = read_by(tmp_path, 10**6, 333_000, kind=kind, shuffle=True)
    assert (len(first), len(rest), len({*first, *rest})) == (999_000, 1000, 10**6)


@pytest.mark.cuda
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_a_cuda_run_resumes_exactly(tmp_path, precision):
    assert_resumes_at_every_step(
        tmp_path, lambda run_dir, stop: make_run(run_dir, stop, device=GPU, precision=precision)
    )


@pytest.mark.cuda
@pytest.mark.parametrize(("first", "second"), [(GPU, "cpu"), ("cpu", GPU)])
def test_a_run_moves_between_devices(tmp_path, first, second):
    def fitted(run_dir, stop, device):  # No dropout, which draws differently on each.
        trainer = make_run(run_dir, stop, model=mlp(), device=device, precision="fp32")
        trainer.fit()
        return trainer.state.model.state_dict()

    fitted(tmp_path, 3, first)
    torch.testing.assert_close(fitted(tmp_path, None, second), fitted(None, None, second), atol=1e-4, rtol=0)
