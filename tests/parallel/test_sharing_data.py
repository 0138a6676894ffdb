"""Whoever divides the data, the script or the Trainer, each sample is used once."""

import json
import random

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, IterableDataset, Subset, get_worker_info

from stretto import CheckpointError, Checkpoints, DataError, Loader
from stretto.checkpoint.migrate import migrate_position
from stretto.core.seeding import derive_seed
from stretto.data import Stream, open_feed
from stretto.data.comparing import Sharers
from stretto.schedules import Linear
from tests.processes import rank, run_on
from tests.support import Watch, batches, make_trainer

COUNT = 22
ALL = list(range(COUNT))


def sample(number, noise=0.0):
    return torch.tensor([float(number)]), torch.tensor([float(noise)])


SAMPLES = [sample(number) for number in ALL]


def size():
    return dist.get_world_size() if dist.is_initialized() else 1


class Augmented:
    """It draws from the global generators, from one that is seeded by rank, and from one that can't be seeded."""

    def __init__(self):
        self.generator = np.random.default_rng(rank())

    def __len__(self):
        return COUNT

    def __getitem__(self, index):
        inputs, targets = sample(index, np.random.default_rng().random())
        return inputs + (random.random() + self.generator.random()) / 4, targets


class OnlyInWorkers(Augmented):
    def __getitem__(self, index):
        self.opened = get_worker_info() is None
        return SAMPLES[index]


class Reversed(DistributedSampler):
    def __iter__(self):
        return reversed(list(super().__iter__()))


class Shuffled(IterableDataset):
    def __init__(self, sharded=False, generator=random):
        self.sharded, self.generator = sharded, generator

    def __iter__(self):
        order = self.generator.sample(ALL, COUNT)
        return (sample(number, random.random()) for number in (order[rank() :: size()] if self.sharded else order))


class Refilling:
    """It writes each batch over the last, and can save its place."""

    def __init__(self):
        self.place, self.batch = 0, (torch.zeros(1, 1), torch.zeros(1, 1))

    def __iter__(self):
        while self.place < COUNT:
            self.batch[0].fill_(self.place)
            self.place += 1
            yield self.batch
        self.place = 0

    def state_dict(self):
        return {"place": self.place}

    def load_state_dict(self, state):
        self.place = state["place"]


class Wrapper:
    def __init__(self, loader):
        self._loader = loader

    def __iter__(self):
        return iter(self._loader)


def own():
    return ALL[rank() :: size()]


SOURCES = {
    "subset": lambda: DataLoader(Subset(SAMPLES, own()), 2, shuffle=True),
    "unequal subsets": lambda: Loader(SAMPLES[:5] if rank() else SAMPLES[5:], 4, shuffle=True),
    "batch sampler": lambda: DataLoader(SAMPLES, batch_sampler=[ALL[at : at + 2] for at in ALL[::2]][rank() :: 2]),
    "stock batch sampler": lambda: DataLoader(SAMPLES, batch_sampler=BatchSampler(own(), 2, False)),
    "custom distributed sampler": lambda: DataLoader(SAMPLES, 2, sampler=Reversed(SAMPLES)),
    "augmented": lambda: Loader(Augmented(), 4, shuffle=True),
    "list": lambda: list(DataLoader(SAMPLES, 2)),
    "divided list": lambda: list(DataLoader(Subset(SAMPLES, own()), 2)),
    "stream": lambda: DataLoader(Shuffled(), 2),
    "stream seeded by rank": lambda: DataLoader(Shuffled(generator=random.Random(rank())), 2),
    "sharded stream": lambda: DataLoader(Shuffled(sharded=True), 2),
    "refilling": Refilling,
    "wrapped": lambda: Wrapper(DataLoader(SAMPLES, 2, sampler=DistributedSampler(SAMPLES))),
}


def numbers(tensor):
    return tensor.flatten().int().tolist()


def trainer_of(loader, duration="1ep", **arguments):
    """A Trainer whose model gives back its inputs, and a list of the numbers in each of its steps."""
    model = nn.Linear(1, 1, bias=False)
    nn.init.ones_(model.weight)
    seen = Watch("after_dataloader", lambda state: [] if state.batch is None else numbers(state.batch[0]))
    arguments |= {"loss": F.l1_loss, "optimizers": torch.optim.SGD(model.parameters(), lr=0.0), "callbacks": [seen]}
    return make_trainer(model, train_dataloader=loader, max_duration=duration, **arguments), seen.seen


def train(kind, duration="1ep", run_dir=None, **options):
    trainer, seen = trainer_of(SOURCES[kind](), duration, run_dir=run_dir, **options)
    trainer.fit()
    return seen


def use_each(folder):
    found = {}
    for kind, make in SOURCES.items():
        trainer, seen = trainer_of(make(), "2ep")
        trainer.fit()
        found[kind] = {
            "trained": seen,
            "predicted": [number for outputs in trainer.predict(make()) for number in numbers(outputs)],
            "loss": trainer.evaluate(make())["eval/loss"],
            "resumed": train(kind, "2ba", folder / kind) + train(kind, "2ep", folder / kind),
        }
    found["stopped"] = {kind: train(kind, "2ba", folder / "moved" / kind) for kind in [*MOVED, "subset"]}
    trainer, found["one-shot"] = trainer_of(iter(DataLoader(SAMPLES, 2)))
    trainer.fit()
    trainer_of(Loader(dataset := OnlyInWorkers(), 4, num_workers=1))
    return found | {"opened": hasattr(dataset, "opened")}


MOVED = ["list", "stream", "stream seeded by rank", "refilling"]


@pytest.fixture(scope="module")
def by_two(tmp_path_factory):
    return (folder := tmp_path_factory.mktemp("runs")), run_on(2, use_each, folder)


def joined(shares):
    return sorted(number for steps in shares for step in steps for number in step)


@pytest.mark.parametrize("kind", SOURCES)
def test_each_sample_is_used_once_and_a_resume_is_exact(by_two, kind):
    found = [process[kind] for process in by_two[1]]
    assert joined(process["trained"] for process in found) == sorted(ALL * 2)
    mean, noise = sum(ALL) / COUNT, 0.75 if "stream" in kind or kind == "augmented" else 1e-4
    for process in found:
        assert sorted(process["predicted"]) == ALL
        assert process["resumed"] == process["trained"]
        assert process["loss"] == pytest.approx(mean, abs=noise)


@pytest.mark.parametrize("kind", ["subset", "unequal subsets", "batch sampler", "stock batch sampler", "stream"])
def test_the_global_batch_keeps_its_size(by_two, kind):
    assert [len(process[kind]["trained"][0]) for process in by_two[1]] == [2, 2]


def test_predictions_of_shared_batches_keep_their_order(by_two):
    assert by_two[1][0]["list"]["predicted"] == ALL


def test_comparing_loses_no_batch_and_opens_no_file_before_the_workers(by_two):
    assert joined(process["one-shot"] for process in by_two[1]) == ALL
    assert not any(process["opened"] for process in by_two[1])


def test_a_wrapped_distributed_sampler_is_told_the_epoch(by_two):
    sampler, expected = DistributedSampler(SAMPLES, 2, 0), []
    for epoch in range(2):
        sampler.set_epoch(epoch)
        expected += sampler
    assert [number for step in by_two[1][0]["wrapped"]["trained"] for number in step] == expected


@pytest.mark.parametrize("kind", MOVED)
def test_batches_that_were_shared_out_resume_on_another_number_of_processes(by_two, kind):
    folder, found = by_two
    options = {}
    if kind == "refilling":  # It has a state of its own.
        with pytest.raises(CheckpointError, match="keeps a state of its own"):
            train(kind, "1ep", folder / "moved" / kind)
        options = {"checkpoints": Checkpoints(allow_changes=True)}
    rest = train(kind, "1ep", folder / "moved" / kind, **options)
    assert joined([rest, *(process["stopped"][kind] for process in found)]) == ALL


def test_shares_that_the_script_made_are_refused_on_another_number_in_mid_epoch(by_two):
    with pytest.raises(CheckpointError, match="can't be shared out among 1"):
        train("subset", "1ep", by_two[0] / "moved" / "subset")


def second_of_two(source, alike):
    """The feed of rank 1, where rank 0 holds the same data or not."""
    feed = open_feed(source, seed=0, name="data", rank=1, world_size=2)
    feed.compare(Sharers(1, 2, lambda work: [found := work(), found] if alike else [(None, []), work()]))
    return feed


def test_a_position_from_before_data_was_compared_resumes_as_it_ran():
    class Draws:
        def __iter__(self):
            return (random.random() for _ in range(9))

    old = {"epoch": 0, "batches": 1, "exhausted": False}
    feed = second_of_two(Draws(), alike=True)
    feed.load_state_dict(migrate_position(old | {"kind": "iterable", "source": None, "layout": {}}))
    feed.load_state_dict(json.loads(json.dumps(feed.state_dict())))
    assert [feed.draw(), feed.draw()] == [random.Random(derive_seed(0, "stream", 1, 0, at)).random() for at in (1, 2)]

    feed = second_of_two(Loader(range(8), 4), alike=False)
    assert not feed.shared
    feed.load_state_dict(migrate_position(old | {"kind": "indexed", "length": 8, "samples": 4}))
    assert feed.draw().tolist() == [6, 7]


class Claiming:
    def __init__(self, length):
        self.length = length

    def __len__(self):
        return self.length

    def __iter__(self):
        return iter(batches(4))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("wrap", [lambda source: source, Stream], ids=["iterable", "Stream"])
@pytest.mark.parametrize("length", [2, 32])
def test_a_wrong_length_is_refused_only_if_the_run_goes_by_it(wrap, length):
    assert make_trainer(train_dataloader=wrap(Claiming(length)), max_duration="2ep").fit().batch.value == 8
    arguments = {"train_dataloader": wrap(Claiming(length)), "schedulers": Linear(1, 0)}
    assert make_trainer(**arguments, max_duration="8ba").fit().batch.value == 8
    with pytest.raises(DataError, match=f"an epoch has {length} steps"):
        make_trainer(**arguments, max_duration="2ep").fit()


def test_a_sampler_inside_a_stream_is_told_the_epoch():
    sampler = DistributedSampler(SAMPLES, 1, 0)
    trainer, seen = trainer_of(Stream(DataLoader(SAMPLES, COUNT, sampler=sampler)), "2ep")
    trainer.fit()
    assert seen == [torch.randperm(COUNT, generator=torch.Generator().manual_seed(epoch)).tolist() for epoch in (0, 1)]


def test_a_stream_is_read_under_autocast_in_evaluation_and_prediction():
    seen = []

    class Asking:
        def __iter__(self):
            seen.append(torch.is_autocast_enabled("cpu"))
            yield batches(1)[0]

    trainer = make_trainer(precision="bf16")
    trainer.evaluate(Stream(Asking()))
    trainer.predict(Stream(Asking()))
    assert seen == [True, True]
