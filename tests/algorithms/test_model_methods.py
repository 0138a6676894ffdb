import copy
import pickle

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from stretto import ConfigError, cuda
from stretto.algorithms import (
    ActivationCheckpointing,
    BlurPool,
    ChannelPruning,
    ChannelsLast,
    GhostBatchNorm,
    SqueezeExcite,
    StochasticDepth,
)
from stretto.testing import check_algorithm
from tests.gpu import GPU
from tests.networks import ResNet, SmallCNN, image_batches, images, seeded
from tests.processes import run_on
from tests.support import assert_same_bits, make_trainer

KINDS = (BlurPool, GhostBatchNorm, SqueezeExcite, StochasticDepth, ActivationCheckpointing, ChannelsLast)


def methods(*left_out):
    return [GhostBatchNorm(4) if kind is GhostBatchNorm else kind() for kind in KINDS if kind not in left_out]


def trainer_of(model, algorithms, **arguments):
    return make_trainer(model, **{"train_dataloader": image_batches(), "algorithms": algorithms} | arguments)


def trained(algorithms, kind=ResNet, **arguments):
    trainer = trainer_of(seeded(kind), algorithms, **arguments)
    trainer.fit()
    return trainer.snapshot().weights


def run(model):
    torch.manual_seed(0)
    return model(images())


@pytest.mark.parametrize("algorithm", methods(), ids=lambda each: each.name)
def test_each_keeps_its_declaration_and_resumes_exactly(algorithm):
    check_algorithm(algorithm, model=seeded(ResNet), max_duration="1ep")


@pytest.mark.parametrize("kind", KINDS)
def test_one_that_finds_nothing_to_change_says_so(kind):
    with pytest.warns(UserWarning, match=f"{kind.__name__} found nothing"):
        make_trainer(nn.Linear(6, 3), algorithms=[kind()])


@pytest.mark.filterwarnings("error:.*found nothing")
@pytest.mark.parametrize(("kind", "precision"), [(ResNet, "fp32"), (ResNet, "bf16"), (SmallCNN, "fp16")])
def test_all_train_together_to_the_same_bits_in_any_order_and_with_an_optimizer_made_earlier(kind, precision):
    def everything():
        return [ChannelPruning(), *methods(*[StochasticDepth] * (kind is SmallCNN))]

    arguments = {"precision": precision, "grad_accum": 2, "audit": "strict"}
    model = seeded(kind)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    trainer = trainer_of(model, everything()[::-1], optimizers=optimizer, **arguments)
    trainer.fit()
    assert set(optimizer.state) == set(model.parameters())
    assert_same_bits(trainer.snapshot().weights, trained(everything(), kind, **arguments))


def test_a_second_trainer_changes_nothing_more():
    once, twice = seeded(ResNet), seeded(ResNet)
    for model in (once, twice, twice):
        trainer_of(model, methods())
    assert_same_bits([run(once), once.state_dict()], [run(twice), twice.state_dict()])


def test_a_gated_layer_is_not_pruned_later():
    model = seeded(SmallCNN)
    trainer_of(model, [SqueezeExcite()])
    with pytest.warns(UserWarning, match="nothing to remove"):
        trainer_of(model, [ChannelPruning()])


def test_an_export_loads_into_the_plain_model(tmp_path):
    model, plain = seeded(ResNet), ResNet()
    trainer = trainer_of(model, methods(SqueezeExcite, BlurPool))
    trainer.fit()
    trainer.export(tmp_path / "weights.safetensors")
    plain.load_state_dict(load_file(tmp_path / "weights.safetensors"))
    torch.testing.assert_close(run(plain.eval()), run(model.eval()))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_of_the_model_stands_alone(duplicate):
    model = seeded(ResNet)
    trainer_of(model, methods())
    twin, expected = duplicate(model), run(model)
    for parameter in model.eval().parameters():
        nn.init.zeros_(parameter)
    assert_same_bits(run(twin), expected)


@pytest.mark.parametrize("kind", [SmallCNN, ResNet])
def test_the_model_compiles_to_one_graph_with_the_same_gradients_and_statistics(kind):
    eager = seeded(kind)
    trainer_of(eager, methods(*[StochasticDepth] * (kind is SmallCNN)))
    compiled = copy.deepcopy(eager)
    torch.compiler.reset()
    compiled.compile(backend="aot_eager", fullgraph=True)
    for model in (eager, compiled):
        run(model).square().mean().backward()
    torch.testing.assert_close(*([[p.grad for p in m.parameters()], m.state_dict()] for m in (eager, compiled)))


def on_two_processes():
    for kind in (ResNet, lambda: nn.Sequential(*SmallCNN().features[:2], nn.Flatten(), nn.Linear(1024, 4))):
        lean = trained(methods(ChannelsLast), kind, parallel="fsdp")
        assert_same_bits(lean, trained(methods(ChannelsLast, ActivationCheckpointing), kind, parallel="fsdp"))
    return trained(methods(), parallel="ddp")


def test_they_train_under_ddp_and_fsdp():
    assert_same_bits(*run_on(2, on_two_processes))


@pytest.mark.cuda
def test_on_a_gpu_the_gradients_are_the_cpus_and_a_pass_never_waits_for_the_device():
    host = seeded(ResNet).double()
    trainer_of(host, methods())
    device, batch = copy.deepcopy(host).to(GPU), images().double().to(GPU)
    for model, inputs in ((host, batch.cpu()), (device, batch)):
        model.eval()(inputs).square().mean().backward()
    torch.testing.assert_close(*([p.grad.cpu() for p in model.parameters()] for model in (host, device)))
    cuda.runtime.set_sync_debug_mode("error")
    try:
        device.train()(batch).square().mean().backward()
    finally:
        cuda.runtime.set_sync_debug_mode("default")


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: BlurPool(min_channels=0), "min_channels"),
        (lambda: BlurPool(modules=nn.ReLU()), "not a ReLU instance"),
        (lambda: GhostBatchNorm(1), "at least 2"),
        (lambda: SqueezeExcite(reduction=0.25), "reduction"),
        (lambda: StochasticDepth(1), "drop_rate"),
        (lambda: StochasticDepth(modules="layer1", branches="*.bn2"), "only one"),
        (lambda: ActivationCheckpointing(["layer1", "layer9"]), "'layer9' matches no module.*stem"),
    ],
)
def test_bad_arguments_are_named(make, message):
    with pytest.raises(ConfigError, match=message):
        trainer_of(ResNet(), [make()])
