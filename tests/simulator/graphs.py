"""CUDA graphs. A capture notes each operation with its very tensors and numbers, and a replay runs those again.

The operations do run during the capture, which gives their results' shapes, but all that they wrote is then undone.
The graphs of one pool share memory: a replay spoils whatever the others wrote, unless that was still alive when this
graph was captured.

A capture fails, as CUDA's does, if the host waits in it or if another graph is destroyed in it. That is a fault too,
because a real device is unusable afterwards. Work on other streams during a capture is not modelled.
"""

import weakref
from contextlib import contextmanager

import torch

from tests.simulator import arithmetic, faults, memory, rules, streams

_capture = None


class Pool(weakref.WeakSet):
    """The graphs that share some memory."""


class Graph:
    def __init__(self):
        self.operations = []
        self.made, self.inputs = {}, {}  # Host storages, by their blocks.
        self.written = {}  # What the inputs that it writes held before the capture.
        self.spared = set()
        self.generator_states = []  # At the start of the capture, and after each draw in it.
        self.offset = 0  # Which of them the generator holds. A recomputed pass sets it back to an earlier one.
        self.pool = self.stream = self.failure = None

    def __del__(self):
        if is_capturing() and self.pool is not None:
            _capture.failure = "another graph was destroyed in it"

    def replay(self):
        with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction(), torch.no_grad():
            for graph in self.pool:
                for block, storage in graph.made.items():
                    if block not in self.spared:
                        memory.spoil(storage)
            use = memory.Use.launch("a graph's replay")
            for block in self.inputs | self.made:
                block.touch(use, writes=block in self.written or block in self.made)
            states = [arithmetic.generator.get_state()]
            for operation, args, kwargs, places, offset in self.operations:
                if offset is not None:
                    arithmetic.generator.set_state(states[offset])
                results = rules.tensors_in(arithmetic.compute(operation, args, kwargs))
                if offset is not None:
                    states.append(arithmetic.generator.get_state())
                for place, result in zip(places, results, strict=True):
                    if place is not None:
                        place.copy_(result)
            arithmetic.generator.set_state(states[self.offset])

    def note_offset(self):
        now = arithmetic.generator.get_state()
        with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
            known = (offset for offset, state in enumerate(self.generator_states) if torch.equal(state, now))
            self.offset = next(known, self.offset)


def is_capturing():
    return _capture is not None and streams.current_stream() is _capture.stream


@contextmanager
def capture(graph, pool=None, stream=None, capture_error_mode="global"):
    global _capture
    streams.synchronize_all()
    graph.pool, graph.stream = Pool() if pool is None else pool, stream or streams.Stream()
    graph.spared = {block for other in graph.pool for block in other.made if not block.is_free}
    graph.pool.add(graph)
    graph.generator_states.append(arithmetic.generator.get_state())
    _capture = graph
    try:
        with streams.stream(graph.stream):
            yield
    finally:
        _capture = None
        graph.note_offset()
        arithmetic.generator.set_state(graph.generator_states[0])
        _undo(graph)
        if graph.failure is not None:
            faults.report(f"CUDA fails a capture, because {graph.failure}")
            raise RuntimeError("CUDA error: operation failed due to a previous error during capture")


def _undo(graph):
    with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
        for block, before in graph.written.items():
            memory.as_bytes(graph.inputs[block]).copy_(before)
        for storage in graph.made.values():
            memory.spoil(storage)


def refuse_in_capture(what):
    if is_capturing():
        _capture.failure = f"it has {what}, at {faults.calling_line()}"
        raise RuntimeError("CUDA error: operation not permitted when stream is capturing")


def note_allocation(host_tensor):
    if is_capturing() and (block := memory.block_of(host_tensor)) is not None:
        _capture.made[block] = host_tensor.untyped_storage()


def note_inputs(operation, given):
    """Call it before the operation runs, with each host tensor and whether it will be written."""
    if is_capturing() and arithmetic.draws(operation):
        _capture.note_offset()
    for tensor, is_written in given if is_capturing() else ():
        if (block := memory.block_of(tensor)) is not None and block not in _capture.made:
            storage = _capture.inputs.setdefault(block, tensor.untyped_storage())
            if is_written and block not in _capture.written:
                _capture.written[block] = memory.as_bytes(storage).clone()


def note_operation(operation, args, kwargs, places):
    """Returns whether a capture has taken the operation. A replay copies its results into `places`."""
    if is_capturing():
        draws = arithmetic.draws(operation)
        _capture.operations.append((operation, args, kwargs, places, _capture.offset if draws else None))
        if draws:
            _capture.generator_states.append(arithmetic.generator.get_state())
    return is_capturing()


@contextmanager
def checking_accumulators():
    """Inside it, a capture fails if a gradient would be accumulated on another stream, as CUDA's does.

    A parameter's AccumulateGrad node keeps the stream that it was made on, for as long as some output keeps the node.
    The check is a hook on every module, which Stretto would notice, so it is on only where a test asks for it.
    """
    with torch.nn.modules.module.register_module_forward_hook(_check_accumulators):
        yield


def _check_accumulators(module, *_):
    if not torch.is_grad_enabled() or torch.compiler.is_compiling():
        return
    is_overridden = getattr(torch._C, "_override_stale_capture_stream", bool)()  # torch 2.11 has no such switch.
    for parameter in module.parameters(recurse=False):
        if parameter.requires_grad and memory.is_on_device(parameter):
            with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
                node = torch.autograd.graph.get_gradient_edge(parameter).node
            made_on = node.metadata.setdefault("stream", streams.current_stream())
            if is_capturing() and made_on is not _capture.stream and not is_overridden:
                _capture.failure = "a gradient is accumulated on another stream"
