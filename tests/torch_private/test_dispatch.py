"""These fail when torch changes something private about its dispatcher or autograd."""

import torch

from stretto.torch_private import dispatch


class Recorder(dispatch.TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        self.seen.append(operation)
        return operation(*args, **kwargs or {})


def test_a_dispatch_mode_sees_a_conversion():
    tensor = torch.ones(2)
    with Recorder() as recorder:
        tensor.to(torch.float64)
    assert recorder.seen == [dispatch.TO_COPY]


def test_an_indexed_write_takes_its_indices_second():
    tensor = torch.zeros(2)
    dispatch.INDEX_PUT(tensor, [torch.tensor([1])], torch.tensor(5.0))
    assert tensor.tolist() == [0, 5]


def test_each_namespace_holds_a_collective():
    names = ("allreduce_", "all_reduce", "shard_dim_alltoall")
    for namespace, name in zip(dispatch.COLLECTIVE_NAMESPACES, names, strict=True):
        assert getattr(getattr(torch.ops, namespace), name).default.namespace == namespace


def test_a_subclass_without_torch_function_gives_plain_results():
    class Plain(torch.Tensor):
        __torch_function__ = dispatch.no_torch_function

    assert type(torch.ones(1).as_subclass(Plain) + 1) is torch.Tensor
