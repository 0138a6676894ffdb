"""A bare loss's terms come from the cross-entropy that it was seen to call."""

from itertools import product

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from stretto import BatchSpec, ConfigError, DataError
from stretto.algorithms import MixUp
from tests.objective.reference import assert_right_and_quiet, one_step
from tests.support import assert_same_bits, make_trainer, metrics_lines, mlp, samples

CLASS_WEIGHTS = torch.tensor([0.2, 1.0, 5.0])


class Wrapped(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.CrossEntropyLoss(CLASS_WEIGHTS.clone(), ignore_index=255)

    def forward(self, outputs, targets):
        return 0.5 * self.inner(outputs, targets)


def segmentation():
    torch.manual_seed(0)
    images, masks = torch.randn(6, 2, 4, 4), torch.randint(3, (6, 4, 4))
    masks[:2], masks[2:4, 1:] = 255, 255
    return nn.Conv2d(2, 3, 1), images, masks


def zero_is_void(outputs, targets):
    targets = targets.clone()
    targets[(targets == 0) | (targets == 255)] = -100
    return F.cross_entropy(outputs, targets)


LOSSES = {
    "in a lambda": lambda o, t: F.cross_entropy(o, t, ignore_index=255),
    "weighted": lambda o, t: F.cross_entropy(o, t, CLASS_WEIGHTS.to(o), ignore_index=255),
    "in a module": Wrapped(),
    "flattened nll": lambda o, t: F.nll_loss(
        o.log_softmax(1).movedim(1, -1).flatten(0, 2), t.view(-1), ignore_index=255
    ),
    "shifted": lambda o, t: F.cross_entropy(o[..., :-1], t[..., 1:], ignore_index=255),
    "cropped": lambda o, t: F.cross_entropy(o[..., :2], t[..., :2], ignore_index=255),
    "masked anew": lambda o, t: F.cross_entropy(o, t.masked_fill(t == 1, 255), ignore_index=255),
    "written in place": zero_is_void,
    "weights made in the call": lambda o, t: F.cross_entropy(o, t, torch.tensor([3.0, 1, 1]), ignore_index=255),
    "beside a mean of images": lambda o, t: {
        "pixels": F.cross_entropy(o, t, ignore_index=255),
        "images": 1 - o.sigmoid().flatten(1).mean(1).square().mean(),
    },
}


@pytest.mark.parametrize("parts", [1, 2, 3, 6])
@pytest.mark.parametrize("kind", LOSSES)
def test_a_cross_entropy_is_counted_wherever_it_is_called(kind, parts):
    (model, images, masks), loss = segmentation(), LOSSES[kind]
    masks = masks.masked_fill(masks == 255, -100) if kind == "written in place" else masks
    whole = lambda model: sum(found.values()) if isinstance(found := loss(model(images), masks), dict) else found  # noqa: E731
    assert_right_and_quiet(model, (images, masks), whole, loss=loss, grad_accum=parts)


@pytest.mark.parametrize("kind", ["in a lambda", "in a module", "shifted", "masked anew"])
def test_so_evaluation_does_not_depend_on_the_batch_size(kind):
    (model, images, masks), loss = segmentation(), LOSSES[kind]
    for size in (1, 4):
        found = make_trainer(model, loss=loss).evaluate(list(zip(images.split(size), masks.split(size), strict=True)))
        assert found["eval/loss"] == pytest.approx(loss(model(images), masks).item())


@pytest.mark.usefixtures("no_gradient_check")
def test_once_the_rule_is_learnt_no_pass_is_added():
    (model, images, masks), passes = segmentation(), []
    model.register_forward_hook(lambda *_: passes.append(torch.is_grad_enabled()))
    make_trainer(model, loss=Wrapped(), train_dataloader=[(images, masks)] * 5, grad_accum=2, audit="off").fit()
    assert passes == [False] + [True] * 10


def test_class_weights_that_change_in_mid_run_are_followed():
    def run(parts):
        loss, (model, images, masks) = Wrapped(), segmentation()
        trainer = make_trainer(
            model,
            loss=loss,
            optimizers=torch.optim.SGD(model.parameters(), 1),
            train_dataloader=[(images, masks)],
            grad_accum=parts,
        )
        trainer.fit()
        loss.inner.weight, trainer.state.max_duration = CLASS_WEIGHTS.flip(0), "2ep"
        trainer.fit()
        return model.state_dict()

    torch.testing.assert_close(run(2), run(1))


def test_a_first_batch_that_takes_a_short_cut_teaches_nothing():
    def loss(outputs, targets):
        return (
            LOSSES["shifted"](outputs, targets.where(targets >= 0, 255)) if (targets >= 0).any() else outputs.sum() * 0
        )

    model, images, masks = segmentation()
    data = [(images, torch.full_like(masks, -100)), (images, masks.masked_fill(masks == 255, -100))]
    assert_right_and_quiet(
        model, data, lambda m: loss(m(images), data[1][1]), loss=loss, grad_accum=2, max_duration="2ba"
    )


def masked_nll(outputs, targets):
    kept = targets >= 0
    return -(outputs.log_softmax(1).gather(1, targets.clamp(min=0)[:, None])[:, 0] * kept).sum() / kept.sum()


@pytest.mark.parametrize(("labelled", "parts"), [*product([lambda o, t: 0, F.cross_entropy], [1, 2]), (masked_nll, 2)])
def test_a_batch_with_no_labels_still_trains_on_its_other_term(labelled, parts):
    inputs, targets = samples(8)[0], torch.full((8,), -100)
    loss = lambda o, t: labelled(o, t) + o.square().mean()  # noqa: E731
    assert_right_and_quiet(mlp(), (inputs, targets), lambda m: m(inputs).square().mean(), loss=loss, grad_accum=parts)


def test_and_that_term_is_logged_and_evaluated(tmp_path):
    data, model = [(samples(8)[0], torch.full((8,), -100))], mlp()
    right = model(data[0][0]).square().mean().item()
    trainer = make_trainer(model, loss=lambda o, t: o.square().mean(), train_dataloader=data, run_dir=tmp_path)
    assert trainer.evaluate(data)["eval/loss"] == pytest.approx(right)
    trainer.fit()
    assert metrics_lines(tmp_path)[0]["train/loss"] == pytest.approx(right)


def test_batches_with_no_labels_are_legal_beside_anything_to_learn_from(recwarn):
    empty = [(samples(8)[0], torch.full((8,), -100))]
    make_trainer(train_dataloader=[*empty * 12, samples(8), *empty * 12]).fit()
    make_trainer(train_dataloader=empty * 11, loss=lambda o, t: o.square().mean()).fit()
    assert not recwarn


@pytest.mark.parametrize(("batches", "duration", "steps"), [(9, "5ba", 5), (4, "50ep", 10), (200, "1ep", 110)])
def test_a_run_whose_labels_are_all_ignored_is_refused(batches, duration, steps):
    empty = [(samples(8)[0], torch.full((8,), -100))]
    with pytest.raises(DataError, match=f"no terms in any of the {steps} steps"):
        make_trainer(train_dataloader=empty * batches, max_duration=duration).fit()


def test_a_resumed_run_remembers_that_it_has_had_labels(tmp_path):
    data = [samples(8), *[(samples(8)[0], torch.full((8,), -100))] * 9]
    make_trainer(train_dataloader=data, max_duration="2ba", run_dir=tmp_path).fit()
    assert make_trainer(train_dataloader=data, max_duration="10ba", run_dir=tmp_path).fit().batch == 10


def test_a_count_of_zero_that_the_user_gives_does_cancel():
    model, spec = mlp(), BatchSpec(count_terms=lambda batch: 0)
    assert_same_bits(one_step(model, samples(8), batch_spec=spec)[0], model)


@pytest.mark.parametrize("parts", [1, 2])
def test_a_part_called_loss_is_the_total(parts, tmp_path):
    def loss(outputs, targets):
        fit, size = F.cross_entropy(outputs, targets, reduction="none"), outputs.square().mean(1)
        return {
            "loss": (fit + 0.1 * size).mean(),
            "fit": fit.mean(),
            "size": size.mean(),
            "top": outputs.amax(1).mean(),
        }

    model, (inputs, targets) = mlp(), samples(8)
    right = {key: part.item() for key, part in loss(model(inputs), targets).items()}
    whole = lambda model: loss(model(inputs), targets)["loss"]  # noqa: E731
    assert_right_and_quiet(model, (inputs, targets), whole, loss=loss, grad_accum=parts, run_dir=tmp_path)
    line = metrics_lines(tmp_path)[0]
    assert (line["train/loss"], line["train/loss/size"]) == pytest.approx((right["loss"], right["size"]))
    assert make_trainer(model, loss=loss).evaluate([(inputs, targets)])["eval/loss"] == pytest.approx(right["loss"])


@pytest.mark.parametrize("parts", [1, 2])
def test_one_that_was_made_from_no_other_part_is_refused(parts):
    model, (inputs, targets) = mlp(), samples(8)
    loss = lambda o, t: {"loss": F.cross_entropy(o, t), "extra": o.square().mean()}  # noqa: E731
    trainer = make_trainer(model, loss=loss, train_dataloader=[(inputs, targets)], grad_accum=parts)
    with pytest.raises(ConfigError, match=r"beside 'extra'.*another name.*detach them"):
        trainer.fit()
    assert_same_bits(model, mlp())


def test_a_model_that_takes_gradients_of_its_own_is_watched_too():
    class Sloped(nn.Conv2d):
        def forward(self, images):
            outputs = super().forward(images := images.clone().requires_grad_()).tanh()
            return outputs + torch.autograd.grad(outputs.sum(), images, create_graph=True)[0].sum(1, keepdim=True) ** 2

    (_, images, masks), model, loss = segmentation(), Sloped(2, 3, 1), LOSSES["in a lambda"]
    assert_right_and_quiet(model, (images, masks), lambda m: loss(m(images), masks), loss=loss, grad_accum=2)


def test_mixed_targets_under_hidden_class_weights_resume_to_the_same_bits(tmp_path):
    def run(run_dir, *ends):
        for end in ends:
            loss = lambda o, t: F.cross_entropy(o, t, CLASS_WEIGHTS)  # noqa: E731
            trainer = make_trainer(loss=loss, algorithms=MixUp(1.0), max_duration=end, run_dir=run_dir)
            trainer.fit()
        return trainer.state.model

    assert_same_bits(run(tmp_path, "2ba", "4ba"), run(None, "4ba"))


def test_ctc_counts_samples_even_if_the_first_batch_has_one_label_for_each():
    def ctc(outputs, targets):
        lengths = [torch.full((len(targets),), size) for size in (outputs.shape[1], targets.shape[1])]
        return F.ctc_loss(outputs.log_softmax(-1).transpose(0, 1), targets, *lengths)

    torch.manual_seed(0)
    model = nn.Linear(5, 4)
    data = [(torch.randn(4, 12, 5), torch.randint(1, 4, (4, labels))) for labels in (1, 5)]
    expected = sum(ctc(model(inputs), targets).item() for inputs, targets in data) / 2
    assert make_trainer(model, loss=ctc).evaluate(data)["eval/loss"] == pytest.approx(expected)
