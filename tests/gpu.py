"""The device of the tests marked `cuda`: a real GPU if there is one, and the one in `tests/simulator` if not.

Write `GPU` where a script would say "cuda", and `stretto.cuda.runtime` where it would say `torch.cuda`.
"""

import pytest
import torch

from tests import simulator

IS_SIMULATED = not torch.cuda.is_available()
GPU = simulator.DEVICE_TYPE if IS_SIMULATED else "cuda"

DEVICES = ["cpu", pytest.param(GPU, marks=pytest.mark.cuda, id="cuda")]
each_device = pytest.mark.parametrize("device", DEVICES)


def needs_real_gpu(what):
    """Skips a test on the simulator, which lacks `what`."""
    return pytest.mark.skipif(IS_SIMULATED, reason=f"needs a real GPU for {what}")


def needs_simulator(test):
    """Marks a test that looks inside the simulator, or does what would harm a real GPU's later tests."""
    return pytest.mark.cuda(pytest.mark.skipif(not IS_SIMULATED, reason="needs the simulated GPU")(test))
