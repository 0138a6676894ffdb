"""These fail when torch changes something private about the capture of CUDA graphs. They need no GPU."""

import pytest
import torch

from stretto.torch_private import cuda_graphs


@pytest.mark.parametrize("answer", [True, False])
def test_the_query_for_a_capture_can_be_answered(answer):
    real = cuda_graphs.swap_capture_query(lambda: answer)
    try:
        assert torch.cuda.is_current_stream_capturing() is answer
    finally:
        cuda_graphs.swap_capture_query(real)


@pytest.mark.skipif(torch.__version__ < "2.13", reason="This torch has no such setting.")
def test_stale_streams_are_overridden_for_a_while():
    with cuda_graphs.stale_streams_overridden():
        assert torch._C._override_stale_capture_stream()
    assert not torch._C._override_stale_capture_stream()
