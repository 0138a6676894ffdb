"""A run that uses every source of randomness and every kind of state, and the kinds of data to feed it."""

import random

import numpy as np
import torch
from torch.utils.data import BatchSampler, DataLoader, Dataset, IterableDataset, SubsetRandomSampler
from torch.utils.data import WeightedRandomSampler as Weighted

from stretto import Access, Algorithm, Callback, Checkpoints, Event, Loader, LossScaleOptions
from stretto.schedules import Cosine
from stretto.storage import Place
from tests.support import Watch, assert_same_bits, batches, make_trainer, metrics_lines, mlp, samples

INPUTS, TARGETS = samples(18)
BATCH, STEPS = 4, 10  # Two epochs, each of four whole batches and a short one.


def noise():
    return 0.1 * (torch.randn(6) + np.random.normal() + random.gauss(0, 1))


class Augmented(Dataset):
    def __len__(self):
        return len(INPUTS)

    def __getitem__(self, index):
        return INPUTS[index] + noise(), TARGETS[index]


class Replayed:
    """Unsized, and with no state to save."""

    def __iter__(self):
        for indices in torch.randperm(len(INPUTS)).split(BATCH):
            yield INPUTS[indices] + noise(), TARGETS[indices]


class Stateful:
    """Its own generator carries on from epoch to epoch, so no replay could find its place."""

    def __init__(self):
        self.generator, self.position = np.random.default_rng(0), 0

    def __iter__(self):
        while self.position < 5:
            self.position += 1
            indices = self.generator.choice(len(INPUTS), BATCH)
            yield INPUTS[indices] + noise(), TARGETS[indices]
        self.position = 0

    def state_dict(self):
        return {"generator": self.generator.bit_generator.state, "position": self.position}

    def load_state_dict(self, state):
        self.generator.bit_generator.state, self.position = state["generator"], state["position"]


class Stream(IterableDataset):
    def __iter__(self):
        return (Augmented()[index] for index in np.random.permutation(len(INPUTS)))


SOURCES = {
    "Loader": lambda: Loader(Augmented(), BATCH, shuffle=True),
    "DataLoader": lambda: DataLoader(Augmented(), BATCH, shuffle=True),
    "sampler": lambda: DataLoader(Augmented(), BATCH, sampler=Weighted(range(1, 19), 18, generator=torch.Generator())),
    "batch sampler": lambda: DataLoader(
        Augmented(), batch_sampler=BatchSampler(SubsetRandomSampler(range(18)), BATCH, drop_last=False)
    ),
    "stateful iterable": Stateful,
    "replayed iterable": Replayed,
    "IterableDataset": lambda: DataLoader(Stream(), BATCH),
    "list": lambda: batches(5, BATCH),
}


class Jitter(Algorithm):
    """A random walk, drawn from its own stream and from all three global generators, that is added to the inputs."""

    access = {Event.AFTER_DATALOADER: Access(writes={"inputs"})}

    def __init__(self, size=0.01):
        self.size, self.walk = size, torch.zeros(6)

    def apply(self, event, state, logger):
        self.walk += self.size * (torch.randn(6, generator=state.rng) + noise())
        state.inputs = state.inputs + self.walk.to(state.device, non_blocking=True)

    def state_dict(self):
        return {"walk": self.walk}

    def load_state_dict(self, state):
        self.walk = state["walk"]


class Tally(Callback):
    """Logs how many times steps, epochs and iterations have begun."""

    def __init__(self):
        self.counts = dict.fromkeys(("steps", "epochs", "iterations"), 0)

    def iteration_start(self, state, logger):
        self.counts["iterations"] += 1

    def epoch_start(self, state, logger):
        self.counts["epochs"] += 1

    def batch_start(self, state, logger):
        self.counts["steps"] += 1
        logger.log_metrics(self.counts)

    def state_dict(self):
        return self.counts

    def load_state_dict(self, state):
        self.counts = dict(state)


def stop_after(*steps):
    return Watch("batch_end", lambda state: state.request_stop() if state.step in steps else None)


def make_run(run_dir, stop=None, *, model=None, callbacks=(), **arguments):
    """The loss scale starts too high and grows quickly, so that steps are discarded all through the run."""
    defaults = {
        "train_dataloader": SOURCES["Loader"](),
        "eval_dataloader": batches(1),
        "max_duration": "2ep",
        "schedulers": Cosine(warmup="2ba", until="12ba"),
        "precision": "fp16",
        "scaler": LossScaleOptions(initial=2**17, growth_interval=2),
        "algorithms": [Jitter()],
        "callbacks": [Tally(), stop_after(stop), *callbacks],
        "iteration_length": "2ep",
        "log_interval": "3ba",
        "run_dir": run_dir,
        "checkpoints": run_dir and Checkpoints(keep=1),
    }
    return make_trainer(mlp(dropout=0.2, batch_norm=True) if model is None else model, **(defaults | arguments))


def logged(run_dir):
    return [{key: value for key, value in line.items() if key != "seconds"} for line in metrics_lines(run_dir)]


def assert_resumes_at_every_step(folder, make, steps=STEPS):
    """Restart `make(run_dir, stop)` after each step, and compare with an unbroken run. Returns the two Trainers."""
    whole = make(folder / "whole", None)
    assert whole.fit().batch == steps
    for step in range(steps):
        broken = make(folder / "broken", step + 1)
        assert broken.state.step == step
        broken.fit()
    assert_same_bits(broken.state.model, whole.state.model)
    for first, second in zip(broken.state.optimizers, whole.state.optimizers, strict=True):
        assert_same_bits(first.state_dict()["state"], second.state_dict()["state"])
    assert logged(folder / "broken") == logged(folder / "whole")
    return whole, broken


class AskOnce(Callback):
    """Asks for a rollback after `step`, unless the folder shows one."""

    def __init__(self, step):
        self.step = step

    def batch_end(self, state, logger):
        if state.step == self.step and not (Place(state.run_dir) / "rollbacks").exists():
            state.request_rollback()
