"""These fail when torch changes something private about its modules."""

import copy
from collections import OrderedDict

import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from stretto.torch_private import modules


def test_the_tables_are_those_that_a_module_reads():
    module, weight, count, child = nn.Module(), nn.Parameter(torch.ones(1)), torch.ones(1), nn.ReLU()
    modules.own_parameters(module)["weight"] = weight
    modules.own_buffers(module)["count"] = count
    modules.own_children(module)["child"] = child
    assert module.get_parameter("weight") is weight and module.get_buffer("count") is count and module.child is child
    assert [list(vars(module)[table]) for table in modules.TABLES] == [["weight"], ["count"], ["child"]]
    modules.unsaved_buffers(module).add("count")
    assert list(module.state_dict()) == ["weight"]


def test_the_base_classes_cover_their_layers():
    assert all(issubclass(kind, modules.BatchNormBase) for kind in (nn.LazyBatchNorm2d, nn.SyncBatchNorm))
    assert not issubclass(nn.InstanceNorm1d, modules.BatchNormBase)
    assert all(issubclass(kind, modules.DropoutBase) for kind in (nn.Dropout, nn.AlphaDropout))
    assert all(issubclass(kind, modules.LossBase) for kind in (nn.MSELoss, nn.CrossEntropyLoss))


def test_attention_is_initialised_by_one_of_the_reset_methods():
    attention = nn.MultiheadAttention(2, 1)
    nn.init.zeros_(attention.in_proj_weight)
    (reset,) = [getattr(attention, name) for name in modules.RESET_METHODS if hasattr(attention, name)]
    reset()
    assert attention.in_proj_weight.all()


def test_hooks_are_listed_and_can_be_dropped_from_a_shallow_copy():
    layer, calls = nn.Linear(1, 1), []

    def hook(*_):
        calls.append(1)

    handles = layer.register_forward_pre_hook(hook), layer.register_forward_hook(hook)
    layer.register_full_backward_pre_hook(hook)
    layer.register_full_backward_hook(hook)
    assert modules.forward_pre_hooks(layer) == [hook]
    assert [list(getattr(layer, table)) for table in modules.FORWARD_HOOKS] == [[handle.id] for handle in handles]
    modules.drop_hooks(bare := copy.copy(layer))
    for module, expected in ((bare, 0), (layer, 4)):
        module(torch.ones(1, requires_grad=True)).backward()
        assert len(calls) == expected


def test_replacing_tensors_reaches_parameters_and_buffers():
    model = nn.Sequential(nn.BatchNorm1d(2))
    modules.replace_tensors(model, torch.Tensor.double)
    assert {tensor.dtype for tensor in model.state_dict().values()} == {torch.float64}


def test_the_wrappers_of_compiling_and_checkpointing_are_seen_through():
    layer = nn.Linear(1, 1)
    compiled = torch.compile(layer, backend="eager")
    assert modules.uncompiled(compiled) is modules.uncompiled(layer) is layer
    assert modules.unwrapped(checkpoint_wrapper(compiled)) is layer
    assert [modules.plain_name(name) for name, _ in compiled.named_parameters()] == ["weight", "bias"]
    assert modules.is_compiled(compiled) and not modules.is_compiled(layer)
    layer.compile(backend="eager")
    assert modules.is_compiled(layer)


def test_a_call_can_be_routed_through_a_function():
    layer = nn.Identity()
    layer.register_forward_hook(lambda module, inputs, output: output + 1)
    with modules.called_through({layer: lambda value: 10 * modules.call_uncompiled(layer, value)}):
        assert layer(1) == 20
    assert layer(1) == 2


def test_a_state_dict_holds_extra_state_and_versions():
    class Noted(nn.Module):
        def get_extra_state(self):
            return "note"

    assert Noted().state_dict() == {modules.EXTRA_STATE: "note"}
    layer = nn.BatchNorm1d(1)
    state = OrderedDict((name, value) for name, value in layer.state_dict().items() if name != "num_batches_tracked")
    assert not layer.load_state_dict(state, strict=False).missing_keys  # With no version, it is taken for an old one.
    modules.copy_versions(layer.state_dict(), state)
    assert layer.load_state_dict(state, strict=False).missing_keys == ["num_batches_tracked"]


def test_the_parts_of_a_spectral_norm_give_its_weight():
    layer = nn.utils.parametrizations.spectral_norm(nn.Conv1d(2, 3, 2)).eval()
    to_matrix, left, right = modules.spectral_norm_parts(layer.parametrizations.weight[0])
    original = layer.parametrizations.weight.original
    torch.testing.assert_close(layer.weight, original / (left @ to_matrix(original) @ right))
    assert modules.spectral_norm_parts(nn.Identity()) is None
