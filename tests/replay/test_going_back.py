"""Recordings hold the optimizer's tensors, which a rollback replaces."""

from tests.replay.runs import replays
from tests.resume.test_rollback import make, recorded
from tests.support import assert_same_bits


def test_a_replayed_run_rolls_back_to_the_eager_bits(device, tmp_path):
    eager, replayed = (make(tmp_path / str(replay), device=device, replay=replay) for replay in (False, True))
    eager.fit(), replayed.fit()
    assert recorded(tmp_path / "True") == [(23, 15, 32)] and min(replays(replayed).values()) > 10
    assert_same_bits(replayed.state.model, eager.state.model)
