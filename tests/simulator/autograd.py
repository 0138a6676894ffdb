"""The backward pass. torch itself runs it on a thread of its own, as it does for CUDA.

CUDA's engine runs each node on the stream of its forward operation. Here the whole pass runs on the caller's stream.
"""

import threading

import torch

_callers_streams = []


def is_backward_thread():
    """Whether this is the engine's thread. Python knows a thread that it did not start only as a dummy."""
    return isinstance(threading.current_thread(), threading._DummyThread)


def inherited_stream():
    return _callers_streams[-1] if _callers_streams and is_backward_thread() else None


class _Engine:
    def __init__(self, engine, current_stream):
        self._engine, self._current_stream = engine, current_stream

    def __getattr__(self, name):
        return getattr(self._engine, name)

    def run_backward(self, *args, **kwargs):
        _callers_streams.append(self._current_stream())
        try:
            return self._engine.run_backward(*args, **kwargs)
        finally:
            _callers_streams.pop()


def register(current_stream):
    variable = torch.autograd.Variable
    variable._execution_engine = _Engine(variable._execution_engine, current_stream)
