import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from stretto import BatchSpec, ConfigError
from tests.support import assert_same_bits, batches, make_trainer, metrics_lines, mlp, samples, weights

CLASS_WEIGHTS = torch.tensor([0.2, 1.0, 5.0])


class Scale(nn.Module):
    def __init__(self):
        super().__init__()
        self.w = nn.Parameter(torch.ones(()))

    def forward(self, x):
        return self.w * x


class Opaque(torch.Tensor):
    """Not a plain host tensor, so the count is handled as one on a device would be."""

    __torch_function__ = torch._C._disabled_torch_function_impl


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=1.0)


def masked_mean(outputs, targets):
    kept = targets != -100
    return (outputs * kept).sum() / kept.sum()


def gradient_of_w(data, loss, **arguments):
    model = Scale()
    make_trainer(model, loss=loss, optimizers=sgd, train_dataloader=data, **arguments).fit()
    return 1 - model.w.item()


def test_microbatches_are_weighted_by_their_tokens():
    batch = torch.tensor([[4.0, 0, 0], [0, 0, 0]]), torch.tensor([[1, -100, -100], [1, 1, 1]])
    assert gradient_of_w([batch], masked_mean, grad_accum=2) == pytest.approx(1.0)


@pytest.mark.parametrize("parts", [3, 8])
def test_an_uneven_or_short_split_gives_the_batchs_own_mean(parts):
    batch = torch.tensor([1.0, 1, 1, 1, 6]), torch.zeros(5)
    assert gradient_of_w([batch], lambda outputs, _: outputs.mean(), grad_accum=parts) == pytest.approx(2.0)


@pytest.mark.parametrize("on_device", [False, True])
@pytest.mark.parametrize(("second", "gradient"), [(1, 3.0), (-100, 0.0)])
def test_a_microbatch_with_no_terms_adds_zero_and_not_nan(tmp_path, on_device, second, gradient):
    batch = torch.tensor([[7.0, 7], [3, 3]]), torch.tensor([[-100, -100], [second, second]])
    spec = BatchSpec(count_terms=lambda batch: (batch[1] != -100).sum().as_subclass(Opaque)) if on_device else None
    found = gradient_of_w([batch], masked_mean, grad_accum=2, batch_spec=spec, run_dir=tmp_path)
    (line,) = metrics_lines(tmp_path)
    assert found == pytest.approx(gradient)
    assert (line["discarded_steps"], line["train/loss"]) == (0, gradient or None)


def test_a_model_that_masks_its_own_loss_survives_an_empty_microbatch_counted_on_the_device():
    class Own(Scale):
        def forward(self, x, labels):
            logits = self.w * x
            return {"logits": logits, "loss": masked_mean(logits, labels)}

    model, batch = Own(), {"x": torch.tensor([[7.0], [3.0]]), "labels": torch.tensor([[-100], [1]])}
    spec = BatchSpec(count_terms=lambda batch: (batch["labels"] != -100).sum().as_subclass(Opaque))
    make_trainer(model, loss=None, optimizers=sgd, train_dataloader=[batch], grad_accum=2, batch_spec=spec).fit()
    assert model.w.item() == pytest.approx(1 - 3.0)


@pytest.mark.parametrize("parts", [1, 3, 11])
@pytest.mark.parametrize(
    ("loss", "ignored"),
    [
        (F.cross_entropy, -100),
        (nn.CrossEntropyLoss(ignore_index=0), 0),
        (nn.CrossEntropyLoss(CLASS_WEIGHTS, label_smoothing=0.1), -100),
        (nn.NLLLoss(CLASS_WEIGHTS, ignore_index=1), 1),
        (partial(F.cross_entropy, weight=CLASS_WEIGHTS, ignore_index=-1), -1),
    ],
)
def test_any_split_gives_the_gradient_and_loss_of_the_whole_batch(tmp_path, loss, ignored, parts):
    inputs, targets = samples(11)
    targets[[0, 1, 2, 3, 9]] = ignored
    model, reference = mlp(), mlp()
    expected = loss(reference(inputs), targets)
    expected.backward()
    sgd(reference).step()
    data = [(inputs, targets)]
    make_trainer(model, loss=loss, optimizers=sgd, train_dataloader=data, grad_accum=parts, run_dir=tmp_path).fit()
    torch.testing.assert_close(weights(model), weights(reference))
    assert metrics_lines(tmp_path)[0]["train/loss"] == pytest.approx(expected.item(), rel=1e-5)


@pytest.mark.parametrize("names", [("0", "1"), ("fit", "size")])
def test_the_parts_of_a_loss_are_summed_and_logged_apart(tmp_path, names):
    def loss(outputs, targets):
        parts = F.cross_entropy(outputs, targets), outputs.square().mean()
        return parts if names[0] == "0" else dict(zip(names, parts, strict=True))

    (batch,), model = batches(1, size=7), mlp()
    reference = copy.deepcopy(model)
    outputs = reference(batch[0])
    first, second = F.cross_entropy(outputs, batch[1]), outputs.square().mean()
    (first + second).backward()
    sgd(reference).step()
    trainer = make_trainer(model, loss=loss, optimizers=sgd, train_dataloader=[batch], grad_accum=3, run_dir=tmp_path)
    before = trainer.evaluate([batch])
    trainer.fit()
    expected = {"loss": (first + second).item(), f"loss/{names[0]}": first.item(), f"loss/{names[1]}": second.item()}
    line = metrics_lines(tmp_path)[-1]
    assert {name: line[f"train/{name}"] for name in expected} == pytest.approx(expected, rel=1e-5)
    assert {name: before[f"eval/{name}"] for name in expected} == pytest.approx(expected, rel=1e-5)
    torch.testing.assert_close(weights(model), weights(reference))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("batch_norm", "grad_accum"), [(True, 2), (True, 1), (False, 2)])
def test_explain_says_that_batch_norm_sees_the_split(batch_norm, grad_accum):
    text = make_trainer(mlp(batch_norm=batch_norm), grad_accum=grad_accum).explain()
    assert ("BatchNorm normalises over each microbatch" in text) == (batch_norm and grad_accum > 1)


def test_a_detached_loss_is_refused_before_any_update():
    model = mlp()
    with pytest.raises(ConfigError, match="nothing would be learnt"):
        make_trainer(model, loss=lambda outputs, targets: F.cross_entropy(outputs, targets).item()).fit()
    assert_same_bits(model, mlp())
