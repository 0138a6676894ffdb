from itertools import cycle
from types import SimpleNamespace

import pytest

from stretto.run import build_step
from stretto.step import host_bound
from stretto.step.host_bound import STEPS, WARM_UP, HostBound
from tests.support import make_trainer


class Mark:
    """An event that can't be waited for, and is complete as `answers` say."""

    def __init__(self, *answers):
        self.answers, self.calls = cycle(answers), []

    def record(self):
        self.calls.append("record")

    def query(self):
        self.calls.append("query")
        return next(self.answers)


@pytest.mark.parametrize(
    ("idle", "loading", "between", "replays", "advice"),
    [
        ([True], 0.1, 0, False, "replay=True"),
        ([True], 3, 0, False, "loading took 75% of the time. Give the loader more workers"),
        ([True], 3, 0, True, "more workers"),
        ([True], 0.1, 0, True, None),
        ([True, True, False], 3, 0, False, None),
        ([True], 0.1, 5, False, None),
    ],
)
def test_the_advice_fits_the_cause_and_comes_once(idle, loading, between, replays, advice, monkeypatch):
    notes, run = [], SimpleNamespace(data_wait_seconds=0.0, now=0.0)
    monkeypatch.setattr(host_bound, "perf_counter", lambda: run.now)
    watch = HostBound(Mark(*idle), run, notes.append, replays)
    for _ in range(3 * (WARM_UP + STEPS)):
        run.now += between + loading
        run.data_wait_seconds += loading
        watch.batch_arrived()
        run.now += 1
        watch.step_queued()
    assert [advice in note for note in notes] == [True] * bool(advice)


def test_a_fit_marks_the_end_of_each_step_and_asks_in_the_next(monkeypatch):
    monkeypatch.setattr(build_step, "_mark_on", lambda device: mark)
    mark = Mark(False)
    make_trainer(max_duration=f"{WARM_UP + STEPS + 5}ba").fit()
    assert mark.calls == ["record", "query"] * STEPS
