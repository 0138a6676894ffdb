"""TokenFiles, Packed, Mixture and long shuffles."""

import pickle
import random
from itertools import islice

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

from stretto import BatchSpec, CheckpointError, Checkpoints, ConfigError, DataError, Event, Loader
from stretto.checkpoint.migrate import migrate_position
from stretto.core.seeding import derive_seed
from stretto.data import Mixture, Packed, TokenFiles, open_feed, order
from stretto.data.order import Shuffle
from stretto.data.workers import ReadingWorkers
from stretto.schedules import Constant, Linear, MultiStep, Step
from tests.processes import run_on
from tests.resume.workload import stop_after
from tests.support import Watch, batches, make_trainer, metrics_lines


@pytest.mark.parametrize("pairs", [True, False])
def test_token_files_give_rows_that_cross_no_file(tmp_path, pairs):
    np.arange(60000, 60008, dtype="uint16").tofile(tmp_path / "a.bin")
    (tmp_path / "b.bin").touch()
    np.save(tmp_path / "c.npy", np.arange(70000, 70009, dtype="int32"))
    dataset = TokenFiles(tmp_path / "*", 4, pairs=pairs)
    (batch,) = Loader(dataset, 8)
    rows = torch.tensor([60000, *[60004] * (not pairs), 70000, 70004])[:, None] + torch.arange(4)
    torch.testing.assert_close(batch, [rows, rows + 1] if pairs else {"input_ids": rows, "labels": rows})
    torch.testing.assert_close(pickle.loads(pickle.dumps(dataset))[-1], list(dataset)[-1])


def test_bad_token_files_are_refused(tmp_path):
    (odd := tmp_path / "odd.bin").write_bytes(bytes(9))
    np.save(square := tmp_path / "square.npy", np.zeros((4, 4), int))
    for arguments, message in [
        ((odd, 2), "no whole number"),
        ((odd, 9, "uint8"), "needs 10 tokens"),
        ((odd, 2, "float32"), "integer type"),
        ((square, 2), "flat array"),
        ((tmp_path, 2), "folder"),
        ((tmp_path / "*.tok", 2), "no local file"),
    ]:
        with pytest.raises((ConfigError, DataError), match=message):
            TokenFiles(*arguments)


def test_packing_keeps_every_document_whole_and_cuts_only_the_long():
    draw = random.Random(0)
    documents = [[number + 1] * draw.randint(0, 16) for number in range(200)] + [list(range(300, 340))]
    found = []
    for row in Packed(iter(documents), 16):
        starts = (row["position_ids"] == 0).nonzero().flatten()
        found += [each.tolist() for each in row["input_ids"].tensor_split(starts[1:]) if each[0]]
        assert torch.equal(row["labels"] == -100, (row["position_ids"] == 0) | (row["input_ids"] == 0))
    pieces = [documents[-1][start : start + 16] for start in (0, 16, 32)]
    assert sorted(found) == sorted([*filter(None, documents[:-1]), *pieces])
    padded = {"input_ids": [9, 1, 2, 3], "labels": [9, 1, -100, 3], "attention_mask": [0, 1, 1, 1]}
    assert Packed([padded], 3)[0]["labels"].tolist() == [-100, -100, 3]
    with pytest.raises(DataError, match="Tokenize"):
        Packed(["some text"], 4)


@pytest.mark.parametrize("mask", ["completion_mask", "assistant_masks"])
def test_packing_trains_only_on_what_a_mask_leaves(mask):
    document = {"input_ids": np.arange(5, 9, dtype="uint16"), mask: [0, 0, 1, 1]}
    assert Packed([document], 4)[0]["labels"].tolist() == [-100, -100, 7, 8]
    with pytest.raises(DataError, match=mask):
        Packed([document | {mask: [1]}], 4)


def test_packed_rows_keep_their_positions_beside_token_files_whichever_comes_first(tmp_path):
    np.arange(1, 6, dtype="uint16").tofile(path := tmp_path / "a.bin")
    for name in "az":
        sources, weights = {"m": Packed([[7, 8], [5, 6]], 4), name: TokenFiles(path, 4, pairs=False)}, {"m": 1, name: 1}
        batch = next(iter(Loader(Mixture(sources, weights), 2)))
        assert batch["position_ids"][batch["input_ids"][:, 0].argsort()].tolist() == [[0, 1, 2, 3], [0, 1, 0, 1]]
        with pytest.raises(DataError, match="pairs=False"):
            next(iter(Loader(Mixture(sources | {name: TokenFiles(path, 4)}, weights), 2)))


def source(number, length):
    inputs = torch.zeros(length, 6)
    inputs[:, 0], inputs[:, 1] = number, torch.arange(length)
    return TensorDataset(inputs, torch.arange(length) % 3)


def mixed(weight=None, size=8, workers=0, lengths=(7, 11)):
    sources = {"a": source(0, lengths[0]), "b": source(1, lengths[1])}
    return Loader(Mixture(sources, {"a": 1, "b": weight or Linear(0, 4)}), size, num_workers=workers)


def drawn(loader, stop=None, **arguments):
    """The source and the row of each sample that is trained on."""
    seen = Watch(Event.AFTER_DATALOADER, lambda state: state.inputs[:, :2].long().tolist())
    arguments = {"max_duration": "12ba", **arguments}
    make_trainer(train_dataloader=loader, callbacks=[seen, stop_after(stop)], **arguments).fit()
    return [tuple(sample) for batch in seen.seen for sample in batch]


def assert_whole_epochs(samples):
    for number, length in enumerate((7, 11)):
        rows = [row for each, row in samples if each == number]
        epochs = [rows[start : start + length] for start in range(0, len(rows) - length + 1, length)]
        assert all(sorted(epoch) == list(range(length)) for epoch in epochs) and epochs[0] != epochs[1]


def assert_shares(samples, weights):
    share = np.cumsum([weight / (1 + weight) for weight in weights])
    assert np.abs(np.cumsum([number for number, _ in samples]) - share).max() < 1


@pytest.mark.parametrize("sources", [2, 5, 30])
def test_every_source_has_its_share_after_any_number_of_samples(sources):
    weights = np.random.default_rng(0).lognormal(0, 2, sources) * (np.arange(sources) != 1)
    mixture = Mixture({str(n): [n] * 3 for n in range(sources)}, {str(n): each for n, each in enumerate(weights)})
    numbers = torch.cat(list(islice(Loader(mixture, 50), 40))).numpy()
    shares = np.arange(1, 2001)[:, None] * weights / weights.sum()
    assert np.abs(np.eye(sources)[numbers].cumsum(0) - shares).max() <= 1 and 1 not in numbers


def test_shares_hold_while_sources_drop_out_one_by_one():
    weights = {str(n): MultiStep([f"{n + 1}ba"], gamma=0) for n in range(20)}
    samples = drawn(Loader(Mixture({name: source(int(name), 3) for name in weights}, weights), 7), max_duration="20ba")
    shares = np.repeat([(np.arange(20) >= step) / (20 - step) for step in range(20)], 7, axis=0)
    assert np.abs((np.eye(20)[[number for number, _ in samples]] - shares).cumsum(0)).max() < 2


def test_weights_follow_the_clock_and_resume_exactly_with_any_workers(tmp_path, monkeypatch):
    whole = drawn(mixed(), run_dir=tmp_path / "whole")
    assert_shares(whole, np.repeat(np.arange(12) / 3, 8))
    assert_whole_epochs(whole)
    line, count = metrics_lines(tmp_path / "whole")[-1], sum(number for number, _ in whole)
    assert (line["data/a/samples"], line["data/b/samples"], line["data/b/epochs"]) == (96 - count, count, count / 11)
    monkeypatch.delattr(ReadingWorkers, "assign")  # The forecast holds, so nothing that was read ahead is thrown away.
    assert drawn(mixed(), 5, run_dir=tmp_path / "cut") + drawn(mixed(workers=2), run_dir=tmp_path / "cut") == whole


def test_a_wrong_forecast_changes_no_sample():
    class Erratic(Constant):
        def curve(self, clock):
            return int(clock.timer.batch) % 3 * 4

    samples = drawn(mixed(Erratic(), workers=2))
    assert samples == drawn(mixed(Erratic()))
    assert_shares(samples, np.repeat(np.arange(12) % 3 * 4, 8))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_longer_run_with_another_batch_size_repeats_and_skips_nothing(tmp_path):
    samples = drawn(mixed(), run_dir=tmp_path) + drawn(mixed(size=5), run_dir=tmp_path, max_duration="24ba")
    assert_shares(samples, [*np.repeat(np.arange(12) / 3, 8), *np.repeat(np.arange(12, 24) / 6, 5)])
    assert_whole_epochs(samples)


def test_a_resume_refuses_other_weights_unless_allowed_and_other_sources(tmp_path):
    drawn(mixed(), 2, run_dir=tmp_path)
    with pytest.raises(CheckpointError, match=r"train_dataloader\.weights"):
        drawn(mixed(2), 3, run_dir=tmp_path)
    drawn(mixed(2), 3, run_dir=tmp_path, checkpoints=Checkpoints(allow_changes=True))
    with pytest.raises(CheckpointError, match="had the lengths"):
        drawn(mixed(2, lengths=(7, 12)), run_dir=tmp_path)


def test_what_an_endless_mixture_cannot_do_is_refused():
    for arguments, message in [
        ({"max_duration": "1ep"}, "endless"),
        ({"schedulers": Step("1ep")}, "endless"),
        ({"train_dataloader": mixed(Step("1ep"))}, "endless"),
        ({"eval_dataloader": mixed(1)}, "never finish"),
        ({"train_dataloader": DataLoader(mixed(1).dataset)}, "Loader\\(mixture"),
    ]:
        with pytest.raises(ConfigError, match=message):
            make_trainer(**{"train_dataloader": mixed(), "max_duration": "2ba", **arguments})
    with pytest.raises(ConfigError, match="Outside a Trainer"):
        next(iter(mixed()))
    with pytest.raises(ConfigError, match="one weight for each"):
        Mixture({"a": [1]}, {"b": 1})
    assert drawn(mixed(), eval_dataloader=batches(1))


def on_a_process():
    return drawn(mixed(size=3), max_duration="4ba")


def test_processes_share_out_a_mixture():
    first, second = run_on(2, on_a_process)
    whole = on_a_process()
    assert second == whole[2::3] and first == [each for place, each in enumerate(whole) if place % 3 < 2]


@pytest.mark.parametrize("length", [1, 2, 1025, 20000])
def test_a_computed_shuffle_is_a_permutation_however_it_is_sliced(length):
    whole, again = Shuffle(length, 1, tabled=0)[:], Shuffle(length, 1, tabled=0)
    assert sorted(whole) == list(range(length))
    assert np.array_equal(np.concatenate([again[at : at + 700] for at in range(0, length, 700)]), whole)
    if length > 2:
        others = np.arange(length), np.roll(whole, 1), Shuffle(length, 2, tabled=0)[:]
        assert np.abs(np.corrcoef(whole, others)[0, 1:]).max() < 4 / length**0.5


def test_stored_runs_keep_their_order_at_any_length(monkeypatch):
    def feed(state=None, epoch=None):
        opened = open_feed(Loader(range(100), 100, shuffle=True), seed=0, name="data")
        if state is not None:
            opened.load_state_dict(state)
        opened.start_epoch(epoch or 0)
        return opened

    released = torch.randperm(100, generator=torch.Generator().manual_seed(derive_seed(0, "order", 1)))
    assert torch.equal(feed(epoch=1).draw(), released)
    monkeypatch.setattr(order, "_MOST_TABLED", 10)
    assert not torch.equal(feed(epoch=1).draw(), released)
    format_1 = {"kind": "indexed", "length": 100, "epoch": 0, "samples": 0, "batches": 0, "exhausted": False}
    assert torch.equal(feed(feed(migrate_position(format_1)).state_dict(), epoch=1).draw(), released)
    assert Shuffle(10**9, 0, tabled=0)[:3].tolist() == [992280097, 718019318, 557054418]


@pytest.mark.parametrize("split", [None, "samples"])
def test_a_mixture_whose_sources_have_other_fields_is_refused_and_not_cut_down_to_the_first(split):
    plain = [{"input_ids": torch.arange(4), "labels": torch.arange(4), "weight": 2}]
    mixture = Mixture({"plain": plain, "packed": Packed([[1, 2], [3, 4]], 4)}, {"plain": 3, "packed": 1})
    trainer = make_trainer(train_dataloader=Loader(mixture, 4), max_duration="1ba", batch_spec=BatchSpec(split=split))
    with pytest.raises(DataError, match="Only some of the Mixture's samples have 'weight'"):
        trainer.fit()
    (batch,) = islice(Loader(mixture, 4, transform=lambda sample: {"weight": 1} | sample), 1)
    assert sorted(batch["weight"].tolist()) == [1, 2, 2, 2]
