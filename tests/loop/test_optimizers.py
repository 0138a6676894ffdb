import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.optim import SGD, AdamW, RMSprop

from stretto import Access, ConfigError, Event
from stretto.algorithms import SAM, GradientClipping
from tests.support import Do, Watch, assert_same_bits, batches, make_trainer, mlp


def test_several_optimizers_match_a_hand_written_loop_bit_for_bit():
    def optimizers(model):
        return [AdamW(model[0].parameters(), lr=0.01, fused=False), RMSprop(model[2].parameters(), lr=0.02)]

    model, reference = mlp(), mlp()
    make_trainer(model, optimizers=optimizers).fit()
    own = optimizers(reference)
    for inputs, targets in batches():
        reference.zero_grad()
        F.cross_entropy(reference(inputs), targets).backward()
        for optimizer in own:
            optimizer.step()
    assert_same_bits(model, reference)


def test_a_layer_replaced_after_the_optimizer_was_built_is_refused_by_name():
    model = mlp()
    optimizer = SGD(model.parameters(), lr=0.1)
    model[2] = nn.Linear(16, 3)
    with pytest.raises(ConfigError, match=r"2\.weight, 2\.bias.*optimizers=lambda model"):
        make_trainer(model, optimizers=optimizer)


def test_a_layer_that_no_optimizer_holds_is_named_in_a_warning_at_the_users_line():
    model = mlp()
    optimizer = SGD(model.parameters(), lr=0.1)
    model[2] = nn.Sequential(model[2], nn.Linear(3, 3))
    with pytest.warns(UserWarning, match=r"holds 2\.1\.weight, 2\.1\.bias,") as caught:
        make_trainer(model, optimizers=optimizer)
    assert caught[0].filename == make_trainer.__code__.co_filename


@pytest.mark.filterwarnings("ignore:No optimizer holds")
@pytest.mark.parametrize("algorithm", [lambda: GradientClipping(0.1), lambda: SAM(0.5)], ids=["clipping", "SAM"])
def test_a_head_trains_as_if_the_layers_that_no_optimizer_holds_were_frozen(algorithm):
    model, frozen = mlp(), mlp()
    frozen[0].requires_grad_(False)
    for trained in (model, frozen):
        make_trainer(trained, optimizers=SGD(trained[2].parameters(), lr=0.5), algorithms=algorithm()).fit()
    torch.testing.assert_close(model.state_dict(), frozen.state_dict())


@pytest.mark.filterwarnings("ignore:No optimizer holds")
def test_a_layer_counts_in_the_norm_from_when_an_algorithm_gives_it_to_the_optimizer():
    def add_layer(state):
        if state.step == 1:
            state.optimizers[0].add_param_group({"params": list(state.model[0].parameters())})

    def norms(state):
        layers = state.model if state.step else state.model[2]
        return state.gradient_norm, torch.nn.utils.get_total_norm([parameter.grad for parameter in layers.parameters()])

    model, watch = mlp(), Watch(Event.BEFORE_STEP, norms)
    adding = Do(Event.BATCH_START, Access(reads={"parameters"}, writes={"optimizer.state"}), add_layer)
    make_trainer(model, optimizers=SGD(model[2].parameters(), lr=0.1), algorithms=adding, callbacks=watch).fit()
    torch.testing.assert_close(*zip(*watch.seen, strict=True))


def test_an_optimizer_that_was_built_before_the_adapters_is_refused():
    optimizer = SGD((model := mlp()).parameters(), lr=0.1)
    model.requires_grad_(False).append(nn.Linear(3, 3))
    with pytest.raises(ConfigError, match=r"only frozen parameters, and none of 3\.weight, 3\.bias"):
        make_trainer(model, optimizers=optimizer)


@pytest.mark.filterwarnings("error")
def test_frozen_layers_and_parameters_outside_the_model_are_welcome():
    model, temperature = mlp(), nn.Parameter(torch.ones(()))
    model[0].requires_grad_(False)
    optimizer = SGD([*model[2].parameters(), temperature], lr=0.1)
    make_trainer(model, optimizers=optimizer, loss=lambda out, y: F.cross_entropy(out * temperature, y)).fit()
    assert temperature != 1
    assert_same_bits(model[0], mlp()[0])


@pytest.mark.parametrize(
    ("optimizers", "message"),
    [
        (SGD(mlp().parameters()), "none of the model's"),
        (lambda model: [SGD(model.parameters()), AdamW(model[2].parameters())], r"2\.weight is held twice"),
        (lambda model: None, "returned none"),
        (AdamW, "optimizers=lambda model: AdamW"),
        ("adamw", "takes torch optimizers"),
    ],
)
def test_optimizers_that_cannot_work_are_refused_at_set_up(optimizers, message):
    with pytest.raises(ConfigError, match=message):
        make_trainer(optimizers=optimizers)
