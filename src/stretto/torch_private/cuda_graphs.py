"""What torch keeps private about the capture of CUDA graphs."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch


def swap_capture_query(query: Callable[[], bool]) -> Callable[[], bool]:
    """Make `query` answer `torch.cuda.is_current_stream_capturing()`, which libraries call. Returns the old query."""
    names = vars(torch.cuda.graphs)
    earlier: Callable[[], bool] = names["_cuda_isCurrentStreamCapturing"]
    names["_cuda_isCurrentStreamCapturing"] = query
    return earlier


@contextmanager
def stale_streams_overridden() -> Iterator[None]:
    """Inside it, autograd uses the capturing stream even for gradients that an old output ties to the default one."""
    override = getattr(torch.autograd.graph, "set_override_stale_capture_stream", None)
    if override is None:  # torch 2.11 can't untie them.
        yield
        return
    before = torch._C._override_stale_capture_stream()
    override(True)
    try:
        yield
    finally:
        override(before)
