"""The way to `torch.cuda`. The rest of Stretto asks here whether a device is a GPU, and calls CUDA through here.

Import the module and not its names, as in `cuda.runtime.Stream(device)`. Another torch backend with CUDA's streams,
events, graphs and generators can then take its place by setting the three values below.
"""

import torch

DEVICE_TYPE = "cuda"
"""The `type` of a GPU's `torch.device`."""

COLLECTIVES = "nccl"
"""The backend of `torch.distributed` for tensors on a GPU."""

runtime = torch.cuda
"""Streams, events, graphs, generators, memory statistics and the current device."""


def is_gpu(device: torch.device) -> bool:
    """Whether `device` is a CUDA device. Apple's MPS is not."""
    return device.type == DEVICE_TYPE


def is_capturing() -> bool:
    """Whether a CUDA graph is being recorded, or a pass is to take the path that it would then."""
    try:
        return runtime.is_current_stream_capturing()
    except RuntimeError:  # There is no CUDA.
        return False
