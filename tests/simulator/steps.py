"""Which host waits are faults: those in an ordinary step.

A step is one turn of the fit loop, from drawing the batch to the last thing that falls due after it, with the model's
and the plug-ins' code. It is ordinary once `fit` has taken `FIRST_STEPS`, in which Stretto audits plug-ins and checks
the loss. In an ordinary step the host may wait only inside the functions of `EXPECTED`.

Some runs must wait in every step, such as one whose optimizer has no fused kernel, or whose callback reads the loss.
Their tests say so with `@pytest.mark.host_waits("the reason")`.
"""

import sys
import threading
import traceback
from functools import wraps
from importlib import import_module

from tests.simulator import autograd, faults

FIRST_STEPS = 3

EXPECTED = {
    "stretto.loop.fit._evaluate": "An evaluation reads its results.",
    "stretto.loop.log_lines.write_line": "A log line reads the queued numbers.",
    "stretto.loop.log_lines.report_line": "A log line that has discarded steps checks the weights.",
    "stretto.run.checkpointer.Checkpointer.save": "A checkpoint copies the weights.",
    "stretto.run.checkpointer.Checkpointer.roll_back": "A rollback ends this stretch of training.",
    "stretto.run.finite_weights.FiniteWeights.check_training_weights": "The weights are checked when training ends.",
    "stretto.plugins.audit.fingerprints": "The audit reads checksums in each handler's first three calls.",
    "stretto.step.gradient_check.GradientCheck.__call__": "The loss is checked again at growing intervals.",
    "stretto.step.speedups.StepSpeedups._tried": "So are the speed-ups, until a batch has had padding.",
    "stretto.step.layer_search.LayerSearch._search": "So are the layers that a loss of the whole batch runs in slices.",
    "stretto.parallel.sharded.Sharded._wait_for_pass": "Under FSDP the host waits after each pass of a split step.",
    "stretto.data.batch.InFlight.admit": "The host is held back when it is many large batches ahead.",
    "stretto.core.varying._adds_alike": "A device is asked once how it rounds, before its first recording.",
    "stretto.step.replay.graphs._CudaGraph.record": "torch waits for the device before each capture.",
}

waits_are_declared = False
"""Whether the running test is marked `host_waits`."""
_steps_begun = 0
_stepping_thread = None


def note_host_wait():
    if waits_are_declared or _stepping_thread is None or _steps_begun <= FIRST_STEPS:
        return
    if threading.get_ident() != _stepping_thread and not autograd.is_backward_thread():
        return  # A thread that writes a checkpoint holds no step up.
    frames = traceback.walk_stack(sys._current_frames()[_stepping_thread])
    functions = [f"{frame.f_globals.get('__name__')}.{frame.f_code.co_qualname}" for frame, _ in frames]
    if EXPECTED.keys().isdisjoint(functions):
        callers = ", in ".join([name for name in functions if name.startswith("stretto.")][:4])
        faults.report(f"the host waits for the device in an ordinary step, at {faults.calling_line()}, in {callers}")


def register():
    loop = import_module("stretto.loop.fit")
    loop._train = _counting_from_zero(loop._train)
    loop._step = _watched(loop._step, steps=1)
    loop._after_step = _watched(loop._after_step, steps=0)


def _counting_from_zero(train):
    @wraps(train)
    def counting(*args, **kwargs):
        global _steps_begun
        _steps_begun = 0
        return train(*args, **kwargs)

    return counting


def _watched(part, steps):
    @wraps(part)
    def watched(*args, **kwargs):
        global _steps_begun, _stepping_thread
        _steps_begun += steps
        outer, _stepping_thread = _stepping_thread, threading.get_ident()
        try:
            return part(*args, **kwargs)
        finally:
            _stepping_thread = outer

    return watched
