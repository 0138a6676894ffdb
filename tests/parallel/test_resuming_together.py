import io
import json
import shutil
from collections import Counter
from contextlib import redirect_stderr, redirect_stdout

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch.utils.data import Dataset, TensorDataset

from stretto import Callback, CheckpointError, Checkpoints, Event, Loader
from stretto.schedules import Cosine
from tests.parallel.workloads import (
    Tagger,
    assert_close,
    by_hand,
    each_strategy,
    fitted,
    in_batches,
    marked,
    scale_trainer,
    sentences,
    sgd,
    token_loss,
    w_of,
)
from tests.processes import outcomes_on, rank, run_on
from tests.support import Watch, assert_same_bits, make_trainer, metrics_lines, mlp, samples


class StopAt(Callback):
    def __init__(self, step):
        self.step = step

    def batch_end(self, state, logger):
        if state.step == self.step:
            state.request_stop()


def add_noise(sample):
    return sample[0] + 0.1 * torch.randn(6), sample[1]


def train_with_randomness(parallel, folder, stop, precision):
    trainer = make_trainer(
        mlp(dropout=0.3, batch_norm=True),
        train_dataloader=Loader(TensorDataset(*samples(31)), 9, shuffle=True, transform=add_noise),
        eval_dataloader=Loader(TensorDataset(*samples(5)), 4),
        schedulers=Cosine(warmup="2ba"),
        max_duration="3ep",
        log_interval="2ba",
        callbacks=StopAt(stop),
        precision=precision,
        parallel=parallel,
        run_dir=folder,
    )
    return fitted(trainer)


@pytest.mark.parametrize(("parallel", "precision"), [("ddp", "fp32"), ("fsdp", "fp16")])
def test_a_resume_on_as_many_processes_is_bit_identical(parallel, precision, tmp_path):
    unbroken = run_on(2, train_with_randomness, parallel, tmp_path / "unbroken", None, precision)
    for stop in (3, 4, 7, None):  # Step 4 ends an epoch.
        resumed = run_on(2, train_with_randomness, parallel, tmp_path / "resumed", stop, precision)
    assert_same_bits(resumed, unbroken)
    logs = [[line | {"seconds": 0} for line in metrics_lines(tmp_path / name)] for name in ("unbroken", "resumed")]
    assert logs[0] == logs[1]


def samples_seen(parallel, folder, stop, size, shuffle):
    seen = Watch(Event.AFTER_DATALOADER, lambda state: state.batch[0].int().tolist())
    data = Loader(TensorDataset(*marked(*range(24))), size, shuffle=shuffle)
    scale_trainer(parallel, data, callbacks=[seen, StopAt(stop)], run_dir=folder).fit()
    return [index for batch in seen.seen for index in batch]


def test_a_second_process_shares_out_the_rest_of_the_epoch(tmp_path):
    assert samples_seen("ddp", tmp_path, 2, 4, False) == list(range(8))
    first, second = run_on(2, samples_seen, "ddp", tmp_path, None, 4, False)
    assert sorted(first + second) == list(range(8, 24))


@each_strategy
def test_from_one_to_two_to_three_processes_each_sample_is_seen_once(parallel, tmp_path):
    shares = [samples_seen(parallel, tmp_path, 1, 4, True)]
    shares += run_on(2, samples_seen, parallel, tmp_path, 3, 5, True)
    shares += run_on(3, samples_seen, parallel, tmp_path, None, 4, True)
    assert all(shares)
    assert Counter(index for share in shares for index in share) == Counter(range(24))


def adamw(model):
    return torch.optim.AdamW(model.parameters(), lr=0.01)


def train_tagger(parallel, folder, stop=None, optimizer=adamw, **arguments):
    arguments |= {"loss": token_loss, "optimizers": optimizer, "train_dataloader": Loader(sentences(15), 7)}
    stopping = StopAt(stop)
    return fitted(
        make_trainer(Tagger(), max_duration="3ep", callbacks=stopping, parallel=parallel, run_dir=folder, **arguments)
    )


@pytest.mark.parametrize(
    ("optimizer", "stages"),
    [
        (adamw, [(1, "auto", 1), (2, "fsdp", 2), (3, "fsdp", 4), (2, "ddp", 5), (3, "fsdp", 7), (1, "auto", None)]),
        (sgd, [(1, "auto", 1), (2, "fsdp", 2), (1, "auto", None)]),
    ],
)
def test_a_run_moves_between_ddp_fsdp_and_one_process(optimizer, stages, tmp_path):
    for count, parallel, stop in stages:
        weights = run_on(count, train_tagger, parallel, tmp_path, stop, optimizer)[0]
    assert_close(weights, by_hand(Tagger(), in_batches(sentences(15), 7) * 3, optimizer=optimizer)[0])


def test_each_process_saves_only_its_own_rows(tmp_path):
    run_on(2, train_tagger, "fsdp", tmp_path)
    shards = [load_file(path) for path in sorted(tmp_path.glob("checkpoints/*/weights-*"))]
    assert [len(shard["blocks.0.0.weight"]) for shard in shards] == [6, 5]


def test_a_damaged_shard_sends_every_process_back_to_the_same_checkpoint(tmp_path):
    unbroken = run_on(2, train_tagger, "fsdp", None)
    for stop in (2, 4):
        run_on(2, train_tagger, "fsdp", tmp_path, stop)
    newest = max(tmp_path.glob("checkpoints/*/weights-00001.safetensors"))
    newest.write_bytes(newest.read_bytes()[:-4] + b"oops")
    assert_same_bits(run_on(2, train_tagger, "fsdp", tmp_path), unbroken)


def export_and_reload(parallel, folder):
    trainer = make_trainer(Tagger(), loss=token_loss, train_dataloader=Loader(sentences(), 7), parallel=parallel)
    weights = fitted(trainer)
    trainer.export(folder / "model.safetensors")
    exported = load_file(folder / "model.safetensors")  # It is there for all by the time that export returns.
    start = Checkpoints(weights_from=folder / "model.safetensors")
    reloaded = make_trainer(Tagger(seed=1), checkpoints=start, parallel=parallel).snapshot().weights
    return weights, {name: tensor.clone() for name, tensor in exported.items()}, reloaded


@each_strategy
def test_an_export_holds_ordinary_whole_weights(parallel, tmp_path):
    expected, _ = by_hand(Tagger(), in_batches(sentences(), 7), optimizer=adamw)
    assert_close(run_on(3, export_and_reload, parallel, tmp_path), [(expected,) * 3] * 3)
    Tagger().load_state_dict(load_file(tmp_path / "model.safetensors"), strict=True)


def train_wrapped(folder):
    trainer = make_trainer(torch.nn.parallel.DistributedDataParallel(mlp()), run_dir=folder)
    return fitted(trainer)


def test_a_model_in_torchs_ddp_wrapper_is_saved_under_its_plain_names(tmp_path):
    weights, _ = run_on(2, train_wrapped, tmp_path)
    assert weights.keys() == mlp().state_dict().keys()
    assert_same_bits(make_trainer(checkpoints=Checkpoints(weights_from=tmp_path)).snapshot().weights, weights)


def train_on_own_lists(parallel, folder, stop):
    data = [[marked(1), marked(2), marked(8)], [marked(3)]][rank()]
    trainer = scale_trainer(parallel, data, callbacks=StopAt(stop), run_dir=folder)
    trainer.fit()
    return w_of(trainer)


@each_strategy
def test_iterables_resume_each_at_its_own_place_but_only_on_as_many_processes(parallel, tmp_path):
    run_on(2, train_on_own_lists, parallel, tmp_path / "run", 2)
    shutil.copytree(tmp_path / "run", tmp_path / "copy")
    assert run_on(2, train_on_own_lists, parallel, tmp_path / "run", None) == [-(2 + 2 + 8)] * 2
    with pytest.raises(CheckpointError, match="can't be shared out"):
        train_on_own_lists(parallel, tmp_path / "copy", None)


class Draws(Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return torch.tensor(0.0), torch.tensor(1.0), np.random.randint(2**62)


def draws(folder, stop):
    seen = Watch(Event.AFTER_DATALOADER, lambda state: state.batch[2].tolist())
    data = Loader(Draws(), 4, num_workers=2)
    scale_trainer("ddp", data, max_duration="2ep", callbacks=[seen, StopAt(stop)], run_dir=folder).fit()
    return [draw for batch in seen.seen for draw in batch]


def test_numpy_draws_differ_across_processes_workers_and_epochs_and_a_resume_repeats_them(tmp_path):
    unbroken = run_on(2, draws, None, None)
    assert len({*unbroken[0], *unbroken[1]}) == 16
    before, after = (run_on(2, draws, tmp_path, stop) for stop in (1, None))
    assert [early + late for early, late in zip(before, after, strict=True)] == unbroken


def train_aloud(folder):
    make_trainer(run_dir=folder, progress=True, log_interval="1ba").fit()


def test_only_one_process_writes_the_log_and_shows_progress(tmp_path):
    shown = run_on(3, shown_by, train_aloud, tmp_path)
    assert "3 processes" in shown[0]
    assert shown[1:] == ["", ""]
    assert [line["batch"] for line in metrics_lines(tmp_path)] == [1, 2, 3, 4]
    assert json.loads((tmp_path / "run.json").read_text())["status"] == "finished"
    assert {path.name for path in tmp_path.iterdir()} == {".lock", "checkpoints", "metrics.jsonl", "run.json"}


def shown_by(function, *arguments):
    with redirect_stdout(text := io.StringIO()), redirect_stderr(text):
        function(*arguments)
    return text.getvalue()


def resume_with_another_optimizer(folder):
    return make_trainer(optimizers=sgd, run_dir=folder)


def test_a_refused_resume_is_refused_everywhere(tmp_path):
    make_trainer(run_dir=tmp_path).fit()
    assert [type(each) for each in outcomes_on(2, resume_with_another_optimizer, tmp_path)] == [CheckpointError] * 2
