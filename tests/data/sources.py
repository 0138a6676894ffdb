"""Datasets and helpers shared by the tests of feeds."""

import json
import random

import numpy as np
import torch
from torch.utils.data import Dataset

from stretto.data.loader import open_feed


def draws():
    return [int(torch.randint(2**62, ())), int(np.random.randint(2**62)), random.getrandbits(62)]


class Noisy(Dataset):
    """Each sample is its index and a draw from each global generator."""

    def __init__(self, length):
        self.length, self.read = length, []

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        self.read.append(index)
        return torch.tensor([index, *draws()])


def feed_of(source, seed=0, **options):
    feed = open_feed(source, seed=seed, name="train_dataloader", **options)
    feed.keep_state = True
    return feed


def started(source, **options):
    feed = feed_of(source, **options)
    feed.start_epoch(0)
    return feed


def take(feed, count):
    return [None if (batch := feed.draw()) is None else batch.tolist() for _ in range(count)]


def rest(feed):
    batches = []
    while not feed.exhausted:
        batches += take(feed, 1)
    return batches


def epochs(feed, numbers):
    batches = []
    for number in numbers:
        feed.start_epoch(number)
        batches += rest(feed)
    feed.close()
    return batches


def resumed(feed, source, **options):
    """A new feed at `feed`'s position, which has been through JSON as in a checkpoint."""
    other = feed_of(source, **options)
    other.load_state_dict(json.loads(json.dumps(feed.state_dict())))
    return other


def run(make_source, between=lambda feed: feed, count=3):
    """`count` epochs, carrying on at every step with the feed that `between` returns."""
    feed, batches = feed_of(make_source()), []
    for number in range(count):
        feed.start_epoch(number)
        feed = between(feed)
        while not feed.exhausted:
            batches += take(feed, 1)
            feed = between(feed)
    feed.close()
    return batches


def run_with_restarts(make_source, count=3):
    def restart(feed):
        feed.close()
        return resumed(feed, make_source())

    return run(make_source, restart, count)


def global_state():
    return (
        torch.get_rng_state().tolist(),
        np.random.get_state()[1].tolist(),
        np.random.get_state()[2],
        random.getstate(),
    )
