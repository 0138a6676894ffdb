import copy
from pathlib import Path

import pytest
import torch
from torch.nn import functional as F

from stretto import Event
from tests.checkpoint.runs import facts
from tests.support import Watch, assert_same_bits


@pytest.fixture
def page(run_page):
    return run_page("optuna")


def test_pruned_trials_are_stopped_and_a_second_run_of_the_script_repeats_nothing(page, run_page):
    outcomes = {(trial.state.name, facts(Path(f"runs/trial-{trial.number}"))["status"]) for trial in page.study.trials}
    assert outcomes == {("COMPLETE", "finished"), ("PRUNED", "stopped")}
    again = run_page("optuna")
    assert (len(again.study.trials), again.losses) == (6, page.losses)
    assert not facts(Path("runs/fold-0"))["resumes"]


def test_a_fold_is_a_plain_loops_and_resumes_to_the_same_bits(page):
    seen = Watch(Event.BATCH_END, lambda state: state.batch)
    trainer = page.make_trainer(None, page.best_lr, 1, callbacks=[seen])
    model = copy.deepcopy(trainer.state.model)
    trainer.fit()
    optimizer = torch.optim.SGD(model.parameters(), lr=page.best_lr, momentum=0.9)
    held_out, classes = page.data[page.folds[1]]
    for inputs, targets in seen.seen:
        assert not (inputs[:, None] == held_out).all(2).any()
        optimizer.zero_grad()
        F.cross_entropy(model(inputs), targets).backward()
        optimizer.step()
    assert page.losses[1] == pytest.approx(F.cross_entropy(model(held_out), classes).item(), rel=1e-4)

    page.make_trainer("stopped", page.best_lr, 1, "7ba").fit()
    (resumed := page.make_trainer("stopped", page.best_lr, 1)).fit()
    assert_same_bits(resumed.state.model, trainer.state.model)
