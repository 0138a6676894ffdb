import math

import numpy as np
import pytest
import torch
from torch import nn

from stretto import ConfigError, LossScaleOptions, NonFiniteError
from stretto.algorithms import GradientClipping
from stretto.functional import clip_gradient_values, clip_gradients_adaptively
from stretto.testing import check_algorithm
from tests.support import Watch, assert_same_bits, make_trainer, metrics_lines, mlp


@pytest.mark.parametrize("grad_accum", [1, 2])
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize(("max_norm", "applied"), [(1, [0.6, 0.8]), (np.float32(10), [3, 4]), (math.inf, [3, 4])])
def test_the_whole_unscaled_gradient_is_clipped(max_norm, applied, precision, grad_accum, tmp_path):
    model = nn.Linear(2, 1, bias=False)
    nn.init.ones_(model.weight)
    make_trainer(
        model,
        loss=lambda outputs, targets: outputs.mean(),
        optimizers=torch.optim.SGD(model.parameters(), lr=1.0),
        train_dataloader=[(torch.tensor([[6.0, 0.0], [0.0, 8.0]]), torch.zeros(2))],
        algorithms=GradientClipping(max_norm),
        precision=precision,
        scaler=LossScaleOptions(initial=1024),
        grad_accum=grad_accum,
        run_dir=tmp_path,
    ).fit()
    assert (1 - model.weight[0]).tolist() == pytest.approx(applied)
    (line,) = metrics_lines(tmp_path)
    assert (line["gradient_norm"], line["train/loss"]) == (5, 7)


@pytest.mark.parametrize("max_norm", [0, -1.0, math.nan, "1", None, True])
def test_a_bad_norm_is_refused(max_norm):
    with pytest.raises(ConfigError, match="max_norm"):
        GradientClipping(max_norm)


def test_an_unknown_mode_is_refused():
    with pytest.raises(ConfigError, match='"norm", "value" or "adaptive"'):
        GradientClipping(1, mode="agc")


def by_value(weight, gradient, limit):
    return gradient.clamp(-limit, limit)


def adaptively(weight, gradient, ratio):
    """Equation 3 of Brock et al., one unit at a time."""
    if weight.ndim > 1:
        return torch.stack(
            [adaptively(w.flatten(), g.flatten(), ratio).view_as(g) for w, g in zip(weight, gradient, strict=True)]
        )
    size = max(weight.norm(), 1e-3)
    return ratio * size / gradient.norm() * gradient if gradient.norm() / size > ratio else gradient


@pytest.mark.parametrize(("mode", "formula"), [("value", by_value), ("adaptive", adaptively)])
def test_each_mode_follows_its_formula(mode, formula):
    def first_gradients(algorithms):
        seen = Watch("before_step", lambda state: [each.grad.clone() for each in state.model.parameters()])
        make_trainer(algorithms=algorithms, callbacks=seen, max_duration="1ba", grad_accum=2).fit()
        return seen.seen[0]

    raw, clipped = first_gradients([]), first_gradients(GradientClipping(0.05, mode=mode))
    expected = [formula(weight.detach(), each, 0.05) for weight, each in zip(mlp().parameters(), raw, strict=True)]
    torch.testing.assert_close(clipped, expected)
    assert 0 < (clipped[0] == raw[0]).float().mean() < 1
    assert_same_bits(first_gradients(GradientClipping(math.inf, mode=mode)), raw)


@pytest.mark.parametrize(
    ("clip", "formula"), [(clip_gradient_values, by_value), (clip_gradients_adaptively, adaptively)]
)
def test_the_functions_take_kernels_scalars_zeros_and_sparse_gradients(clip, formula):
    torch.manual_seed(0)
    table = nn.Embedding(5, 3, sparse=True)
    table(torch.tensor([1, 1, 3])).sum().backward()
    dense = [nn.Parameter(each) for each in (torch.randn(2, 3, 2, 2), torch.tensor(2.0), torch.zeros(3))]
    for each in dense:
        each.grad = torch.randn_like(each) * 3
    parameters = [table.weight, *dense]
    expected = [formula(each.detach(), each.grad.to_dense().clone(), 0.5) for each in parameters]
    clip([*parameters, nn.Parameter(torch.ones(1))], 0.5)
    torch.testing.assert_close([each.grad.to_dense() for each in parameters], expected)
    assert table.weight.grad.is_sparse


@pytest.mark.parametrize("mode", ["norm", "value", "adaptive"])
def test_clipping_does_not_hide_an_overflow(mode):
    model = mlp()
    model[0].bias.register_hook(lambda gradient: gradient + math.inf)
    with (
        pytest.warns(RuntimeWarning, match="Discarded steps"),
        pytest.raises(NonFiniteError, match="Every step was discarded"),
    ):
        make_trainer(model, algorithms=GradientClipping(mode=mode)).fit()
    assert_same_bits(model, mlp())


@pytest.mark.parametrize("mode", ["norm", "value", "adaptive"])
def test_each_mode_passes_the_checks(mode):
    check_algorithm(GradientClipping(0.01, mode=mode))
