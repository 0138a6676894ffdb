"""The module that stands for `torch.cuda`. Each name means what it means there."""

from contextlib import nullcontext

import torch

from tests.simulator import graphs, memory, streams
from tests.simulator.arithmetic import generator
from tests.simulator.rules import get_sync_debug_mode, set_sync_debug_mode  # noqa: F401
from tests.simulator.streams import Event, Stream, current_stream, default_stream, stream  # noqa: F401

CUDAGraph, graph, graph_pool_handle = graphs.Graph, graphs.capture, graphs.Pool
_initialized = True  # Activation checkpointing saves a device's generator only if this is set.
default_generators = (generator,)
manual_seed = manual_seed_all = generator.manual_seed
empty_cache = memory.statistics.empty_cache


def is_available():
    return True


def is_initialized():
    return True


def init():
    """There is nothing to start."""


def _is_in_bad_fork():
    return False


def device_count():
    return 1


def current_device():
    return 0


def set_device(device):
    """The only device is always the current one."""


def device(device):
    return nullcontext()


def is_bf16_supported(including_emulation=True):
    return True


def get_amp_supported_dtype():
    return [torch.float16, torch.bfloat16]


def get_rng_state(device=None):
    return generator.get_state()


def set_rng_state(state, device=None):
    generator.set_state(state)


def synchronize(device=None):
    graphs.refuse_in_capture("a call of synchronize")  # The sync debug mode doesn't cover this, in torch either.
    streams.synchronize_all()


def _sleep(cycles):
    current_stream().launch()


def is_current_stream_capturing():
    return torch.cuda.is_current_stream_capturing()  # Libraries ask torch.cuda, so the backend has made it answer.


def get_device_name(device=None):
    return "Simulated GPU"


def mem_get_info(device=None):
    return memory.CAPACITY - memory.statistics.reserved, memory.CAPACITY


def memory_reserved(device=None):
    return memory.statistics.reserved


def memory_stats(device=None):
    return {
        "allocated_bytes.all.current": memory.statistics.allocated,
        "allocated_bytes.all.peak": memory.statistics.peak,
        "reserved_bytes.all.current": memory.statistics.reserved,
    }
