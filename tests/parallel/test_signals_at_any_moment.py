"""A signal to one process stops all, wherever in `fit` it comes."""

import signal
from unittest import mock

import pytest

from stretto import Checkpoints, Rollback
from stretto.loop import fit
from stretto.run.checkpointer import Checkpointer
from tests.checkpoint.runs import after_step, facts, make_run
from tests.processes import rank, run_on
from tests.support import assert_same_bits, weights

MOMENTS = {
    "as a rollback is recorded": (Checkpointer, "roll_back", 1),
    "between a rollback's sessions": (fit, "session", 2),
    "as a rollback restores": (Checkpointer, "_restore_newest", 1),
    "during the last save": (Checkpointer, "wait", 2),
}


def build(run_dir):
    def ask(state):
        if not list(run_dir.glob("rollbacks/*/rollback.json")):
            state.request_rollback()

    policy = Checkpoints("2ba", rollback=Rollback("2ba", "2ba", "9ba"))
    return make_run(run_dir, 8, checkpoints=policy, callbacks=[after_step(6, ask)])


def signal_at_each_moment(folder, victim):
    """By moment: how `fit` ended, the status that it left, and the weights after another `fit`."""
    (unbroken := build(folder / "unbroken")).fit()
    outcomes = {}
    for moment, (owner, name, number) in MOMENTS.items():
        original, calls = getattr(owner, name), []

        def signalling(*arguments, original=original, calls=calls, number=number):
            calls.append(None)
            if len(calls) == number and rank() == victim:
                signal.raise_signal(signal.SIGTERM)
            return original(*arguments)

        trainer = build(folder / moment)
        with mock.patch.object(owner, name, signalling), pytest.raises(SystemExit) as ended:
            trainer.fit()
        status = None if rank() else facts(folder / moment)["status"]
        trainer.fit()
        outcomes[moment] = ended.value.code, status, weights(trainer.state.model)
    return weights(unbroken.state.model), outcomes


@pytest.mark.parametrize("victim", [0, 1])
def test_sigterm_to_one_process_ends_fit_on_all_and_loses_nothing(tmp_path, victim):
    first, second = run_on(2, signal_at_each_moment, tmp_path, victim)
    assert [status for _, status, _ in first[1].values()] == ["stopped", "stopped", "stopped", "finished"]
    for unbroken, outcomes in (first, second):
        for code, _, ended in outcomes.values():
            assert code == 143
            assert_same_bits(ended, unbroken)
