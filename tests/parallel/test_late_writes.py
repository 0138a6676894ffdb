import warnings

import pytest

from stretto import Access, Event, NonFiniteError
from tests.processes import run_on
from tests.support import Do, assert_same_bits, make_trainer, mlp, weights


def spoil_on_one_process(state):
    if state.rank == 1:
        state.model[0].weight.grad.fill_(float("nan"))


def train_with_spoilt_gradients():
    warnings.simplefilter("ignore", RuntimeWarning)
    trainer = make_trainer(algorithms=Do(Event.BEFORE_STEP, Access(writes={"gradients"}), spoil_on_one_process))
    with pytest.raises(NonFiniteError, match="Every step was discarded"):
        trainer.fit()
    return trainer.state.scaler.skipped_steps, weights(trainer.state.model)


def test_a_gradient_that_an_algorithm_spoils_on_one_process_is_discarded_on_all():
    for skipped, trained in run_on(2, train_with_spoilt_gradients):
        assert skipped == 4
        assert_same_bits(trained, weights(mlp()))
