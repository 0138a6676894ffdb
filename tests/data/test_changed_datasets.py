"""Workers that outlast an epoch see what the script has changed in the dataset since."""

import os

import numpy as np
import pytest
import torch
from torch import nn

from stretto import Callback, Loader, Trainer


class Curriculum:
    def __init__(self):
        self.level, self.order, self.array, self.tensor = 0, list(range(100)), np.zeros(100), torch.zeros(100)

    def __len__(self):
        return 4

    def __getitem__(self, index):
        value = self.level + self.order[index] + self.array[index] + self.tensor[index].item()
        return torch.tensor([float(value)]), os.getpid()


CHANGES = {
    "attribute": lambda data: setattr(data, "level", 5),
    "list": lambda data: data.order.reverse(),
    "array": lambda data: data.array.fill(5),
    "tensor": lambda data: data.tensor.fill_(5),
}


def epochs(change):
    """The two batches of a run in which `change` is made between them, and the dataset as that left it."""
    data, batches = Curriculum(), []

    class Change(Callback):
        def batch_end(self, state, logger):
            batches.append(state.batch)

        def epoch_end(self, state, logger):
            if len(batches) == 1:
                change(data)

    Trainer(
        model=nn.Linear(1, 1),
        loss=lambda outputs, _: outputs.mean(),
        optimizers=lambda model: torch.optim.SGD(model.parameters(), lr=0.1),
        train_dataloader=Loader(data, 4, num_workers=1),
        max_duration="2ep",
        callbacks=Change(),
        progress=False,
    ).fit()
    return batches, data


@pytest.mark.parametrize("kind", CHANGES)
def test_a_change_between_epochs_reaches_the_workers(kind):
    (first, second), data = epochs(CHANGES[kind])
    assert first[0].flatten().tolist() == [0, 1, 2, 3]
    assert second[0].flatten().tolist() == [data[index][0].item() for index in range(4)] != [0, 1, 2, 3]


def test_the_workers_of_an_unchanged_dataset_are_kept():
    (first, second), _ = epochs(lambda data: None)
    assert first[1][0] == second[1][0] != os.getpid()
