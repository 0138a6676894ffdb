"""These fail when torch changes something private about its tensors."""

import pytest
import torch

from stretto.torch_private import tensors


@pytest.mark.parametrize(
    ("operation", "arguments", "expected"),
    [
        (tensors.foreach_clamp_max_, [0], [-3, 0]),
        (tensors.foreach_clamp_min_, [0], [0, 4]),
        (tensors.foreach_copy_, [[torch.ones(2)]], [1, 1]),
        (tensors.foreach_lerp_, [[torch.ones(2)], 0.5], [-1, 2.5]),
        (tensors.foreach_mul_, [2], [-6, 8]),
        (tensors.foreach_zero_, [], [0, 0]),
    ],
)
def test_a_foreach_operation_writes_in_place_and_raises_the_version(operation, arguments, expected):
    tensor = torch.tensor([-3.0, 4.0])
    before = tensors.version(tensor)
    assert tensors.foreach_norm([tensor])[0] == 5 and tensors.version(tensor) == before
    operation([tensor], *arguments)
    assert tensor.tolist() == expected and tensors.version(tensor) > before


def test_a_registered_class_is_walked_as_a_pytree():
    class Box:
        def __init__(self, value):
            self.value = value

    tensors.register_pytree_node(Box, lambda box: ([box.value], None), lambda values, _: Box(*values))
    assert tensors.tree_leaves(tensors.tree_map_only(int, lambda value: -value, {"a": [Box(1), "b"]})) == [-1, "b"]


def test_an_uncoalesced_sparse_tensor_shows_its_entries():
    sparse = torch.sparse_coo_tensor([[1, 1]], [2.0, 3.0], (4,), check_invariants=True)
    assert (tensors.sparse_indices(sparse).tolist(), tensors.sparse_values(sparse).tolist()) == ([[1, 1]], [2, 3])


def test_a_wrapper_subclass_has_the_given_layout():
    class Wrapper(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, *_):
            raise NotImplementedError

    made = tensors.make_wrapper_subclass(Wrapper, (2, 3), (1, 2), dtype=torch.int8, device="cpu")
    assert (type(made), made.shape, made.stride(), made.dtype) == (Wrapper, (2, 3), (1, 2), torch.int8)


def test_an_assertion_on_the_device_raises_its_message():
    tensors.assert_on_device(torch.tensor(True), "unseen")
    with pytest.raises(RuntimeError, match="seen"):
        tensors.assert_on_device(torch.tensor(False), "seen")


def test_a_view_holds_the_memory_and_an_unowned_storage_does_not():
    tensor = torch.zeros(2)
    torch.empty(0).set_(tensors.unowned_storage(tensor)).fill_(7)
    kept = tensors.unowned_storage(tensor)
    assert tensor.tolist() == [7, 7] and kept.data_ptr() == tensor.data_ptr() and not tensors.is_viewed(tensor)
    view = tensor[:1]
    assert tensors.is_viewed(tensor) and tensors.is_viewed(view)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="This torch was built without oneDNN.")
def test_onednn_computes_a_linear_layer():
    rows, weight, bias = torch.arange(6.0).view(2, 3), torch.arange(12.0).view(4, 3), torch.arange(4.0)
    torch.testing.assert_close(tensors.onednn_linear(rows, weight, bias), rows @ weight.T + bias)


def test_the_generator_of_mps_is_the_one_that_torch_seeds(monkeypatch):
    generator = torch.Generator()
    monkeypatch.setattr(torch.mps, "_default_mps_generator", generator)
    assert tensors.mps_generator() is generator


def test_emptying_the_table_of_hooks_keeps_them_from_running():
    weight, seen = torch.ones(2, requires_grad=True), []
    assert tensors.hooks_after_gradient(weight) == {}
    weight.register_post_accumulate_grad_hook(seen.append)
    table = tensors.hooks_after_gradient(weight)
    hooks = dict(table)
    table.clear()
    weight.sum().backward()
    table.update(hooks)
    weight.sum().backward()
    assert len(seen) == 1
