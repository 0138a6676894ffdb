import itertools

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset

from stretto.data import Stream
from stretto.errors import CheckpointError
from tests.data.sources import (
    draws,
    epochs,
    feed_of,
    global_state,
    rest,
    resumed,
    run,
    run_with_restarts,
    started,
    take,
)


class Plain(IterableDataset):
    def __init__(self, count=3):
        self.count, self.epoch = count, None

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        for index in range(self.count):
            yield torch.tensor([self.epoch, index, *draws()])


class Rewinding(IterableDataset):
    """Carries on from its position, and rewinds when it finds that it has ended."""

    def __init__(self):
        self.state, self.reads, self.saves = {"passes": 0, "index": 0}, 0, 0

    def state_dict(self):
        self.saves += 1
        return self.state

    def load_state_dict(self, state):
        self.state = state

    def item(self):
        self.reads += 1
        self.state["index"] += 1
        return torch.tensor([*self.state.values(), *draws()])

    def __iter__(self):
        while self.state["index"] < 3:
            yield self.item()
        self.state.update(passes=self.state["passes"] + 1, index=0)


class Restarting(Rewinding):
    """Starts from the top, except just after a load."""

    loaded = False

    def load_state_dict(self, state):
        self.state, self.loaded = state, True

    def __iter__(self):
        if not self.loaded:
            self.state.update(passes=self.state["passes"] + 1, index=0)
        self.loaded = False
        while self.state["index"] < 3:
            yield self.item()


SOURCES = {
    "list": lambda: [torch.tensor(index) for index in range(3)],
    "replayed": Plain,
    "rewinding": Rewinding,
    "restarting": Restarting,
    "loader over replayed": lambda: DataLoader(Plain(5), batch_size=2),
    "loader over rewinding": lambda: DataLoader(Rewinding(), batch_size=2),
    "loader over restarting": lambda: DataLoader(Restarting(), batch_size=2),
}


@pytest.mark.parametrize("kind", SOURCES)
def test_restarting_at_every_step_changes_nothing(kind):
    before = global_state()
    unbroken = run(SOURCES[kind])
    assert len(unbroken) == 3 * len(rest(started(SOURCES[kind]())))
    assert run_with_restarts(SOURCES[kind]) == unbroken
    assert run(SOURCES[kind], lambda feed: feed.close() or feed) == unbroken
    assert global_state() == before


def test_the_epoch_ends_on_its_last_batch():
    feed = started(Plain())
    assert [(feed.draw()[1].item(), feed.exhausted) for _ in range(3)] == [(0, False), (1, False), (2, True)]
    assert (feed.draw(), feed.steps_per_epoch, feed.batch_size, feed.shared) == (None, None, None, False)


def test_every_epoch_and_batch_has_its_own_draws_which_all_processes_share():
    rows = [row for rank in (0, 1) for row in epochs(feed_of(Plain(), rank=rank, world_size=2), [0, 1])]
    assert [row[0] for row in rows] == [0, 0, 0, 1, 1, 1] * 2
    assert [len({row[column] for row in rows}) for column in (2, 3, 4)] == [6, 6, 6] and rows[:6] == rows[6:]


def test_a_stateful_source_resumes_without_replay():
    feed, source = started(Rewinding()), Rewinding()
    take(feed, 2)
    assert [row[1] for row in rest(resumed(feed, source))] == [3]
    assert source.reads == 1


def test_a_sources_state_is_taken_only_when_it_is_to_be_kept():
    source = Rewinding()
    feed = feed_of(source)
    feed.keep_state = False
    feed.start_epoch(0)
    take(feed, 1)
    assert rest(resumed(feed, Rewinding())) == rest(feed)
    assert source.saves == 0


def test_a_generator_survives_close_and_says_why_it_has_no_second_epoch():
    feed = started(torch.tensor(index) for index in range(3))
    take(feed, 1)
    feed.close()
    assert (feed.one_shot, rest(feed)) == (True, [1, 2])
    feed.start_epoch(1)
    assert feed.exhausted
    assert "can be read only once" in feed.why_empty()


def test_only_an_iterator_whose_iter_starts_again_can_rewind_and_asking_does_not_start_it():
    class Endless:
        def __iter__(self):
            return self

        def __next__(self):
            return torch.tensor(1)

    class Restarting(Endless):
        starts = 0

        def __iter__(self):
            self.starts += 1
            return self

    restarting = Restarting()
    sources = [Endless(), iter([1]), restarting, [1]]
    assert [feed_of(source).can_rewind for source in sources] == [False, False, True, True]
    assert restarting.starts == 0


def test_an_iterator_that_rewinds_itself_is_not_one_shot():
    class Cursor:
        def __iter__(self):
            self.left = [torch.tensor(1)]
            return self

        def __next__(self):
            if not self.left:
                raise StopIteration
            return self.left.pop()

    feed = feed_of(Cursor())
    assert (feed.one_shot, epochs(feed, [0, 1])) == (False, [1, 1])


def test_an_endless_source_is_never_exhausted():
    feed = started(map(torch.tensor, itertools.count()))
    assert (take(feed, 4), feed.exhausted, feed.one_shot) == ([0, 1, 2, 3], False, True)


@pytest.mark.parametrize("claimed", [0, 2, 5])
def test_a_wrong_length_loses_nothing(claimed):
    class Wrong(Plain):
        def __len__(self):
            return claimed

    feed = started(Wrong())
    assert [row[1] for row in rest(feed)] == [0, 1, 2]
    assert feed.steps_per_epoch == 3


@pytest.mark.parametrize(
    ("source", "message"),
    [([], "empty list"), (Plain(0), "gave no batches"), (DataLoader(Plain(), 4, drop_last=True), "drop_last=False")],
)
def test_an_epoch_with_no_batches_says_why(source, message):
    feed = started(source)
    assert (feed.exhausted, feed.draw()) == (True, None)
    assert message in feed.why_empty()


@pytest.mark.parametrize(
    ("before", "after", "message"),
    [
        (Plain(5), Plain(2), "ended before the saved position"),
        (Plain(5), Plain(3), "ended before the saved position"),
        (DataLoader(Plain(9), 2), DataLoader(Plain(9), 3), "batch_size was 2 and is now 3"),
        ([torch.ones(1)] * 5, [torch.ones(1)] * 6, "number of batches was 5 and is now 6"),
    ],
)
def test_a_position_that_cannot_be_found_again_is_refused(before, after, message):
    feed = started(before)
    take(feed, 3)
    with pytest.raises(CheckpointError, match=message):
        resumed(feed, after).draw()


def test_an_error_is_not_taken_for_the_end_of_the_epoch():
    class Flaky(Plain):
        failed = False

        def __iter__(self):
            for row in super().__iter__():
                if row[1] == 2 and not self.failed:
                    self.failed = True
                    raise OSError("try again")
                yield row

    feed = started(Flaky())
    first = take(feed, 1)
    with pytest.raises(OSError, match="try again"):
        feed.draw()
    assert first + rest(feed) == rest(started(Plain()))


class Refilling:
    def __iter__(self):
        buffer = torch.empty(2)
        for index in range(4):
            yield buffer.fill_(index)


def test_a_source_that_refills_one_tensor_loses_no_batch():
    assert epochs(feed_of(Refilling()), range(2)) == [[index, index] for index in range(4)] * 2


@pytest.mark.parametrize("wrap", [iter, lambda source: Stream(source, read_ahead=1)], ids=["iterable", "Stream"])
def test_a_source_that_refills_one_array_loses_no_batch(wrap):
    feed = started(wrap({"rows": each.numpy()} for each in Refilling()))
    assert [feed.draw()["rows"].tolist() for _ in range(4)] == [[index, index] for index in range(4)]


def test_batches_in_memory_of_their_own_are_passed_on_as_they_are():
    given = [torch.zeros(2) for _ in range(3)]
    feed = started(iter(given))
    assert all(feed.draw() is each for each in given)
