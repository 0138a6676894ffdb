import random
import threading

import numpy as np
import pytest
import torch
from torch import nn

from stretto import Access, Algorithm, ConfigError, Event
from stretto.algorithms import GradientClipping
from stretto.core.copies import same
from stretto.core.seeding import GlobalGenerators
from stretto.testing import check_algorithm
from tests.support import Do, assert_same_bits, batches, mlp, weights


def report(algorithm, **arguments):
    with pytest.raises(AssertionError) as caught:
        check_algorithm(algorithm, **arguments)
    return str(caught.value)


class Noise(Algorithm):
    access = {Event.AFTER_DATALOADER: Access(writes={"inputs"})}
    calls = 0

    def apply(self, event, state, logger):
        self.calls += 1
        state.inputs = state.inputs + torch.randn(state.inputs.shape, generator=state.rng)


class Careless(Algorithm):
    access = {
        Event.AFTER_DATALOADER: Access(reads={"inputs", "parameters"}, writes={"grad_accum"}),
        Event.AFTER_LOSS: Access(reads={"outputs"}),
        Event.EPOCH_END: Access(),
    }

    def match(self, event, state):
        return event is not Event.EPOCH_END

    def apply(self, event, state, logger):
        if event is Event.AFTER_DATALOADER:
            state.inputs.add_(state.targets.sum() * np.random.rand())
            if state.step == 10:
                state.model[0].bias.data.zero_()


@pytest.mark.parametrize("algorithm", [Noise(), Noise, GradientClipping(0.01)])
def test_a_sound_algorithm_passes(algorithm):
    assert check_algorithm(algorithm) is None


def test_every_problem_is_in_one_report_with_its_fix():
    text = report(Careless())
    for expected in (
        "found 7 problems",
        'Event.AFTER_DATALOADER: Access(reads={"targets"})',
        'Event.AFTER_DATALOADER: Access(writes={"inputs"})',
        'Event.AFTER_DATALOADER: Access(writes={"parameters"})',
        "writes 'grad_accum' at AFTER_DATALOADER, but never changed it",
        "reads 'outputs' at AFTER_LOSS, but never read it",
        "Event.EPOCH_END, but was never applied",
        "generator=state.rng",
    ):
        assert expected in text


def test_an_access_that_no_declaration_allows_is_reported():
    assert "Move it to Event.AFTER_LOSS" in report(Do(Event.BATCH_START, Access(), lambda state: state.loss))


@pytest.mark.parametrize("draw", [lambda: torch.rand(1), lambda: np.random.rand(), lambda: random.random()])
def test_each_global_generator_is_noticed(draw):
    assert "used a global generator" in report(Do(Event.EVAL_END, Access(), lambda _: draw()), max_duration="1ba")


def test_the_default_run_fires_every_event():
    idle = Do(Event.INIT, Access())
    idle.access = dict.fromkeys(Event, Access())
    assert check_algorithm(idle) is None


def test_dropout_in_a_second_pass_and_new_layers_are_not_reported_against_the_algorithm():
    again = Do(Event.AFTER_LOSS, Access(reads={"batch", "parameters"}), lambda s: s.compute_loss(s.batch))
    assert check_algorithm(again, model=mlp(dropout=0.5), train_dataloader=batches()) is None
    grow = Do(Event.INIT, Access(writes={"architecture"}), lambda state: state.model.append(nn.Linear(4, 4)))
    assert check_algorithm(grow) is None


def test_a_change_of_setting_counts_as_a_write():
    grow = Do(Event.EPOCH_END, Access(writes={"train_batch_size"}), lambda s: setattr(s, "train_batch_size", 32))
    assert check_algorithm(grow) is None


def test_the_arguments_and_the_generators_are_left_as_they_were():
    algorithm, model, generators = Noise(), mlp(batch_norm=True), GlobalGenerators()
    optimizer = torch.optim.Adam(model.parameters())
    before, contents = weights(model), generators.capture()
    check_algorithm(algorithm, model=model, optimizers=optimizer, train_dataloader=batches())
    assert algorithm.calls == 0 and not optimizer.state and same(generators.capture(), contents)
    assert_same_bits(weights(model), before)


def test_an_algorithm_that_cannot_be_copied_needs_a_factory():
    def make():
        algorithm = Noise()
        algorithm.lock = threading.Lock()
        return algorithm

    with pytest.raises(ConfigError, match="Pass a function that makes the algorithm"):
        check_algorithm(make())
    check_algorithm(make)


def test_anything_else_is_refused():
    with pytest.raises(ConfigError, match="takes an Algorithm"):
        check_algorithm("MixUp")
