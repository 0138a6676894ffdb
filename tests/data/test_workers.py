import contextlib
import gc
import multiprocessing
import os
import select
import signal
import subprocess
import sys
import time

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from stretto.data.loader import Loader
from tests.data.sources import Noisy, draws, epochs, feed_of, global_state, rest, resumed, run, started, take
from tests.gpu import GPU, each_device

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


@pytest.fixture(autouse=True)
def workers():
    """A function that lists the test's live workers. None may be left at its end."""
    before = set(multiprocessing.active_children())

    def alive():
        return {child.pid for child in multiprocessing.active_children() if child not in before}

    yield alive
    gc.collect()
    assert not alive()


class Add:
    def __init__(self, amount):
        self.amount = amount

    def __call__(self, sample):
        return sample + self.amount


class Sharded(IterableDataset):
    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        for index in range(get_worker_info().id, 5, 2):
            yield torch.tensor([self.epoch, index, *draws()])


def test_the_number_of_workers_never_changes_a_batch():
    before = global_state()
    results = [epochs(feed_of(Loader(Noisy(9), 2, shuffle=True, num_workers=count)), [0, 1]) for count in (0, 1, 2)]
    assert results[0] == results[1] == results[2]
    assert global_state() == before


@pytest.mark.parametrize("persistent", [False, True])
def test_numpy_draws_never_repeat_and_are_reproduced_by_a_resume(persistent):
    def source():
        return DataLoader(Noisy(8), batch_size=2, num_workers=2, persistent_workers=persistent)

    shares = [epochs(feed_of(source(), rank=rank, world_size=2), [0, 1]) for rank in (0, 1)]
    assert len({row[2] for share in shares for batch in share for row in batch}) == 16
    feed = started(source(), rank=1, world_size=2)
    take(feed, 1)
    feed = resumed(feed, source(), rank=1, world_size=2)
    assert rest(feed) + epochs(feed, [1]) == shares[1][1:]


def test_workers_keep_step_through_empty_shares():
    loader = DataLoader(range(9), batch_sampler=[[0], [1, 2], [3], [4, 5, 6, 7]], num_workers=1)
    assert rest(started(loader, rank=1, world_size=2)) == [None, [2], None, [6, 7]]


def test_workers_last_through_epochs_and_resizing_until_closed(workers):
    feed = started(Loader(range(8), 2, num_workers=2))
    assert take(feed, 1) == [[0, 1]]
    first = workers()
    feed.batch_size = 3
    assert rest(feed) == [[2, 3, 4], [5, 6, 7]]
    feed.start_epoch(1)
    assert take(feed, 1) == [[0, 1, 2]]
    assert len(first) == 2 and workers() == first
    feed.close()
    assert not workers()
    assert rest(feed) == [[3, 4, 5], [6, 7]]


def test_a_stock_loaders_workers_see_a_dataset_changed_between_epochs():
    dataset = [1, 2]
    feed = started(DataLoader(dataset, batch_size=2, num_workers=1))
    assert rest(feed) == [[1, 2]]
    dataset[0] = 7
    assert epochs(feed, [1]) == [[7, 2]]


def test_a_changed_transform_reaches_workers_at_the_next_batch(workers):
    feed = started(Loader(range(9), 1, num_workers=1, transform=Add(0)))
    assert take(feed, 1) == [[0]]
    feed.transform = Add(10)
    assert take(feed, 1) == [[11]]
    unchanged = workers()
    feed.refresh()
    assert (take(feed, 1), workers()) == ([[12]], unchanged)
    feed.transform.amount = 20
    feed.refresh()
    assert take(feed, 1) == [[23]]


def test_a_transform_that_cannot_be_pickled_is_assumed_to_have_changed():
    amount = 0
    feed = started(Loader(range(4), 1, num_workers=1, transform=lambda sample: sample + amount))
    take(feed, 1)
    amount = 10
    feed.refresh()
    assert take(feed, 1) == [[11]]


def test_worker_init_fn_finds_the_users_dataset():
    def fill(worker_id):
        get_worker_info().dataset[:] = [worker_id + 5] * 2

    assert rest(started(DataLoader([0, 0], num_workers=2, worker_init_fn=fill))) == [[5], [6]]


def test_spawned_workers_give_the_same_batches():
    loader = DataLoader(range(5), batch_size=2, num_workers=1, multiprocessing_context="spawn")
    assert rest(started(loader)) == [[0, 1], [2, 3], [4]]


@pytest.mark.parametrize("count", [0, 1])
def test_an_error_in_a_dataset_arrives_with_its_traceback_and_skips_nothing(count):
    def decode_sample(sample):
        return 1 // (sample - 1)

    feed = started(Loader(range(3), 1, num_workers=count, transform=decode_sample))
    take(feed, 1)
    with pytest.raises(ZeroDivisionError) as caught:
        feed.draw()
    assert "decode_sample" in str(caught.getrepr())
    feed.transform = None
    assert rest(feed) == [[1], [2]]


def test_close_ends_a_worker_that_is_stuck(workers):
    feed = started(Loader(range(3), 1, num_workers=1, transform=lambda sample: time.sleep(3600 * sample) or sample))
    assert take(feed, 1) == [[0]]
    time.sleep(0.05)
    feed.close()
    assert not workers()


def test_the_workers_of_an_abandoned_feed_end(workers):
    feed = started(Loader(range(99), 1, num_workers=1))
    take(feed, 1)
    assert workers()
    del feed
    assert not workers()


def test_a_stock_loaders_timeout_is_kept():
    feed = started(DataLoader(range(3), num_workers=1, timeout=0.05, collate_fn=lambda _: time.sleep(3600)))
    with pytest.raises(RuntimeError, match="timed out"):
        feed.draw()


def test_an_iterable_datasets_workers_end_at_close_and_their_batches_are_replayed(workers):
    loader = DataLoader(Sharded(), batch_size=2, num_workers=2, persistent_workers=True)

    def close(feed):
        feed.close()
        assert not workers()
        return feed

    unbroken = run(lambda: loader, count=2)
    assert [row[:2] for batch in unbroken for row in batch] == [[e, i] for e in (0, 1) for i in (0, 2, 1, 3, 4)]
    assert run(lambda: loader, close, count=2) == unbroken
    assert (loader.worker_init_fn, loader.persistent_workers) == (None, True)


SCRIPT = """
import multiprocessing, os, signal, sys, time
from torch.utils.data import DataLoader, IterableDataset
from stretto.data.loader import open_feed
from stretto.data.loader import Loader

class Stream(IterableDataset):
    def __iter__(self):
        return iter(range(40))

multiprocessing.set_start_method("fork")
for number in (signal.SIGINT, signal.SIGTERM):
    signal.signal(number, lambda *_: None)
stuck = Loader(range(9), 1, num_workers=1, transform=lambda sample: time.sleep(600 * sample) or sample)
sources = Loader(range(40), 1, num_workers=2), DataLoader(Stream(), num_workers=1), stuck
feeds = [open_feed(source, seed=0, name="data") for source in sources]
for feed in feeds:
    feed.start_epoch(0)
    feed.draw()
    os.killpg(0, signal.SIGINT)
    os.killpg(0, signal.SIGTERM)
print([sum(int(feed.draw()) for _ in range(30)) for feed in feeds[:2]], flush=True)
if sys.argv[1] == "killed":
    os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="needs process groups and fork")
@pytest.mark.parametrize(("ending", "status"), [("exits", 0), ("killed", -9)])
def test_workers_outlast_signals_to_the_group_but_not_the_main_process(ending, status):
    # Every worker inherits the pipe, so it reads as ended only when all of them have gone.
    ended, held = os.pipe()
    command = [sys.executable, "-c", SCRIPT, ending]
    with subprocess.Popen(command, stdout=subprocess.PIPE, pass_fds=[held], start_new_session=True) as process:
        os.close(held)
        try:
            assert process.wait(90) == status
            assert process.stdout.readline() == b"[465, 465]\n"
            assert select.select([ended], [], [], 30)[0]
        except BaseException:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            raise
        finally:
            os.close(ended)


class Counting(IterableDataset):
    def __iter__(self):
        return iter(range(2))


def with_shared_positions(samples):
    return torch.arange(3).expand(len(samples), 3)


@pytest.mark.filterwarnings("ignore:.*pin_memory")
@pytest.mark.parametrize("dataset", [range(2), Counting()], ids=["indexed", "streamed"])
@each_device
def test_an_expanded_tensor_can_be_pinned(dataset, device, monkeypatch):
    monkeypatch.setattr("stretto.data.loader.can_pin", lambda: True)
    feed = started(DataLoader(dataset, 2, num_workers=1, collate_fn=with_shared_positions), pin_memory=True)
    batch = feed.draw()
    feed.close()
    assert batch.tolist() == [[0, 1, 2]] * 2
    assert batch.is_pinned() if device == GPU else batch.is_contiguous()
