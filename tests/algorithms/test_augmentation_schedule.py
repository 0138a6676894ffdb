from functools import partial

import pytest
import torch
from torch.utils.data import TensorDataset

from stretto import ConfigError, Event, Loader
from stretto.algorithms import AugmentationSchedule
from tests.support import Watch, batches, make_trainer, samples


def fill(value, sample):
    return torch.full_like(sample[0], value), sample[1]


ONE, TWO, THREE = (partial(fill, value) for value in (1, 2, 3))


def marks(schedule, workers=0, **arguments):
    """Which transform made each of eight batches: 1 for the Loader's own, and 0 for none."""
    dataset = TensorDataset(torch.zeros(32, 6), samples()[1])
    loader = Loader(dataset, batch_size=4, transform=ONE, num_workers=workers)
    watch = Watch(Event.AFTER_DATALOADER, lambda state: state.inputs.unique().item())
    make_trainer(train_dataloader=loader, algorithms=[schedule], callbacks=[watch], audit="strict", **arguments).fit()
    return watch.seen


def scripted(scores):
    """Arguments for an evaluation after each step, with these results."""
    left = iter(scores)
    metrics = {"score": lambda outputs, targets: torch.tensor(next(left))}
    return {"eval_dataloader": batches(1), "eval_interval": "1ba", "metrics": metrics}


@pytest.mark.parametrize("workers", [0, 2])
def test_each_stage_starts_at_a_definite_batch_whatever_was_prefetched(workers):
    schedule = AugmentationSchedule({"2ba": TWO, "18sp": THREE, "0.8dur": None})
    assert marks(schedule, workers) == [1, 1, 2, 2, 2, 3, 3, 0]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [1, 1, 1, 2, 2, 3, 3, 3]),
        ({"patience": "2ba"}, [1, 1, 1, 1, 2, 2, 2, 2]),
        ({"mode": "max"}, [1, 1, 2, 2, 2, 2, 3, 3]),
    ],
)
@pytest.mark.usefixtures("no_trial_evaluation")
def test_the_next_stage_starts_when_results_stop_improving(options, expected):
    schedule = AugmentationSchedule([TWO, THREE], monitor="eval/score", **{"mode": "min"} | options)
    assert marks(schedule, **scripted([5.0, 4.0, 4.0, 6.0, 7.0, 3.0, 3.0, 3.0])) == expected


@pytest.mark.usefixtures("no_trial_evaluation")
def test_a_result_that_never_comes_is_refused():
    schedule = AugmentationSchedule([TWO], monitor="eval/accuracy", mode="max")
    with pytest.raises(ConfigError, match="Pass an eval_dataloader"):
        marks(schedule)
    with pytest.raises(ConfigError, match="eval/score"):
        marks(schedule, **scripted([1.0]))


@pytest.mark.usefixtures("no_trial_evaluation")
def test_evaluating_after_a_failed_fit_starts_no_stage():
    def fail(state):
        if state.step == 2 and not failures:
            failures.append(state.step)
            raise OSError("The disk is away.")

    failures, seen = [], Watch(Event.AFTER_DATALOADER, lambda state: state.inputs.unique().item())
    trainer = make_trainer(
        train_dataloader=Loader(TensorDataset(torch.zeros(16, 6), samples(16)[1]), batch_size=4, transform=ONE),
        algorithms=AugmentationSchedule([TWO], monitor="eval/score", mode="min"),
        callbacks=[Watch(Event.BATCH_START, fail), seen],
        **scripted([5.0, 4.0, 9.0, 3.0, 2.0]),
    )
    with pytest.raises(OSError, match="disk"):
        trainer.fit()
    assert trainer.evaluate(batches(1, seed=1))["eval/score"] == 9.0
    trainer.fit()
    assert seen.seen == [1, 1, 1, 1]
