"""Batches that a collate_fn or a stream drops by giving None."""

import pytest
import torch
from torch.nn import functional as F
from torch.utils.data import DataLoader, default_collate

from stretto import BatchSpec, DataError, Event, Loader
from stretto.algorithms import EMA
from stretto.schedules import Cosine
from tests.parallel.workloads import assert_close, by_hand, each_strategy, fitted, sgd
from tests.processes import run_on
from tests.support import Watch, assert_same_bits, batches, make_trainer, mlp, samples

BAD = {0, 1, 2, 3, 4, 5, 12, 13, 14, 15, 17, 20, 21, 22, 23}  # In fours: all, a half, none, all, one and all.


def dataset():
    return [None if index in BAD else pair for index, pair in enumerate(zip(*samples(24), strict=True))]


def readable(chosen):
    good = [each for each in chosen if each is not None]
    return default_collate(good) if good else None


def loader(**arguments):
    return Loader(dataset(), 4, collate_fn=readable, **arguments)


def kept():
    return [batch for batch in DataLoader(dataset(), 4, collate_fn=readable) if batch is not None]


class Stream:
    def __iter__(self):
        return iter(DataLoader(dataset(), 4, collate_fn=readable))


def results(data, **arguments):
    trainer = make_trainer(optimizers=sgd, train_dataloader=data, max_duration="2ep", **arguments)
    return fitted(trainer), trainer.evaluate(data)["eval/loss"], torch.cat(trainer.predict(data))


def expected():
    model, (inputs, targets) = mlp(), map(torch.cat, zip(*kept(), strict=True))
    weights, _ = by_hand(model, kept() * 2, F.cross_entropy)
    return weights, F.cross_entropy(model(inputs), targets).item(), model(inputs).detach()


@pytest.mark.parametrize(
    ("data", "arguments"),
    [
        (loader(), {}),
        (loader(num_workers=1), {"grad_accum": 2}),
        (loader(), {"grad_accum": 2, "batch_spec": BatchSpec(split="samples")}),
        (Stream(), {}),
    ],
)
def test_the_results_are_those_of_a_loop_that_skips_them(data, arguments):
    assert_close(results(data, **arguments), expected())


def together(parallel):
    return results(loader(), parallel=parallel, grad_accum=2)


@each_strategy
def test_any_or_all_of_the_processes_may_drop_their_shares(parallel):
    assert_close(run_on(2, together, parallel), [expected()] * 2)


def test_the_step_counts_on_the_clock_and_is_neither_applied_nor_discarded(tmp_path):
    seen = Watch(Event.BATCH_END, lambda state: (bool(state.step_applied), bool(state.loss.isnan())))
    trainer = make_trainer(
        train_dataloader=loader(), callbacks=seen, run_dir=tmp_path, log_interval="1ba", progress=True
    )
    reached = trainer.fit()
    assert (reached.batch, reached.sample, trainer.state.scaler.skipped_steps) == (6, 24 - len(BAD), 0)
    assert seen.seen == [(applied, not applied) for applied in (False, True, True, False, True, False)]


@pytest.mark.parametrize("data", [loader(), Stream()])
def test_a_run_that_is_stopped_after_every_step_resumes_exactly(data, tmp_path):
    def fit(**arguments):
        arguments |= {"train_dataloader": data, "max_duration": "8ba", "schedulers": Cosine(), "algorithms": EMA(0.5)}
        return fitted(make_trainer(mlp(dropout=0.3, batch_norm=True), **arguments))

    stop = Watch(Event.BATCH_END, lambda state: state.request_stop())
    assert_same_bits([fit(run_dir=tmp_path, callbacks=stop) for _ in range(8)][-1], fit())


def test_a_loader_outside_a_trainer_leaves_them_out():
    assert_same_bits(list(loader()), kept())


@pytest.mark.parametrize("duration", ["2ba", "100sp"])
def test_a_collate_function_that_returns_nothing_is_an_error(duration):
    forgetful = Loader(dataset(), 4, collate_fn=lambda chosen: None)
    with pytest.raises(DataError, match="train_dataloader gave None in place of every batch"):
        make_trainer(train_dataloader=forgetful, max_duration=duration).fit()
    with pytest.raises(DataError, match="eval_dataloader gave None in place of every batch"):
        make_trainer(train_dataloader=batches()).evaluate(forgetful)
