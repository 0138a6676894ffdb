"""A metric function gives its value on all the data, whether or not it is a mean."""

import math
import weakref

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

from stretto import ConfigError, Loader, Mean, Trainer
from stretto.scoring import metric_functions
from tests.processes import run_on

CLASSES = 4


def in_class_order():
    targets = torch.arange(CLASSES).repeat_interleave(torch.tensor([8, 4, 12, 5]))
    return F.one_hot(targets) + torch.randn(29, CLASSES, generator=torch.Generator().manual_seed(0)), targets


def hits(outputs, targets):
    return (outputs.argmax(-1) == targets).float()


def macro_f1(outputs, targets):
    predicted, true = F.one_hot(outputs.argmax(1), CLASSES), F.one_hot(targets, CLASSES)
    return (2 * (predicted * true).sum(0) / (predicted + true).sum(0).clamp(min=1)).mean()


def recall_of_present_classes(outputs, targets):
    found = [hits(outputs, targets)[targets == index].mean() for index in range(CLASSES) if (targets == index).any()]
    return sum(found) / len(found)


def recall_of_selections(outputs, targets):
    found = [own.mean() for index in range(CLASSES) if len(own := hits(outputs, targets)[targets == index])]
    return sum(found) / len(found)


def average_precision(outputs, targets):
    relevant = (targets == 0)[outputs[:, 0].argsort(descending=True)]
    return (relevant.cumsum(0) / torch.arange(1, len(targets) + 1))[relevant].mean()


def auc(outputs, targets):
    return (outputs[targets == 0, 0][:, None] > outputs[targets != 0, 0]).float().mean()


def auc_that_needs_two_classes(outputs, targets):
    if targets.min() == targets.max():
        raise ValueError("Only one class is present.")
    return auc(outputs, targets)


def guarded_recall(outputs, targets):
    return hits(outputs, targets)[targets == 2].mean() if (targets == 2).any() else 0.0


MEANS = {
    "accuracy": lambda o, t: hits(o, t).mean(),
    "error in percent": lambda o, t: 100 * (1 - hits(o, t).mean()),
    "recall of a late class": lambda o, t: hits(o, t)[t == 2].mean(),
    "a quotient": lambda o, t: (hits(o, t) * (t > 0)).sum() / (t > 0).sum().clamp(min=1),
    "a quotient in Python": lambda o, t: hits(o, t).sum().item() / len(t),
    "guarded": guarded_recall,
    "mae": lambda o, t: F.l1_loss(o, F.one_hot(t, CLASSES).float()),
    "a Mean": lambda o, t: Mean.over(hits(o, t), t == 1),
}
OTHERS = {
    "f1": macro_f1,
    "present classes": recall_of_present_classes,
    "selections": recall_of_selections,
    "average precision": average_precision,
    "auc": auc,
    "auc that raises": auc_that_needs_two_classes,
    "auc with a guard": lambda o, t: math.nan if t.min() == t.max() else auc(o, t),
    "rmse": lambda o, t: o.square().mean().sqrt(),
    "root in Python": lambda o, t: math.sqrt(o.square().mean().item()),
    "variance": lambda o, t: (o - o.mean(0)).square().mean(),
    "product": lambda o, t: hits(o, t).mean() * t.float().mean(),
    "two counts": lambda o, t: hits(o, t).mean() + o[o > 0].mean(),
    "sum": lambda o, t: hits(o, t).sum(),
    "in NumPy": lambda o, t: (o.numpy().argmax(1) == t.numpy()).mean(),
    "in place": lambda o, t: o.sigmoid_().median(),
    "in dataset order": lambda o, t: o[:, 0].diff().abs().mean(),
}


def scores(metrics, loader, model=None, **options):
    options = {"loss": F.cross_entropy, "device": "cpu"} | options
    results = Trainer(model=model or nn.Identity(), metrics=metrics, **options).evaluate(loader)
    return {name: results[f"eval/{name}"] for name in metrics}


def check_scores(metrics, size):
    expected = {name: float(metric(*in_class_order())) for name, metric in metrics.items()}
    assert scores(metrics, Loader(TensorDataset(*in_class_order()), size)) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("size", [1, 4, 7, 29])
def test_each_function_gives_its_value_on_all_the_data(size):
    for name, metric in (MEANS | OTHERS).items():
        check_scores({name: metric}, size)


def check_on_this_process():
    for size in (2, 7):
        check_scores(MEANS | OTHERS, size)


def test_so_it_does_on_processes_with_uneven_shares():
    run_on(3, check_on_this_process)


@pytest.mark.parametrize("size", [1, 4])
def test_a_mean_needs_no_room_for_outputs(monkeypatch, size):
    monkeypatch.setattr(metric_functions, "MOST_KEPT_BYTES", 0)
    check_scores(MEANS, size)


@pytest.mark.parametrize("name", ["f1", "auc", "auc with a guard", "selections"])
def test_past_the_limit_any_other_is_refused(monkeypatch, name):
    monkeypatch.setattr(metric_functions, "MOST_KEPT_BYTES", 100)
    with pytest.raises(ConfigError, match=rf"'{name}'.*too large.*stretto.Mean.*update, compute and reset"):
        check_scores({name: OTHERS[name]}, 4)


def test_the_outputs_of_earlier_batches_are_let_go():
    alive, model = [], nn.Linear(CLASSES, CLASSES)
    model.register_forward_hook(lambda module, inputs, outputs: alive.append(weakref.ref(outputs)))

    def accuracy(outputs, targets):
        assert sum(reference() is not None for reference in alive) == 1
        return hits(outputs, targets).mean()

    assert 0 < scores({"accuracy": accuracy}, Loader(TensorDataset(*in_class_order()), 4), model)["accuracy"] < 1


def test_metrics_get_fp32_outputs():
    metrics = {"bytes": lambda outputs, targets: outputs.itemsize}
    assert scores(metrics, [in_class_order()], nn.Linear(CLASSES, CLASSES), precision="bf16") == {"bytes": 4}


def language_model_and_batches():
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=5, hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=2
    )
    rows = [torch.randint(5, (count, length)) for count, length in ((3, 4), (3, 9), (1, 6))]
    return transformers.LlamaForCausalLM(config), [{"input_ids": ids, "labels": ids} for ids in rows]


def next_tokens(outputs, labels):
    kept = labels[:, 1:] != -100
    return outputs.logits[:, :-1][kept], labels[:, 1:][kept]


def test_batches_of_different_lengths_with_a_loss_and_a_cache_in_their_outputs():
    model, batches = language_model_and_batches()
    pairs = [next_tokens(model(**batch), batch["labels"]) for batch in batches]
    logits, labels = map(torch.cat, zip(*pairs, strict=True))
    perplexity = F.cross_entropy(logits, labels).exp().item()
    metrics = {
        "from the loss": lambda outputs, _: math.exp(outputs.loss),
        "from the logits": lambda *both: F.cross_entropy(*next_tokens(*both)).exp(),
        "accuracy": lambda *both: hits(*next_tokens(*both)).mean(),
    }
    expected = dict(zip(metrics, (perplexity, perplexity, hits(logits, labels).mean().item()), strict=True))
    assert scores(metrics, batches, model, loss=None) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("lengths", [(3, 6), (CLASSES, 7, 2)])
def test_batches_of_different_lengths_with_the_classes_before_the_positions(lengths):
    torch.manual_seed(0)
    batches = [(torch.randn(5, CLASSES, length), torch.randint(CLASSES, (5, length))) for length in lengths]

    def labelled(outputs, targets):
        return outputs.movedim(1, -1)[targets >= 0], targets[targets >= 0]

    expected = macro_f1(*map(torch.cat, zip(*(labelled(*batch) for batch in batches), strict=True)))
    assert scores({"f1": lambda *both: macro_f1(*labelled(*both))}, batches) == pytest.approx({"f1": expected.item()})


def test_a_field_that_only_some_batches_have_does_not_keep_them_from_being_joined():
    class Caching(nn.Module):
        def forward(self, inputs):
            return {"logits": inputs} | ({"cache": object()} if len(inputs) == 7 else {})

    metrics = {"f1": lambda outputs, targets: macro_f1(outputs["logits"], targets)}
    found = scores(
        metrics,
        Loader(TensorDataset(*in_class_order()), 7),
        Caching(),
        loss=lambda outputs, targets: F.cross_entropy(outputs["logits"], targets),
    )
    assert found == pytest.approx({"f1": macro_f1(*in_class_order()).item()})


def test_a_function_of_the_loss_keeps_no_logits(monkeypatch):
    monkeypatch.setattr(metric_functions, "MOST_KEPT_BYTES", 20)
    model, batches = language_model_and_batches()
    results = Trainer(model=model, metrics={"ppl": lambda outputs, _: outputs.loss.exp()}).evaluate(batches)
    assert results["eval/ppl"] == pytest.approx(math.exp(results["eval/loss"]), rel=1e-5)


def test_one_that_would_count_the_padding_is_refused():
    model, batches = language_model_and_batches()
    with pytest.raises(ConfigError, match=r"'spread'.*different lengths.*stretto.Mean"):
        scores({"spread": lambda outputs, _: outputs.logits.std()}, batches, model, loss=None)


def test_outputs_that_cannot_be_joined_are_refused():
    batches = [(torch.ones(2, width), torch.ones(2, width)) for width in (3, 4)]
    with pytest.raises(ConfigError, match=r"'rmse'.*can't be joined.*stretto.Mean"):
        scores({"rmse": OTHERS["rmse"]}, batches, loss=F.mse_loss)


def test_a_mean_of_outputs_that_cannot_be_looked_into():
    class Gaussian(nn.Module):
        def forward(self, inputs):
            return torch.distributions.Normal(inputs[:, 0], 1)

    def surprise(outputs, targets):
        return -outputs.log_prob(targets.float()).mean()

    inputs, targets = in_class_order()
    found = scores({"surprise": surprise}, Loader(TensorDataset(inputs, targets), 7), Gaussian(), loss=surprise)
    assert found == pytest.approx({"surprise": surprise(Gaussian()(inputs), targets).item()})


class Pairing(nn.Linear):
    def forward(self, inputs):
        return {"embeddings": inputs, "similarities": inputs @ inputs.flip(1).T}


def retrieval(outputs, _):
    return hits(outputs["similarities"], torch.arange(len(outputs["similarities"]))).mean()


def evaluate_pairs(metric, batches):
    trainer = Trainer(model=Pairing(1, 1), eval_loss=False, metrics={"it": metric}, device="cpu", progress=False)
    return trainer.evaluate(batches)["eval/it"]


def test_similarities_of_a_batchs_samples_are_not_joined_as_rows():
    inputs = in_class_order()[0]
    by_batch = [retrieval(Pairing(1, 1)(batch), None) * len(batch) for batch in inputs.split(6)]
    assert evaluate_pairs(retrieval, list(inputs.split(6))) == pytest.approx(sum(by_batch) / 29)
    with pytest.raises(ConfigError, match=r"6 x 6 in batches of 6 may pair up.*return stretto\.Mean"):
        evaluate_pairs(retrieval, list(inputs[:24].split(6)))
    for rows in (inputs, inputs[:24]):
        spread = evaluate_pairs(lambda outputs, _: outputs["embeddings"].std(), list(rows.split(6)))
        assert spread == pytest.approx(rows.std())


@pytest.mark.parametrize("order", [1, -1])
def test_a_batch_whose_one_term_pythons_max_hides_still_counts(order):
    def precision(outputs, targets):
        return (outputs.argmax(1) * targets).sum() / max(1, outputs.argmax(1).sum())

    pairs = ([1, 1, 0, 0], [1, 1, 0, 0]), ([1, 0, 0, 0], [0, 0, 0, 0])
    data = [(F.one_hot(torch.tensor(predicted)).float(), torch.tensor(true)) for predicted, true in pairs[::order]]
    trainer = Trainer(model=nn.Identity(), eval_loss=False, metrics={"it": precision}, device="cpu", progress=False)
    assert trainer.evaluate(data)["eval/it"] == pytest.approx(2 / 3)
