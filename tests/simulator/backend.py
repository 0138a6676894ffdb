"""Registers the device with torch as its PrivateUse1 backend, and with Stretto as its GPU."""

import warnings

import torch
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from stretto import cuda
from tests.simulator import (
    DEVICE_TYPE,
    autocast,
    autograd,
    collectives,
    graphs,
    kernels,
    memory,
    pinning,
    runtime,
    steps,
    streams,
)

# A library takes its kernels back when it is collected.
_aten, _c10d, _functional, _fallbacks = (
    torch.library.Library(namespace, "IMPL") for namespace in ("aten", "c10d", "_c10d_functional", "_")
)


def register():
    _setup_privateuseone_for_python_backend(DEVICE_TYPE, runtime)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        kernels.register(_aten)
        pinning.register(_aten)
        autocast.register(_aten, _fallbacks)
        collectives.register(_c10d, _functional)
    autograd.register(streams.current_stream)

    torch.UntypedStorage.resize_ = memory.resize_storage

    # Python can't give torch a backend's streams, so whatever takes or gives one is replaced.
    torch.Tensor.record_stream = memory.record_stream
    torch.accelerator.current_stream = runtime.current_stream
    torch.accelerator.synchronize = runtime.synchronize
    torch.cuda.graphs._cuda_isCurrentStreamCapturing = graphs.is_capturing

    cuda.DEVICE_TYPE, cuda.COLLECTIVES, cuda.runtime = DEVICE_TYPE, collectives.NAME, runtime
    steps.register()
