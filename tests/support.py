"""Small models, data and plug-ins that many tests share."""

import json
import os
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional as F

from stretto import Access, Algorithm, Callback, Event, Trainer


def mlp(seed=0, *, dropout=0.0, batch_norm=False):
    """A 6-16-3 classifier whose weights depend only on `seed`."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        middle = [nn.BatchNorm1d(16)] * batch_norm + [nn.ReLU()] + [nn.Dropout(dropout)] * bool(dropout)
        return nn.Sequential(nn.Linear(6, 16), *middle, nn.Linear(16, 3))


def samples(count=32, seed=0):
    """Inputs and classes for `mlp`."""
    inputs = torch.randn(count, 6, generator=torch.Generator().manual_seed(seed))
    return inputs, inputs[:, :3].argmax(1)


def batches(count=4, size=8, seed=0):
    inputs, targets = samples(count * size, seed)
    return list(zip(inputs.split(size), targets.split(size), strict=True))


def own_batches(*arguments, **options):
    """`batches` with their rows in another order on each process, so that it is taken for that process's share."""
    shift = int(os.environ.get("RANK", "0"))
    return [(inputs.roll(shift, 0), targets.roll(shift, 0)) for inputs, targets in batches(*arguments, **options)]


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1)


def make_trainer(model=None, **arguments):
    """A quiet Trainer on the CPU. By default it trains `mlp` for one epoch of four batches."""
    defaults = {
        "loss": F.cross_entropy,
        "optimizers": lambda model: torch.optim.AdamW(model.parameters(), lr=0.01),
        "train_dataloader": own_batches(),
        "max_duration": "1ep",
        "seed": 0,
        "device": "cpu",
        "progress": False,
    }
    return Trainer(model=mlp() if model is None else model, **(defaults | arguments))


def weights(model):
    return {name: tensor.detach().clone() for name, tensor in model.state_dict().items()}


def assert_same_bits(first, second):
    """Compare two models, or two nestings of tensors, exactly."""
    first, second = (each.state_dict() if isinstance(each, nn.Module) else each for each in (first, second))
    torch.testing.assert_close(first, second, rtol=0, atol=0, equal_nan=True)


def metrics_lines(run_dir):
    def refuse(constant):
        raise AssertionError(f"{constant} is not strict JSON")

    text = (Path(run_dir) / "metrics.jsonl").read_text()
    return [json.loads(line, parse_constant=refuse) for line in text.splitlines()]


class Watch(Callback):
    """Keeps `read(state)` in `seen` at each `event`."""

    def __init__(self, event, read):
        self.seen = []
        setattr(self, Event(event).value, lambda state, logger: self.seen.append(read(state)))

    def state_dict(self):
        """Nothing is saved, so `seen` holds what this very object saw, across rollbacks too."""
        return {}


class Halved(Algorithm):
    """Evaluates with half of each parameter."""

    access = {Event.AFTER_STEP: Access(reads={"parameters"})}

    def apply(self, event, state, logger):
        pass

    @contextmanager
    def eval_weights(self, state):
        for parameter in state.model.parameters():
            parameter.data /= 2
        yield
        for parameter in state.model.parameters():
            parameter.data *= 2


class Do(Algorithm):
    """Calls `action(state)` at `event`, under the declaration `access`."""

    def __init__(self, event, access, action=lambda state: None, name="Do"):
        self.access, self.action, self.name = {event: access}, action, name

    def apply(self, event, state, logger):
        self.action(state)
