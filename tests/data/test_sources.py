import itertools
import random

import numpy as np
import pytest
import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    RandomSampler,
    TensorDataset,
    WeightedRandomSampler,
)

from stretto.data.loader import Loader
from stretto.errors import CheckpointError, ConfigError
from tests.data.sources import (
    Noisy,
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


class Lazy:
    """An unsized sampler that draws from every kind of generator as it goes."""

    def __init__(self, count=7):
        self.count, self.rng, self.python = count, np.random.default_rng(), random.Random()

    def __iter__(self):
        for _ in range(self.count):
            yield (sum(draws()) + int(self.rng.integers(100)) + self.python.randrange(100)) % 9


class Buckets:
    def __len__(self):
        return 3

    def __iter__(self):
        order = torch.randperm(9).tolist()
        yield from (order[:1], order[1:6], order[6:])


CUSTOM = {
    "weighted": lambda: {"batch_size": 2, "sampler": WeightedRandomSampler([1] * 9, 7, generator=torch.Generator())},
    "replacement": lambda: {"batch_size": 2, "sampler": RandomSampler(range(9), replacement=True)},
    "num_samples": lambda: {"batch_size": 4, "sampler": RandomSampler(range(9), num_samples=14)},
    "lazy": lambda: {"batch_size": 2, "sampler": Lazy(), "drop_last": True},
    "buckets": lambda: {"batch_sampler": Buckets()},
    "unbatched": lambda: {"batch_size": None, "sampler": Lazy()},
}


@pytest.mark.parametrize(
    ("options", "shuffle"),
    [
        ({"batch_size": 2}, False),
        ({"batch_size": 2, "shuffle": True, "generator": torch.Generator()}, True),
        ({"batch_size": 2, "sampler": DistributedSampler(range(9), 2, 1)}, True),
        ({"batch_size": 2, "sampler": DistributedSampler(range(9), 2, 1, shuffle=False)}, False),
        ({"batch_sampler": BatchSampler(DistributedSampler(range(9), 2, 1), 2, False)}, True),
        ({"batch_sampler": BatchSampler(RandomSampler(range(9)), 4, False)}, True),
    ],
)
def test_a_stock_loader_gives_the_batches_of_a_loader(options, shuffle):
    feed = feed_of(DataLoader(Noisy(9), **options), rank=1, world_size=2)
    assert (feed.batch_size, feed.steps_per_epoch, feed.can_resize, feed.can_transform) == (4, 3, True, False)
    assert epochs(feed, [0, 1]) == epochs(feed_of(Loader(Noisy(9), 4, shuffle), rank=1, world_size=2), [0, 1])


def test_a_stock_loader_keeps_its_collate_fn_and_drop_last():
    loader = DataLoader(range(7), batch_size=3, drop_last=True, collate_fn=lambda samples: torch.tensor(sum(samples)))
    assert rest(started(loader)) == [batch.item() for batch in loader]


def test_without_a_batch_size_each_process_gets_whole_items():
    loader = DataLoader(np.arange(10), batch_size=None, sampler=[[0, 1], [2], [3, 4]])
    shares = [rest(started(loader, rank=rank, world_size=2)) for rank in (0, 1)]
    assert shares == [[[0, 1], [3, 4]], [[2], None]]


@pytest.mark.parametrize("kind", CUSTOM)
def test_a_custom_sampler_is_seeded_for_each_epoch_and_resumes_exactly(kind):
    def source():
        return DataLoader(np.arange(9), **CUSTOM[kind]())

    before = global_state()
    assert run_with_restarts(source) == run(source)
    assert epochs(feed_of(source()), [0]) != epochs(feed_of(source()), [1])
    assert global_state() == before


def test_a_samplers_own_generator_is_left_as_it_was():
    generator = torch.Generator().manual_seed(3)
    sampler = RandomSampler(range(9), replacement=True, generator=generator)
    rest(started(DataLoader(range(9), sampler=sampler)))
    assert sampler.generator is generator
    assert torch.equal(generator.get_state(), torch.Generator().manual_seed(3).get_state())


def test_samplers_and_datasets_are_told_the_epoch():
    class Rotating(list):
        def set_epoch(self, epoch):
            self[:] = [(index + epoch) % 3 for index in range(3)]

    assert epochs(feed_of(DataLoader(range(3), batch_size=3, sampler=Rotating())), [1, 2]) == [[1, 2, 0], [2, 0, 1]]
    assert epochs(feed_of(Loader(Rotating(range(3)), 3)), [1, 2]) == [[1, 2, 0], [2, 0, 1]]


def test_a_sampler_is_global_and_its_repeats_are_kept():
    loader = DataLoader(TensorDataset(torch.arange(9)), batch_size=2, sampler=[5, 5, -1, 0, 2])
    feeds = [started(loader, rank=rank, world_size=2) for rank in (0, 1)]
    assert [feed.draw()[0].tolist() for feed in feeds] == [[5, 5], [8, 0]]
    assert (feeds[0].draw()[0].tolist(), feeds[1].draw(), feeds[1].exhausted) == ([2], None, True)


def test_a_batch_samplers_batches_are_shared_out_and_counted():
    loader = DataLoader(range(9), batch_sampler=[[0, 1, 2], [3], [4, 5]])
    feed = started(loader, rank=1, world_size=2)
    assert [(*take(feed, 1), feed.steps_per_epoch) for _ in range(3)] == [([2], 3), (None, 3), ([5], 3)]
    assert (feed.exhausted, feed.batch_size, feed.can_resize) == (True, None, False)
    with pytest.raises(ConfigError, match="makes its own batches"):
        feed.batch_size = 2
    with pytest.raises(ConfigError, match=r"Loader\(dataset, batch_size=..., transform"):
        feed.transform = abs


def test_resuming_with_other_cuts_finishes_the_batch_that_the_position_falls_in():
    feed = started(DataLoader(range(9), batch_sampler=[[0, 1], [2, 3], [4, 5]]))
    take(feed, 1)
    assert rest(resumed(feed, DataLoader(range(9), batch_sampler=[[0, 1, 2], [3, 4, 5]]))) == [[2], [3, 4, 5]]


def test_an_endless_sampler_is_read_as_needed_and_seeks_without_reading_samples():
    class Endless:
        def __iter__(self):
            return itertools.count()

    feed = started(DataLoader(range(10**9), batch_size=700, sampler=Endless()))
    assert take(feed, 5)[-1] == list(range(2800, 3500))
    assert (feed.steps_per_epoch, feed.exhausted) == (None, False)
    dataset = Noisy(10**9)
    resumed(feed, DataLoader(dataset, batch_size=2, sampler=Endless())).draw()
    assert dataset.read == [3500, 3501]


@pytest.mark.parametrize("claimed", [1, 9])
def test_a_samplers_wrong_length_loses_nothing(claimed):
    class Wrong(Lazy):
        def __len__(self):
            return claimed

    assert [len(batch) for batch in rest(started(DataLoader(range(9), batch_size=2, sampler=Wrong(5))))] == [2, 2, 1]


def test_a_sampler_that_ends_before_the_saved_position_is_refused():
    feed = started(DataLoader(range(9), sampler=Lazy(7)))
    take(feed, 5)
    with pytest.raises(CheckpointError, match="sampler's length"):
        resumed(feed, DataLoader(range(9), sampler=Lazy(3)))


def test_a_subclass_with_its_own_iteration_is_iterated():
    class Negating(DataLoader):
        def __iter__(self):
            return (-batch for batch in super().__iter__())

    feed = started(Negating(range(4), batch_size=2))
    assert (rest(feed), feed.shared) == ([[0, -1], [-2, -3]], False)


def test_opening_reads_nothing():
    dataset = Noisy(4)
    batches = (dataset[index] for index in range(4))
    assert [feed_of(each).steps_per_epoch for each in (Loader(dataset, 3), DataLoader(dataset), batches)] == [
        2,
        4,
        None,
    ]
    assert dataset.read == []


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (TensorDataset(torch.zeros(2)), r"is a dataset \(TensorDataset\).*train_dataloader=Loader\(dataset"),
        (torch.zeros(2, 2), "TensorDataset"),
        (np.zeros(2), "TensorDataset"),
        (None, "not a NoneType"),
        ("train.csv", "not a str"),
        ({"a": Loader(range(2), 1)}, "not a dict"),
        (draws, "call it"),
        ([Loader(range(2), 1)], "Pass one loader"),
    ],
)
def test_what_is_not_an_iterable_of_batches_is_refused(source, message):
    with pytest.raises(ConfigError, match=message):
        feed_of(source)
