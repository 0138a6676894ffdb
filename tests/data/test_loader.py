import doctest

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, Subset, TensorDataset, default_collate, random_split

from stretto.data import loader as loader_module
from stretto.data.loader import Loader
from stretto.errors import ConfigError
from tests.data.sources import started
from tests.gpu import GPU


def pairs(count=10):
    return TensorDataset(torch.arange(count * 3.0).view(count, 3), torch.arange(count))


def test_the_docstring_example_runs():
    assert tuple(doctest.testmod(loader_module)) == (0, 1)


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize(
    "dataset",
    [
        pairs(),
        TensorDataset(torch.arange(8)),
        random_split(pairs(), [7, 3], torch.Generator().manual_seed(1))[0],
        Subset(Subset(pairs(), torch.tensor([9, 1, -3, 4, 4, 0])), range(1, 6)),
        Subset(pairs(), np.array([3, -1, 2, 8])),
    ],
)
def test_tensors_are_batched_as_torch_batches_them_without_reading_samples(dataset, drop_last, monkeypatch):
    expected = list(DataLoader(dataset, batch_size=4, drop_last=drop_last))
    monkeypatch.setattr(TensorDataset, "__getitem__", lambda *_: pytest.fail("read a sample"))
    loader = Loader(dataset, 4, drop_last=drop_last, num_workers=2)
    batches = list(loader)
    assert len(loader) == len(expected)
    assert {type(batch) for batch in batches} == {type(expected[0])}
    torch.testing.assert_close(batches, expected, rtol=0, atol=0)


def test_tensors_and_samples_are_shuffled_alike():
    by_sample = Loader(pairs(), 4, shuffle=True, collate_fn=lambda samples: default_collate(samples))
    torch.testing.assert_close(list(Loader(pairs(), 4, shuffle=True)), list(by_sample))


def test_changing_a_batch_in_place_leaves_the_dataset_alone():
    dataset = pairs()
    for inputs, _ in Loader(dataset, 10):
        inputs.zero_()
    assert torch.equal(dataset.tensors[0], pairs().tensors[0])


def test_a_tensor_dataset_with_its_own_getitem_is_read_through_it():
    class Negated(TensorDataset):
        def __getitem__(self, index):
            return -self.tensors[0][index]

    assert next(iter(Loader(Subset(Negated(torch.arange(4)), [1, 2]), 2))).tolist() == [-1, -2]


def test_a_dataset_that_reads_many_samples_at_once_is_asked_to():
    class Table(list):
        def __getitems__(self, indices):
            return [100 * len(indices) + index for index in indices]

    assert [batch.tolist() for batch in Loader(Table([0] * 3), 2, transform=lambda x: -x)] == [[-200, -201], [-102]]


def test_each_pass_is_the_next_epoch_of_seed_zero():
    loader, again = Loader(range(20), 20, shuffle=True), Loader(range(20), 20, shuffle=True)
    first, second = (next(iter(loader)).tolist() for _ in range(2))
    assert first != second
    assert sorted(first) == sorted(second) == list(range(20))
    assert first == next(iter(again)).tolist() == started(loader, seed=0).draw().tolist()


class Stream(IterableDataset):
    def __iter__(self):
        yield 0

    def __len__(self):
        return 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"dataset": Stream()}, r"DataLoader\(dataset, batch_size"),
        ({"dataset": iter([1])}, "__len__ and __getitem__"),
        ({"dataset": DataLoader([1])}, r"\.dataset"),
        ({"dataset": "train.csv"}, "Load the data first"),
        ({"batch_size": 0}, "batch_size must be a whole number of at least 1"),
        ({"batch_size": 2.0}, "got 2.0"),
        ({"batch_size": True}, "got True"),
        ({"num_workers": -1}, "num_workers"),
        ({"transform": [abs]}, "one function from a sample"),
        ({"collate_fn": "pad"}, "collate_fn"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    with pytest.raises(ConfigError, match=message):
        Loader(**{"dataset": range(4), "batch_size": 2, **arguments})


@pytest.mark.cuda
@pytest.mark.parametrize("device", ["cpu", GPU])
def test_host_tensors_are_pinned_and_device_tensors_stay_where_they_are(device):
    (batch,) = started(Loader(TensorDataset(torch.arange(4, device=device)), 3), pin_memory=True).draw()
    assert (batch.tolist(), batch.device.type, batch.is_pinned()) == ([0, 1, 2], device, device == "cpu")
