"""The simulator's rules, one at a time, against what CUDA's and torch's documentation promise."""

import threading

import pytest
import torch
from torch import nn

from stretto import cuda
from tests.gpu import GPU, needs_simulator
from tests.simulator import faults


def ones(*size):
    return torch.ones(size, device=GPU)


def makes_the_host_wait(work):
    queued = ones(4)
    event = cuda.runtime.current_stream().record_event()
    work(queued)
    return event.query()


WAITS = {
    "item": lambda x: x[0].item(),
    "tolist": lambda x: x.tolist(),
    "if": lambda x: bool(x.any()),
    "nonzero": lambda x: x.nonzero(),
    "mask": lambda x: x[x > 0],
    "host indices": lambda x: x[torch.arange(2)],
    "upload": lambda x: torch.ones(4).to(GPU),
    "large pageable upload": lambda x: torch.ones(2**20).to(GPU, non_blocking=True),
    "synchronize": lambda x: cuda.runtime.synchronize(),
}
NO_WAITS = {
    "arithmetic": lambda x: x * torch.tensor(2.0) + 1,
    "device indices": lambda x: x[x.long()],
    "masked fill": lambda x: x.index_put_((x > 0,), torch.tensor(2.0)),
    "small upload": lambda x: torch.ones(4).to(GPU, non_blocking=True),
    "large pinned upload": lambda x: torch.ones(2**20).pin_memory().to(GPU, non_blocking=True),
}


@needs_simulator
@pytest.mark.parametrize("name", WAITS | NO_WAITS)
def test_which_operations_make_the_host_wait(name):
    assert makes_the_host_wait((WAITS | NO_WAITS)[name]) == (name in WAITS)


@needs_simulator
@pytest.mark.parametrize(
    "mix",
    [
        lambda x: x + torch.ones(4),
        lambda x: torch.tensor(0.0).add_(x[0]),
        lambda x: torch.stack([x[0], torch.tensor(1.0)]),
        lambda x: torch.ones(4)[x.long()],
        lambda x: x.normal_(generator=torch.Generator()),
    ],
)
def test_mixed_devices_are_refused(mix):
    with pytest.raises(RuntimeError, match="same device"):
        mix(ones(4))
    assert len(faults.take()) == 1


@needs_simulator
@pytest.mark.parametrize(("start", "races"), [(1, 1), (2, 0)])
def test_two_streams_race_only_on_the_same_bytes(start, races):
    shared, side = ones(4), cuda.runtime.Stream()
    side.wait_stream(cuda.runtime.current_stream())
    with cuda.runtime.stream(side):
        shared[:2].add_(1)
    shared[start:].sum()
    cuda.runtime.synchronize()
    assert len(faults.take()) == races


@pytest.mark.cuda
def test_the_device_draws_from_a_generator_of_its_own():
    torch.manual_seed(0)
    hosts_state, first = torch.get_rng_state(), torch.rand(4, device=GPU)
    assert torch.equal(torch.get_rng_state(), hosts_state)
    assert not torch.equal(torch.rand(4, device=GPU), first)
    torch.manual_seed(0)
    assert torch.equal(torch.rand(4, device=GPU), first)


@pytest.mark.cuda
def test_the_backward_pass_runs_on_another_thread_and_on_the_forward_stream():
    side, seen = cuda.runtime.Stream(), []
    with cuda.runtime.stream(side):
        weight = ones(2).requires_grad_()
        weight.register_hook(lambda _: seen.extend([threading.get_ident(), cuda.runtime.current_stream()]))
        weight.sum().backward()
    assert seen[0] != threading.get_ident() and seen[1] == side


@pytest.mark.cuda
@pytest.mark.parametrize("kind", [nn.GRU, nn.LSTM])
def test_recurrent_layers_agree_with_the_cpus(kind):
    torch.manual_seed(0)
    layer, inputs = kind(2, 3).double(), torch.randn(4, 5, 2, dtype=torch.float64)
    expected = layer(inputs)[0].detach()
    torch.testing.assert_close(layer.to(GPU)(inputs.to(GPU))[0].cpu(), expected)


@pytest.mark.cuda
def test_autocast_multiplies_in_half_and_sums_in_float():
    with torch.autocast(GPU, torch.float16):
        product = ones(2, 2) @ ones(2, 2)
        assert (product.dtype, product.softmax(0).dtype) == (torch.float16, torch.float32)


@pytest.mark.cuda
def test_a_graph_does_its_work_at_each_replay_and_not_at_the_capture():
    total, graph = ones(2), cuda.runtime.CUDAGraph()
    with cuda.runtime.graph(graph):
        doubled = total.add_(1) * 2
    assert total.tolist() == [1, 1]
    graph.replay()
    graph.replay()
    assert (total.tolist(), doubled.tolist()) == ([3, 3], [6, 6])


@needs_simulator
def test_a_graph_overwrites_what_a_later_graph_of_its_pool_wrote():
    source, pool, graphs = ones(2), cuda.runtime.graph_pool_handle(), [cuda.runtime.CUDAGraph() for _ in range(2)]
    with cuda.runtime.graph(graphs[0], pool):
        first = source + 1 + 1
    with cuda.runtime.graph(graphs[1], pool):
        second = source * 5
    for graph in graphs:
        graph.replay()
    assert (first.tolist(), second.tolist()) == ([3, 3], [5, 5])
    graphs[0].replay()
    assert second.isnan().all()


@needs_simulator
def test_a_read_fails_a_capture():
    source = ones(2)
    with pytest.raises(RuntimeError, match="during capture"), cuda.runtime.graph(cuda.runtime.CUDAGraph()):
        source.sum().item()
    (fault,) = faults.take()
    assert fault.startswith("CUDA fails a capture")
