import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader, TensorDataset

from stretto.data.loader import Loader
from stretto.errors import CheckpointError, ConfigError
from tests.data.sources import Noisy, epochs, feed_of, rest, resumed, run, run_with_restarts, started, take


def test_order_and_augmentation_depend_only_on_seed_and_epoch():
    def epoch(seed, numbers, global_seed):
        torch.manual_seed(global_seed)
        return epochs(feed_of(Loader(Noisy(12), 12, shuffle=True), seed), numbers)[-1]

    assert epoch(1, [0, 1, 2], 0) == epoch(1, [2], 5)
    for other in (epoch(2, [2], 0), epoch(1, [1], 0)):
        assert [row[0] for row in other] != [row[0] for row in epoch(1, [2], 0)]


def test_a_run_stopped_mid_epoch_sees_the_rest_of_it():
    feed = started(Loader(range(10), 2))
    take(feed, 2)
    feed = resumed(feed, Loader(range(10), 2))
    assert feed.steps_per_epoch == 5
    assert rest(feed) == [[4, 5], [6, 7], [8, 9]]


def test_resuming_on_two_processes_sees_each_remaining_sample_once():
    feed = started(DataLoader(range(24), batch_size=4))
    take(feed, 2)
    shares = [rest(resumed(feed, DataLoader(range(24), batch_size=4), rank=rank, world_size=2)) for rank in (0, 1)]
    assert shares == [[[8, 9, 10, 11], [16, 17, 18, 19]], [[12, 13, 14, 15], [20, 21, 22, 23]]]


def test_restarting_at_every_step_changes_nothing():
    def source():
        return Loader(Noisy(7), 2, shuffle=True)

    assert run_with_restarts(source) == run(source)


@given(st.integers(1, 30), st.integers(1, 8), st.integers(1, 8), st.integers(1, 4), st.integers(0, 30))
def test_shares_join_into_the_rest_of_the_epoch_at_any_batch_size(length, size, new_size, world_size, steps):
    (order,) = rest(started(Loader(range(length), length, shuffle=True)))
    feed = started(Loader(range(length), size, shuffle=True))
    take(feed, steps)
    loader = Loader(range(length), new_size, shuffle=True)
    feeds = [resumed(feed, loader, rank=rank, world_size=world_size) for rank in range(world_size)]
    expected = [order[start : start + new_size] for start in range(steps * size, length, new_size)]
    assert feeds[-1].steps_per_epoch == min(steps, -(-length // size)) + len(expected)
    for whole, *shares in zip(expected, *map(rest, feeds), strict=True):
        assert [index for share in shares for index in share or []] == whole
        assert [] not in shares
        sizes = [len(share or []) for share in shares]
        assert max(sizes) - min(sizes) <= 1
    assert all(each.shared and each.state_dict() == feeds[0].state_dict() for each in feeds)


def test_seeking_late_in_a_million_samples_reads_none_that_it_skips():
    dataset = Noisy(1_000_000)
    state = {**started(Loader(dataset, 4, shuffle=True)).state_dict(), "samples": 999_994}
    feed = feed_of(Loader(dataset, 4, shuffle=True))
    feed.load_state_dict(state)
    assert [row[0] for batch in rest(feed) for row in batch] == dataset.read
    assert len(dataset.read) == 6


@pytest.mark.parametrize(
    ("source", "message"), [(Loader(range(11), 2), "number of samples was 10 and is now 11"), ([1], "kind was indexed")]
)
def test_a_position_in_other_data_is_refused(source, message):
    with pytest.raises(CheckpointError, match=message):
        resumed(started(Loader(range(10), 2)), source)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (Loader(range(3), 4, drop_last=True), "3 samples, fewer than one batch of 4"),
        (DataLoader(range(3), batch_size=4, drop_last=True), "drop_last=False"),
        (Loader([], 4), "has no samples"),
        (DataLoader(range(3), sampler=[]), "sampler of train_dataloader gave no indices"),
    ],
)
def test_an_epoch_with_no_batches_says_why(source, message):
    feed = started(source)
    assert (feed.exhausted, feed.steps_per_epoch, feed.draw()) == (True, 0, None)
    assert message in feed.why_empty()


def test_a_new_batch_size_holds_from_the_next_batch_and_leaves_the_loader_alone():
    loader = Loader(range(10), 2)
    feed = started(loader)
    take(feed, 1)
    feed.batch_size = 5
    assert (feed.steps_per_epoch, loader.batch_size) == (3, 2)
    assert rest(feed) == [[2, 3, 4, 5, 6], [7, 8, 9]]
    with pytest.raises(ConfigError, match="at least 1"):
        feed.batch_size = 0


def test_growing_the_batch_past_what_remains_still_gives_the_promised_step():
    feed = started(Loader(range(7), 2, drop_last=True))
    take(feed, 2)
    feed.batch_size = 4
    assert (feed.steps_per_epoch, rest(feed)) == (3, [[4, 5, 6]])
    assert epochs(feed, [1]) == [[0, 1, 2, 3]]


def test_a_transform_can_be_given_to_tensors_and_taken_away():
    loader = Loader(TensorDataset(torch.arange(6)), 2)
    feed = started(loader)
    seen = []
    for transform in (None, lambda sample: (-sample[0],), None):
        feed.transform = transform
        seen += feed.draw()[0].tolist()
        assert loader.transform is None
    assert seen == [0, 1, -2, -3, 4, 5]
