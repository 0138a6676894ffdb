"""Which modules train in training mode, and which keep the mode that they were given."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from stretto import Access, Event, StateAccessError
from tests.processes import rank, run_on
from tests.support import Do, Watch, assert_same_bits, batches, make_trainer, mlp, sgd


class Taught(nn.Module):
    """The backbone and the teacher both come in eval mode, and the optimizer holds both."""

    def __init__(self, call="plain"):
        super().__init__()
        self.backbone, self.teacher = (mlp(seed, dropout=0.5, batch_norm=True).eval() for seed in (0, 1))
        self.scale, self.call = nn.Parameter(torch.ones(())), call

    def forward(self, inputs):
        with torch.set_grad_enabled(self.call == "plain"):
            taught = self.teacher(inputs).detach()
        if self.call == "checkpoint":
            return checkpoint(self.backbone, inputs * self.scale, use_reentrant=True) - taught
        return self.backbone(inputs) * self.scale - taught


def woken_and_by_hand(call="plain", **arguments):
    model, by_hand = Taught(call), Taught(call)
    by_hand.backbone.train()
    by_hand.teacher.requires_grad_(False)
    trainers = [make_trainer(module, optimizers=sgd, seed=0, **arguments) for module in (model, by_hand)]
    for trainer in trainers:
        trainer.fit()
    assert model.backbone.training and not model.teacher.training
    assert_same_bits(*(trainer.snapshot().weights for trainer in trainers))


@pytest.mark.parametrize("call", ["plain", "no_grad", "checkpoint"])
def test_a_backbone_is_woken_and_a_teacher_is_not(call):
    woken_and_by_hand(call)


def on_each_strategy():
    for parallel in ("ddp", "fsdp"):
        woken_and_by_hand(parallel=parallel, train_dataloader=batches(3 - rank(), seed=rank()))


def test_processes_wake_the_same_parts():
    run_on(2, on_each_strategy)


@pytest.mark.parametrize("affine", [True, False])
@pytest.mark.parametrize("wrap", [nn.Sequential, lambda model: model])
def test_a_frozen_norm_keeps_its_statistics_until_it_is_unfrozen(wrap, affine):
    body = nn.Sequential(nn.Linear(6, 6), norm := nn.BatchNorm1d(6, affine=affine)).requires_grad_(False)
    model = wrap(nn.Sequential(body, head := mlp(batch_norm=True)).eval())
    make_trainer(model).fit()
    assert (norm.num_batches_tracked, head[1].num_batches_tracked) == (0, 4)
    make_trainer(model.requires_grad_()).fit()
    assert (norm.num_batches_tracked, head[1].num_batches_tracked) == (4, 8)


def test_a_trained_norm_that_the_script_singled_out_stays_in_eval_mode():
    (model := mlp(batch_norm=True))[1].eval()
    make_trainer(model).fit()
    assert model[1].num_batches_tracked == 0 and model[1].weight.ne(1).any()


@pytest.mark.parametrize("training", [True, False])
def test_a_momentum_teacher_matches_the_plain_loop(training):
    @torch.no_grad()
    def follow(teacher, student):
        for behind, ahead in zip(teacher.parameters(), student.parameters(), strict=True):
            behind.lerp_(ahead, 0.1)

    model, teacher = mlp(batch_norm=True), mlp(1, batch_norm=True).train(training)
    plain, plain_teacher = copy.deepcopy((model, teacher))
    optimizer = sgd(plain)
    for inputs, _ in batches():
        optimizer.zero_grad()
        F.mse_loss(plain(inputs), plain_teacher(inputs).detach()).backward()
        optimizer.step()
        follow(plain_teacher, plain)
    access = Access(reads={"parameters"}, writes={"companions"})
    make_trainer(
        model,
        loss=None,
        objective=lambda model, batch, state: F.mse_loss(model(batch[0]), state.companions["teacher"](batch[0])),
        companions={"teacher": teacher},
        algorithms=Do(Event.BATCH_END, access, lambda state: follow(state.companions["teacher"], state.model)),
        optimizers=sgd,
        eval_dataloader=batches(1),
        eval_interval="1ba",
    ).fit()
    torch.testing.assert_close(model.state_dict(), plain.state_dict())
    torch.testing.assert_close(teacher.state_dict(), plain_teacher.state_dict())


@pytest.mark.parametrize("layer", [1, 3])
def test_a_callback_that_freezes_a_layer_after_the_audit_is_refused(layer):
    freeze = Watch(Event.BATCH_END, lambda state: state.step > 4 and state.model[layer].eval())
    with pytest.raises(StateAccessError, match='(?s)Watch put a .* in eval mode.*writes "trainable"'):
        make_trainer(mlp(dropout=0.5, batch_norm=True), callbacks=freeze, max_duration="8ba").fit()
