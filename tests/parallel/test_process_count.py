"""Resuming each process's own data on another number of processes."""

import os

import pytest
import torch

from stretto import CheckpointError, Checkpoints
from stretto.data import Stream
from tests.processes import rank, run_on
from tests.support import Watch, batches, make_trainer

INPUTS, TARGETS = batches(1)[0]


def numbered(number):
    """The targets differ between processes, so that each has data of its own."""
    return torch.full_like(INPUTS, number), TARGETS.roll(rank())


class Counter:
    """Four batches to an epoch, and no number twice."""

    def __init__(self, start=0):
        self.given = start

    def __iter__(self):
        for _ in range(4 - self.given % 4):
            self.given += 1
            yield numbered(self.given)

    def state_dict(self):
        return {"given": torch.tensor(self.given)}

    def load_state_dict(self, state):
        self.given = int(state["given"])


class Uneven(Counter):
    def __init__(self):
        super().__init__(100 * rank())


class Sharded(Counter):
    """The numbers below 8, shared out by rank. Its state is the place in its own share."""

    def __iter__(self):
        for number in range(rank(), 8, int(os.environ.get("WORLD_SIZE", "1")))[self.given :]:
            self.given += 1
            yield numbered(number)
        self.given = 0


def train(run_dir, kind, steps, stream=False, allow_changes=False):
    """The numbers that it trains on."""
    seen = Watch("after_dataloader", lambda state: int(state.batch[0][0, 0]))
    make_trainer(
        train_dataloader=Stream(kind()) if stream else kind(),
        max_duration=f"{steps}ba",
        run_dir=run_dir,
        checkpoints=Checkpoints(allow_changes=allow_changes),
        callbacks=[seen],
    ).fit()
    return seen.seen


def train_all(folder, stream):
    for kind, steps in [(Counter, 4), (Counter, 6), (Uneven, 4), (Uneven, 6), (Sharded, 4), (Sharded, 2)]:
        train(folder / f"{kind.__name__}{steps}", kind, steps, stream)


@pytest.fixture(scope="module", params=[False, True], ids=["iterable", "Stream"])
def saved_by_two(request, tmp_path_factory):
    run_on(2, train_all, folder := tmp_path_factory.mktemp("runs"), request.param)
    return folder, request.param


def test_a_state_that_all_held_between_epochs_is_carried_on(saved_by_two):
    folder, stream = saved_by_two
    assert train(folder / "Counter4", Counter, 8, stream) == [5, 6, 7, 8]
    assert run_on(2, train, folder / "Counter4", Counter, 10, stream) == [[9, 10]] * 2


def test_the_end_of_a_share_is_not_taken_for_the_middle_of_the_data(saved_by_two):
    folder, stream = saved_by_two
    assert train(folder / "Sharded4", Sharded, 12, stream) == list(range(8))


@pytest.mark.parametrize(
    ("kind", "steps", "allowed"),
    [(Counter, 6, [7, 8, 9]), (Uneven, 4, [1, 2, 3]), (Uneven, 6, [1, 2, 3]), (Sharded, 2, None)],
)
def test_any_other_state_is_refused_until_changes_are_allowed(saved_by_two, kind, steps, allowed):
    folder, stream = saved_by_two
    run_dir = folder / f"{kind.__name__}{steps}"
    with pytest.raises(CheckpointError, match="can't be shared out among 1.*allow_changes=True"):
        train(run_dir, kind, steps + 3, stream)
    if allowed is not None:
        assert train(run_dir, kind, steps + 3, stream, allow_changes=True) == allowed
