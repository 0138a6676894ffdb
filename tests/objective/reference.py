"""The weights that the Trainer gives, and those that plain torch gives on unsplit batches."""

import copy
import warnings

import torch

from tests.support import make_trainer, weights


def plain_step(model, loss_of):
    """The weights after a step of SGD at rate 1 on `loss_of(model)`."""
    model = copy.deepcopy(model)
    loss_of(model).backward()
    torch.optim.SGD(model.parameters(), lr=1).step()
    return weights(model)


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1)


def by_hand(model, data, loss):
    """The weights after a plain loop with `sgd` on `loss(model, batch)`. The model is trained in place."""
    optimizer = sgd(model)
    for batch in data:
        optimizer.zero_grad()
        loss(model, batch).backward()
        optimizer.step()
    return weights(model)


def one_step(model, data, **arguments):
    """The same from the Trainer, and the warnings that it gave. `data` is a loader, or else one batch."""
    loader = [data] if isinstance(data, tuple | dict) else data
    optimizers = lambda model: torch.optim.SGD(model.parameters(), lr=1)  # noqa: E731
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        arguments = {"optimizers": optimizers, "train_dataloader": loader, "max_duration": "1ba"} | arguments
        trainer = make_trainer(copy.deepcopy(model), **arguments)
        trainer.fit()
    return trainer.snapshot().weights, [str(each.message) for each in caught if each.category is UserWarning]


def assert_right_and_quiet(model, data, loss_of, **arguments):
    taken, said = one_step(model, data, **arguments)
    torch.testing.assert_close(taken, plain_step(model, loss_of), rtol=1e-4, atol=1e-6)
    assert said == []
