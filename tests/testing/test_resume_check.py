import pytest
import torch

from stretto import Access, Algorithm, Event
from stretto.testing import check_algorithm


class ShrinkEveryFifth(Algorithm):
    access = {Event.AFTER_STEP: Access(writes={"parameters"})}
    calls = 0

    def apply(self, event, state, logger):
        self.calls += 1
        with torch.no_grad():
            next(state.model.parameters()).mul_(1 if self.calls % 5 else 0.5)


class Forgetful(ShrinkEveryFifth):
    def state_dict(self):
        return {}


class Remembering(ShrinkEveryFifth):
    def state_dict(self):
        return {"calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state["calls"]


class Unstorable(Remembering):
    def state_dict(self):
        return {"calls": self.calls, "extra": object()}


def test_state_that_is_not_saved_is_reported_and_saving_it_is_the_cure():
    with pytest.raises(AssertionError, match="ends on other weights"):
        check_algorithm(Forgetful())
    check_algorithm(ShrinkEveryFifth())
    check_algorithm(Remembering())


def test_state_that_cannot_be_stored_is_reported():
    with pytest.raises(AssertionError, match="Unstorable/extra"):
        check_algorithm(Unstorable())
