"""These fail when torch changes something private about its DataLoader."""

import copy
import json

import pytest
from torch.utils.data import DataLoader

from stretto.torch_private import data_loading


def send_errors_whole(_worker):
    data_loading.send_errors_whole()


def test_a_worker_is_listed_sends_its_error_whole_and_can_be_shut_down():
    options = {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": "fork"}
    loader = DataLoader(["[1,"], batch_size=None, collate_fn=json.loads, worker_init_fn=send_errors_whole, **options)
    iterator = iter(loader)
    assert data_loading.persistent_iterator(loader) is iterator
    data_loading.drop_persistent_iterator(twin := copy.copy(loader))
    assert iterator not in vars(twin).values()
    (worker,) = data_loading.worker_processes(iterator)
    with pytest.raises(json.JSONDecodeError) as raised:
        next(iterator)
    assert raised.value.doc == "[1,"
    data_loading.shut_down_workers(iterator)
    worker.join()
    assert worker.exitcode is not None


def test_a_loader_with_an_iterator_of_its_own_is_not_stock():
    class Own(DataLoader):
        def _get_iterator(self):
            return iter(["own"])

    assert list(Own([1])) == ["own"] and not data_loading.is_stock(Own([1]))
    assert data_loading.is_stock(DataLoader([1]))


def test_pinning_walks_a_batch():
    class Pinnable:
        def pin_memory(self):
            return "pinned"

    assert data_loading.pin_memory({"a": [Pinnable(), 1]}) == {"a": ["pinned", 1]}
