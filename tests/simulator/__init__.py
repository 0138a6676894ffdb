"""A simulated GPU, so that Stretto's CUDA code runs on a machine that has none.

It is a torch backend named "sim", written in Python. Its tensors lie in host memory, and the CPU's kernels compute
them at once and in order. Beside that it keeps the books that say whether a GPU could have done otherwise.

| File | Models |
|---|---|
| `kernels.py`, `arithmetic.py` | Running an operation, with the device's own generator |
| `rules.py` | Which operations mix devices, and which make the host wait |
| `streams.py` | Streams and events, as the order that they promise |
| `memory.py`, `pinning.py` | The caching allocator and races on its blocks; pinned memory |
| `graphs.py` | Capture, replay, and pools whose graphs overwrite each other's memory |
| `autograd.py`, `autocast.py` | The backward pass's thread and stream; CUDA's autocast lists |
| `collectives.py` | NCCL's rules, over gloo |
| `steps.py` | Which host waits are faults |
| `faults.py` | The list of faults, which fails the test that adds to it |
| `runtime.py`, `backend.py` | The module that stands for `torch.cuda`; registering it with torch and Stretto |

It does not model speed, the rounding of CUDA's kernels, cuDNN, Triton, sparse tensors or a second GPU in one process.

Registering a backend changes torch for the whole process and can't be undone. So `tests/conftest.py` installs it only
in a pytest run that has nothing but tests marked `cuda`.
"""

import torch

DEVICE_TYPE = "sim"


def is_installed():
    return hasattr(torch, DEVICE_TYPE)


def install():
    """Call it before the process's first backward pass, which is when torch counts the devices."""
    if not is_installed():
        from tests.simulator import backend

        backend.register()
