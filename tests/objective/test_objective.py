import copy
from collections import namedtuple
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_sequence

from stretto import BatchSpec, ConfigError, DataError
from tests.objective.reference import by_hand, sgd
from tests.support import batches, make_trainer, mlp, weights

Pair = namedtuple("Pair", "features classes")


@dataclass(frozen=True)
class Record:
    x: torch.Tensor
    y: torch.Tensor
    source: str = "test"


class Adapter(nn.Module):
    """`mlp`, called through `call(net, *args, **kwargs)`."""

    def __init__(self, call, loss=None):
        super().__init__()
        self.net, self.call = mlp(), call
        if loss is not None:
            self.loss = loss

    def forward(self, *args, **kwargs):
        return self.call(self.net, *args, **kwargs)


def plain(net, x):
    return net(x)


CONVENTIONS = {
    "list": (lambda x, y: [x, y], plain, None, F.cross_entropy),
    "namedtuple": (Pair, plain, None, F.cross_entropy),
    "dataclass": (Record, plain, None, F.cross_entropy),
    "dict": (lambda x, y: {"label": y, "image": x}, plain, None, F.cross_entropy),
    "keywords": (lambda x, y: {"b": x, "a": 2 * x, "y": y}, lambda net, a, b: net(a - b), None, F.cross_entropy),
    "nested": (lambda x, y: ({"a": [x, x]}, y), lambda net, x: net(x["a"][1]), None, F.cross_entropy),
    "loss module": (lambda x, y: (x, y), plain, nn.CrossEntropyLoss(), None),
    "loss method": (lambda x, y: (y, "-", x), lambda net, b: net(b[2]), lambda o, b: F.cross_entropy(o, b[0]), None),
    "in forward": (lambda x, y: {"x": x, "y": y}, lambda net, x, y: {"loss": F.cross_entropy(net(x), y)}, None, None),
}


@pytest.mark.parametrize("parts", [1, 3])
@pytest.mark.parametrize("convention", CONVENTIONS)
def test_every_convention_trains_like_a_hand_written_loop(convention, parts):
    pack, call, own_loss, loss = CONVENTIONS[convention]
    model, data = Adapter(call, own_loss), [pack(*batch) for batch in batches()]
    end = make_trainer(model, loss=loss, optimizers=sgd, train_dataloader=data, grad_accum=parts).fit()
    expected = by_hand(mlp(), batches(), lambda net, batch: F.cross_entropy(net(batch[0]), batch[1]))
    torch.testing.assert_close(weights(model.net), expected)
    assert end.sample == 32


@pytest.mark.parametrize("counted", [True, False])
def test_a_batch_spec_makes_a_batch_of_any_class_work(counted):
    spec = BatchSpec(
        count_terms=lambda batch: len(batch.y),
        count_tokens=lambda batch: batch.x.numel(),
        count_samples=(lambda batch: 2 * len(batch.y)) if counted else None,
        split=lambda batch, _: [SimpleNamespace(x=batch.x[s], y=batch.y[s]) for s in (slice(1), slice(1, None))],
    )
    model = Adapter(lambda net, batch: net(batch.x), lambda outputs, batch: F.cross_entropy(outputs, batch.y))
    data = [SimpleNamespace(x=x, y=y) for x, y in batches()]
    end = make_trainer(model, loss=None, optimizers=sgd, train_dataloader=data, grad_accum=2, batch_spec=spec).fit()
    expected = by_hand(mlp(), batches(), lambda net, batch: F.cross_entropy(net(batch[0]), batch[1]))
    torch.testing.assert_close(weights(model.net), expected)
    assert (end.sample, end.token) == (64 if counted else 32, 32 * 6)


def test_packed_sequences_are_split_by_sequence_and_weighted_by_token():
    class Tagger(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.rnn = nn.Embedding(5, 4), nn.GRU(4, 5)

        def forward(self, packed):
            return self.rnn(packed._replace(data=self.embed(packed.data)))[0].data

    def loss(outputs, targets):
        return F.cross_entropy(outputs, targets.data)

    texts = [torch.arange(length) for length in (1, 5, 2, 4, 3)]
    batch = tuple(pack_sequence(each, enforce_sorted=False) for each in (texts, [4 - text for text in texts]))
    model = Tagger()
    expected = by_hand(copy.deepcopy(model), [batch], lambda net, batch: loss(net(batch[0]), batch[1]))
    trainer = make_trainer(model, loss=loss, optimizers=sgd, train_dataloader=[batch], grad_accum=3)
    end = trainer.fit()
    torch.testing.assert_close(weights(model), expected)
    assert (end.sample, end.token) == (5, 15)
    torch.testing.assert_close(trainer.predict([batch[0]]), [model(batch[0])])


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (nn.CrossEntropyLoss, r"loss=CrossEntropyLoss\(\)"),
        ("cross_entropy", "loss=F.cross_entropy"),
    ],
)
def test_a_loss_that_cannot_work_is_refused_at_set_up(loss, message):
    with pytest.raises(ConfigError, match=message):
        make_trainer(loss=loss)


@pytest.mark.parametrize("parts", [1, 2])
def test_a_loss_that_is_not_reduced_is_refused_in_the_first_step(parts):
    with pytest.raises(ConfigError, match="not a scalar. Return a mean"):
        make_trainer(loss=partial(F.cross_entropy, reduction="none"), grad_accum=parts).fit()


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"loss": lambda o, t: F.cross_entropy(o, t, reduction="none")}, ConfigError, r"\(8,\), not a scalar.*mean"),
        ({"loss": lambda o, t: {"a": o.mean(), "b": o}}, ConfigError, "part 'b'"),
        ({"loss": lambda o, t: None}, ConfigError, "not a scalar"),
        ({"loss": None}, ConfigError, "There is no loss.*loss=fn"),
        ({"train_dataloader": [(*batch, batch[1]) for batch in batches()]}, DataError, "tuple of 3.*loss.outputs"),
        ({"train_dataloader": [x for x, _ in batches()]}, DataError, "targets can't be found"),
        ({"batch_spec": BatchSpec(count_terms=lambda batch: batch[1])}, ConfigError, "count_terms.*one number"),
        ({"batch_spec": BatchSpec(count_terms=lambda batch: float("inf"))}, ConfigError, "count_terms.*finite"),
        ({"batch_spec": BatchSpec(count_tokens=lambda batch: None)}, ConfigError, "count_tokens.*one number"),
        ({"batch_spec": BatchSpec(count_samples=lambda batch: -1)}, ConfigError, "count_samples.*negative"),
        ({"batch_spec": BatchSpec(split=lambda batch, parts: []), "grad_accum": 2}, DataError, "no microbatch"),
    ],
)
def test_a_mistake_that_needs_a_batch_is_named_in_the_first_step(arguments, error, message):
    trainer = make_trainer(**arguments)
    with pytest.raises(error, match=message):
        trainer.fit()
    assert trainer.state.step == 0
