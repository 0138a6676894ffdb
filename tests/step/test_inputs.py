"""What the host prepares for a step can be tensors, and the step then gives the same weights."""

import dataclasses
from functools import partial

import torch
from torch.nn import functional as F

from stretto import Access, Event
from stretto.algorithms import MixUp
from stretto.data.targets import Share
from stretto.schedules import Cosine
from stretto.step.preparing import Preparer
from tests.support import Do, batches, make_trainer, weights


def test_microbatch_weights_rates_and_mixing_shares_can_all_be_tensors(monkeypatch):
    def shares_as_tensors(state):
        shares = tuple(Share(each.indices, torch.tensor(each.weight)) for each in state.targets.shares)
        state.targets = dataclasses.replace(state.targets, shares=shares)

    def weights_as_tensors(*arguments):
        inputs = prepare(*arguments)
        weighted = [each._replace(terms={"": torch.tensor(each.terms[""])}) for each in inputs.microbatches]
        totals = inputs.totals._replace(terms={"": torch.tensor(inputs.totals.terms[""])})
        converted.extend(weighted)
        return inputs._replace(microbatches=weighted, totals=totals)

    def fit(rate, *algorithms):
        trainer = make_trainer(
            loss=partial(F.cross_entropy, weight=torch.tensor([1.0, 2.0, 3.0])),
            optimizers=lambda model: torch.optim.SGD(model.parameters(), lr=rate, momentum=0.9),
            schedulers=Cosine(),
            train_dataloader=batches(4, 7),
            grad_accum=3,
            algorithms=[MixUp(1.0), *algorithms],
        )
        trainer.fit()
        return weights(trainer.state.model)

    with_numbers, prepare, converted = fit(0.1), Preparer.__call__, []
    monkeypatch.setattr(Preparer, "__call__", weights_as_tensors)
    with_tensors = fit(torch.tensor(0.1), Do(Event.BEFORE_FORWARD, Access(writes={"targets"}), shares_as_tensors))
    assert len(converted) == 12
    torch.testing.assert_close(with_tensors, with_numbers, rtol=0, atol=1e-6)
