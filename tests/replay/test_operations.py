"""What exists only where the device is not the host. The meta device plays the GPU."""

import pytest
import torch

from stretto.step.replay.recorder import Obstacle, Operations

KEPT = torch.zeros(())


def trace(work, *given):
    with Operations(torch.device("meta")) as watch:
        work(*given)
    return watch.trace()


@pytest.mark.parametrize(
    ("work", "words"),
    [
        (lambda x: x + torch.arange(3).to("meta"), "copies from the host"),
        (lambda x: x.copy_(torch.ones(3)), "copies from the host"),
        (lambda x: x[torch.tensor([0, 1])], "copies from the host"),
        (lambda x: x.cpu(), "reads a value"),
        (lambda x: x * KEPT, "kept on the host"),
        (lambda x: KEPT.add_(1), "kept on the host"),
        (lambda x: torch.rand([]) < 0.1, "host's generator"),
        (lambda x: torch.empty(2).uniform_(), "host's generator"),
    ],
)
def test_traffic_with_the_host_is_an_obstacle(work, words):
    with pytest.raises(Obstacle, match=f"{words}.*, at {__file__}"):
        trace(work, torch.ones(3, device="meta"))
    assert KEPT == 0


def test_a_number_from_the_host_is_compared_and_so_is_the_memory_that_is_read():
    first, second = torch.ones(3, device="meta"), torch.ones(3, device="meta")

    def work(x, factor):
        torch.get_rng_state().clone()
        return x * torch.tensor(factor) + torch.rand(3, device="meta")

    recorded = trace(work, first, 2.0)
    assert trace(work, first, 2.0).differs_from(recorded) is None
    assert "mul(float32[3], 2.0) has become mul(float32[3], 3.0)" in trace(work, first, 3.0).differs_from(recorded)
    assert "mul is given another tensor" in trace(work, second, 2.0).differs_from(recorded)
