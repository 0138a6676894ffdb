import pytest
import torch
from torch import nn

from stretto import Access, Event
from stretto.algorithms import ActivationCheckpointing
from stretto.cli.gpt import GPT
from stretto.functional import apply_activation_checkpointing, apply_stochastic_depth
from tests.gpu import each_device
from tests.networks import BasicBlock, ResNet, SmallCNN, image_batches, images, seeded
from tests.support import Do, assert_same_bits, make_trainer


def spectral():
    """Its forward pass both changes buffers and depends on them."""
    layers = (nn.Sequential(nn.utils.parametrizations.spectral_norm(nn.Conv2d(3, 3, 3)), nn.Tanh()) for _ in range(2))
    return nn.Sequential(*layers)


def one_pass(model, device="cpu"):
    """The gradients and buffers, the next random number, and how many activations were kept."""
    torch.manual_seed(0)
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x.numel()) or x, lambda x: x):
        loss = model.to(device)(images().to(device)).square().mean()
    loss.backward(retain_graph=True)
    loss.backward()
    return ([p.grad for p in model.parameters()], list(model.buffers()), torch.rand(1, device=device)), sum(kept)


@each_device
@pytest.mark.parametrize("kind", [SmallCNN, ResNet, spectral])
def test_less_is_kept_and_gradients_buffers_and_random_numbers_are_the_same(kind, device):
    plain, lean = seeded(kind), seeded(kind)
    apply_activation_checkpointing(lean)
    if kind is ResNet:  # Added later, it must still be inside what is recomputed.
        for model in (plain, lean):
            apply_stochastic_depth(model, 0.5)
    with torch.backends.cudnn.flags(enabled=True, deterministic=True):
        (expected, before), (found, after) = one_pass(plain, device), one_pass(lean, device)
    assert_same_bits(found, expected)
    assert after < 0.7 * before


def test_an_extra_pass_gives_the_same_gradients_whatever_the_modes_and_buffers_are_by_its_backward_pass():
    def extra_passes(state):
        first = state.compute_loss(state.batch)
        state.model.eval()
        second = state.compute_loss(state.batch)
        state.model.train()
        state.loss = state.loss + first + second

    extra = Do(Event.AFTER_LOSS, Access(reads={"batch"}, writes={"loss", "trainable"}), extra_passes)
    plain, lean = seeded(ResNet), seeded(ResNet)
    for model, algorithms in ((plain, [extra]), (lean, [extra, ActivationCheckpointing()])):
        make_trainer(model, train_dataloader=image_batches(), algorithms=algorithms).fit()
    assert lean.layer1[0].bn1.num_batches_tracked == 3
    assert_same_bits(lean, plain)


@pytest.mark.parametrize(
    ("model", "modules", "expected"),
    [
        (ResNet, None, ["stem", "layer1.0", "layer2.0", "layer2.1"]),
        (ResNet, BasicBlock, ["layer1.0", "layer2.0", "layer2.1"]),
        (ResNet, ["layer2.*", "Linear"], ["layer2.0", "layer2.1", "head"]),
        (lambda: GPT(10, layers=2), None, ["blocks.0", "blocks.1"]),
        (lambda: nn.Transformer(8, 2, 1, 1, 8, batch_first=True), None, ["encoder.layers.0", "decoder.layers.0"]),
        (lambda: nn.Transformer(8, 2, 1, 1, 8, batch_first=True), "encoder.layers", ["encoder.layers.0"]),
    ],
)
def test_blocks_are_the_repeated_ones_or_those_named(model, modules, expected):
    assert apply_activation_checkpointing(model(), modules) == expected


def test_a_hugging_face_model_that_would_fill_a_cache_gets_the_same_gradients():
    from transformers import GPT2Config, GPT2LMHeadModel

    config, tokens = GPT2Config(vocab_size=10, n_embd=8, n_layer=2, n_head=2), torch.arange(8).view(2, 4)
    plain, lean, calls = seeded(GPT2LMHeadModel, config), seeded(GPT2LMHeadModel, config), []
    apply_activation_checkpointing(lean)
    lean.transformer.h[1].ln_1.register_forward_hook(lambda *_: calls.append(1))
    for model in (plain, lean):
        torch.manual_seed(0)
        model(input_ids=tokens, labels=tokens).loss.backward()
    assert len(calls) == 2
    torch.testing.assert_close(*([p.grad for p in model.parameters()] for model in (plain, lean)))
