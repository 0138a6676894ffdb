from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.utils.data import TensorDataset

from stretto import ConfigError, Loader, StateAccessError
from stretto.parallel import FSDP
from stretto.parallel.sharded import choose_blocks
from tests.parallel.workloads import Tagger, assert_close, by_hand, fitted, in_batches, sentences, sgd, token_loss
from tests.processes import outcomes_on, rank, run_on
from tests.support import batches, make_trainer, mlp, samples


def names_of(model, blocks):
    return [name for name, module in model.named_modules() if module in choose_blocks(model, blocks)]


def test_the_default_blocks_are_the_members_of_the_outermost_stacks():
    assert names_of(Tagger(), None) == ["blocks.0", "blocks.1"]
    assert names_of(mlp(), None) == ["0", "2"]
    assert names_of(nn.Sequential(nn.Linear(2, 2), nn.ReLU(inplace=True), nn.Linear(2, 2)), None) == ["2"]


def test_a_module_that_shares_a_weight_is_left_to_the_root():
    assert names_of(Tagger(), (nn.Embedding, nn.Linear)) == ["blocks.0.0", "blocks.0.3", "blocks.1.0", "blocks.1.3"]


@pytest.mark.parametrize(("blocks", "problem"), [(nn.Conv2d, "matches no module"), (["head"], "takes module classes")])
def test_a_choice_of_blocks_that_cannot_be_meant_is_refused(blocks, problem):
    with pytest.raises(ConfigError, match=problem):
        choose_blocks(Tagger(), blocks)


def is_wide(module):
    return getattr(module, "out_features", 0) == 11


def tagger_trainer(model, parallel):
    data = Loader(sentences(), 7)
    return make_trainer(model, loss=token_loss, optimizers=sgd, train_dataloader=data, parallel=parallel)


def train_in_blocks(blocks, already):
    model, mesh = Tagger(), init_device_mesh("cpu", (2,))
    for name in already:
        fully_shard(model.get_submodule(name), mesh=mesh)
    weights = fitted(tagger_trainer(model, FSDP(blocks=blocks)))
    units = [name for name, module in model.named_modules() if isinstance(module, FSDPModule)]
    return weights, units, sum(parameter.to_local().numel() for parameter in model.parameters())


@pytest.mark.parametrize(
    ("blocks", "already", "units"),
    [
        (nn.Sequential, [], ["", "blocks.0", "blocks.1"]),
        (is_wide, [], ["", "blocks.0.0", "blocks.1.0"]),
        (None, ["blocks.1", ""], ["", "blocks.1"]),
        (None, ["blocks.1"], ["", "blocks.0", "blocks.1"]),
    ],
)
def test_blocks_are_chosen_by_class_by_function_or_by_sharding_them_first(blocks, already, units):
    expected, _ = by_hand(Tagger(), in_batches(sentences(), 7))
    weights, found, held = zip(*run_on(2, train_in_blocks, blocks, already), strict=True)
    assert_close(weights, (expected,) * 2)
    assert found == (units,) * 2
    assert sum(held) == sum(parameter.numel() for parameter in Tagger().parameters())


def train_twice():
    model = Tagger()
    tagger_trainer(model, "fsdp").fit()
    return fitted(tagger_trainer(model, "fsdp"))


def test_a_second_trainer_takes_over_a_sharded_model():
    model = Tagger()
    for _ in range(2):
        expected, _ = by_hand(model, in_batches(sentences(), 7))
    assert_close(run_on(2, train_twice), [expected] * 2)


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.heads = nn.ModuleList(nn.Linear(6, 3) for _ in range(2))

    def forward(self, inputs):
        return self.heads[rank()](inputs)


def run_different_blocks(method, folder):
    data = Loader(TensorDataset(*samples(4)), 4)
    trainer = make_trainer(TwoHeads(), train_dataloader=data, parallel="fsdp", run_dir=folder)
    return trainer.fit() if method == "fit" else getattr(trainer, method)(data)


@pytest.mark.parametrize("method", ["fit", "evaluate", "predict"])
def test_running_different_blocks_is_an_error_and_not_a_wrong_result(method, tmp_path):
    for error in outcomes_on(2, run_different_blocks, method, tmp_path):
        assert isinstance(error, ConfigError)
        assert "ran different FSDP blocks" in str(error)
    assert not list(tmp_path.glob("checkpoints/*"))


class Reaching(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = mlp()

    def forward(self, inputs):
        return self.layers(inputs) + self.layers[2].bias


def misuse(kind):
    model, arguments = mlp(), {"parallel": "fsdp"}
    match kind:
        case "is not contiguous":
            model.turned = nn.Parameter(torch.ones(2, 3).t())
        case "parameters of a loss module":
            arguments["loss"] = nn.Bilinear(3, 1, 1)
        case "can't be replicated":
            fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
            arguments["parallel"] = "ddp"
        case "not by rows over all 2":
            fully_shard(model, mesh=init_device_mesh("cpu", (2, 1), mesh_dim_names=("replicate", "shard")))
        case "whole only inside its own forward":
            model = Reaching()
    make_trainer(model, train_dataloader=batches(1), **arguments).fit()


@pytest.mark.parametrize(
    "kind", ["is not contiguous", "parameters of a loss module", "can't be replicated", "not by rows over all 2"]
)
def test_what_cannot_be_sharded_is_refused(kind):
    with pytest.raises(ConfigError, match=kind):
        run_on(2, misuse, kind)


def test_reaching_into_a_block_is_explained():
    with pytest.raises(RuntimeError, match="whole only inside its own forward.* Pass"):
        run_on(2, misuse, "whole only inside its own forward")


def snapshot_from_a_thread():
    with ThreadPoolExecutor(1) as pool:
        pool.submit(make_trainer(parallel="fsdp").snapshot).result()


def test_only_the_training_thread_takes_a_snapshot():
    with pytest.raises(StateAccessError, match="only the training thread"):
        run_on(2, snapshot_from_a_thread)
