import random

import numpy as np
import pytest
import torch

from stretto.core.seeding import CPU, GlobalGenerators, RandomStream, SideStream, derive_seed

DRAWS = {
    "torch": lambda: torch.rand(()).item(),
    "numpy": np.random.rand,
    "numpy normal": np.random.randn,
    "python": random.random,
    "python normal": lambda: random.gauss(0, 1),
}


def seed_everything(seed):
    torch.manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)


@pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)
def test_a_seeded_stream_carries_on_across_entries(draw):
    GlobalGenerators().seed(7)
    expected = [draw() for _ in range(5)]
    stream, drawn = RandomStream(CPU, seed=7), []
    for _ in range(5):
        draw()
        with stream:
            drawn.append(draw())
    assert drawn == expected


@pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)
@pytest.mark.parametrize("first_use", [0, 1, 2])
def test_draws_inside_a_stream_never_shift_the_numbers_outside(draw, first_use):
    """An odd `first_use` consumes only a normal that the generator had kept in reserve."""
    seed_everything(3)
    expected = [draw() for _ in range(6)]
    seed_everything(3)
    stream, outside, inside = SideStream(), [], []
    for turn in range(6):
        with stream:
            if turn >= first_use:
                inside.append(draw())
        outside.append(draw())
    assert outside == expected
    assert len(set(inside)) == len(inside)


def test_derived_seeds_differ_by_every_part_of_their_path():
    seeds = {derive_seed(0, "data", 1, 2), derive_seed(0, "data", 12), derive_seed(1, "data", 1, 2), derive_seed(0)}
    assert len(seeds) == 4


def test_one_seed_gives_the_three_generators_different_bits():
    with GlobalGenerators().seeded(5):
        words = [
            *torch.randint(2**16, (8,)).tolist(),
            *np.random.randint(2**16, size=8).tolist(),
            *(random.getrandbits(32) % 2**16 for _ in range(8)),
        ]
    assert len(set(words)) == 24
