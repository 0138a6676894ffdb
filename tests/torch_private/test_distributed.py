"""These fail when torch changes something private about process groups, DTensors or FSDP."""

import logging
import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor

from stretto import ConfigError
from stretto.torch_private import distributed, fsdp, modules


@pytest.fixture
def store():
    return dist.HashStore()


@pytest.fixture
def mesh(store, monkeypatch):
    """A mesh of this process alone."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    dist.init_process_group("gloo", store=store, rank=0, world_size=1)
    yield init_device_mesh("cpu", (1,))
    dist.destroy_process_group()


def test_the_groups_and_their_store_are_found(mesh, store):
    second = dist.new_group()
    assert distributed.open_groups() == [dist.group.WORLD, second]
    assert list(distributed.groups_of_mesh(mesh).values()) == [mesh.get_group()]
    distributed.default_store().set("key", "value")
    assert any(key.endswith("key") for key in store.list_keys())


def test_a_shard_shares_the_memory_of_its_dtensor(mesh):
    spread, plain = distribute_tensor(torch.zeros(2), mesh, [Shard(0)]), torch.zeros(2)
    distributed.local(spread).fill_(1)
    assert type(distributed.local(spread)) is torch.Tensor and spread.full_tensor().tolist() == [1, 1]
    assert distributed.local(plain) is plain
    assert distributed.REDISTRIBUTE_LOGGER in logging.root.manager.loggerDict


def test_fsdp_marks_and_hooks_a_unit(mesh):
    unit = fully_shard(nn.Linear(2, 2), mesh=mesh)
    unit.register_forward_hook(lambda *_: None)
    hooks = [hook for table in modules.FORWARD_HOOKS for hook in getattr(unit, table).values()]
    assert [fsdp.is_own_hook(unit, hook) for hook in hooks] == [True, True, False]
    assert getattr(unit, fsdp.MANAGED_MARK) is True
    assert fsdp.sees_into_dataclasses() or torch.__version__ < "2.13"


def test_a_forward_pass_that_failed_can_be_ended(mesh):
    unit = fully_shard(nn.Linear(2, 2), mesh=mesh)
    with pytest.raises(RuntimeError):
        unit(torch.ones(1, 3))
    fsdp.end_forward(unit)
    unit.reshard()
    assert distributed.local(unit.weight) is not unit.weight
    unit(torch.ones(1, 2)).sum().backward()
    assert unit.weight.grad.full_tensor().tolist() == [[1, 1], [1, 1]]


def test_only_weights_that_autocast_casts_are_gathered_in_its_type(mesh):
    model, seen = fully_shard(nn.Sequential(nn.Linear(2, 2), nn.LayerNorm(2)), mesh=mesh), []
    fsdp.GatherPrecision(model, [model], mesh)
    for layer in model:
        layer.register_forward_pre_hook(lambda layer, _: seen.append(layer.weight.dtype))
    for enabled in (True, True, False):
        with torch.autocast("cpu", torch.bfloat16, enabled=enabled):
            loss = model(torch.ones(1, 2)).sum()
        loss.backward()
        fsdp.passes_ended([model])
        assert model[0].weight.grad.dtype is torch.float32
    assert seen == [torch.float32, torch.float32, torch.bfloat16, torch.float32, torch.float32, torch.float32]


def test_a_layer_that_leaves_autocast_after_it_was_rounded_is_refused(mesh):
    class Switching(nn.Sequential):
        def forward(self, inputs, enabled):
            with torch.autocast("cpu", torch.bfloat16, enabled=enabled):
                return self[0](inputs)

    model = fully_shard(Switching(nn.Linear(2, 2)), mesh=mesh)
    fsdp.GatherPrecision(model, [model], mesh)
    with torch.autocast("cpu", torch.bfloat16), torch.no_grad():
        model(torch.ones(1, 2), True)
        with pytest.raises(ConfigError, match="0 now runs with autocast off"):
            model(torch.ones(1, 2), False)
