"""`predictions` gives what `predict` lists, in constant memory, and leaves the run alone between two items."""

import random
import weakref

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

from stretto import ConfigError, Loader
from stretto.algorithms import EMA
from tests.processes import run_on
from tests.speedups.jobs import chat_batches, language_model, logits_of, rows_seen, trainer_for
from tests.support import assert_same_bits, batches, make_trainer, mlp, samples, weights


class Restless(nn.Linear):
    """It draws from the global generators and from its own, and passes a state from each batch to the next."""

    def __init__(self):
        super().__init__(6, 3)
        self.generator, self.calls = torch.Generator().manual_seed(1), 0
        self.register_buffer("total", torch.zeros(()))

    def forward(self, inputs):
        self.calls += 1
        self.total += inputs.mean()
        noise = torch.rand(()) + random.random() + torch.rand((), generator=self.generator)
        return super().forward(inputs) + noise + self.total + self.calls


def test_the_items_are_those_of_predict_whatever_is_drawn_between_them():
    trainer, data, found = make_trainer(Restless()), batches(20), []
    for outputs in trainer.predictions(data, seed=3):
        assert trainer.state.model.calls == 0
        found.append(outputs)
        torch.rand(5)
    assert_same_bits(found, trainer.predict(data, seed=3))


def test_between_two_items_the_caller_has_its_own_model_gradients_and_generators():
    model = mlp(dropout=0.5)
    trainer = make_trainer(model, algorithms=EMA(0.9))
    trainer.fit()
    trained, data = weights(model), batches(10)
    torch.manual_seed(5)
    expected = [torch.rand(()) for _ in data]
    torch.manual_seed(5)
    for outputs, draw, averaged in zip(trainer.predictions(data), expected, trainer.predict(data), strict=True):
        assert torch.equal(outputs, averaged)
        assert torch.is_grad_enabled()
        assert model.training
        assert torch.rand(()) == draw
        assert_same_bits(model, trained)


def test_an_iterator_that_is_left_unfinished_changes_nothing_in_training():
    trainer, untouched = (make_trainer(mlp(dropout=0.5), algorithms=EMA(0.9)) for _ in range(2))
    unfinished = trainer.predictions(batches(10))
    next(unfinished), next(unfinished)
    trainer.fit()
    untouched.fit()
    unfinished.close()
    assert_same_bits(trainer.state.model, untouched.state.model)


def test_the_speedups_apply_to_every_batch_and_never_between_two():
    model = language_model("BertForSequenceClassification").eval()
    data = [batch | {"labels": torch.tensor([0, 1, 1, 0])} for batch in chat_batches(4)]
    expected = [logits_of(model, batch).detach() for batch in data]
    seen = rows_seen(model.bert.encoder.layer[0].intermediate.dense)
    for outputs, logits in zip(trainer_for(model, None).predictions(data), expected, strict=True):
        torch.testing.assert_close(outputs.logits, logits)
        assert not any("forward" in vars(module) for module in model.modules())
        assert seen[-1] == 33  # The tokens that are not padding.


def test_the_live_tensors_do_not_grow_over_a_million_rows():
    class Rows:
        def __iter__(self):
            for _ in range(1000):
                yield watched(torch.zeros(1000, 6))

    def watched(tensor):
        live[id(tensor)] = tensor
        return tensor

    live, model, counts = weakref.WeakValueDictionary(), mlp(), []
    model.register_forward_hook(lambda module, inputs, outputs: watched(outputs))
    reads = []
    model.register_forward_pre_hook(lambda module, inputs: reads.append(len(inputs[0])))
    for index, outputs in enumerate(make_trainer(model).predictions(Rows())):
        watched(outputs)
        counts.append(len(live))
        assert len(reads) <= index + 64  # The outputs that wait to be taken.
    assert sum(reads) == 1_000_000
    assert max(counts) <= 5


def test_large_outputs_are_not_run_far_ahead():
    model, calls = nn.Linear(1, 2**10), []
    model.register_forward_hook(lambda *_: calls.append(None))
    data = [torch.zeros(2**11, 1)] * 12  # Each batch's outputs take 8 MiB.
    assert max(len(calls) - index for index, _ in enumerate(make_trainer(model).predictions(data))) == 2


def test_the_items_before_a_failure_are_given():
    found = []
    with pytest.raises(RuntimeError, match="shapes") as raised:
        found.extend(make_trainer().predictions([*batches(5), torch.zeros(2, 1)]))
    assert len(found) == 5
    assert "Raised after 5 batch(es) of dataloader." in raised.value.__notes__


def test_a_bad_argument_is_refused_before_the_first_item_is_asked_for():
    with pytest.raises(ConfigError, match="is a dataset"):
        make_trainer().predictions(TensorDataset(*samples()))


def predict_together():
    loader = Loader(TensorDataset(*samples(41)), 4)
    return [torch.cat(list(make_trainer(parallel=kind).predictions(loader))) for kind in ("ddp", "fsdp")]


def test_every_process_gets_all_the_items():
    expected = mlp()(samples(41)[0]).detach()
    for found in run_on(2, predict_together):
        torch.testing.assert_close(found, [expected, expected])
