"""`loss_over="batch"` against plain torch on the whole batch."""

import itertools

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

from stretto import Access, ConfigError, ConflictError, DataError, Event, Loader, LossScaleOptions, Mean
from stretto.algorithms import SAM, SelectiveBackprop
from tests.objective.reference import assert_right_and_quiet, one_step, plain_step
from tests.processes import run_on
from tests.step.test_compiled_step import graphs  # noqa: F401
from tests.support import Do, Watch, assert_same_bits, make_trainer, metrics_lines, mlp, samples


class RecordedDropout(nn.Dropout):
    """Keeps the masks of the passes that have gradients, outside the module, or applies those that it is given."""

    masks, given = [], None

    def forward(self, inputs):
        mask = super().forward(torch.ones_like(inputs)) if self.given is None else self.given
        if torch.is_grad_enabled() and self.given is None:
            self.masks.append(mask)
        return inputs * mask


class Towers(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers, self.dropout = nn.Sequential(nn.Linear(6, 8), nn.Tanh(), nn.Linear(8, 8)), RecordedDropout(0.3)
        self.scale = nn.Parameter(torch.ones(1))

    def forward(self, inputs):
        left, right = self.dropout(self.layers(inputs)).chunk(2, dim=1)
        return {"left": left.clone(), "right": right.clone(), "scale": self.scale.exp().sum(), "nothing": None}


def info_nce(outputs, groups):
    scores = outputs["scale"] * outputs["left"] @ outputs["right"].T
    clashes = (groups[:, None] == groups).fill_diagonal_(False)
    return F.cross_entropy(scores.masked_fill(clashes, -9), torch.arange(len(scores)))


def cached_step(size, parts, parallel):
    RecordedDropout.masks.clear()
    loader = Loader(TensorDataset(*samples(size)), size)
    taken, said = one_step(Towers(), loader, loss=info_nce, loss_over="batch", grad_accum=parts, parallel=parallel)
    return taken, said, torch.cat([torch.empty(0, 8), *RecordedDropout.masks])


@pytest.mark.parametrize(
    ("processes", "size", "parts", "parallel"),
    [
        (1, 7, 1, "auto"),
        (1, 7, 3, "auto"),
        (2, 7, 1, "ddp"),
        (3, 7, 3, "ddp"),
        (3, 2, 2, "ddp"),
        (2, 7, 4, "fsdp"),
        (3, 2, 1, "fsdp"),
    ],
)
def test_info_nce_with_dropout_has_the_unsplit_gradient(processes, size, parts, parallel):
    arguments = size, parts, parallel
    results = [cached_step(*arguments)] if processes == 1 else run_on(processes, cached_step, *arguments)
    model, (inputs, groups) = Towers(), samples(size)
    shares = [size // processes + (rank < size % processes) for rank in range(processes)]
    model.dropout.given = torch.cat([masks[:share] for (_, _, masks), share in zip(results, shares, strict=True)])
    assert model.dropout.given.unique().numel() == 2
    for taken, said, _ in results:
        torch.testing.assert_close(taken, plain_step(model, lambda model: info_nce(model(inputs), groups)))
        assert said == []


class Tempered(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.tensor(2.0))

    def forward(self, outputs, targets):
        scores = self.scale * outputs @ outputs.T
        hits = Mean.over(scores.argmax(1) == torch.arange(len(scores)), weight=0)
        return {"rank": F.cross_entropy(scores, torch.arange(len(scores))), "hits": hits}


def with_a_loss_module(run_dir):
    model, loss, data = mlp(), Tempered(), Loader(TensorDataset(*samples(9)), 9)
    optimizer = torch.optim.SGD([*model.parameters(), loss.scale], lr=1)
    trainer = make_trainer(
        model, loss=loss, loss_over="batch", optimizers=optimizer, train_dataloader=data, grad_accum=2, run_dir=run_dir
    )
    before = trainer.evaluate(data)
    trainer.fit()
    return before, loss.scale.item()


def test_the_losss_own_weights_the_log_and_evaluation_count_the_whole_batch_once(tmp_path):
    parts = (loss := Tempered())(mlp()(samples(9)[0]), None)
    parts["rank"].backward()
    rank, hits = parts["rank"].item(), parts["hits"].item()
    for before, scale in run_on(2, with_a_loss_module, tmp_path):
        assert before == pytest.approx({"eval/loss": rank, "eval/loss/rank": rank, "eval/hits": hits})
        assert scale == pytest.approx(2 - loss.scale.grad.item())
    line = metrics_lines(tmp_path)[0]
    assert (line["train/loss"], line["train/hits"]) == pytest.approx((rank, hits))


def spread(outputs, targets):
    return F.cross_entropy(outputs, targets) - outputs.float().std(0).mean()


@pytest.mark.filterwarnings("ignore:grad_accum")
def test_buffers_change_once_and_callbacks_see_one_pass():
    seen = Watch(Event.AFTER_LOSS, lambda state: state.loss.item())
    cached, plain = (
        one_step(mlp(batch_norm=True), samples(8), grad_accum=2, **more)[0]
        for more in ({"loss_over": "batch", "callbacks": seen}, {})
    )
    torch.testing.assert_close(cached, plain)
    assert cached["1.num_batches_tracked"] == 2 and len(seen.seen) == 2 and seen.seen[0] == seen.seen[1]


@pytest.mark.parametrize(
    ("arguments", "tolerance"),
    [
        ({"algorithms": SAM()}, 1e-6),
        ({"precision": "fp16", "scaler": LossScaleOptions(1024)}, 3e-3),
        ({"compile": True}, 1e-6),
    ],
    ids=["SAM", "fp16", "compiled"],
)
def test_it_works_with_the_other_options(graphs, arguments, tolerance):  # noqa: F811
    split, whole = (
        one_step(mlp(), samples(8), loss=spread, loss_over="batch", grad_accum=parts, **arguments)[0]
        for parts in (3, 1)
    )
    torch.testing.assert_close(split, whole, rtol=0, atol=tolerance)


def test_it_resumes_to_the_same_bits(tmp_path):
    def run(run_dir, *ends):
        for end in ends:
            trainer = make_trainer(
                mlp(dropout=0.3), loss=spread, loss_over="batch", grad_accum=2, max_duration=end, run_dir=run_dir
            )
            trainer.fit()
        return trainer.state.model

    assert_same_bits(run(tmp_path, "3ba", "6ba"), run(None, "6ba"))


@pytest.mark.parametrize("parts", [1, 2])
def test_a_part_called_loss_that_is_no_total_is_trained_with_the_others(parts):
    def loss(outputs, targets):
        return {"loss": F.cross_entropy(outputs, targets), "spread": -outputs.std(0).mean()}

    model, (inputs, targets) = mlp(), samples(8)
    taken, said = one_step(model, (inputs, targets), loss=loss, loss_over="batch", grad_accum=parts)
    torch.testing.assert_close(taken, plain_step(model, lambda model: spread(model(inputs), targets)))
    assert len(said) == 1 and 'called "loss" beside' in said[0]


def test_a_batch_without_targets_gives_the_loss_none():
    model, inputs, loss = mlp(), samples(8)[0], lambda outputs, targets: outputs.std() if targets is None else None
    assert_right_and_quiet(model, [inputs], lambda m: m(inputs).std(), loss=loss, loss_over="batch", grad_accum=2)


def test_what_it_cannot_get_right_is_refused():
    def fit(change=lambda outputs: outputs, **arguments):
        (model := mlp()).register_forward_hook(lambda module, inputs, outputs: change(outputs))
        make_trainer(model, **{"loss": spread, "loss_over": "batch", "grad_accum": 2} | arguments).fit()

    calls = itertools.count()
    with pytest.raises(ConfigError, match="other outputs the second time"):
        fit(lambda outputs: outputs + next(calls))
    with pytest.raises(DataError, match=r"shapes are \(8, 3\) for 4"):
        fit(lambda outputs: outputs.repeat(2, 1))
    with pytest.raises(ConfigError, match="apart from the model"):
        fit(loss=None)
    with pytest.raises(ConflictError, match="Do writes 'loss'"):
        fit(algorithms=Do(Event.AFTER_LOSS, Access(writes={"loss"})))
    with pytest.raises(ConflictError, match="SelectiveBackprop ranks samples"):
        fit(algorithms=SelectiveBackprop())
    with pytest.raises(ConflictError, match="no sample has a loss of its own"):
        fit(callbacks=Watch(Event.BATCH_END, lambda state: state.compute_sample_losses(state.batch)))
    with pytest.raises(ConfigError, match="loss_over='all' is unknown"):
        fit(loss_over="all")
