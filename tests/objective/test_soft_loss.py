"""Weighted targets give the loss and the gradient of the formula, whatever the loss and however the batch is split."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from stretto import Access, BatchSpec, ConfigError, Event
from stretto.algorithms import LabelSmoothing, MixUp
from stretto.data import WeightedTargets
from stretto.objective import counting
from stretto.objective.soft_targets import smoothed
from tests.objective.test_hugging_face import build, encoded
from tests.support import Do, Watch, batches, make_trainer, mlp, samples

CLASS_WEIGHTS = torch.tensor([0.5, 2.0, 1.0])
MIXES, SMOOTHING = (0.7, 0.4), 0.2
KINDS = {"smoothed": ((), SMOOTHING), "mixed": (MIXES[:1], 0.0), "mixed twice and smoothed": (MIXES, SMOOTHING)}
each_kind = pytest.mark.parametrize(("mixes", "smoothing"), KINDS.values(), ids=KINDS)


@pytest.fixture(params=["host", "device"])
def counted_on(request, monkeypatch):
    """On an accelerator, counts are tensors, and nothing can branch on them."""
    if request.param == "device":
        count = counting.count_targets
        monkeypatch.setattr(counting, "count_targets", lambda *given: torch.tensor(count(*given)))


def weighting(mixes, smoothing):
    def weigh(state):
        targets = WeightedTargets.of(state.targets)
        for weight in mixes:
            targets = targets.mixed(torch.arange(len(state.targets)).roll(1), weight)
        state.targets = targets.smoothed(smoothing)

    return Do(Event.AFTER_DATALOADER, Access(writes={"targets"}), weigh)


def by_formula(costs, targets, mixes, smoothing, *, ignored=-100, weights=None):
    """The mean of `costs`, which has a cost for each class in its last dimension, under soft targets."""
    soft = (targets[..., None] == torch.arange(costs.shape[-1])).float() * (targets != ignored)[..., None]
    for weight in mixes:
        soft = weight * soft + (1 - weight) * soft.roll(1, 0)
    weights = torch.ones(costs.shape[-1]) if weights is None else weights
    smooth = (1 - smoothing) * soft + smoothing * soft.mean(-1, keepdim=True)
    return (smooth * weights * costs).sum() / (soft * weights).sum()


def assert_trains_on(expected, model, batch, algorithm, **arguments):
    """Two steps that move nothing, since the first is the one that tries the loss out."""
    gradients = torch.autograd.grad(expected, list(model.parameters()))
    watch = Watch(Event.BEFORE_STEP, lambda state: (state.loss, *(p.grad.clone() for p in model.parameters())))
    arguments |= {"optimizers": torch.optim.SGD(model.parameters(), lr=0), "train_dataloader": [batch] * 2}
    make_trainer(model, algorithms=[algorithm], callbacks=[watch], audit="strict", **arguments).fit()
    torch.testing.assert_close(watch.seen, [(expected.detach(), *gradients)] * 2)


def surprise(scores):
    return -scores.log_softmax(-1)


def focal_costs(scores):
    return (1 - scores.softmax(-1)) ** 2 * surprise(scores)


def focal_by_gather(scores, targets):
    kept = targets != -100
    return (focal_costs(scores).gather(1, (targets * kept)[:, None])[:, 0] * kept).sum() / kept.sum()


def focal_by_rows(scores, targets):
    """With one sample, or as many as classes, this would broadcast over probabilities and raise nothing."""
    kept = targets != -100
    return (focal_costs(scores)[torch.arange(len(scores)), targets.long() * kept] * kept).sum() / kept.sum()


def soft_by_hand(scores, targets):
    assert targets.is_floating_point()
    return (targets * surprise(scores)).sum(1).mean()


def nll(scores, targets, **options):
    return F.nll_loss(scores.log_softmax(1), targets, **options)


class WeightedNLL(nn.NLLLoss):
    def forward(self, scores, targets):
        return super().forward(scores.log_softmax(1), targets)


LOSSES = {
    "cross_entropy": (F.cross_entropy, surprise, {}),
    "weight": (nn.CrossEntropyLoss(weight=CLASS_WEIGHTS), surprise, {"weights": CLASS_WEIGHTS}),
    "ignore_index": (nn.CrossEntropyLoss(ignore_index=0), surprise, {"ignored": 0}),
    "label_smoothing": (nn.CrossEntropyLoss(label_smoothing=0.1), surprise, {"own": 0.1}),
    "hidden label_smoothing": (lambda x, y: F.cross_entropy(x, y, label_smoothing=0.1), surprise, {"own": 0.1}),
    "all three": (
        nn.CrossEntropyLoss(weight=CLASS_WEIGHTS, ignore_index=-1, label_smoothing=0.1),
        surprise,
        {"weights": CLASS_WEIGHTS, "ignored": -1, "own": 0.1},
    ),
    "nll_loss": (nll, surprise, {}),
    "weighted nll_loss": (WeightedNLL(weight=CLASS_WEIGHTS), surprise, {"weights": CLASS_WEIGHTS}),
    "focal by nll_loss": (lambda x, y: F.nll_loss(-focal_costs(x), y), focal_costs, {}),
    "focal by gather": (focal_by_gather, focal_costs, {}),
    "focal by rows": (focal_by_rows, focal_costs, {}),
    "probabilities only": (soft_by_hand, surprise, {}),
}


@each_kind
@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.usefixtures("counted_on")
def test_any_loss_on_classes_gives_the_formula_under_any_split(name, mixes, smoothing):
    loss, costs, options = LOSSES[name]
    options = dict(options)
    total = 1 - (1 - smoothing) * (1 - options.pop("own", 0))
    ignored = options.get("ignored", -100)
    for classes, splits in (([2, ignored, ignored, ignored, 1, 0, 1], (1, 3, 7)), ([1, 2], (1, 2))):
        model, inputs, targets = mlp(), samples(len(classes))[0], torch.tensor(classes)
        for parts in splits:
            expected = by_formula(costs(model(inputs)), targets, mixes, total, **options)
            assert_trains_on(
                expected, model, (inputs, targets), weighting(mixes, smoothing), loss=loss, grad_accum=parts
            )


@pytest.mark.parametrize("is_known", [lambda targets: targets != -100, lambda targets: targets >= 0])
def test_a_mask_does_not_broadcast_over_probabilities_when_there_are_as_many_samples_as_classes(is_known):
    def masked(scores, targets):
        known = is_known(targets)
        return (F.cross_entropy(scores, targets, reduction="none") * known).sum() / known.sum()

    model, batches = mlp(), [(samples(size)[0], torch.tensor([2, -100, 0, 1])[:size]) for size in (3, 4)]
    expected = [by_formula(surprise(model(inputs)), targets, MIXES[:1], 0) for inputs, targets in batches]
    watch = Watch(Event.BEFORE_STEP, lambda state: state.loss)
    options = {"optimizers": torch.optim.SGD(model.parameters(), lr=0), "train_dataloader": batches}
    make_trainer(model, loss=masked, algorithms=[weighting(MIXES[:1], 0)], callbacks=[watch], **options).fit()
    torch.testing.assert_close(watch.seen, [loss.detach() for loss in expected])


@each_kind
def test_an_ignore_index_that_the_trainer_cannot_see_still_holds(mixes, smoothing):
    model, inputs, targets = mlp(), samples(4)[0], torch.tensor([2, 255, 0, 1])
    expected = by_formula(surprise(model(inputs)), targets, mixes, smoothing, ignored=255)
    assert_trains_on(
        expected,
        model,
        (inputs, targets),
        weighting(mixes, smoothing),
        loss=lambda scores, classes: F.cross_entropy(scores, classes, ignore_index=255),
        batch_spec=BatchSpec(count_terms=lambda batch: (batch[1] != 255).sum()),
        grad_accum=2,
    )


def test_a_class_out_of_range_is_an_error_on_the_first_batch_too():
    trainer = make_trainer(train_dataloader=[(samples(2)[0], torch.tensor([0, 3]))], algorithms=LabelSmoothing())
    with pytest.raises(RuntimeError, match="index 3 is out of bounds"):
        trainer.fit()


@pytest.mark.parametrize("loss", [F.cross_entropy, nll, focal_by_gather])
@pytest.mark.usefixtures("counted_on")
def test_a_batch_with_every_target_ignored_adds_no_gradient(loss):
    model, batch = mlp(), (samples(4)[0], torch.full((4,), -100))
    assert_trains_on(0 * model(batch[0]).sum(), model, batch, weighting(MIXES, SMOOTHING), loss=loss, grad_accum=2)


class WithParts(nn.Module):
    def __init__(self, wraps):
        super().__init__()
        self.body, self.wraps = mlp(), wraps

    def forward(self, batch):
        scores = self.body(batch["inputs"])
        return {"scores": scores} if self.wraps else scores

    def loss(self, outputs, batch):
        scores = outputs["scores"] if self.wraps else outputs
        return {"class": F.cross_entropy(scores, batch["labels"]), "teacher": F.cross_entropy(scores, batch["soft"])}


@each_kind
@pytest.mark.parametrize("wraps", [False, True])
def test_a_loss_method_keeps_its_parts_and_those_without_targets_are_unchanged(wraps, mixes, smoothing):
    model, (inputs, targets) = WithParts(wraps), samples(6)
    batch, scores = {"inputs": inputs, "labels": targets, "soft": inputs[:, 3:].softmax(1)}, model.body(inputs)
    expected = by_formula(surprise(scores), targets, mixes, smoothing) + F.cross_entropy(scores, batch["soft"])
    assert_trains_on(expected, model, batch, weighting(mixes, smoothing), loss=None, grad_accum=3)

    watch = Watch(Event.AFTER_LOSS, lambda state: list(state.loss))
    make_trainer(
        model, loss=None, train_dataloader=[batch], algorithms=weighting(mixes, smoothing), callbacks=watch
    ).fit()
    assert watch.seen == [["class", "teacher"]]


@each_kind
@pytest.mark.parametrize("shifts", [False, True])
@pytest.mark.usefixtures("counted_on")
def test_a_language_model_loss_that_flattens_or_shifts(shifts, mixes, smoothing):
    torch.manual_seed(0)
    model, tokens = nn.Embedding(5, 5), torch.randint(5, (4, 5))  # As long as the vocabulary, to hide no mix-up.
    labels = tokens.masked_fill(torch.arange(5) >= torch.tensor([5, 1, 3, 2])[:, None], -100)
    seen, wanted = (slice(None, -1), slice(1, None)) if shifts else (slice(None), slice(None))
    spec = BatchSpec(count_terms=lambda batch: (batch[1][:, 1:] != -100).sum()) if shifts else None

    def loss(scores, labels):
        return F.cross_entropy(input=scores[:, seen].reshape(-1, 5), target=labels[:, wanted].reshape(-1))

    for parts in (1, 2, 4):
        expected = by_formula(surprise(model(tokens))[:, seen], labels[:, wanted], mixes, smoothing)
        algorithm = weighting(mixes, smoothing)
        assert_trains_on(expected, model, (tokens, labels), algorithm, loss=loss, batch_spec=spec, grad_accum=parts)


@each_kind
@pytest.mark.parametrize("kind", [nn.CrossEntropyLoss, WeightedNLL])
def test_segmentation_targets(kind, mixes, smoothing):
    torch.manual_seed(0)
    model, images, masks = nn.Conv2d(2, 3, 1), torch.randn(4, 2, 3, 3), torch.randint(3, (4, 3, 3))
    masks[0, :2], masks[2] = 255, 255
    options = {"ignored": 255, "weights": CLASS_WEIGHTS}
    for parts in (1, 4):
        expected = by_formula(surprise(model(images).movedim(1, -1)), masks, mixes, smoothing, **options)
        loss = kind(weight=CLASS_WEIGHTS, ignore_index=255)
        assert_trains_on(expected, model, (images, masks), weighting(mixes, smoothing), loss=loss, grad_accum=parts)


@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
@pytest.mark.parametrize("weight", [None, CLASS_WEIGHTS])
def test_smoothing_inside_a_loss_is_torchs_own_for_every_reduction_and_reads_no_value(reduction, weight):
    scores, targets = samples(4)[0].view(4, 3, 2), torch.tensor([[0, 1], [2, -100], [1, 1], [0, 2]])
    expected = F.cross_entropy(scores, targets, weight, reduction=reduction, label_smoothing=SMOOTHING)
    for loss in (F.cross_entropy, nll):
        with torch.autograd.profiler.profile() as profile, smoothed(SMOOTHING):
            found = loss(scores, targets, weight=weight, reduction=reduction)
        torch.testing.assert_close(found, expected)
        assert {event.name for event in profile.function_events}.isdisjoint({"aten::masked_select", "aten::nonzero"})


def test_integer_labels_of_a_binary_loss_are_mixed_but_not_smoothed():
    torch.manual_seed(0)
    model, inputs, labels = nn.Linear(6, 1), samples(4)[0], torch.tensor([1, 0, 0, 1])

    def loss(scores, labels):
        return F.binary_cross_entropy_with_logits(scores[:, 0], labels.float())

    expected = loss(model(inputs), 0.7 * labels + 0.3 * labels.roll(1))
    assert_trains_on(expected, model, (inputs, labels), weighting((0.7,), 0), loss=loss, grad_accum=2)
    with pytest.raises(ConfigError, match="nothing to smooth"):
        make_trainer(model, loss=loss, train_dataloader=[(inputs, labels)], algorithms=LabelSmoothing()).fit()


@pytest.mark.parametrize("parts", [1, 5])
def test_a_hugging_face_causal_model_is_smoothed_inside_its_forward_pass(parts):
    model, batch = build("gpt2"), encoded()
    scores = model(batch["input_ids"], attention_mask=batch["attention_mask"]).logits
    expected = by_formula(surprise(scores[:, :-1]), batch["labels"][:, 1:], (), SMOOTHING)
    assert_trains_on(expected, model, batch, LabelSmoothing(SMOOTHING), loss=None, grad_accum=parts)


def test_mixing_is_refused_for_a_model_that_computes_its_own_loss():
    trainer = make_trainer(build("gpt2"), loss=None, train_dataloader=[encoded()], algorithms=weighting(MIXES, 0))
    with pytest.raises(ConfigError, match="Pass the loss apart from the model"):
        trainer.fit()


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("loss", [F.cross_entropy, nll])
def test_half_precision_agrees_with_full(loss, precision):
    def first_loss(precision):
        watch = Watch(Event.BEFORE_STEP, lambda state: state.loss.item())
        algorithm = weighting(MIXES, SMOOTHING)
        make_trainer(loss=loss, precision=precision, algorithms=algorithm, callbacks=watch, max_duration="1ba").fit()
        return watch.seen

    assert first_loss(precision) == pytest.approx(first_loss("fp32"), rel=0.01)


def test_evaluation_and_its_metrics_see_the_loaded_targets():
    seen, model, (batch,) = [], mlp(), batches(1)
    trainer = make_trainer(
        model,
        eval_dataloader=[batch],
        metrics={"spy": lambda scores, targets: seen.append(targets) or scores.mean()},
        algorithms=[MixUp(1.0), LabelSmoothing(0.5)],
    )
    trainer.fit()
    torch.testing.assert_close(seen[0], batch[1])
    assert trainer.state.eval_metrics["eval/loss"] == pytest.approx(F.cross_entropy(model(batch[0]), batch[1]).item())


def sample_losses(model, batch, **arguments):
    found = []
    read = Access(reads={"batch", "parameters"})
    ask = Do(Event.AFTER_DATALOADER, read, lambda state: found.append(state.compute_sample_losses(state.batch)))
    trainer = partial(make_trainer, model, optimizers=torch.optim.SGD(model.parameters(), lr=0), audit="strict")
    trainer(train_dataloader=[batch], algorithms=[ask, *arguments.pop("algorithms", [])], **arguments).fit()
    assert not found[0].requires_grad
    return found[0]


@pytest.mark.parametrize("parts", [1, 2, 5])
@pytest.mark.parametrize("loss", [F.cross_entropy, nll, nn.CrossEntropyLoss(weight=CLASS_WEIGHTS)])
def test_sample_losses_are_each_samples_own_and_zero_for_an_ignored_one(loss, parts):
    model, inputs, targets = mlp(), samples(5)[0], torch.tensor([0, 1, -100, 2, 1])
    expected = F.cross_entropy(model(inputs), targets, reduction="none")
    torch.testing.assert_close(sample_losses(model, (inputs, targets), loss=loss, grad_accum=parts), expected)


def test_sample_losses_follow_weighted_targets_and_leave_buffers_alone():
    model, (inputs, targets) = mlp(batch_norm=True), samples(5)
    expected = F.cross_entropy(mlp(batch_norm=True)(inputs), targets, reduction="none", label_smoothing=0.3)
    torch.testing.assert_close(sample_losses(model, (inputs, targets), algorithms=[LabelSmoothing(0.3)]), expected)
    assert model[1].num_batches_tracked == 1


def test_sample_losses_of_a_model_that_computes_its_own_loss():
    model, batch = build("gpt2"), encoded()
    scores, labels = model(**batch).logits[:, :-1].transpose(1, 2), batch["labels"][:, 1:]
    expected = F.cross_entropy(scores, labels, reduction="none").sum(1) / (labels != -100).sum(1).clamp(min=1)
    torch.testing.assert_close(sample_losses(model, batch, loss=None, grad_accum=2), expected)
