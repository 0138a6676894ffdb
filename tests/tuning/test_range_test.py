import copy
import math
import random
import threading
from itertools import count

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset, WeightedRandomSampler

from stretto import Checkpoints, ComposableScheduler, ConfigError, Loader, Phase
from stretto.algorithms import EMA, ChannelPruning, MagnitudePruning
from stretto.tuning import find_learning_rate
from tests.processes import run_on
from tests.support import Watch, assert_same_bits, batches, make_trainer, mlp, samples


def search(model=None, **arguments):
    defaults = {
        "model": mlp() if model is None else model,
        "loss": F.cross_entropy,
        "optimizers": lambda model: torch.optim.AdamW(model.parameters()),
        "train_dataloader": batches(2, 32),
        "device": "cpu",
        "lowest": 1e-6,
        "steps": 50,
    }
    return find_learning_rate(**defaults | arguments)


def on_a_parabola(curvature, offset=0, **arguments):
    """SGD on `curvature * w^2 / 2` multiplies w by `1 - rate * curvature`, and diverges above `2 / curvature`."""
    model = nn.Linear(1, 1, bias=False)
    nn.init.ones_(model.weight)
    return search(
        model,
        loss=lambda outputs, targets: curvature * outputs.square().mean() / 2 + offset,
        optimizers=torch.optim.SGD(model.parameters(), lr=123),
        train_dataloader=[(torch.ones(1, 1), torch.zeros(1))],
        **{"lowest": 1e-7, "highest": 1e4, "steps": 100} | arguments,
    )


@pytest.mark.parametrize(("curvature", "offset"), [(1.1, 0), (1100, 0), (1.1, -3)])
def test_the_curve_is_the_closed_form_and_the_suggestion_is_well_inside_the_stable_range(curvature, offset):
    found = on_a_parabola(curvature, offset)
    assert found.rates == pytest.approx(np.geomspace(1e-7, 1e4, 100)[: len(found.rates)].tolist())
    weights = np.cumprod([1, *(1 - rate * curvature for rate in found.rates[:-1])])
    assert found.losses == pytest.approx((curvature * weights**2 / 2 + offset).tolist(), rel=1e-3, abs=1e-6)
    assert 0.03 < found.suggestion * curvature < 0.5
    assert 2 < found.rates[-1] * curvature < 100


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_the_suggestion_trains_a_network(precision):
    rate = search(train_dataloader=batches(16, 32), precision=precision, steps=100).suggestion
    trainer = make_trainer(
        optimizers=lambda model: torch.optim.AdamW(model.parameters(), lr=rate),
        train_dataloader=batches(16, 32),
        max_duration="5ep",
    )
    trainer.fit()
    assert trainer.evaluate(batches(4, 32, seed=1))["eval/loss"] < 0.3


def test_steps_that_overflow_while_the_loss_scale_settles_use_up_no_rate():
    found = on_a_parabola(1000, precision="fp16")
    assert found.suggestion == pytest.approx(on_a_parabola(1000).suggestion)


@pytest.mark.parametrize("loss", [F.cross_entropy, lambda outputs, targets: outputs.sum() * math.nan])
def test_a_loss_that_never_falls_gives_no_suggestion(loss):
    with pytest.warns(UserWarning, match="no rate is suggested"):
        assert search(loss=loss, lowest=1e-12, highest=1e-10, train_dataloader=batches(50)).suggestion is None


def generators():
    return torch.get_rng_state().tolist(), np.random.get_state()[1].tolist(), random.getstate()


class Counting(torch.optim.Adam):
    def __init__(self, parameters):
        super().__init__(parameters, lr=0.01)
        self.steps = 0

    def step(self, closure=None):
        self.steps += 1
        return super().step(closure)


def test_the_real_run_is_as_if_there_had_been_no_search(tmp_path):
    def arguments():
        model = mlp(dropout=0.1, batch_norm=True).eval()
        optimizer = Counting(model.parameters())
        return {
            "model": model,
            "optimizers": optimizer,
            "schedulers": ComposableScheduler(torch.optim.lr_scheduler.StepLR(optimizer, 2), "batch"),
            "train_dataloader": Loader(TensorDataset(*samples(64)), batch_size=32, shuffle=True),
            "eval_dataloader": batches(1),
            "algorithms": [EMA(), MagnitudePruning(0.5)],
            "callbacks": Watch("init", lambda state: None),
            "max_duration": "2ep",
        }

    searched, fresh = arguments(), arguments()
    before, state = generators(), copy.deepcopy(searched["optimizers"].state_dict())
    assert search(**searched, run_dir=tmp_path / "run", checkpoints=Checkpoints(best="eval/loss")).suggestion
    assert generators() == before and searched["optimizers"].state_dict() == state
    assert not (searched["model"].training or searched["optimizers"].steps or searched["callbacks"].seen)
    assert not list(tmp_path.iterdir())
    assert all(each.grad is None and not each._backward_hooks for each in searched["model"].parameters())
    make_trainer(**searched).fit(), make_trainer(**fresh).fit()
    assert_same_bits(searched["model"], fresh["model"])


def test_surgery_is_done_on_the_copy():
    model = mlp()
    assert search(model, algorithms=ChannelPruning(0.5)).losses != search(model).losses
    assert_same_bits(model, mlp())


def test_the_search_starts_from_the_weights_that_the_run_would(tmp_path):
    make_trainer(mlp(5)).export(tmp_path / "start.safetensors")
    assert search(checkpoints=Checkpoints(weights_from=tmp_path / "start.safetensors")) == search(mlp(5))


def test_groups_keep_the_ratio_of_their_rates():
    def optimizers(model):
        made.append(
            torch.optim.Adam(
                [{"params": model[0].parameters()}, {"params": model[2].parameters(), "lr": torch.tensor(0.4)}], lr=0.1
            )
        )
        return made[0]

    made = []
    found = search(optimizers=optimizers, highest=0.1)
    assert [float(group["lr"]) for group in made[0].param_groups] == pytest.approx([found.rates[-1], 0.4])


class Stream:
    """Goes on from where it was, each time that it is iterated."""

    def __init__(self):
        self.position, self.data = 3, batches(2, 32)

    def __iter__(self):
        for _ in count():
            self.position += 1
            yield self.data[self.position % 2]


class SavedStream(Stream):
    def __init__(self):
        super().__init__()
        self.lock = threading.Lock()  # So it can't be copied.

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


@pytest.mark.parametrize("kind", [Stream, SavedStream])
def test_a_stream_keeps_its_position_after_an_exception_too(kind):
    stream, calls = kind(), count(-5)
    assert search(train_dataloader=stream) == search()
    with pytest.raises(ZeroDivisionError):
        search(train_dataloader=stream, loss=lambda *pair: F.cross_entropy(*pair) * (1 / next(calls)))
    assert stream.position == 3


def test_an_iterator_is_copied_if_it_can_be_and_else_refused_unread():
    data = batches(2, 32) * 30
    iterator, generator = iter(data), (batch for batch in data)
    assert search(train_dataloader=iterator) == search()
    with pytest.raises(ConfigError, match="would use up batches"):
        search(train_dataloader=generator)
    assert next(iterator) is next(generator) is data[0]


def test_a_samplers_own_generator_is_left_alone():
    generator = torch.Generator().manual_seed(1)
    before, sampler = generator.get_state(), WeightedRandomSampler([1.0] * 64, 64, generator=generator)
    assert search(train_dataloader=DataLoader(TensorDataset(*samples(64)), batch_size=32, sampler=sampler)).suggestion
    assert torch.equal(generator.get_state(), before)


def test_a_loss_that_reaches_the_original_model_is_refused():
    model = mlp()
    with pytest.raises(ConfigError, match="uses the original's parameters"):
        search(model, loss=lambda *pair: F.cross_entropy(*pair) + model[0].weight.square().sum())
    assert model[0].weight.grad is None


def search_together(parallel):
    model = mlp()
    found = search(model, train_dataloader=Loader(TensorDataset(*samples(64)), batch_size=32), parallel=parallel)
    assert_same_bits(model, mlp())
    return found.suggestion


def test_processes_agree_and_the_model_stays_whole():
    assert run_on(2, search_together, "fsdp") == [search().suggestion] * 2


@pytest.mark.parametrize("arguments", [{"lowest": 0}, {"highest": 1e-9}, {"steps": 5}, {"optimizers": None}])
def test_bad_arguments_are_refused(arguments):
    with pytest.raises(ConfigError, match=next(iter(arguments))):
        search(**arguments)


def test_a_model_that_cannot_be_copied_is_refused():
    model = mlp()
    model.lock = threading.Lock()
    with pytest.raises(ConfigError, match="deepcopy failed"):
        search(model)


@pytest.mark.filterwarnings("ignore:.*weight_norm", "ignore:The loss did not fall")
@pytest.mark.parametrize("normalise", [torch.nn.utils.weight_norm, torch.nn.utils.spectral_norm])
def test_a_model_that_keeps_a_computed_weight_is_copied(normalise):
    model, data = mlp(), batches(1)
    normalise(model[0])
    for _ in range(50):  # Until the power iteration has settled.
        expected = F.cross_entropy(model(data[0][0]), data[0][1]).item()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    companions = {"teacher": torch.nn.utils.weight_norm(torch.nn.Linear(6, 3))}
    found = find_learning_rate(
        model=model, loss=F.cross_entropy, optimizers=optimizer, train_dataloader=data, companions=companions, steps=20
    )
    assert found.losses[0] == pytest.approx(expected, rel=1e-3)


@pytest.mark.filterwarnings("ignore:The loss did not fall")
def test_a_rate_that_ruins_the_weights_only_ends_the_sweep():
    model = torch.nn.Linear(6, 3)
    found = find_learning_rate(
        model=model,
        loss=lambda outputs, targets: 1e9 * outputs.mean(),
        optimizers=torch.optim.SGD(model.parameters(), lr=0.1),
        train_dataloader=batches(1),
        lowest=1e31,
        highest=1e38,
    )
    assert found.rates == (1e31,)


def test_a_phase_that_sits_out_some_steps_tries_each_rate_once():
    def losses(**turns):
        def objective(model, batch, state):
            return F.cross_entropy(model(batch[0]), batch[1])

        phase = Phase("only", objective, lambda model: torch.optim.SGD(model.parameters(), lr=0.1), **turns)
        return search(loss=None, optimizers=None, phases=[phase], train_dataloader=batches(1, 32)).losses

    assert losses(every="2ba", start="3ba") == losses()
