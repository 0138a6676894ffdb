"""Streams and events, as the order that they promise.

Work is numbered on each stream. A clock maps each stream to the number of its last work that is sure to be done, and
waiting merges clocks. The device is taken to be as late as it may be: nothing is done until the host has waited for it.
A `torch.Event` is not modelled, and always counts as done.
"""

import threading
import weakref
from contextlib import contextmanager

from tests.simulator import autograd, steps


class Clock(dict):
    def merge(self, other):
        for stream, number in list(other.items()):
            if not self.has_passed(stream, number):
                self[stream] = number

    def has_passed(self, stream, number):
        return self.get(stream, 0) >= number

    def covers(self, other):
        return all(self.has_passed(stream, number) for stream, number in list(other.items()))


host = Clock()
"""The work that the host has waited for."""
_streams = weakref.WeakSet()
_thread = threading.local()


class Stream:
    def __init__(self, device=None, priority=0):
        self.clock = Clock()
        self.freed_uses = []  # Other streams' uses of the memory that has gone back to this stream's pool.
        _streams.add(self)

    def launch(self):
        """Queue one piece of work, and return its number."""
        self.clock.merge(host)
        self.clock[self] = self.clock.get(self, 0) + 1
        return self.clock[self]

    def wait_stream(self, other):
        self.clock.merge(other.clock)

    def wait_event(self, event):
        self.clock.merge(event.clock)

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def query(self):
        return host.covers(self.clock)

    def synchronize(self):
        _wait_for(self.clock)


class Event:
    def __init__(self, *_, **__):
        self.clock = Clock()

    def record(self, stream=None):
        self.clock = Clock((stream or current_stream()).clock)

    def wait(self, stream=None):
        (stream or current_stream()).wait_event(self)

    def query(self):
        return host.covers(self.clock)

    def synchronize(self):
        _wait_for(self.clock)


_default = Stream()


def default_stream(device=None):
    return _default


def current_stream(device=None):
    return getattr(_thread, "stream", None) or autograd.inherited_stream() or _default


@contextmanager
def stream(chosen):
    before = getattr(_thread, "stream", None)
    _thread.stream = chosen or before
    try:
        yield
    finally:
        _thread.stream = before


def synchronize_all():
    _wait_for(*(stream.clock for stream in list(_streams)))


def _wait_for(*clocks):
    steps.note_host_wait()
    for clock in clocks:
        host.merge(clock)
