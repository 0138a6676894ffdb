"""What a replay would skip is named with its line, and the run keeps the eager bits."""

import inspect
import random
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from stretto import Access, Event
from stretto.algorithms import SAM
from stretto.cuda import is_capturing
from stretto.step.replay.graphs import Graphs
from tests.replay.runs import assert_replays_alike, replays, trained
from tests.support import Do, Watch, batches, mlp

HEAT = 1.0


class Doing(nn.Module):
    def __init__(self, deed):
        super().__init__()
        self.inner, self.deed, self.calls, self.seen = mlp(), deed, 0, []
        self.numpy, self.torch = np.random.default_rng(0), torch.Generator().manual_seed(0)

    def forward(self, inputs):
        return self.deed(self, self.inner(inputs))


def reads(self, x):
    return x / float(x.detach().abs().max())


def branches(self, x):
    return x if x.sum() > 0 else -x


def masks(self, x):
    return x + x[x > 0].sum()


def draws(self, x):
    return x * random.random()


def draws_with_numpy(self, x):
    return x * np.random.rand()


def draws_its_own(self, x):
    return x * self.numpy.random()


def draws_with_torch(self, x):
    return x + torch.rand(3, generator=self.torch).to(x.device)


def counts(self, x):
    self.calls += 1
    return x / self.calls


def collects(self, x):
    self.seen.append(1)
    return x / len(self.seen)


def assert_warns_once(job, device, words, **least):
    with pytest.warns(UserWarning, match="replay=True") as caught:
        trainer = assert_replays_alike(job, device, **least)
    assert len(caught) == 1
    assert words in str(caught[0].message)
    assert words in trainer.explain()


def line_of(function, offset=1):
    return f"{__file__}:{inspect.getsourcelines(function)[1] + offset}"


@pytest.mark.host_waits("some of these models read from the device")
@pytest.mark.parametrize(
    ("deed", "words"),
    [
        (reads, "the host reads a value from the device"),
        (branches, "the host reads a value from the device"),
        (masks, "the host reads a value from the device"),
        (draws, "it draws from the host's generator"),
        (draws_with_numpy, "it draws from the host's generator"),
        (draws_its_own, "it draws from the host's generator"),
        (draws_with_torch, "it draws from a generator of its own"),
        (counts, "it changes model.calls"),
        (collects, "it changes model.seen"),
    ],
)
def test_python_in_the_model(deed, words, device):
    assert_warns_once(lambda: {"model": Doing(deed), "max_duration": "2ep"}, device, f"{words}, at {line_of(deed)}")


@pytest.mark.parametrize("kind", ["attribute", "closure", "global", "namespace", "dict"])
@pytest.mark.parametrize("every", [1, 12])
def test_a_value_that_changes_between_steps(kind, every, device):
    def job():
        global HEAT
        heat = HEAT = 1.0
        model, options, table = mlp(dropout=0.1), SimpleNamespace(heat=1.0, unused=0), {"heat": 1.0}

        def change(state):
            nonlocal heat
            options.unused += 1
            value = 1 + state.step // every / 100
            if kind == "closure":
                heat = value
            else:
                holder, key = {
                    "attribute": (vars(model[2]), "p"),
                    "global": (globals(), "HEAT"),
                    "namespace": (vars(options), "heat"),
                    "dict": (table, "heat"),
                }[kind]
                holder[key] = value - 0.9 * (kind == "attribute")

        def loss(logits, targets):
            return F.cross_entropy(logits / (heat * HEAT * options.heat * table["heat"]), targets)

        changing = Do(Event.BATCH_START, Access(), change)
        return {"model": model, "loss": loss, "algorithms": changing, "train_dataloader": batches(20 + every)}

    if every > 1:
        assert_replays_alike(job, device, passes=28)
    else:
        name = {
            "attribute": "model.2.p",
            "closure": "heat",
            "global": "HEAT",
            "namespace": "options.heat",
            "dict": "table.heat",
        }
        assert_warns_once(job, device, f"because {name[kind]} keeps changing")


def test_an_objective_that_reads_the_time(device):
    def by_step(model, batch, state):
        return F.cross_entropy(model(batch[0]) * (1 + float(state.elapsed)), batch[1])

    def by_epoch(model, batch, state):
        return F.cross_entropy(model(batch[0]) * (1 + state.epoch), batch[1])

    assert_warns_once(lambda: {"loss": None, "objective": by_step}, device, f"reads the time, at {line_of(by_step)}")
    assert_replays_alike(lambda: {"loss": None, "objective": by_epoch, "max_duration": "2ep"}, device, passes=36)


def test_the_step_is_split_round_a_plug_in_that_is_not_traceable(device):
    def job():
        return {
            "algorithms": Do(
                Event.BEFORE_STEP,
                Access(writes={"gradients"}),
                lambda state: state.scale_gradients(torch.tensor(1 / (state.step + 1))),
            )
        }

    words = f"Do runs at BEFORE_STEP and is no traceable Algorithm, at {inspect.getsourcefile(Do)}:"
    assert_warns_once(job, device, words, passes=18)


@pytest.mark.host_waits("RAdam has no fused kernel")
@pytest.mark.parametrize(
    ("job", "words"),
    [
        (lambda: {"callbacks": [Watch(Event.AFTER_FORWARD, lambda state: None)]}, "Watch runs at AFTER_FORWARD"),
        (lambda: {"algorithms": SAM()}, "runs them again"),
        (lambda: {"loss_over": "batch", "grad_accum": 2}, "over the whole batch"),
        (lambda: {"optimizers": lambda model: torch.optim.RAdam(model.parameters())}, "RAdam's step"),
        (
            lambda: {
                "train_dataloader": [{"x": x, "y": y, "z": object()} for x, y in batches(5)],
                "loss": None,
                "objective": lambda model, batch, _: F.cross_entropy(model(batch["x"]), batch["y"]),
            },
            "can't be looked into",
        ),
    ],
)
def test_what_else_runs_eagerly(job, words, device):
    assert_warns_once(job, device, words)


def test_an_array_that_is_written_in_place_is_recorded_anew(device):
    def job():
        heat = np.ones(1)
        warming = Watch(Event.BATCH_END, lambda state: state.step == 12 and heat.fill(2))
        return {"loss": lambda logits, y: F.cross_entropy(logits * float(heat[0]), y), "callbacks": [warming]}

    assert_replays_alike(job, device, passes=16)


def test_the_time_that_a_backward_hook_reads_is_noticed(device):
    def reversing(model, batch, state):
        features = model[0](batch[0])
        features.register_hook(lambda gradient: gradient * (-1.0 if state.epoch else 1.0))
        return F.cross_entropy(model[1:](features), batch[1])

    assert_replays_alike(lambda: {"loss": None, "objective": reversing, "max_duration": "2ep"}, device, passes=34)


def test_another_thread_is_no_part_of_a_recording(device):
    def objective(model, batch, state):
        with ThreadPoolExecutor(1) as pool:
            assert not pool.submit(lambda: state.step < 0 or is_capturing()).result()
        return F.cross_entropy(model(batch[0]), batch[1])

    trainer, _ = trained(lambda: {"loss": None, "objective": objective}, device, replay=True, audit="off")
    assert replays(trainer)["the passes"] >= 16 and not is_capturing()


def test_a_recording_that_fails_costs_only_speed(monkeypatch):
    class Failing(Graphs):
        def pool(self):
            return lambda: self

        def record(self, work):
            raise torch.OutOfMemoryError("no room\nfor a graph")

    monkeypatch.setattr("stretto.step.replay.graphs.graphs_on", Failing)
    assert_warns_once(dict, "cpu", "recording failed with OutOfMemoryError: no room")


def test_batches_that_are_all_unlike_are_named(device):
    data = [(x, y, f"file {index}") for index, (x, y) in enumerate(batches(260, 2))]
    job = {
        "train_dataloader": data,
        "loss": None,
        "objective": lambda model, batch, _: F.cross_entropy(model(batch[0]), batch[1]),
    }
    with pytest.warns(UserWarning, match="few batches are alike"):
        assert not replays(trained(lambda: job, device, replay=True)[0])
