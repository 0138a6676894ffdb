"""The trainer's own test of its weighting, and splitting by samples."""

import warnings

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from stretto import BatchSpec, Callback, ConfigError, ConflictError, Loader, Mean
from stretto.algorithms import MixUp
from tests.objective.reference import assert_right_and_quiet, one_step
from tests.processes import run_on
from tests.support import assert_same_bits, batches, make_trainer, mlp, samples


def said_by(action):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        action()
    return [str(each.message) for each in caught if "but BatchNorm" not in str(each.message)]


def contrastive(outputs, targets):
    return F.cross_entropy(outputs @ outputs.T, torch.arange(len(outputs)))


WRONG = {
    "a sum": lambda o, t: F.cross_entropy(o, t, reduction="sum"),
    "contrastive": contrastive,
    "a mask of its own": lambda o, t: o[t == 0].square().mean(),
    "batch Dice": lambda o, t: (o.softmax(1)[:, 0] * (t == 0)).sum() / (o.softmax(1)[:, 0] + (t == 0)).sum(),
    "a Mean with a false count": lambda o, t: Mean(o[o > 0].mean(), len(o)),
}


@pytest.mark.parametrize("kind", WRONG)
def test_a_loss_that_depends_on_the_split_gets_one_warning_with_both_numbers(kind):
    trainer = make_trainer(
        mlp(dropout=0.5), loss=WRONG[kind], grad_accum=2, max_duration="20ba", eval_dataloader=batches()
    )
    inputs, targets = batches()[0]
    together = WRONG[kind](mlp()(inputs), targets).item()
    (said,) = said_by(trainer.fit)
    assert f"of 8 samples is {together:.7g} together, but" in said
    remedies = ("Mean", "count_terms", 'loss=fn, with loss_over="batch"', 'split="samples"')
    assert all(word in said for word in ("grad_accum", *remedies))


@pytest.mark.parametrize("arguments", [{}, {"grad_accum": 2, "audit": "off"}, {"grad_accum": 2, "loss_over": "batch"}])
def test_but_not_if_nothing_is_split_or_the_check_is_off_or_needless(arguments):
    assert said_by(make_trainer(loss=contrastive, **arguments).fit) == []


def test_evaluation_is_checked_where_it_combines_batches():
    trainer = make_trainer(loss=contrastive)
    assert said_by(lambda: make_trainer(loss=contrastive).evaluate(batches(1))) == []
    (said,) = said_by(lambda: trainer.evaluate(batches(2)))
    assert "eval/loss depends" in said


def test_a_fault_that_begins_later_is_found_at_a_later_check():
    inputs, targets = batches()[0]
    data = [(inputs, targets * (step > 20)) for step in range(70)]
    assert len(said_by(make_trainer(loss=WRONG["a mask of its own"], train_dataloader=data, grad_accum=2).fit)) == 1


def warnings_of(kind, parallel):
    data = Loader(TensorDataset(*samples(17)), 8)
    return len(
        said_by(
            make_trainer(
                loss=WRONG.get(kind, F.cross_entropy), train_dataloader=data, eval_dataloader=data, parallel=parallel
            ).fit
        )
    )


@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
def test_several_processes_are_checked_without_grad_accum(parallel):
    assert run_on(2, warnings_of, "contrastive", parallel) == [1, 1]
    assert run_on(2, warnings_of, "right", parallel) == [0, 0]


class Noisy(nn.Module):
    """Draws in eval mode too, from two generators, and carries state of every kind from pass to pass."""

    def __init__(self, track_running_stats=True):
        super().__init__()
        self.inner, self.norm = mlp(dropout=0.3), nn.BatchNorm1d(6, track_running_stats=track_running_stats)
        self.source, self.calls, self.sizes = torch.Generator().manual_seed(0), 0, []
        self.register_buffer("drift", torch.zeros(()))

    def forward(self, inputs):
        self.calls += 1
        self.sizes.append(len(inputs))
        noise = torch.randn_like(inputs) + torch.randn(inputs.shape, generator=self.source)
        return self.inner(self.norm(inputs.add_(0.01)) + noise * (1 + self.drift.add_(0.01)) + 0.01 * self.calls)


@pytest.mark.parametrize("statistics", [True, False])
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_noise_dropout_and_batch_norm_raise_no_alarm_and_the_check_changes_no_bit(precision, statistics):
    models = []
    for audit in ("first", "off"):
        models.append(Noisy(statistics))
        arguments = {"train_dataloader": batches(70), "eval_dataloader": batches(), "precision": precision}
        assert said_by(make_trainer(models[-1], grad_accum=2, audit=audit, **arguments).fit) == []
    assert_same_bits(*models)
    assert models[0].sizes == models[1].sizes


def test_a_plain_value_that_is_logged_for_each_microbatch_is_warned_of():
    class Logs(Callback):
        def after_forward(self, state, logger):
            logger.log_metrics({"constant": 0.5, "rows": len(state.outputs), "size": state.outputs.abs().mean()})

    (said,) = said_by(make_trainer(callbacks=Logs(), grad_accum=3).fit)
    assert "'size' is logged for each microbatch" in said and "Mean" in said
    assert said_by(make_trainer(callbacks=Logs()).fit) == []


class Preferences(nn.Linear):
    def forward(self, batch):
        return super().forward(batch["inputs"])

    def loss(self, outputs, batch):
        chosen, rejected = outputs.chunk(2)
        return -F.logsigmoid(chosen - rejected).mean()


PAIRS = [{"chosen": chosen, "rejected": rejected} for chosen, rejected in samples(14)[0].view(7, 2, 6)]


def stacked(pairs):
    return {"inputs": torch.stack([pair.pop("chosen") for pair in pairs] + [pair.pop("rejected") for pair in pairs])}


def flattened(pairs):
    return {"inputs": stacked(pairs)["inputs"][None]}


class Streamed(IterableDataset):
    def __iter__(self):
        return map(dict, PAIRS)


LOADERS = {
    "Loader": lambda: Loader(PAIRS, 7, collate_fn=stacked),
    "workers": lambda: DataLoader(PAIRS, 7, collate_fn=stacked, num_workers=1),
    "stream": lambda: DataLoader(Streamed(), 7, collate_fn=stacked),
}


def split_by_samples(kind, parts):
    torch.manual_seed(0)
    model, batch, spec = Preferences(6, 1), stacked(list(map(dict, PAIRS))), BatchSpec(split="samples")
    whole = lambda model: model.loss(model(batch), batch)  # noqa: E731
    assert_right_and_quiet(model, LOADERS[kind](), whole, loss=None, batch_spec=spec, grad_accum=parts)
    trainer = make_trainer(model, loss=None, batch_spec=spec, train_dataloader=LOADERS[kind]())
    assert trainer.evaluate(Loader(PAIRS, 3, collate_fn=stacked))["eval/loss"] == pytest.approx(whole(model).item())
    return trainer.fit().sample.value


@pytest.mark.parametrize("kind", LOADERS)
@pytest.mark.parametrize("parts", [1, 3])
def test_splitting_by_samples_keeps_pairs_together_and_counts_them_as_drawn(kind, parts):
    assert split_by_samples(kind, parts) == 7


def test_so_it_does_on_several_processes():
    assert run_on(2, split_by_samples, "Loader", 2) == [7, 7]


@pytest.mark.parametrize(
    ("collate", "words"), [(stacked, "drew 7 samples, but the batch has 14 rows"), (flattened, "can't split")]
)
def test_without_it_such_batches_are_warned_of(collate, words):
    loader = Loader(PAIRS, 7, transform=dict, collate_fn=collate)
    _, (said,) = one_step(
        nn.Linear(6, 1), loader, loss=lambda o, t: o.mean(), grad_accum=2, batch_spec=BatchSpec(targets=len)
    )
    assert words in said and "grad_accum=2" in said and 'split="samples"' in said


def test_it_is_refused_where_it_cannot_work():
    spec = BatchSpec(split="samples")
    with pytest.raises(ConfigError, match="come ready made"):
        make_trainer(batch_spec=spec)
    with pytest.raises(ConflictError, match="MixUp changes the batch"):
        make_trainer(batch_spec=spec, train_dataloader=Loader(TensorDataset(*samples()), 8), algorithms=MixUp())
    with pytest.raises(ConfigError, match='or "samples"'):
        BatchSpec(split="rows")


@pytest.mark.parametrize("layout", [lambda x, y, w: (x, y, w), lambda x, y, w: {"rows": x, "classes": y, "trust": w}])
def test_targets_can_be_found_by_a_function(layout):
    (inputs, classes), trust, model = samples(8), torch.arange(8.0), mlp()
    batch = layout(inputs, classes, trust)
    spec = BatchSpec(targets=lambda batch: tuple(batch.values() if isinstance(batch, dict) else batch)[1:])
    loss = lambda o, t: Mean.over(F.cross_entropy(o, t[0], reduction="none"), t[1])  # noqa: E731
    whole = lambda model: (F.cross_entropy(model(inputs), classes, reduction="none") * trust).sum() / trust.sum()  # noqa: E731
    assert_right_and_quiet(model, batch, whole, loss=loss, batch_spec=spec, grad_accum=2)
