"""A generator that a dataset keeps for itself is seeded for each batch."""

import random

import numpy as np
import pytest
import torch
from torch.utils.data import ConcatDataset, Dataset, Subset, default_collate

from stretto import Loader
from tests.support import assert_same_bits, make_trainer, samples

KINDS = {
    "torch": lambda: torch.Generator().manual_seed(0),
    "numpy": lambda: np.random.default_rng(0),
    "philox": lambda: np.random.Generator(np.random.Philox(0)),
    "random_state": lambda: np.random.RandomState(0),
    "python": lambda: random.Random(0),
}


def draw(generator):
    return torch.rand((), generator=generator).item() if isinstance(generator, torch.Generator) else generator.random()


class Noisy(Dataset):
    def __init__(self, generator):
        self.generator, (self.inputs, self.targets) = generator, samples()

    def __len__(self):
        return len(self.inputs)

    def __getitem__(self, index):
        return self.inputs[index] + draw(self.generator), self.targets[index]


def noisy_collate(generator):
    return lambda rows: default_collate([(inputs + draw(generator), target) for inputs, target in rows])


def trained(loader, duration, run_dir=None):
    trainer = make_trainer(train_dataloader=loader, max_duration=duration, run_dir=run_dir)
    trainer.fit()
    return trainer.snapshot().weights


@pytest.mark.parametrize("kind", KINDS)
def test_a_resume_gives_the_same_bits(tmp_path, kind):
    def loader():
        dataset = Subset(ConcatDataset([Noisy(KINDS[kind]())]), range(32))
        return Loader(dataset, 8, collate_fn=noisy_collate(KINDS[kind]()))

    trained(loader(), "5ba", tmp_path)
    assert_same_bits(trained(loader(), "7ba", tmp_path), trained(loader(), "7ba"))


def test_workers_change_nothing():
    assert_same_bits(*(list(Loader(Noisy(KINDS["numpy"]()), 8, num_workers=count)) for count in (0, 2)))


@pytest.mark.parametrize("kind", KINDS)
def test_no_draw_is_repeated_and_the_generator_is_left_as_it_was(kind):
    dataset = Noisy(KINDS[kind]())
    dataset.inputs = torch.zeros(32, dtype=torch.float64)
    loader = Loader(dataset, 8)
    assert len({noise for _ in range(2) for inputs, _ in loader for noise in inputs.tolist()}) == 64
    assert draw(dataset.generator) == draw(KINDS[kind]())


def test_a_global_generator_that_the_dataset_holds_draws_as_ever():
    assert_same_bits(*(list(Loader(Noisy(held), 8)) for held in (random, random.random.__self__)))


SCRIPTS_GENERATOR = np.random.default_rng(0)


def noise():
    return SCRIPTS_GENERATOR.random()


class GloballyNoisy(Noisy):
    def __getitem__(self, index):
        return self.inputs[index] + noise(), self.targets[index]


def test_workers_do_not_repeat_the_draws_of_a_global_variable():
    alone, in_workers = (list(Loader(GloballyNoisy(None), 8, num_workers=count)) for count in (0, 2))
    assert_same_bits(alone, in_workers)
    added = torch.cat([inputs for inputs, _ in in_workers]) - samples()[0]
    assert len(added[:, 0].round(decimals=5).unique()) == len(added)
