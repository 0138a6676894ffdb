"""What would have gone wrong on a GPU. Faults are listed rather than raised, so no `except` can hide one."""

import os
import sys
from contextlib import contextmanager

import torch

_PASSED_OVER = tuple(os.path.dirname(path) + os.sep for path in (torch.__file__, os.__file__, __file__))
_found = []


def report(fault):
    _found.append(fault)


def take():
    """The distinct faults since the last call. A test that causes one on purpose takes it, and so passes."""
    taken = list(dict.fromkeys(_found))
    _found.clear()
    return taken


@contextmanager
def refused():
    """Fails if the block causes a fault. If the block raises, the faults are added to its error."""
    try:
        yield
    except BaseException as error:
        for fault in take():
            error.add_note(f"The simulated GPU found: {fault}")
        raise
    if found := take():
        raise AssertionError("The simulated GPU found:\n" + "\n".join(f"- {fault}" for fault in found))


def calling_line():
    """The innermost line on this thread's stack that is not torch's, Python's or the simulator's."""
    frame = sys._getframe(1)
    while frame is not None:
        if not (path := frame.f_code.co_filename).startswith(_PASSED_OVER):
            return f"{os.path.basename(path)}:{frame.f_lineno}"
        frame = frame.f_back
    return "the backward pass"
